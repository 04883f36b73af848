package conformance

import (
	"context"
	"database/sql"
	"runtime"
	"strings"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/jmoiron/sqlx"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/dblease/dblease/internal/testdb"
	"github.com/dblease/dblease/lease"
	"github.com/dblease/dblease/pool"
)

// withLocalSetup gives every context a key, whose setup takes the snapshot of any transaction that it runs in.
func withLocalSetup() lease.Option {
	return lease.WithSetup(func(context.Context) (string, error) { return "key", nil },
		func(ctx context.Context, conn sqlx.ExecerContext, key string) error {
			_, err := conn.ExecContext(ctx, "SELECT set_config('app.key', $1, true)", key)
			return err
		})
}

func TestSQLiteReadsAheadOnlyWhereThatIsProvedQuick(t *testing.T) {
	t.Parallel()
	f := open(t, testdb.SQLite, pool.Config{})
	f.MustExec("CREATE TABLE pets (id INTEGER PRIMARY KEY, owner INT, name TEXT); INSERT INTO pets VALUES (1, 1, 'rex'), (2, 1, 'tom')")
	first := func(ctx context.Context, query string) (value string) {
		require.NoError(t, f.QueryRowContext(ctx, query).Scan(&value), query)
		return value
	}
	// In each of these the search for a second row never ends.
	const naturals = "WITH RECURSIVE c(x) AS (VALUES (1) UNION ALL SELECT x + 1 FROM c) "
	for _, query := range []string{
		naturals + "SELECT x FROM c WHERE x = 1",
		naturals + "SELECT x FROM c WHERE x = 1 LIMIT 2",
		naturals + "SELECT DISTINCT x > 0 FROM c",
		naturals + "SELECT 1 UNION ALL SELECT count(*) FROM c",
		naturals + "SELECT id FROM users WHERE id = 1 OR (SELECT count(*) FROM c WHERE x > id)",
		naturals + "SELECT CASE id WHEN 1 THEN 1 ELSE (SELECT max(x + id) FROM c) END FROM users NOT INDEXED",
	} {
		f.request(func(ctx context.Context) {
			assert.Equal(t, "1", first(ctx, query))
			assert.Equal(t, "1", f.text(ctx, query))
		})
	}
	for _, query := range []string{
		"SELECT name FROM users WHERE id = 2", "SELECT id FROM users WHERE name = 'cy'", count,
		"SELECT upper(name) FROM users WHERE name > 'a' LIMIT 1", "SELECT name FROM pets ORDER BY name DESC LIMIT 1 OFFSET 1",
		"SELECT lower(p.name) FROM pets p LEFT JOIN users u ON u.id = p.owner WHERE p.id = 1 AND u.name IS NOT 'x'",
		"SELECT EXISTS (SELECT 1 FROM pets WHERE name = 'tom')", "SELECT max(name) FROM pets",
	} {
		f.request(func(ctx context.Context) {
			assert.Equal(t, first(ctx, query), first(ctx, query))
			assert.Equal(t, 1, f.Totals(ctx).CacheHits, query)
		})
	}
}

func TestSettingsThatChangeTextDoNotChangeValuesBehindAPooler(t *testing.T) {
	t.Parallel()
	f := open(t, testdb.Postgres, pool.Config{TransactionPooling: true}, withSettings())
	check := func(ctx context.Context) {
		var at time.Time
		var sum float64
		row := f.QueryRowContext(ctx, "SELECT '2026-03-01 09:00Z'::timestamptz, 0.1::float8 + $1", 0.2)
		require.NoError(t, row.Scan(&at, &sum))
		require.Equal(t, time.Date(2026, 3, 1, 9, 0, 0, 0, time.UTC), at.UTC())
		require.Equal(t, 0.30000000000000004, sum)
	}
	for name, value := range map[string]string{"DateStyle": "German", "extra_float_digits": "0"} {
		check(with(t.Context(), name, value))
		f.tx(t.Context(), func(ctx context.Context) {
			f.exec(ctx, "SET LOCAL "+name+" = "+value)
			check(ctx)
		})
	}
}

// It measures the whole heap, so it must not run beside other tests.
func TestNothingLargeOutlivesItsLease(t *testing.T) {
	const size = 16 << 20
	heap := func() int {
		runtime.GC()
		runtime.GC() // which empties each sync.Pool
		var stats runtime.MemStats
		runtime.ReadMemStats(&stats)
		return int(stats.HeapAlloc)
	}
	large := func() string { return strings.Repeat("x", size) }
	for _, b := range []testdb.Backend{testdb.SQLite, testdb.Postgres} {
		f := open(t, b, pool.Config{Size: 1})
		works := map[string]func(context.Context){
			"an argument": func(ctx context.Context) { f.text(ctx, "SELECT length($1)", large()) },
			"a result": func(ctx context.Context) {
				f.text(ctx, b.Pick("SELECT hex(zeroblob($1 / 2))", "SELECT repeat('x', $1)"), size)
			},
			"a text":           func(ctx context.Context) { f.text(ctx, "SELECT length('"+large()+"')") },
			"a part of a text": func(ctx context.Context) { f.text(ctx, ("SELECT 17" + large())[:len("SELECT 17")]) },
			"a script":         func(ctx context.Context) { f.exec(ctx, "SELECT 1; SELECT '"+large()+"'") },
		}
		if b == testdb.Postgres {
			works["a batch"] = func(ctx context.Context) {
				var batch pgx.Batch
				batch.Queue("SELECT $1::text", large())
				require.NoError(t, f.pgx().SendBatch(ctx, &batch).Close())
			}
		}
		for name, work := range works {
			before := heap()
			f.request(work)
			assert.Less(t, heap()-before, size/4, "%s on %v", name, b)
		}
	}
}

func TestAReadOnlyTransactionThatWritesAfterAllInvalidates(t *testing.T) {
	t.Parallel()
	f := open(t, testdb.Postgres, pool.Config{})
	f.request(func(ctx context.Context) {
		require.Equal(t, "3", f.text(ctx, count))
		require.NoError(t, f.InTx(t.Context(), &sql.TxOptions{ReadOnly: true}, func(ctx context.Context) error {
			f.exec(ctx, "SET TRANSACTION READ WRITE")
			return f.try(ctx, addUser, "dee")
		}))
		require.Equal(t, "4", f.text(ctx, count))
	})
}

func TestRetryTxOutlivesAConnectionThatOnlyItHadPutInDoubt(t *testing.T) {
	t.Parallel()
	f := open(t, testdb.Postgres, pool.Config{})
	f.MustExec("CREATE FUNCTION unread() RETURNS int LANGUAGE plpgsql AS 'BEGIN EXECUTE ''SELECT 1''; RETURN 1; END'")
	attempts := func(ctx context.Context) (n int) {
		_ = f.RetryTx(ctx, nil, func(ctx context.Context) error {
			n++
			f.text(ctx, "SELECT unread()")
			if n == 1 {
				f.outside().MustExec("SELECT pg_terminate_backend($1, 60000)", f.text(ctx, "SELECT pg_backend_pid()"))
			}
			return f.try(ctx, addUser, "dee")
		})
		return n
	}
	f.run(func(ctx context.Context) {
		f.text(ctx, "SELECT unread()")
		require.Equal(t, 1, attempts(ctx), "the lease may rely on what that call has set")
	})
	f.run(func(ctx context.Context) { require.Equal(t, 2, attempts(ctx)) })
	require.Contains(t, f.names(), "dee")
}

func TestListenInRawHearsOrIsRefused(t *testing.T) {
	t.Parallel()
	listen := func(f *fixture, ctx context.Context) error {
		return f.Raw(ctx, func(native any) error {
			conn := native.(*pgx.Conn)
			if _, err := conn.Exec(ctx, "/* news */ listen news"); err != nil {
				return err
			}
			f.outside().MustExec("NOTIFY news")
			bounded, cancel := context.WithTimeout(ctx, 10*time.Second)
			defer cancel()
			_, err := conn.WaitForNotification(bounded)
			return err
		})
	}
	direct := open(t, testdb.Postgres, pool.Config{}, withSettings())
	require.NoError(t, listen(direct, t.Context()))
	require.ErrorContains(t, listen(direct, with(t.Context(), "app.tenant", "a")), "would hear nothing")
	require.ErrorContains(t, listen(open(t, testdb.Postgres, pool.Config{TransactionPooling: true}), t.Context()), "would hear nothing")
}

func TestACancelInRawStopsItsStatementAndKeepsTheLease(t *testing.T) {
	t.Parallel()
	f := open(t, testdb.Postgres, pool.Config{})
	f.run(func(ctx context.Context) {
		backend := f.text(ctx, "SELECT pg_backend_pid()")
		require.ErrorIs(t, f.Raw(ctx, func(native any) error {
			return native.(*pgx.Conn).PgConn().Exec(shortly(t, ctx), f.endless()).Close()
		}), context.DeadlineExceeded)
		require.Equal(t, backend, f.text(ctx, "SELECT pg_backend_pid()"))
	})
}

func TestANamePreparedInRawEndsWithItsLease(t *testing.T) {
	t.Parallel()
	for _, pooled := range []bool{false, true} {
		f := open(t, testdb.Postgres, pool.Config{Size: 1, TransactionPooling: pooled})
		for _, value := range []string{"1", "2"} {
			f.run(func(ctx context.Context) {
				require.Error(t, f.GetContext(ctx, new(int), "mine"))
				require.NoError(t, f.Raw(ctx, func(native any) error {
					_, err := native.(*pgx.Conn).Prepare(ctx, "mine", "SELECT "+value)
					return err
				}))
				require.Equal(t, value, f.text(ctx, "mine"))
			})
		}
	}
}

func TestALifetimeFromConfigureIsKept(t *testing.T) {
	t.Parallel()
	f := configured(t, testdb.Postgres.URL(t), func(c *pgxpool.Config) { c.MaxConnLifetime = 50 * time.Millisecond })
	first := f.text(t.Context(), "SELECT pg_backend_pid()")
	testdb.Until(t, "it has another connection", func() bool { return f.text(t.Context(), "SELECT pg_backend_pid()") != first })
}
