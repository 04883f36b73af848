package classify

import (
	"database/sql"
	"fmt"
	"runtime"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
	_ "modernc.org/sqlite"

	"github.com/dblease/dblease/internal/sqltext"
	"github.com/dblease/dblease/pool"
)

func TestText(t *testing.T) {
	const script = pool.Volatile
	for class, queries := range map[pool.Class][]string{
		0: {
			"SELECT 1;", "SELECT current_setting('a.b')", "WITH currval (a) AS (SELECT 1) TABLE currval", "SELECT s.nextval(1)",
			"(select 1) UNION (SELECT 2)", "TABLE t", "SELECT t.update, 1 AS delete FROM t",
			`SELECT "insert", 'for update', $$ nextval( $$ /* into */ -- delete`, "SELECT substring(a FROM 1 FOR 2)",
		},
		pool.Volatile: {
			"", "SELECT 1; SELECT 2", "SHOW x", "SELECT CURRENT_DATE", "SELECT timestamp ' Now '", "SELECT '[now,)'::tsrange",
			"EXPLAIN DELETE FROM t", "PRAGMA foreign_keys", "PRAGMA table_info(t)",
		},
		pool.Locks: {
			"SELECT 1 FOR UPDATE", "select 1 for no key update", "SELECT 1 FOR KEY SHARE", "LOCK t", "SET LOCAL a = 1",
			"SELECT set_config('a', ('b'), TRUE)", "SELECT pg_try_advisory_xact_lock(1)", "DECLARE c CURSOR FOR SELECT 1",
			"CREATE TEMP TABLE t (a int) ON COMMIT DROP",
		},
		pool.Write: {
			"/* select */ InSeRt INTO t VALUES (1) RETURNING a", "WITH d AS (DELETE FROM t RETURNING a) SELECT * FROM d",
			"WITH x AS (SELECT 1) REPLACE INTO t SELECT * FROM x", "SELECT nextval('s')", "SELECT 1 INTO t", "VACUUM",
			"CREATE TABLE temp (a int DEFAULT currval('s'))", "CREATE VIEW v AS SELECT pg_advisory_lock(1)",
			"PRAGMA user_version = 3", "UPDATE t SET a = 1", "INSERT INTO temp VALUES (1)", "DROP TABLE temp.t",
			"CREATE TABLE temp.t (a int)", "CALL p()",
		},
		pool.Write | pool.Volatile: {
			"EXPLAIN (ANALYZE) DELETE FROM t", "SELECT nextval('s'), currval('s')", "DELETE FROM t; SELECT lastval()",
		},
		onlyState: {
			"set ROLE x", "SET local.a = 1", "UPDATE pg_settings SET setting = 1", "RESET ALL", "LISTEN a", "SELECT pg_catalog.pg_advisory_lock(1)", "ATTACH 'a' AS b",
			"SELECT set_config('a', 'true', false)", "CREATE OR REPLACE TEMPORARY VIEW v AS SELECT 1",
			`CREATE TABLE "pg_temp".t (a)`, "PRAGMA foreign_keys = OFF", "PREPARE p AS DELETE FROM t",
		},
		pool.State:                          {"PRAGMA foreign_keys=ON", "PRAGMA main.journal_mode('wal')"},
		onlyState | script:                  {"SET a = 1; SET b = 2"},
		pool.State | pool.Write | script:    {"SET a = 1; DELETE FROM t"},
		pool.Boundary | pool.NeedsLease:     {"BEGIN", "START TRANSACTION", "SAVEPOINT a"},
		pool.Boundary:                       {"COMMIT", "ROLLBACK TO a"},
		pool.Boundary | pool.Write | script: {"BEGIN; DELETE FROM t; END"},
		pool.Volatile | pool.LastWrite:      {"SELECT lastval()"},
		pool.Doubt:                          {"EXECUTE p", "nonsense", "SELECT set_config('a', 'b', $1)"},
		pool.Doubt | pool.Write:             {"DO $$ BEGIN END $$"},
	} {
		for _, query := range queries {
			require.Equal(t, class, Text(sqltext.Postgres, query).Class, query)
		}
	}
}

func TestUses(t *testing.T) {
	for query, want := range map[string]string{
		`INSERT INTO t (a) SELECT s.F (1), "G"(2, ARRAY[1, 2]), Ü() WHERE a IN (1) AND 'h(' = ''`: "w:t f:s.f/1 f:G/2 f:Ü/0 o:=",
		"SELECT a, u.b FROM x u, (y JOIN s.z ON c), ONLY w, (SELECT d, e FROM v) q ORDER BY f, g": "a:b r:x r:y r:s.z r:w r:v",
		"WITH c (a) AS (DELETE FROM t USING u, v RETURNING a) UPDATE ONLY w SET b = 1::s.k":       "w:t o:= r:u r:v w:w t:s.k",
		"SELECT (a).f, CAST(b AS int) FROM t, g(1) AS (c int), limit_ WHERE a OPERATOR(s.##) 1":   "f:f/1 t:int4 r:t f:g/1 r:limit_ o:s.## f:operator/1",
		`INSERT INTO U&"\0061" VALUES (1) ON CONFLICT (a) DO UPDATE SET a=-1`:                     "w:a o:=- o:=",
	} {
		var got []string
		for _, u := range Text(sqltext.Postgres, query).Uses {
			if u.Kind == Operator && !strings.Contains(query, u.Name.Name) {
				continue // a keyword stands for it
			}
			text := "rwfato"[u.Kind:u.Kind+1] + ":" + strings.TrimPrefix(u.Name.Schema+"."+u.Name.Name, ".")
			if u.Kind == Function {
				text += fmt.Sprint("/", u.Args)
			}
			got = append(got, text)
		}
		require.Equal(t, want, strings.Join(got, " "), query)
	}
}

// FuzzReadsNeverWrite lets SQLite judge: what is classed as a read must not be refused by a read-only connection.
func FuzzReadsNeverWrite(f *testing.F) {
	for _, seed := range []string{
		"SELECT a FROM t", "WITH x AS (SELECT 1) DELETE FROM t", "SELECT 1; DELETE FROM t", "SELECT [;] /* */ FROM t",
		"WITH x AS (SELECT :a(')) INSERT INTO t VALUES (1) --'", "SELECT $a(');DELETE FROM t--'", "explain delete from t",
		"SET LOCAL a.b = 1; SELECT CAST(a AS date), (a)[1]::text::time, set_config('a', E'b', $1), $x$now$x$ FROM t", "SAVEPOINT a; RELEASE a",
	} {
		f.Add(seed)
	}
	db, err := sql.Open("sqlite", ":memory:")
	require.NoError(f, err)
	defer db.Close()
	db.SetMaxOpenConns(1)
	_, err = db.Exec("CREATE TABLE t (a); PRAGMA query_only = on")
	require.NoError(f, err)
	f.Fuzz(func(t *testing.T, query string) {
		Text(sqltext.Postgres, query)
		SQLBody(query)
		PLpgSQLBody(query)
		FateOfTx(sqltext.Postgres, query, false, 1)
		FateOfTx(sqltext.SQLite, query, false, 2)
		v := Text(sqltext.SQLite, query)
		if v.Class&^pool.Volatile != 0 || strings.Contains(strings.ToLower(query), "with") && !strings.HasPrefix(query, "WITH x AS (SELECT") {
			return // other common table expressions may never end
		}
		if _, err := db.Exec(query, sql.Named("a(')", 1)); err != nil {
			require.NotContains(t, err.Error(), "readonly database")
		}
	})
}

func TestALongListCostsLittleAndHidesNothing(t *testing.T) {
	rows := strings.Repeat("(1, 'a', $2, NULL, -1.5, lower('b')), ", 100_000)
	query := "INSERT INTO t VALUES " + rows + "(1, f(), pg_advisory_lock(1)), " + rows + "(2)"
	var before, after runtime.MemStats
	runtime.ReadMemStats(&before)
	v := Text(sqltext.Postgres, query)
	runtime.ReadMemStats(&after)
	require.Less(t, after.TotalAlloc-before.TotalAlloc, uint64(len(query)/10))
	require.Equal(t, pool.Write|pool.State, v.Class)
	require.Contains(t, v.Uses, Use{Kind: Function, Name: sqltext.Name{Name: "f"}, Sure: true})
	dates := strings.Repeat("'2024-01-01', ", 1000)
	require.Equal(t, pool.Volatile, Text(sqltext.Postgres, "SELECT 1 WHERE d IN ("+dates+"'today', "+dates+"'')").Class)
}
