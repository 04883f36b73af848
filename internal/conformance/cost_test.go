package conformance

import (
	"context"
	"fmt"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/jackc/pgx/v5"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/dblease/dblease/internal/testdb"
	"github.com/dblease/dblease/lease"
	"github.com/dblease/dblease/pool"
)

// meet returns a query that ends only once n of its kind have begun, each with another argument.
func (f *fixture) meet(n int) string {
	f.MustExec(fmt.Sprintf(`CREATE SEQUENCE arrived; CREATE FUNCTION meet(i int) RETURNS int LANGUAGE plpgsql AS $$ BEGIN
		PERFORM nextval('arrived'); WHILE (SELECT last_value FROM arrived) < %d LOOP PERFORM pg_sleep(0.001); END LOOP; RETURN i; END $$`, n))
	return "SELECT meet($1)"
}

func TestParallelStatementsRunAtOnce(t *testing.T) {
	t.Parallel()
	var applied atomic.Int64
	f := open(t, testdb.Postgres, pool.Config{}, withTenants(testdb.Postgres, &applied))
	query := f.meet(5) + " || current_setting('app.mark')"
	f.request(func(ctx context.Context) {
		var group sync.WaitGroup
		for i := range 5 {
			group.Go(func() {
				var got string
				assert.NoError(t, f.GetContext(lease.Parallel(as(ctx, "7")), &got, query, i))
				assert.Equal(t, fmt.Sprint(i, "7"), got)
			})
		}
		group.Wait()
		require.Equal(t, []int{5, 5, 1}, []int{f.Totals(ctx).Statements, f.Totals(ctx).Checkouts, f.inUse()})
	})
}

func TestParallelTakesItsTurnWhereItMust(t *testing.T) {
	testdb.Each(t, func(t *testing.T, b testdb.Backend) {
		for name, c := range map[string]struct {
			size         int
			before, then func(*fixture) string
			waits        bool
		}{
			"a free connection":     {2, (*fixture).getState, (*fixture).getState, false},
			"a pool of one":         {1, (*fixture).getState, (*fixture).getState, true},
			"the lease has state":   {2, (*fixture).setState, (*fixture).getState, true},
			"the statement sets it": {2, (*fixture).getState, (*fixture).setState, true},
		} {
			f := open(t, b, pool.Config{Size: c.size})
			f.subtest(name, func(t *testing.T, ctx context.Context) {
				f.exec(ctx, c.before(f))
				slow, cancel := context.WithCancel(ctx)
				done := make(chan error)
				go func() { done <- f.try(slow, f.endless()) }()
				testdb.Until(t, "it runs", func() bool { return f.Holders()[0].Idle == 0 })
				if c.waits {
					require.ErrorIs(t, f.try(lease.Parallel(shortly(t, ctx)), c.then(f)), context.DeadlineExceeded)
				} else {
					f.exec(lease.Parallel(ctx), c.then(f))
				}
				cancel()
				require.ErrorIs(t, <-done, context.Canceled)
				require.Zero(t, f.LeaseStats().Waits)
			})
		}
	})
}

func TestALargeSelectIsWholeInAnyCompany(t *testing.T) {
	testdb.Each(t, func(t *testing.T, b testdb.Backend) {
		f := open(t, b, pool.Config{Size: 1})
		query := "SELECT i, CASE WHEN i = 2900 THEN '2900' ELSE pad END AS pad FROM (" + f.series(3000, 8000) + ") s"
		f.tx(t.Context(), func(ctx context.Context) {
			var group sync.WaitGroup
			for range 2 {
				group.Go(func() {
					rows := []*struct {
						I   float32 // which only sqlx scans
						Pad string
					}{nil}
					assert.NoError(t, f.SelectContext(ctx, &rows, query))
					if assert.Len(t, rows, 3000) {
						assert.Equal(t, "2900 3000", fmt.Sprint(rows[2899].Pad, " ", rows[2999].I))
					}
				})
			}
			group.Wait()
		})
		var numbers []int
		failing := "SELECT i + 0 * " + f.Pick("abs(-9223372036854755808 - i)", "(1 / (20000 - i))") + " FROM (" + f.series(30_000, 1) + ") s"
		require.Error(t, f.SelectContext(t.Context(), &numbers, failing))
		require.Len(t, numbers, 19_999)
		require.Equal(t, 19_999, numbers[19_998])
	})
}

func TestPromise03ASlowExportStartsBeforeItsReadAheadIsFull(t *testing.T) {
	t.Parallel()
	f := open(t, testdb.Postgres, pool.Config{})
	f.run(func(ctx context.Context) {
		rows := f.query(ctx, "SELECT repeat('x', 1000) || pg_sleep(CASE WHEN i < 200 THEN 0.005 ELSE 600 END) FROM generate_series(1, 300) i")
		require.True(t, rows.Next())
		require.True(t, rows.Next())
		require.NoError(t, rows.Close())
	})
}

func TestOneLeasesHabitsCostOthersNoRoundTrip(t *testing.T) {
	t.Parallel()
	proxy := testdb.Through(t, testdb.Postgres.URL(t))
	f := open(t, testdb.Postgres, pool.Config{URL: proxy.URL, Size: 1})
	read := func() { require.Equal(t, "ann", f.text(t.Context(), nameOf, 1)) }
	raw := func(fn func(context.Context, *pgx.Conn) error) func(context.Context) {
		return func(ctx context.Context) {
			require.NoError(t, f.Raw(ctx, func(native any) error { return fn(ctx, native.(*pgx.Conn)) }))
		}
	}
	for name, habit := range map[string]func(context.Context){
		"Raw": raw(func(ctx context.Context, conn *pgx.Conn) error {
			return conn.QueryRow(ctx, nameOf, 2).Scan(new(string))
		}),
		"a temporary table": func(ctx context.Context) {
			f.exec(ctx, "CREATE TEMP TABLE users AS SELECT 'a' AS id, 'shadow' AS name")
			f.exec(ctx, "CREATE INDEX ON users (id)")
			require.Equal(t, "shadow", f.text(ctx, nameOf, "a"))
			f.exec(ctx, "DROP TABLE users")
			require.Equal(t, "ann", f.text(ctx, nameOf, 1))
		},
	} {
		read()
		f.run(habit)
		require.LessOrEqual(t, proxy.Trips(read), 1, name)
	}
	f.run(raw(func(ctx context.Context, conn *pgx.Conn) error { return conn.DeallocateAll(ctx) }))
	f.tx(t.Context(), func(ctx context.Context) { f.text(ctx, nameOf, 1) })
}
