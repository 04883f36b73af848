package conformance

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"pgregory.net/rapid"

	"github.com/dblease/dblease/internal/testdb"
	"github.com/dblease/dblease/lease"
	"github.com/dblease/dblease/pool"
	"github.com/dblease/dblease/pool/postgres"
	"github.com/dblease/dblease/pool/sqlite"
	"github.com/dblease/dblease/reqcache"
)

// On random schemas, every answer with the cache on equals the answer with it off.

// drawSchema returns DDL over the tables t0 to t4, and the relations that can then be read and written.
func drawSchema(t *rapid.T, b testdb.Backend) (ddl, readable, writable []string) {
	add := func(sqlite, postgres string, args ...any) {
		ddl = append(ddl, fmt.Sprintf(b.Pick(sqlite, cmp.Or(postgres, sqlite)), args...))
	}
	for i := range 5 {
		table, other := fmt.Sprint("t", i), fmt.Sprint("t", rapid.IntRange(0, max(i-1, 0)).Draw(t, "other"))
		kind := rapid.SampledFrom([]string{"plain", "cascade", "set null", "generated", "special"}).Draw(t, "kind")
		const create = "CREATE TABLE %[1]s (id INT PRIMARY KEY, n INT"
		readable, writable = append(readable, table), append(writable, table)
		switch {
		case i == 0, kind == "plain":
			add(create+")", "", table)
		case kind == "cascade", kind == "set null":
			add(create+" REFERENCES %s ON DELETE %s ON UPDATE %[3]s)", "", table, other, kind)
		case kind == "generated":
			add(create+", g INT GENERATED ALWAYS AS (n + 1) STORED)", "", table)
		default:
			add(create+"); CREATE VIRTUAL TABLE %[1]sa USING fts5(id, n); CREATE VIRTUAL TABLE %[1]sb USING fts5(id, n, content=%[1]s)",
				create+") PARTITION BY LIST (id); CREATE TABLE %[1]sa PARTITION OF %[1]s FOR VALUES IN (1, 2);"+
					"CREATE TABLE %[1]sb PARTITION OF %[1]s DEFAULT", table)
			readable, writable = append(readable, table+"a", table+"b"), append(writable, table+"a")
		}
		add("INSERT INTO %s (id, n) VALUES (1, 1), (2, 2), (3, 3)", "", table)
	}
	for i := range rapid.IntRange(0, 5).Draw(t, "triggers") {
		ddl = append(ddl, drawTrigger(t, b, fmt.Sprint("g", i)))
	}
	for i := range 3 {
		view, from, other := fmt.Sprint("v", i), rapid.SampledFrom(readable).Draw(t, "from"), rapid.SampledFrom(readable).Draw(t, "with")
		switch rapid.IntRange(0, 3).Draw(t, "view") {
		case 0:
			add("CREATE VIEW %s AS SELECT a.id, a.n FROM %s a JOIN %s b USING (id)", "", view, from, other)
		case 1:
			add("CREATE VIEW %s AS SELECT id, n FROM %s WHERE n IN (SELECT n FROM %s)", "", view, from, other)
		case 2:
			body := rapid.SampledFrom([]string{
				"sql AS 'SELECT x.id, x.n FROM %[2]s x'", "plpgsql AS 'BEGIN RETURN QUERY SELECT x.id, x.n FROM %[2]s x; END'",
				"plpgsql STABLE AS 'BEGIN FOR id, n IN SELECT x.id, x.n FROM %[2]s x LOOP RETURN NEXT; END LOOP; END'",
				"plpgsql AS 'DECLARE k int := sum(x.id + x.n) FROM %[2]s x; BEGIN id := 1; n := k; RETURN NEXT; END'",
			}).Draw(t, "body")
			add("CREATE VIEW %s AS SELECT id, n FROM %s", "CREATE FUNCTION f%[1]s() RETURNS TABLE (id int, n int) LANGUAGE "+body+
				"; CREATE VIEW %[1]s AS SELECT * FROM f%[1]s()", view, from)
		default:
			add("CREATE VIEW %[1]s AS SELECT id, n FROM t1; CREATE TRIGGER g%[1]s INSTEAD OF DELETE ON %[1]s BEGIN DELETE FROM t2; END",
				"CREATE VIEW %[1]s AS SELECT id, n FROM t1; CREATE RULE r AS ON DELETE TO t4 DO ALSO UPDATE t0 SET n = 9; "+
					"ALTER RULE r ON t4 RENAME TO r%[1]s", view)
			writable = append(writable, view)
		}
		readable = append(readable, view)
	}
	return ddl, readable, writable
}

// drawTrigger returns DDL for a trigger on one table that writes to an earlier one, so that triggers form chains but no circle.
func drawTrigger(t *rapid.T, b testdb.Backend, name string) string {
	on := rapid.IntRange(1, 4).Draw(t, "on")
	event := rapid.SampledFrom([]string{"INSERT", "DELETE", "UPDATE", "UPDATE OF n", "UPDATE OF id"}).Draw(t, "event")
	write := fmt.Sprintf(rapid.SampledFrom([]string{
		"UPDATE t%d SET n = n %% 3 + 1", "DELETE FROM t%[1]d WHERE id = (SELECT max(id) FROM t%[1]d)",
		"INSERT INTO t%[1]d (id, n) SELECT max(id) + 1, 1 FROM t%[1]d",
	}).Draw(t, "write"), rapid.IntRange(0, on-1).Draw(t, "to"))
	if b == testdb.SQLite {
		return fmt.Sprintf("CREATE TRIGGER %s AFTER %s ON t%d BEGIN %s; END", name, event, on, write)
	}
	body := rapid.SampledFrom([]string{
		"<write>", "IF TG_OP = '' THEN NULL; ELSE <write>; END IF", "FOR i IN 1..<name>_f() LOOP END LOOP", "CALL <name>_p()",
		"BEGIN RAISE division_by_zero; EXCEPTION WHEN division_by_zero THEN <write>; END", "EXECUTE '<write>'",
	}).Draw(t, "body")
	trigger := rapid.SampledFrom([]string{
		"TRIGGER <name> AFTER <event> FOR EACH ROW", "TRIGGER <name> BEFORE <event> FOR EACH ROW", "TRIGGER <name> AFTER <event>",
		"CONSTRAINT TRIGGER <name> AFTER <event> INITIALLY DEFERRED FOR EACH ROW",
	}).Draw(t, "trigger")
	return strings.NewReplacer("<name>", name, "<write>", write, "<event>", fmt.Sprint(event, " ON t", on)).Replace(`
		CREATE PROCEDURE <name>_p() LANGUAGE sql AS '<write>';
		CREATE FUNCTION <name>_f() RETURNS int LANGUAGE plpgsql AS 'BEGIN <write>; RETURN 1; END';
		CREATE FUNCTION <name>() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN ` + body + `; RETURN coalesce(NEW, OLD); END $$;
		CREATE ` + trigger + " EXECUTE FUNCTION <name>()")
}

// forgetful is a connection that leaves the last table out of each set that it has written.
type forgetful struct{ pool.Conn }

func (c forgetful) Run(ctx context.Context, s pool.Statement, r *pool.Request) (pool.Rows, pool.Outcome) {
	rows, out := c.Conn.Run(ctx, s, r)
	return rows, forgetLast(out)
}

func (c forgetful) Tx(ctx context.Context, r pool.TxRequest) pool.Outcome {
	return forgetLast(c.Conn.Tx(ctx, r))
}

func forgetLast(out pool.Outcome) pool.Outcome {
	if len(out.Changed) >= 2 {
		out.Changed = out.Changed[:len(out.Changed)-1]
	}
	return out
}

// vague is a connection that does not know which tables it has written.
type vague struct{ pool.Conn }

func (c vague) Run(ctx context.Context, s pool.Statement, r *pool.Request) (pool.Rows, pool.Outcome) {
	rows, out := c.Conn.Run(ctx, s, r)
	if len(out.Changed) > 0 {
		out.Changed = pool.AllTables()
	}
	return rows, out
}

type wrappedPool struct {
	pool.Pool
	wrap func(pool.Conn) pool.Conn
}

func (p wrappedPool) Connect(ctx context.Context, slot int, since time.Duration) (pool.Conn, error) {
	conn, err := p.Pool.Connect(ctx, slot, since)
	if err != nil {
		return nil, err
	}
	return p.wrap(conn), nil
}

func openWrapped(t *testing.T, b testdb.Backend, wrap func(pool.Conn) pool.Conn) *fixture {
	var p pool.Pool
	var err error
	if cfg := (pool.Config{URL: testdb.With(b.URL(t), b.Pick("_sync=off", "application_name=test"))}); b == testdb.SQLite {
		p, err = sqlite.Open(t.Context(), cfg)
	} else {
		p, err = postgres.Open(t.Context(), cfg)
	}
	require.NoError(t, err)
	f := &fixture{DB: lease.New(wrappedPool{p, wrap}, lease.WithCache(reqcache.Config{MaxAge: -1})), Backend: b, t: t}
	t.Cleanup(func() { require.NoError(t, f.Close()) })
	return f
}

// staleAnswer builds a random schema and plays a random history on it. It returns the first read that the cache answered
// differently from the database, or "".
func (f *fixture) staleAnswer(t *rapid.T) string {
	ddl, readable, writable := drawSchema(t, f.Backend)
	return f.staleAnswerOn(t, ddl, readable, writable)
}

// staleAnswerThroughTriggers is staleAnswer for a schema in which only triggers lead from one table to another.
func (f *fixture) staleAnswerThroughTriggers(t *rapid.T) string {
	var ddl, tables []string
	for i := range 5 {
		tables = append(tables, fmt.Sprint("t", i))
		ddl = append(ddl, fmt.Sprintf("CREATE TABLE t%d (id INT PRIMARY KEY, n INT); INSERT INTO t%[1]d VALUES (1, 1), (2, 2)", i))
	}
	for i := range 6 {
		ddl = append(ddl, drawTrigger(t, f.Backend, fmt.Sprint("g", i)))
	}
	return f.staleAnswerOn(t, ddl, tables, tables)
}

func (f *fixture) staleAnswerOn(t *rapid.T, ddl, readable, writable []string) (stale string) {
	f.MustExec(f.Pick("SELECT 1", "DROP SCHEMA public CASCADE; CREATE SCHEMA public"))
	if f.Backend == testdb.SQLite {
		var drops []string
		require.NoError(t, f.Select(&drops, `SELECT 'DROP ' || type || ' IF EXISTS ' || name FROM sqlite_schema
			WHERE type IN ('view', 'table') AND name NOT GLOB '*_*' ORDER BY name DESC`))
		f.MustExec("PRAGMA foreign_keys = off; SELECT 1;" + strings.Join(drops, ";"))
	}
	f.MustExec(strings.Join(ddl, ";"))
	var readers [2]context.Context
	for i := range readers {
		ctx, held, err := f.Acquire(lease.Cached(context.Background()), "reader")
		require.NoError(t, err)
		defer held.Release()
		readers[i] = ctx
	}
	readAll := func(ctx context.Context) {
		for _, relation := range readable {
			query := "SELECT id || ':' || coalesce(n, 0) FROM " + relation + " ORDER BY 1"
			var on, off []string
			require.NoError(t, errors.Join(f.SelectContext(ctx, &on, query), f.SelectContext(lease.Uncached(ctx), &off, query)))
			if !slices.Equal(on, off) {
				stale = cmp.Or(stale, query+" after "+strings.Join(ddl, ";\n"))
			}
		}
	}
	write := func(ctx context.Context) error {
		return f.try(ctx, fmt.Sprintf(rapid.SampledFrom([]string{
			"INSERT INTO %s (id, n) VALUES (%d + 3, 1)", "DELETE FROM %s WHERE id = %d", "UPDATE %s SET id = id + 10 WHERE id = %d",
			"WITH x AS (SELECT 1) UPDATE %s SET n = %d", "INSERT INTO %s (id, n) VALUES (%d, 1) ON CONFLICT (id) DO UPDATE SET n = 3",
			"MERGE INTO %s USING (SELECT %d AS k) s ON id = k WHEN MATCHED THEN DELETE WHEN NOT MATCHED THEN INSERT (id, n) VALUES (k, 1)",
		}).Draw(t, "write"), rapid.SampledFrom(writable).Draw(t, "table"), rapid.IntRange(1, 3).Draw(t, "id")))
	}
	for range rapid.IntRange(2, 6).Draw(t, "steps") {
		readAll(readers[0])
		writer := rapid.SampledFrom([]context.Context{context.Background(), readers[1]}).Draw(t, "writer")
		if rapid.Bool().Draw(t, "in a transaction") { // a write may fail, which must do no harm either
			_ = f.InTx(writer, nil, func(ctx context.Context) error { defer readAll(readers[0]); return errors.Join(write(ctx), write(ctx)) })
		} else {
			_ = write(writer)
		}
	}
	readAll(readers[0])
	readAll(readers[1])
	return stale
}

func TestModelRandomSchemasGiveNoStaleAnswer(t *testing.T) {
	testdb.Each(t, func(t *testing.T, b testdb.Backend) {
		f, seed, runs := openWrapped(t, b, func(c pool.Conn) pool.Conn { return c }), testdb.Seed(t), 10
		if testdb.Soaking() {
			runs = 400
		}
		for run := range runs {
			require.Empty(t, rapid.Custom(f.staleAnswer).Example(int(seed)+run))
			require.Empty(t, rapid.Custom(f.staleAnswerThroughTriggers).Example(int(seed)+run))
		}
		require.Positive(t, f.LeaseStats().CacheHits)
	})
}

func TestTheModelCatchesATableLeftOutOfASet(t *testing.T) {
	testdb.Each(t, func(t *testing.T, b testdb.Backend) {
		f := openWrapped(t, b, func(c pool.Conn) pool.Conn { return forgetful{c} })
		for _, play := range []func(*rapid.T) string{f.staleAnswer, f.staleAnswerThroughTriggers} {
			for run := 0; rapid.Custom(play).Example(run) == ""; run++ {
				require.Less(t, run, 100)
			}
		}
	})
}

func TestABackendThatKnowsNoTablesOutdatesAll(t *testing.T) {
	f := openWrapped(t, testdb.SQLite, func(c pool.Conn) pool.Conn { return vague{c} })
	f.MustExec("CREATE TABLE a (n); CREATE TABLE b (n)")
	f.request(func(ctx context.Context) {
		require.True(t, f.cached(ctx, "SELECT count(*) FROM a"))
		f.MustExec("INSERT INTO b VALUES (1)")
		hits := f.Totals(ctx).CacheHits
		require.Equal(t, "0", f.text(ctx, "SELECT count(*) FROM a"))
		require.Equal(t, hits, f.Totals(ctx).CacheHits, "a write to another table")
		f.MustExec("INSERT INTO a VALUES (1)")
		require.Equal(t, "1", f.text(ctx, "SELECT count(*) FROM a"))
	})
}
