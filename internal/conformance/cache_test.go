package conformance

import (
	"context"
	"database/sql"
	"database/sql/driver"
	"errors"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"modernc.org/sqlite"
	"modernc.org/sqlite/vtab"

	"github.com/dblease/dblease/internal/testdb"
	"github.com/dblease/dblease/lease"
	"github.com/dblease/dblease/pool"
	"github.com/dblease/dblease/reqcache"
)

func registerFunctions() {
	same := func(_ *sqlite.FunctionContext, args []driver.Value) (driver.Value, error) { return args[0], nil }
	sqlite.MustRegisterDeterministicScalarFunction("pure", 1, same)
	sqlite.MustRegisterScalarFunction("murky", 1, same)
	sqlite.MustRegisterScalarFunction("explode", 0, func(*sqlite.FunctionContext, []driver.Value) (driver.Value, error) {
		panic("boom")
	})
	if err := vtab.RegisterModule(nil, "ticker", &ticker{}); err != nil {
		panic(err)
	}
}

func TestPromise10RepeatedReadsComeFromTheCache(t *testing.T) {
	testdb.Each(t, func(t *testing.T, b testdb.Backend) {
		f := open(t, b, pool.Config{})
		hit := func(want bool) func(context.Context) error {
			return func(ctx context.Context) error {
				require.Equal(t, want, f.cached(ctx, nameOf, 1))
				return nil
			}
		}
		f.request(func(ctx context.Context) {
			sent := f.LeaseStats().Statements
			require.True(t, f.cached(ctx, nameOf, 1))
			require.NoError(t, f.QueryRowContext(ctx, nameOf, int64(1)).Scan(new(string)))
			require.Equal(t, sent+1, f.LeaseStats().Statements)
			require.Equal(t, "bob", f.text(ctx, nameOf, 2))

			require.False(t, f.cached(lease.Uncached(ctx), nameOf, 1) || f.cached(lease.Streaming(ctx), nameOf, 1))
			require.NoError(t, f.Run(ctx, "nested", hit(false)))
			require.NoError(t, f.InTx(lease.Cached(ctx), nil, hit(false)))
		})
		require.NoError(t, f.Run(lease.Cached(t.Context()), "job", hit(true)))
		ctx, held := f.acquire("job")
		defer held.Release()
		require.False(t, f.cached(ctx, nameOf, 1) || f.cached(lease.Cached(t.Context()), nameOf, 1))
		require.True(t, f.cached(lease.Cached(ctx), nameOf, 1))
	})
}

func TestPromise10AWriteDuringTheWaitForAConnectionCostsNoHit(t *testing.T) {
	testdb.Each(t, func(t *testing.T, b testdb.Backend) {
		f := open(t, b, pool.Config{Size: 1})
		writing, held := f.acquire("writer")
		defer held.Release()
		var names [2]string
		done := make(chan error, 1)
		go func() {
			done <- f.Run(lease.Cached(t.Context()), "reader", func(ctx context.Context) error {
				return errors.Join(f.GetContext(ctx, &names[0], nameOf, 1), f.GetContext(ctx, &names[1], nameOf, 1))
			})
		}()
		f.awaitWaiting(1)
		f.exec(writing, "UPDATE users SET name = 'new' WHERE id = 1")
		held.Release()
		require.NoError(t, <-done)
		require.Equal(t, [2]string{"new", "new"}, names)
		require.EqualValues(t, 1, f.LeaseStats().CacheHits)
	})
}

func TestPromise11EveryWayOfWritingIsSeen(t *testing.T) {
	testdb.Each(t, func(t *testing.T, b testdb.Backend) {
		f := open(t, b, pool.Config{})
		const returning = rename + " RETURNING name"
		stmt, err := f.Preparex(returning)
		require.NoError(t, err)
		defer stmt.Close()
		for way, write := range map[string]func(ctx context.Context, name string){
			"Exec":     func(ctx context.Context, name string) { f.exec(lease.Uncached(ctx), rename, name, 1) },
			"Get":      func(ctx context.Context, name string) { f.text(ctx, returning, name, 1) },
			"QueryRow": func(ctx context.Context, name string) { _ = f.QueryRowContext(ctx, returning, name, 1).Scan(&name) },
			"Stmt":     func(ctx context.Context, name string) { _ = stmt.GetContext(ctx, &name, name, 1) },
			"no lease": func(_ context.Context, name string) { _, _ = f.SQL().Exec(rename, name, 1) },
			"CTE":      func(ctx context.Context, name string) { f.text(ctx, "WITH x AS (SELECT 1) "+returning, name, 1) },
			"another request": func(_ context.Context, name string) {
				f.request(func(ctx context.Context) { f.exec(ctx, rename, name, 1) })
			},
			"commit": func(outer context.Context, name string) {
				f.tx(lease.Detach(outer), func(ctx context.Context) { f.exec(ctx, rename, name, 1); f.text(outer, nameOf, 1) })
			},
			"raw commit": func(outer context.Context, name string) {
				f.run(func(ctx context.Context) {
					f.exec(ctx, "BEGIN")
					f.exec(ctx, rename, name, 1)
					f.text(outer, nameOf, 1)
					f.exec(ctx, "COMMIT")
				})
			},
		} {
			f.subtest(way, func(t *testing.T, ctx context.Context) {
				require.True(t, f.cached(ctx, nameOf, 1))
				write(ctx, way)
				require.Equal(t, way, f.text(ctx, nameOf, 1))
			})
		}
	})
}

func TestPromise11OwnWritesOnly(t *testing.T) {
	testdb.Each(t, func(t *testing.T, b testdb.Backend) {
		f := open(t, b, pool.Config{}, lease.WithCache(reqcache.Config{OwnWritesOnly: true, MaxAge: -1}))
		clearers := []string{"INSERT INTO users (name) VALUES ('bob')", "DELETE FROM nowhere", f.setState(), "BEGIN; COMMIT"}
		if b == testdb.Postgres {
			clearers = append(clearers, count+" WHERE id IN (SELECT id FROM users FOR UPDATE)", "SELECT pg_advisory_xact_lock(1)")
		}
		for _, clearer := range clearers {
			f.request(func(ctx context.Context) {
				old := f.text(ctx, nameOf, 1)
				f.run(func(ctx context.Context) { f.exec(ctx, rename, clearer, 1) })
				require.Equal(t, old, f.text(ctx, nameOf, 1))
				_ = f.try(ctx, clearer)
				require.Equal(t, clearer, f.text(ctx, nameOf, 1))
			})
		}
	})
}

func TestPromise11OtherProcessesAreSeenWithinMaxAge(t *testing.T) {
	testdb.Each(t, func(t *testing.T, b testdb.Backend) {
		const maxAge = 50 * time.Millisecond
		f := open(t, b, pool.Config{}, lease.WithCache(reqcache.Config{MaxAge: maxAge}))
		f.request(func(ctx context.Context) {
			f.text(ctx, count)
			f.outside().MustExec(addUser, "di")
			written := time.Now()
			testdb.Until(t, "the row shows", func() bool {
				overdue := time.Since(written) > maxAge
				seen := f.text(ctx, count) == "4"
				require.True(t, seen || !overdue)
				return seen
			})
		})
	})
}

func TestPromise12OnlyPlainReadsAreCached(t *testing.T) {
	testdb.Each(t, func(t *testing.T, b testdb.Backend) {
		f := open(t, b, pool.Config{})
		plain := []string{
			"select /* update */ 'delete; random()' AS \"insert\" -- returning", "SELECT pure(1)", "VALUES (1)",
			"WITH n(i) AS (SELECT max(id) FROM users) SELECT lower('A') || coalesce(i, 0) FROM n;",
		}
		volatile := []string{"SELECT RANDOM()", "SELECT current_timestamp", f.Pick(f.getState(), "SELECT current_setting('work_mem')")}
		if b == testdb.SQLite {
			f.MustExec(`CREATE VIEW dice AS SELECT random(); CREATE VIRTUAL TABLE docs USING fts5(body);
				INSERT INTO docs VALUES ('hello')`)
			plain = append(plain, "SELECT bm25(docs) FROM docs WHERE docs MATCH 'hello'", "SELECT value FROM json_each('[1]')")
			volatile = append(volatile, "SELECT * FROM dice", "SELECT date('now')", "SELECT 1; SELECT 2",
				"SELECT * FROM pragma_data_version")
		} else {
			f.MustExec(`CREATE FUNCTION pure(i int) RETURNS int IMMUTABLE RETURN i;
				CREATE FUNCTION murky(i int) RETURNS int LANGUAGE plpgsql AS $$ BEGIN EXECUTE 'SELECT 1'; RETURN i; END $$`)
			plain = append(plain, "SELECT $x$ ; nextval('s') $x$", `SELECT E'\' now() '`, "SELECT to_char(1, '9')")
			volatile = append(volatile, "SELECT pg_catalog.now()", `SELECT "now"()`, "SELECT 'today'::date",
				"SELECT pg_backend_pid()", "SELECT count(*) FROM pg_stat_activity")
		}
		f.request(func(ctx context.Context) {
			for _, query := range plain {
				require.True(t, f.cached(ctx, query), query)
			}
			misses := func() uint64 {
				before := f.LeaseStats().Statements
				f.text(ctx, plain[0])
				return f.LeaseStats().Statements - before
			}
			for _, query := range volatile {
				require.False(t, f.cached(ctx, query), query)
				require.Zero(t, misses(), query)
				require.True(t, f.Yield(ctx), query)
			}
			require.False(t, f.cached(ctx, "SELECT murky(1)"))
			require.EqualValues(t, 1, misses(), "doubt invalidates")
			require.False(t, f.Yield(ctx), "doubt pins")
			f.tx(ctx, func(context.Context) { f.text(ctx, "SELECT murky(1)") })

			rows := f.query(ctx, "SELECT murky(i), pad FROM ("+f.series(2_000_000_000, 10)+") s")
			require.True(t, rows.Next(), "doubt still streams")
		})
	})
}

func TestPromise12AVerdictFollowsTheSchema(t *testing.T) {
	testdb.Each(t, func(t *testing.T, b testdb.Backend) {
		f := open(t, b, pool.Config{Size: 1})
		query := f.Pick("SELECT * FROM v", "SELECT v()")
		f.request(func(ctx context.Context) {
			require.Error(t, f.GetContext(ctx, new(string), query))
			f.outside().MustExec(f.Pick("CREATE VIEW v AS SELECT 1", "CREATE FUNCTION v() RETURNS float IMMUTABLE RETURN 1"))
			require.True(t, f.cached(ctx, query), "the error was not cached")
			f.exec(ctx, f.Pick("DROP VIEW v; CREATE VIEW v AS SELECT random()",
				"CREATE OR REPLACE FUNCTION v() RETURNS float RETURN random()"))
			require.False(t, f.cached(ctx, query))
		})
	})
}

func TestPromise12PartialResultsAreNotCached(t *testing.T) {
	testdb.Each(t, func(t *testing.T, b testdb.Backend) {
		f := open(t, b, pool.Config{})
		failing := "SELECT " + f.Pick("abs(-9223372036854775805 - i)", "1 / (3 - i)") + " FROM (" + f.series(5, 1) + ") s"
		f.request(func(ctx context.Context) {
			for range 2 {
				var got []int
				require.Error(t, f.SelectContext(ctx, &got, failing))
				require.Len(t, got, 2)
				require.NoError(t, f.QueryRowContext(ctx, f.series(9000, 100)).Scan(new(int), new(string)))
			}
			require.Equal(t, 9000, drain(t, f.query(ctx, f.series(9000, 100)), 0))
		})
		require.Zero(t, f.LeaseStats().CacheHits)
	})
}

type boxed struct{ text string }

func (b *boxed) Value() (driver.Value, error) { return b.text, nil }

type scribbler struct{}

func (scribbler) Scan(src any) error {
	clear(src.([]byte))
	return nil
}

func TestPromise13CallersCannotChangeLaterAnswers(t *testing.T) {
	testdb.Each(t, func(t *testing.T, b testdb.Backend) {
		f := open(t, b, pool.Config{})
		echo, echoBytes := f.Pick("SELECT ?", "SELECT $1::text"), f.Pick("SELECT ?", "SELECT $1::bytea")
		f.request(func(ctx context.Context) {
			bytes, text, valuer := []byte("a"), "a", &boxed{"a"}
			for _, want := range []string{"a", "b"} {
				bytes[0], text, valuer.text = want[0], want, want
				require.True(t, f.cached(ctx, echoBytes, bytes) && f.cached(ctx, echo, &text) && f.cached(ctx, echo, valuer))
				require.Equal(t, want+want+want, f.text(ctx, echoBytes, bytes)+f.text(ctx, echo, &text)+f.text(ctx, echo, valuer))
			}
			for range 3 {
				var got []byte
				require.NoError(t, f.GetContext(ctx, &scribbler{}, echoBytes, []byte("kept")))
				require.NoError(t, f.GetContext(ctx, &got, echoBytes, []byte("kept")))
				require.Equal(t, "kept", string(got))
				clear(got)
				rows, err := f.QueryContext(ctx, echoBytes, []byte("kept"))
				require.NoError(t, err)
				columns, _ := rows.Columns()
				require.NotEmpty(t, columns[0])
				clear(columns)
				var raw sql.RawBytes
				require.True(t, rows.Next())
				require.NoError(t, rows.Scan(&raw))
				clear(raw)
				require.NoError(t, rows.Close())
			}
			pair := "SELECT CAST($1 AS TEXT) || '-' || CAST($2 AS TEXT)"
			require.Equal(t, "ab-c a-bc", f.text(ctx, pair, "ab", "c")+" "+f.text(ctx, pair, "a", "bc"))

			hits := f.LeaseStats().CacheHits
			for _, one := range []any{1, "1", 1.0, []byte("1"), nil} {
				f.text(ctx, f.Pick("SELECT typeof(?)", "SELECT $1::jsonb"), one)
			}
			f.request(func(other context.Context) { f.text(other, pair, "ab", "c") })
			require.Equal(t, hits, f.LeaseStats().CacheHits, "five keys, and none for another request")
		})
	})
}
