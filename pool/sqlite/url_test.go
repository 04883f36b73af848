package sqlite

import (
	"net/url"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/require"
)

// A URL is refused by name, or else SQLite is given exactly the path that was found in it.
func FuzzParseURL(f *testing.F) {
	for _, seed := range []string{
		"sqlite:a.db", "sqlite:////a b/é#.db", "file:a%3F?mode=ro&_fk=0", "a?_pragma=cache_size(-1);x", ":memory:", "file:%",
	} {
		f.Add(seed)
	}
	f.Fuzz(func(t *testing.T, text string) {
		target, err := parseURL(text)
		if err != nil {
			require.ErrorContains(t, err, "DATABASE_URL")
			return
		}
		for _, p := range target.pragmas {
			require.Regexp(t, `^\w+ [-+]?\w*$`, p.name+" "+p.value)
		}
		if target.path != "" {
			u, err := url.Parse(target.dsn())
			require.NoError(t, err)
			require.True(t, filepath.IsAbs(target.path))
			require.Equal(t, target.path, filepath.FromSlash(u.Path))
		}
	})
}
