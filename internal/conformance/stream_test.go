package conformance

import (
	"context"
	"database/sql"
	"testing"

	"github.com/jmoiron/sqlx"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sync/errgroup"

	dberrors "github.com/dblease/dblease/errors"
	"github.com/dblease/dblease/internal/testdb"
	"github.com/dblease/dblease/pool"
)

func TestPromise03GoroutinesTakeTurns(t *testing.T) {
	testdb.Each(t, func(t *testing.T, b testdb.Backend) {
		f := open(t, b, pool.Config{Size: 1})
		f.request(func(ctx context.Context) {
			f.tx(ctx, func(ctx context.Context) {
				var group errgroup.Group
				ids := make([]int, 50)
				for i := range ids {
					group.Go(func() error { return f.QueryRowContext(ctx, addUser+" RETURNING id", testdb.Name()).Scan(&ids[i]) })
				}
				require.NoError(t, group.Wait())
				distinct := map[int]bool{}
				for _, id := range ids {
					distinct[id] = true
				}
				require.Len(t, distinct, 50)
			})
			group, groupCtx := errgroup.WithContext(ctx)
			for range 8 {
				group.Go(func() error {
					var rows []struct {
						I   int
						Pad string
					}
					err := sqlx.SelectContext(groupCtx, f, &rows, f.series(5000, 100))
					for i, row := range rows {
						assert.Equal(t, i+1, row.I)
					}
					assert.Len(t, rows, 5000)
					return err
				})
			}
			require.NoError(t, group.Wait())
		})
		require.Len(t, f.names(), 53)
	})
}

func TestPromise03WaitingForATurnHonoursTheContext(t *testing.T) {
	testdb.Each(t, func(t *testing.T, b testdb.Backend) {
		f := open(t, b, pool.Config{Size: 1})
		f.request(func(ctx context.Context) {
			slow, cancel := context.WithCancel(ctx)
			done := make(chan error)
			go func() { done <- f.GetContext(slow, new(string), f.endless()) }()
			f.awaitInUse(1)
			require.ErrorIs(t, f.try(shortly(t, ctx), count), context.DeadlineExceeded)
			cancel()
			require.ErrorIs(t, <-done, context.Canceled)
			require.Equal(t, "3", f.text(ctx, count))
		})
	})
}

func TestPromise03QueryInsideARowLoop(t *testing.T) {
	testdb.Each(t, func(t *testing.T, b testdb.Backend) {
		f := open(t, b, pool.Config{Size: 1})
		loop := func(ctx context.Context, n int) {
			rows := f.query(ctx, f.series(n, 100))
			require.True(t, rows.Next())
			f.exec(ctx, addUser, testdb.Name())
			require.Equal(t, n, drain(t, rows, 1))
			require.NoError(t, rows.Err())
		}
		loop(t.Context(), 10)
		f.request(func(ctx context.Context) {
			loop(ctx, 10)
			loop(ctx, 20_000)
			f.tx(ctx, func(ctx context.Context) { loop(ctx, 20_000) })
			require.True(t, f.query(ctx, f.series(20_000, 100)).Next(), "never closed")
			f.text(ctx, count)
		})
		require.Zero(t, f.inUse())
	})
}

func TestPromise03AWriteIsDoneBeforeItsFirstRow(t *testing.T) {
	testdb.Each(t, func(t *testing.T, b testdb.Backend) {
		f := open(t, b, pool.Config{})
		f.exec(t.Context(), "CREATE TABLE big (i INT, pad TEXT, owner INT REFERENCES users DEFERRABLE INITIALLY DEFERRED)")
		f.request(func(ctx context.Context) {
			rows := f.query(ctx, "INSERT INTO big (i, pad) SELECT * FROM ("+f.series(5000, 100)+") s RETURNING i, pad")
			defer rows.Close()
			var n int
			require.NoError(t, f.outside().Get(&n, "SELECT count(*) FROM big"))
			require.Equal(t, 5000, n)
			require.Error(t, f.QueryRowContext(ctx, "INSERT INTO big (owner) VALUES (99) RETURNING owner").Err(),
				"the commit fails after the row is made")
		})
	})
}

func TestPromise04AnOverlongStreamLendsASpare(t *testing.T) {
	testdb.Each(t, func(t *testing.T, b testdb.Backend) {
		f := open(t, b, pool.Config{Size: 2})
		f.subtest("for a read", func(t *testing.T, ctx context.Context) {
			rows := f.query(ctx, f.overlong())
			require.True(t, f.cached(ctx, count))
			require.ErrorIs(t, f.try(ctx, f.setState()), dberrors.ErrLeaseOccupied)
			require.Equal(t, 3000, drain(t, rows, 0))
		})
		f.subtest("not in a transaction", func(t *testing.T, ctx context.Context) {
			var rows *sql.Rows
			f.tx(ctx, func(ctx context.Context) {
				rows = f.query(ctx, f.overlong())
				require.ErrorIs(t, f.try(ctx, count), dberrors.ErrLeaseOccupied)
				f.exec(context.Background(), count)
			})
			require.Less(t, drain(t, rows, 0), 3000)
			require.ErrorIs(t, rows.Err(), sql.ErrTxDone)
		})
		f.subtest("not with connection state", func(t *testing.T, ctx context.Context) {
			f.exec(ctx, f.setState())
			rows := f.query(ctx, f.overlong())
			require.ErrorIs(t, f.try(ctx, count), dberrors.ErrLeaseOccupied)
			require.NoError(t, rows.Close())
			require.Equal(t, "1234", f.text(ctx, f.getState()), "abandoning a stream keeps the connection")
		})
	})
}

func TestAnEndlessStreamCanBeAbandoned(t *testing.T) {
	testdb.Each(t, func(t *testing.T, b testdb.Backend) {
		f := open(t, b, pool.Config{Size: 1})
		endless := f.series(2_000_000_000, 10)
		f.request(func(ctx context.Context) {
			require.NoError(t, f.QueryRowContext(ctx, endless).Scan(new(int), new(string)))
			cancelled, cancel := context.WithCancel(ctx)
			rows := f.query(cancelled, endless)
			cancel()
			for rows.Next() {
			}
			require.ErrorIs(t, rows.Err(), context.Canceled)
			require.Equal(t, "3", f.text(ctx, count))
			f.query(ctx, endless)
		})
		require.Zero(t, f.inUse())
	})
}

func TestPromise03BufferingASlowStreamHonoursTheContext(t *testing.T) {
	t.Parallel()
	f := open(t, testdb.Postgres, pool.Config{})
	f.run(func(ctx context.Context) {
		// 26 rows fill the read-ahead. The next chunk would take 26 more, and one of those never comes.
		rows := f.query(ctx, `SELECT i, repeat('x', 10000) || pg_sleep(CASE WHEN i < 30 THEN 0 WHEN i < 50 THEN 0.2 ELSE 600 END)
			FROM generate_series(1, 60) i`)
		defer rows.Close()
		require.ErrorIs(t, f.try(shortly(t, ctx), count), context.DeadlineExceeded)
	})
}
