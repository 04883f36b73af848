package dburl

import (
	"testing"

	"github.com/stretchr/testify/require"
)

func TestRedactHidesPasswordsAndLeavesAUser(t *testing.T) {
	for text, want := range map[string]string{
		"postgres://app@db:5432/x":     "postgres://app@db:5432/x",
		" postgres://app@db:5432/x":    " postgres://app@db:5432/x",
		"postgres://app:a@b@db:5432/x": "postgres://app:xxxxx@db:5432/x",
		"app:a://b@db/x":               "app:xxxxx@db/x",
		"host=db password='a b'":       "host=db password=xxxxx",
	} {
		require.Equal(t, want, Redact(text))
	}
}

func TestTheSyntaxOfAnEnvFileIsNoURL(t *testing.T) {
	for _, text := range []string{
		`"sqlite:app.db"`, `'postgres://app:hunter2@db/x'`, "DATABASE_URL=app.db", "url = postgres://app:hunter2@db/x",
	} {
		_, err := Parse(text)
		require.ErrorContains(t, err, "want the URL alone", text)
		require.NotContains(t, err.Error(), "hunter2")
	}
}
