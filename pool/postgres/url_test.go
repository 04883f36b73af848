package postgres

import (
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/dblease/dblease/internal/dburl"
	"github.com/dblease/dblease/pool"
)

// However a password is mistyped, it reaches no message, and no field that the error from connecting would show.
func FuzzPasswordsStayHidden(f *testing.F) {
	for _, seed := range []string{
		"", "@", "/", ":", "?", "#", "%", " ", "'", `\`, "a@b/", "?x=", "pass=", "1/", "1?", "1/?x=", "a@b/?x=",
	} {
		f.Add(seed, "")
		f.Add("", seed)
	}
	f.Fuzz(func(t *testing.T, before, after string) {
		const secret = "hunter2"
		quoted := strings.NewReplacer(`\`, `\\`, `'`, `\'`).Replace(before + secret + after)
		for _, text := range []string{
			"postgres://app:" + before + secret + after + "@127.0.0.1/app",
			"host=127.0.0.1 password = '" + quoted + "'",
			"host=127.0.0.1 password='" + quoted + "' port=x",
		} {
			require.NotContains(t, dburl.Redact(text), secret)
			config, _, err := parseURL(pool.Config{URL: text})
			if err != nil {
				require.NotContains(t, err.Error(), secret, text)
				continue
			}
			cc := config.ConnConfig
			shown := []string{cc.Host, cc.User, cc.Database}
			for name, value := range cc.RuntimeParams {
				shown = append(shown, name, value)
			}
			require.NotContains(t, strings.Join(shown, " "), secret, text)
		}
	})
}

func TestOddButValidStringsAreAccepted(t *testing.T) {
	for _, text := range []string{
		"postgres://:@127.0.0.1/app?user=app", "postgres://127.0.0.1/app?options=-c%20app.db_password%3Dx", "user=$svc dbname=a<b>",
		`password=a\ #b`, `password=it\'s application_name='x # y'`, "password=host=1 host=127.0.0.1", "host=127.0.0.1 application_name=postgres://x",
		"host=127.0.0.1 TimeZone=UTC",
	} {
		_, _, err := parseURL(pool.Config{URL: text})
		require.NoError(t, err, text)
	}
}

func TestAUserParameterMayHoldAnAtSign(t *testing.T) {
	config, _, err := parseURL(pool.Config{URL: "postgres://127.0.0.1:5432/app?password=a@b&user=app@example.com"})
	require.NoError(t, err)
	require.Equal(t, "app@example.com a@b", config.ConnConfig.User+" "+config.ConnConfig.Password)
}
