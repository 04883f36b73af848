package conformance

import (
	"fmt"
	"testing"
	"time"

	"github.com/jmoiron/sqlx"
	"github.com/stretchr/testify/require"

	"github.com/dblease/dblease"
	dberrors "github.com/dblease/dblease/errors"
	"github.com/dblease/dblease/internal/testdb"
	"github.com/dblease/dblease/pool"
)

// This file is about SQLite files in which another driver has stored times.

// plainFile makes a database with modernc alone. Each ? in the script is the given time.
func plainFile(t *testing.T, params string, at time.Time, script string) (url string) {
	url = testdb.SQLite.URL(t)
	plain := sqlx.MustOpen("sqlite", url[len("sqlite:"):]+params)
	plain.MustExec(script, at)
	require.NoError(t, plain.Close())
	return url
}

func TestTimesThatAnotherDriverStoredAreFound(t *testing.T) {
	t.Parallel()
	const events = "CREATE TABLE events (at DATETIME UNIQUE); INSERT INTO events VALUES (?);"
	for name, script := range map[string]string{
		"alone":              events,
		"in a text column":   `CREATE TABLE events ("at" TEXT UNIQUE); INSERT INTO events VALUES (?)`,
		"beside empty text":  "CREATE TABLE events (at TEXT UNIQUE); INSERT INTO events VALUES (?), ('')",
		"with no type":       "CREATE TABLE events (at PRIMARY KEY) WITHOUT ROWID; INSERT INTO events VALUES (?)",
		"beside a default":   "CREATE TABLE events (at TIMESTAMP UNIQUE, made DATETIME DEFAULT CURRENT_TIMESTAMP); INSERT INTO events (at) VALUES (?)",
		"beside SQL's times": events + "CREATE TABLE log (made DATETIME); INSERT INTO log VALUES (datetime('now')), (datetime('now', 'subsec'))",
		"among NULLs": `CREATE TABLE events (at DATETIME UNIQUE); WITH RECURSIVE s(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM s LIMIT 2000)
			INSERT INTO events SELECT iif(i = 1000, ?, NULL) FROM s`,
	} {
		for _, params := range []string{"", "?_time_format=sqlite"} { // the second is also how mattn/go-sqlite3 writes them
			for _, at := range []time.Time{time.Date(2026, 3, 1, 9, 0, 0, 0, time.UTC), time.Now().In(time.FixedZone("JST", 9*3600)), time.Now()} {
				url := plainFile(t, params, at, script)
				for round := range 2 { // what dblease adds must not change the next Open's choice
					db, err := dblease.Open(t.Context(), pool.Config{URL: url})
					require.NoError(t, err)
					var found int
					require.NoError(t, db.Get(&found, "SELECT count(*) FROM events WHERE at = ?", at))
					require.Equal(t, 1, found, "%s%s: %v", name, params, at)
					for _, insert := range []string{"INSERT INTO events (at) VALUES (?)", "SELECT 1; INSERT INTO events (at) VALUES (?1)"} {
						_, err = db.Exec(insert, at)
						require.True(t, dberrors.IsUniqueViolation(err), "%s%s: %v", name, params, err)
					}
					db.MustExec("INSERT INTO events (at) VALUES (?)", at.Add(time.Duration(round+1)*time.Hour+123456))
					db.MustExec("CREATE TABLE IF NOT EXISTS log (made DATETIME)")
					db.MustExec("INSERT INTO log VALUES (?)", at.Add(123456))
					require.NoError(t, db.Get(&found, "SELECT count(DISTINCT at) FROM events, log WHERE at = ?", at))
					require.Equal(t, 1, found, "%s%s: %v", name, params, at)
					require.NoError(t, db.Close())
				}
			}
		}
	}
}

func TestAFileWithDbleasesOwnTimesKeepsTheirForm(t *testing.T) {
	t.Parallel()
	at := time.Date(2026, 3, 1, 18, 0, 0, 0, time.FixedZone("JST", 9*3600))
	const ours, foreign = "CREATE TABLE events (at DATETIME); INSERT INTO events VALUES ('2026-03-01 09:00:00');", "CREATE TABLE old (at DATETIME); INSERT INTO old VALUES (?);"
	for name, c := range map[string]struct {
		script string
		warns  bool
	}{
		"alone":                              {ours, false},
		"beside text":                        {ours + "CREATE TABLE notes (body TEXT); INSERT INTO notes VALUES (?), ('hello')", false},
		"in the same column":                 {ours + "INSERT INTO events VALUES (?)", true},
		"in another table":                   {ours + foreign, false},
		"with a fraction":                    {ours + foreign + "INSERT INTO events VALUES ('2026-03-01 09:00:00.000001')", false},
		"beside imported text":               {ours + "CREATE TABLE a AS SELECT '2020-03-01 09:00:00+02:00'; CREATE TABLE b AS SELECT ?", false},
		"in a default, beside another table": {"CREATE TABLE events (at DATETIME DEFAULT CURRENT_TIMESTAMP); INSERT INTO events VALUES ('2026-03-01 09:00:00');" + foreign, false},
		"in a column of a default":           {"CREATE TABLE events (at DATETIME DEFAULT CURRENT_TIMESTAMP); INSERT INTO events VALUES ('2026-03-01 09:00:00')", false},
	} {
		f := open(t, testdb.SQLite, pool.Config{URL: plainFile(t, "", at, c.script)})
		f.MustExec("INSERT INTO events VALUES (?)", at)
		require.Equal(t, "2 2026-03-01 09:00:00", f.text(t.Context(), "SELECT count(*) || ' ' || at FROM events WHERE at = ?", at), name)
		require.Equal(t, c.warns, f.log.String() != "", name)
	}
}

func TestTimesInTwoOtherFormsNeedAChoice(t *testing.T) {
	t.Parallel()
	at := time.Date(2026, 3, 1, 9, 0, 0, 0, time.UTC)
	url := plainFile(t, "", at, "CREATE TABLE events (at DATETIME); INSERT INTO events VALUES (?), ('2026-03-01 09:00:00+00:00')")
	_, err := dblease.Open(t.Context(), pool.Config{URL: url})
	require.Regexp(t, `events\.at.*_time_format=`, fmt.Sprint(err))
	for _, format := range []string{"sqlite", "string_no_monotonic", "utc"} {
		db, err := dblease.Open(t.Context(), pool.Config{URL: url + "?_time_format=" + format})
		require.NoError(t, err)
		var found bool
		require.NoError(t, db.Get(&found, "SELECT EXISTS (SELECT 1 FROM events WHERE at = ?)", at))
		require.Equal(t, format != "utc", found)
		require.NoError(t, db.Close())
	}
}
