package conformance

import (
	"context"
	"database/sql"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	dberrors "github.com/dblease/dblease/errors"
	"github.com/dblease/dblease/internal/testdb"
	"github.com/dblease/dblease/lease"
	"github.com/dblease/dblease/pool"
)

func TestPromise01OneLazyCheckoutARequest(t *testing.T) {
	testdb.Each(t, func(t *testing.T, b testdb.Backend) {
		f := open(t, b, pool.Config{})
		before := f.LeaseStats().Checkouts
		f.request(func(context.Context) {})
		require.Equal(t, before, f.LeaseStats().Checkouts)

		f.request(func(ctx context.Context) {
			require.Zero(t, f.inUse())
			f.text(ctx, nameOf, 1)
			f.exec(ctx, addUser, "di")
			f.tx(ctx, func(ctx context.Context) { f.text(ctx, count) })
			require.NoError(t, f.QueryRowContext(ctx, nameOf, 2).Scan(new(string)))
			require.Equal(t, 1, f.inUse())
		})
		require.Equal(t, before+1, f.LeaseStats().Checkouts)
		require.Zero(t, f.inUse())

		require.PanicsWithValue(t, "boom", func() {
			f.request(func(ctx context.Context) { f.text(ctx, count); panic("boom") })
		})
		require.Zero(t, f.inUse())
	})
}

func TestPromise05NestedLeasesShare(t *testing.T) {
	testdb.Each(t, func(t *testing.T, b testdb.Backend) {
		f, other := open(t, b, pool.Config{Size: 1}), open(t, b, pool.Config{Size: 1})
		var kept context.Context
		var held *lease.Lease
		f.request(func(ctx context.Context) {
			f.exec(ctx, f.setState())
			require.NoError(t, f.Run(ctx, "inner", func(ctx context.Context) error {
				return other.Run(ctx, "other", func(ctx context.Context) error {
					other.exec(ctx, rename, "elsewhere", 1)
					require.Equal(t, "1234", f.text(ctx, f.getState()))
					require.Equal(t, "ann", f.text(ctx, nameOf, 1))
					require.Equal(t, 1, other.inUse())
					return nil
				})
			}))
			require.Equal(t, []int{1, 0}, []int{f.inUse(), other.inUse()})
			var err error
			kept, held, err = f.Acquire(ctx, "outlives")
			require.NoError(t, err)
		})
		require.Equal(t, "1234", f.text(kept, f.getState()))
		held.Release()
		held.Release()
		require.Zero(t, f.inUse())
	})
}

func TestPromise05InTxKeepsTheLeaseAlive(t *testing.T) {
	testdb.Each(t, func(t *testing.T, b testdb.Backend) {
		f := open(t, b, pool.Config{Size: 1})
		begun, returned, done := make(chan struct{}), make(chan struct{}), make(chan error)
		f.request(func(ctx context.Context) {
			go func() {
				done <- f.InTx(ctx, nil, func(ctx context.Context) error {
					close(begun)
					<-returned
					return f.try(ctx, addUser, "di")
				})
			}()
			<-begun
		})
		close(returned)
		require.NoError(t, <-done)
		require.Contains(t, f.names(), "di")
	})
}

func TestPromise06EndClosesWhatWasLeftOpen(t *testing.T) {
	testdb.Each(t, func(t *testing.T, b testdb.Backend) {
		f := open(t, b, pool.Config{Size: 2})
		var small, spare *sql.Rows
		var tx *sql.Tx
		var ended context.Context
		f.request(func(ctx context.Context) {
			ended, small = ctx, f.query(ctx, count)
			var err error
			tx, err = f.BeginTx(ctx, nil)
			require.NoError(t, err)
			_, err = tx.Exec(addUser, "lost")
			require.NoError(t, err)
			spare = f.query(ctx, f.overlong())
			require.Equal(t, 2, f.inUse())
		})
		require.Zero(t, f.inUse())
		require.Equal(t, 1, strings.Count(f.log.String(), "level=WARN"), f.log)
		for _, rows := range []*sql.Rows{small, spare} {
			require.False(t, rows.Next())
			require.ErrorIs(t, rows.Err(), dberrors.ErrLeaseEnded)
		}
		_, err := tx.Exec(addUser, "late")
		require.ErrorIs(t, err, dberrors.ErrLeaseEnded)
		require.ErrorIs(t, tx.Commit(), dberrors.ErrLeaseEnded)
		require.Equal(t, "3", f.text(ended, count), "an ended lease's context acts as if it had none")

		f.request(func(ctx context.Context) { ended = ctx; f.exec(ctx, f.setState()) })
		require.ErrorIs(t, f.try(ended, count), dberrors.ErrLeaseEnded)
		f.exec(lease.Detach(ended), count)
	})
}

func TestPromise06HandlerDoesNotWaitForARunningStatement(t *testing.T) {
	testdb.Each(t, func(t *testing.T, b testdb.Backend) {
		f := open(t, b, pool.Config{Size: 1})
		blocker := f.outside().MustBegin()
		blocker.MustExec(rename, "held", 1)
		done := make(chan error)
		f.request(func(ctx context.Context) {
			go func() { done <- f.QueryRowContext(ctx, rename+" RETURNING id", "late", 1).Scan(new(int)) }()
			f.awaitInUse(1)
		})
		require.Equal(t, 1, f.inUse())
		require.NoError(t, blocker.Rollback())
		require.NoError(t, <-done)
		require.Contains(t, f.names(), "late")
	})
}

func TestWorkOutlivesItsRequest(t *testing.T) {
	testdb.Each(t, func(t *testing.T, b testdb.Backend) {
		f := open(t, b, pool.Config{Size: 1})
		var work sync.WaitGroup
		for i := range 100 {
			f.request(func(ctx context.Context) {
				f.text(ctx, count)
				later := []context.Context{lease.Detach(ctx), context.WithoutCancel(ctx)}[i%2]
				work.Go(func() { assert.NoError(t, f.try(later, addUser, testdb.Name())) })
			})
		}
		work.Wait()
		require.Len(t, f.names(), 103)
	})
}

func TestPromise08YieldUnlessPinned(t *testing.T) {
	testdb.Each(t, func(t *testing.T, b testdb.Backend) {
		f := open(t, b, pool.Config{Size: 1})
		f.request(func(ctx context.Context) {
			f.text(ctx, nameOf, 1)
			require.True(t, f.Yield(ctx))
			f.text(ctx, nameOf, 1)
			require.Zero(t, f.inUse(), "the cache goes on")

			f.tx(ctx, func(inner context.Context) { require.False(t, f.Yield(inner) || f.Yield(ctx)) })
			rows := f.query(ctx, f.overlong())
			require.False(t, f.Yield(ctx))
			require.NoError(t, rows.Close())
			for _, connect := range []func(context.Context) (*sql.Conn, error){f.Conn, f.SQL().Conn} {
				conn, err := connect(ctx)
				require.NoError(t, err)
				require.NoError(t, conn.QueryRowContext(context.Background(), count).Scan(new(int)))
				require.False(t, f.Yield(ctx))
				require.NoError(t, conn.Close())
			}
			_, held, err := f.Acquire(ctx, "pin")
			require.NoError(t, err)
			require.False(t, f.Yield(ctx))
			held.Release()
			require.True(t, f.Yield(ctx))
			f.exec(ctx, f.setState())
			require.False(t, f.Yield(ctx))
		})
	})
}

func TestPromise08LastWriteNeedsItsConnection(t *testing.T) {
	testdb.Each(t, func(t *testing.T, b testdb.Backend) {
		f := open(t, b, pool.Config{Size: 2})
		last := f.Pick("SELECT last_insert_rowid()", "SELECT lastval()")
		require.ErrorIs(t, f.try(t.Context(), last), dberrors.ErrNoLease)
		f.request(func(ctx context.Context) {
			require.ErrorIs(t, f.try(ctx, last), dberrors.ErrNoLease)
			f.exec(ctx, addUser, "di")
			require.Equal(t, "4", f.text(ctx, last))
			f.Yield(ctx)
			require.ErrorIs(t, f.try(ctx, last), dberrors.ErrNoLease)

			f.exec(ctx, addUser, "ed")
			rows := f.query(ctx, f.overlong())
			f.exec(ctx, addUser, "on a spare")
			require.NoError(t, rows.Close())
			require.ErrorIs(t, f.try(ctx, last), dberrors.ErrNoLease)
		})
	})
}

func TestPromise08NoLeaseReclaimsAtOnce(t *testing.T) {
	testdb.Each(t, func(t *testing.T, b testdb.Backend) {
		f := open(t, b, pool.Config{Size: 2})
		var handlers sync.WaitGroup
		for range 64 {
			handlers.Go(func() {
				f.request(func(ctx context.Context) {
					for id := range 3 {
						assert.NoError(t, f.GetContext(ctx, new(string), nameOf, id+1))
						assert.NoError(t, f.Get(new(string), nameOf, id+1))
					}
				})
			})
		}
		handlers.Wait()
		require.Zero(t, f.LeaseStats().Timeouts)
	})
}

// Ten handlers each read a row and then do slow work, which here ends only once all ten have read.
func TestPromise08IdleHoldersGiveWay(t *testing.T) {
	testdb.Each(t, func(t *testing.T, b testdb.Backend) {
		for _, way := range []string{"Yield", "Streaming", "ReclaimIdle"} {
			cfg, clients := pool.Config{Size: 2}, 10
			switch way {
			case "ReclaimIdle":
				cfg.ReclaimIdle = 2 * time.Millisecond
			case "Streaming":
				clients = 100
			}
			f := open(t, b, cfg)
			var read, handlers sync.WaitGroup
			read.Add(clients)
			finish := make(chan struct{})
			for range clients {
				handlers.Go(func() {
					f.request(func(ctx context.Context) {
						if way == "Streaming" {
							ctx = lease.Streaming(ctx)
						}
						assert.NoError(t, f.QueryRowContext(ctx, count).Scan(new(int)), way)
						if way == "Yield" {
							f.Yield(ctx)
						}
						read.Done()
						<-finish
						assert.NoError(t, f.try(ctx, count), way)
					})
				})
			}
			read.Wait()
			if way != "ReclaimIdle" {
				require.Zero(t, f.inUse(), way)
			}
			f.request(func(ctx context.Context) { f.text(ctx, count) })
			close(finish)
			handlers.Wait()
		}
	})
}
