package conformance

import (
	"context"
	"database/sql"
	"database/sql/driver"
	"path/filepath"
	"testing"
	"time"

	"github.com/jmoiron/sqlx"
	"github.com/stretchr/testify/require"

	dberrors "github.com/dblease/dblease/errors"
	"github.com/dblease/dblease/internal/testdb"
	"github.com/dblease/dblease/lease"
	"github.com/dblease/dblease/pool"
)

// Nothing that the library does unasked changes what a statement means.

func TestPromise19NothingHiddenTakesTheSnapshot(t *testing.T) {
	t.Parallel()
	f := open(t, testdb.Postgres, pool.Config{Size: 2})
	const serializable = "SET TRANSACTION ISOLATION LEVEL SERIALIZABLE"
	migrate := func() { f.MustExec("CREATE TABLE " + testdb.Name() + " ()") }
	t.Run("SET TRANSACTION", func(t *testing.T) {
		f.tx(t.Context(), func(ctx context.Context) { migrate(); f.exec(ctx, serializable) })
	})
	t.Run("LOCK", func(t *testing.T) {
		require.NoError(t, f.InTx(t.Context(), &sql.TxOptions{Isolation: sql.LevelRepeatableRead}, func(ctx context.Context) error {
			migrate()
			f.exec(ctx, "LOCK TABLE users IN ACCESS SHARE MODE")
			f.MustExec(rename, "later", 1)
			require.Equal(t, "later", f.text(ctx, nameOf, 1))
			return nil
		}))
	})
	t.Run("Ping", func(t *testing.T) {
		f.tx(t.Context(), func(ctx context.Context) { require.NoError(t, f.PingContext(ctx)); f.exec(ctx, serializable) })
	})
	t.Run("a statement prepared in a DO block survives", func(t *testing.T) {
		f.run(func(ctx context.Context) {
			f.exec(ctx, "DO $$ BEGIN EXECUTE 'PREPARE mine AS SELECT 7'; END $$")
			require.Equal(t, "7", f.text(ctx, "EXECUTE mine"))
		})
	})
	t.Run("a BEGIN statement comes before its setup", func(t *testing.T) {
		f := open(t, testdb.Postgres, pool.Config{TransactionPooling: true}, lease.WithSetup(
			func(ctx context.Context) (string, error) { return "5", nil },
			func(ctx context.Context, conn sqlx.ExecerContext, key string) error {
				_, err := conn.ExecContext(ctx, "SELECT set_config('app.mark', $1, true)", key)
				return err
			}))
		f.run(func(ctx context.Context) {
			f.exec(ctx, "BEGIN ISOLATION LEVEL SERIALIZABLE")
			require.Equal(t, "5", f.text(ctx, f.getState()))
			f.exec(ctx, "COMMIT")
		})
	})
}

func TestPromise02AScriptCountsItsArgumentsOn(t *testing.T) {
	t.Parallel()
	f := open(t, testdb.SQLite, pool.Config{})
	const script = "UPDATE users SET name = ? WHERE id = ?; DELETE FROM users WHERE id = ? AND '?' <> ''"
	f.exec(t.Context(), script, "x", 1, 2)
	require.Equal(t, []string{"cy", "x"}, f.names())
	stmt, err := f.Preparex(script + "; SELECT ?")
	require.NoError(t, err)
	defer stmt.Close()
	var last string
	require.NoError(t, stmt.Get(&last, "y", 1, 3, "last"))
	require.Equal(t, []string{"y", "last"}, append(f.names(), last))
	require.Equal(t, "1", f.text(t.Context(), "SELECT ?; SELECT ?", 1), "too few to count on")
	require.Equal(t, "2", f.text(t.Context(), "SELECT $1; SELECT $2", 1, 2))
}

// early is a query whose first two rows come at once, and whose next step never ends.
const early = "WITH RECURSIVE s(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM s) SELECT i FROM s WHERE i < 3"

func TestPromise03ALazyReadStopsAtItsRow(t *testing.T) {
	t.Parallel()
	f := open(t, testdb.SQLite, pool.Config{Size: 1})
	f.request(func(ctx context.Context) {
		require.True(t, f.cached(ctx, early))
		require.NoError(t, f.QueryRowContext(ctx, early).Scan(new(int)))
		rows := f.query(ctx, early)
		require.True(t, rows.Next())
		require.True(t, rows.Next())
		require.NoError(t, rows.Close())

		const all = "SELECT name FROM users WHERE name <> ''"
		f.text(ctx, all)
		hits := f.Totals(ctx).CacheHits
		for range 2 {
			var names []string
			require.NoError(t, sqlx.SelectContext(ctx, f, &names, all))
			require.Len(t, names, 3, "the first row is not taken for the whole")
		}
		require.Equal(t, hits+1, f.Totals(ctx).CacheHits)

		for _, query := range []string{
			"SELECT name FROM users WHERE id = 2", "SELECT id FROM users WHERE name = 'cy'", count + " WHERE id > 1", all + " LIMIT 1",
			"SELECT id FROM users ORDER BY -id LIMIT 1", "SELECT max(id) FROM users",
			"SELECT a.name FROM users a LEFT JOIN users b ON b.id = a.id + 1 WHERE a.id = 1",
		} {
			hits := f.Totals(ctx).CacheHits
			for range 2 {
				require.NoError(t, f.QueryRowContext(ctx, query).Scan(new(string)))
			}
			require.Equal(t, hits+1, f.Totals(ctx).CacheHits, query)
		}
	})
}

func TestPromise03AShortResultNeverPins(t *testing.T) {
	testdb.Each(t, func(t *testing.T, b testdb.Backend) {
		f := open(t, b, pool.Config{Size: 1})
		another := func() { f.request(func(ctx context.Context) { f.text(ctx, count) }) }
		for _, free := range []func(context.Context) *sql.Rows{
			func(ctx context.Context) *sql.Rows {
				defer another()
				defer f.Yield(ctx)
				return f.query(ctx, f.series(9, 1))
			},
			func(ctx context.Context) *sql.Rows { defer f.names(); return f.query(ctx, f.series(9, 1)) },
			func(ctx context.Context) *sql.Rows {
				defer another()
				return f.query(lease.Streaming(ctx), f.series(9, 1))
			},
			func(ctx context.Context) (rows *sql.Rows) {
				f.tx(ctx, func(ctx context.Context) { rows = f.query(ctx, f.series(9, 1)) })
				return rows
			},
		} {
			f.request(func(ctx context.Context) { require.Equal(t, 9, drain(t, free(ctx), 0)) })
		}
	})
}

func TestPromise07AScriptOfTemporaryThingsNeedsALease(t *testing.T) {
	testdb.Each(t, func(t *testing.T, b testdb.Backend) {
		f := open(t, b, pool.Config{})
		const create = "CREATE TEMP TABLE x (a int); "
		for _, rest := range []string{
			"INSERT INTO x VALUES (1)", "INSERT INTO X SELECT id FROM users; UPDATE x SET a = 2; DELETE FROM x",
			"CREATE INDEX i ON x (a); ALTER TABLE x ADD b int; ANALYZE x", "BEGIN; INSERT INTO " + b.Pick("temp", "pg_temp") + ".x VALUES (1); COMMIT",
		} {
			require.ErrorIs(t, f.try(t.Context(), create+rest), dberrors.ErrNoLease, rest)
		}
		f.exec(t.Context(), create+"INSERT INTO x VALUES (1); DELETE FROM users WHERE id IN (SELECT a FROM x)")
		require.Len(t, f.names(), 2)
	})
}

func TestPromise02OneRowDoesNotHideALaterError(t *testing.T) {
	t.Parallel()
	f := open(t, testdb.Postgres, pool.Config{})
	const query = "SELECT 1 / (50000 - i) || repeat('x', 100) FROM generate_series(1, 50000) i"
	var text string
	for _, err := range []error{f.outside().Get(&text, query), f.GetContext(t.Context(), &text, query), f.Get(&text, query)} {
		require.Equal(t, "22012", dberrors.Code(err))
	}
}

func TestTransactionPoolingDecodesWhateverTheServerPrints(t *testing.T) {
	t.Parallel()
	const query = `SELECT '2024-02-03'::date, '2024-02-03 04:05:06'::timestamp, '2024-02-03 04:05:06+08'::timestamptz,
		'\x005c41ff'::bytea, 0.1::float8 + 0.2::float8, '2024-02-03'::date::text, * FROM users WHERE id = $1`
	for _, setting := range []string{"DateStyle=German", "bytea_output=escape", "extra_float_digits=0"} {
		f := open(t, testdb.Postgres, pool.Config{URL: testdb.With(testdb.Postgres.URL(t), setting), TransactionPooling: true})
		for _, change := range []string{"ADD d date DEFAULT '2024-02-03'", "ALTER d TYPE text", "DROP d"} {
			plain := f.outside()
			plain.MustExec("ALTER TABLE users " + change)
			want, err := plain.QueryRowx(query, 1).SliceScan()
			require.NoError(t, err)
			got, err := f.QueryRowx(query, 1).SliceScan()
			require.NoError(t, err)
			require.Equal(t, want, got, setting)
		}
	}
}

type bomb struct{}

func (bomb) Value() (driver.Value, error) { panic("boom") }

func TestPromise14APanicUnderDatabaseSQLFreesEverything(t *testing.T) {
	testdb.Each(t, func(t *testing.T, b testdb.Backend) {
		f := open(t, b, pool.Config{Size: 1}, lease.WithSetup(func(ctx context.Context) (string, error) {
			if ctx.Value(tenantKey{}) != nil {
				panic("boom")
			}
			return "", nil
		}, nil))
		const echo = "SELECT CAST($1 AS TEXT)"
		uses := map[string]func(context.Context, *sqlx.Tx) error{
			"setup":  func(ctx context.Context, tx *sqlx.Tx) error { return tx.GetContext(as(ctx, "x"), new(int), count) },
			"Valuer": func(ctx context.Context, tx *sqlx.Tx) error { return tx.GetContext(ctx, new(string), echo, bomb{}) },
			"Stmt": func(ctx context.Context, tx *sqlx.Tx) error {
				stmt, err := tx.Prepare(echo)
				require.NoError(t, err)
				_, err = stmt.ExecContext(ctx, bomb{})
				return err
			},
		}
		if b == testdb.SQLite {
			uses["function"] = func(_ context.Context, tx *sqlx.Tx) error { return tx.Get(new(int), "SELECT explode()") }
			uses["later row"] = func(_ context.Context, tx *sqlx.Tx) error {
				return tx.Select(new([]int), "SELECT CASE id WHEN 3 THEN explode() ELSE 1 END FROM users NOT INDEXED")
			}
		}
		for name, use := range uses {
			f.request(func(ctx context.Context) {
				tx := f.MustBeginTx(ctx, nil)
				defer func() { _ = tx.Rollback() }()
				require.ErrorContains(t, use(ctx, tx), "panicked: boom", name)
			})
			f.exec(t.Context(), addUser, name)
		}
		conn, err := f.Conn(t.Context())
		require.NoError(t, err)
		_, err = conn.BeginTx(as(t.Context(), "x"), nil)
		require.ErrorContains(t, err, "boom")
		require.NoError(t, conn.Close())
		require.Contains(t, f.log.String(), "meaning_test.go", "the stack is logged")
	})
}

func TestPromise15OnlyAWriteToTheMainFileTakesItsLock(t *testing.T) {
	t.Parallel()
	f := open(t, testdb.SQLite, pool.Config{
		URL: testdb.SQLite.URL(t) + "?_auto_vacuum=incremental&_pragma=application_id(7)", BusyTimeout: 50 * time.Millisecond,
		OnConnect: []string{"PRAGMA cache_size = 99; PRAGMA user_version = 3"},
	})
	writer := f.MustBegin()
	defer func() { _ = writer.Rollback() }()
	f.run(func(ctx context.Context) {
		require.Equal(t, "2 7 3 99", f.text(ctx, "SELECT printf('%d %d %d %d', auto_vacuum, application_id, user_version, cache_size) "+
			"FROM pragma_auto_vacuum, pragma_application_id, pragma_user_version, pragma_cache_size"))
		for _, query := range []string{
			"CREATE TEMP TABLE x (a); INSERT INTO x VALUES (0)", "INSERT INTO x SELECT id FROM users", "UPDATE x SET a = 1; DELETE FROM x",
			"CREATE INDEX i ON x (a)", "ALTER TABLE x ADD b", "ANALYZE temp", "PRAGMA temp.user_version = 1",
			"ATTACH ':memory:' AS side; CREATE TABLE side.y (a)", "INSERT INTO y VALUES (1)", "VACUUM side", "DROP TABLE y",
			"VACUUM INTO '" + filepath.Join(t.TempDir(), "copy.db") + "'", "PRAGMA wal_checkpoint(PASSIVE)",
			"CREATE TABLE IF NOT EXISTS users (id); DROP TABLE IF EXISTS nowhere", "SELECT 1 AS id, merge FROM (SELECT 1 merge)",
			"INSERT INTO x (a) VALUES (1)", "CREATE TEMP TRIGGER t AFTER INSERT ON x BEGIN DELETE FROM users; END",
		} {
			require.NoError(t, f.try(ctx, query), query)
		}
		for range 2 {
			require.ErrorIs(t, f.try(ctx, "INSERT INTO x (a) VALUES (1)"), dberrors.ErrBusy, "the trigger writes to the main file")
		}
	})
}

func TestFiguresAreTrue(t *testing.T) {
	require.Empty(t, lease.Event{}.SQL())
	testdb.Each(t, func(t *testing.T, b testdb.Backend) {
		t.Run("a wait that times out is counted", func(t *testing.T) {
			f := open(t, b, pool.Config{Size: 1, Timeout: 20 * time.Millisecond})
			_, held := f.acquire("hog")
			defer held.Release()
			require.ErrorIs(t, f.Ping(), dberrors.ErrConnectionTimeout)
			require.EqualValues(t, 1, f.Stats().WaitCount)
		})
		t.Run("connecting is waiting", func(t *testing.T) {
			slow := b.Pick("WITH RECURSIVE s(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM s WHERE i < 1000) SELECT max(i) FROM s", "SELECT pg_sleep(0.001)")
			f := open(t, b, pool.Config{Shards: 1, OnConnect: []string{slow}})
			_, held := f.acquire("first")
			defer held.Release()
			f.run(func(ctx context.Context) {
				f.text(ctx, count)
				require.Greater(t, f.Totals(ctx).Wait, 10*time.Microsecond)
			})
		})
		t.Run("a stream is reported once, with its failure", func(t *testing.T) {
			var outcomes []error
			f := open(t, b, pool.Config{}, lease.WithObserver(func(_ context.Context, e lease.Event) {
				if e.Kind == lease.EventStatement && e.Label == "test" {
					outcomes = append(outcomes, e.Err)
				}
			}))
			f.run(func(ctx context.Context) {
				rows := f.query(ctx, "SELECT i, pad || "+f.Pick("abs(-9223372036854766808 - i)", "1 / (9000 - i)")+" FROM ("+f.series(9000, 100)+") s")
				drain(t, rows, 0)
				require.Error(t, rows.Err())
				require.Equal(t, []error{rows.Err()}, outcomes)
			})
		})
	})
}

func TestPromise12CastsThatNoTextShows(t *testing.T) {
	t.Parallel()
	f := open(t, testdb.Postgres, pool.Config{})
	f.MustExec(`CREATE TABLE due AS SELECT 'now' AS word, now() AS at, 1 AS days; CREATE VIEW dates AS SELECT word::timestamp FROM due;
		CREATE TYPE mood AS ENUM ('ok'); CREATE TABLE moods AS SELECT 'ok'::mood AS m;
		CREATE FUNCTION roll(mood) RETURNS float8 LANGUAGE sql AS 'SELECT random()'; CREATE CAST (mood AS float8) WITH FUNCTION roll AS IMPLICIT`)
	f.request(func(ctx context.Context) {
		for query, want := range map[string]bool{
			"SELECT word::timestamptz FROM due": false, "SELECT CAST(trim(d.word) AS time) FROM due d": false, "SELECT date(word) FROM due": false,
			"SELECT word::text::date FROM due": false, "SELECT w::date FROM (SELECT word w FROM due) s": false, "TABLE dates": false,
			"SELECT sqrt(m) FROM moods":                false,
			"SELECT at::date FROM due WHERE word > ''": true, "SELECT date(d.at + days * interval '1 day') FROM due d": true,
			"SELECT (at AT TIME ZONE 'UTC')::date FROM due": true, "SELECT '2024-01-01'::date FROM due": true,
		} {
			require.Equal(t, want, f.cached(ctx, query), query)
		}
	})
}

func TestPromise12APathThatAFunctionSetsIsNoticed(t *testing.T) {
	t.Parallel()
	f := open(t, testdb.Postgres, pool.Config{Size: 2})
	f.MustExec(`CREATE SCHEMA s; CREATE TABLE public.t AS SELECT 0.5 AS v; CREATE VIEW s.t AS SELECT random() AS v;
		CREATE FUNCTION enter() RETURNS int LANGUAGE plpgsql AS $$ BEGIN EXECUTE 'SET search_path = s'; RETURN 1; END $$`)
	for range 2 {
		f.request(func(ctx context.Context) {
			require.True(t, f.cached(ctx, "SELECT v FROM t"))
			f.text(ctx, "SELECT public.enter()")
			require.False(t, f.cached(ctx, "SELECT v FROM t"))
		})
	}
}
