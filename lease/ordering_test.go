package lease_test

import (
	"context"
	"errors"
	"log/slog"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"

	dberrors "github.com/dblease/dblease/errors"
	"github.com/dblease/dblease/internal/fakepool"
	"github.com/dblease/dblease/internal/testdb"
	"github.com/dblease/dblease/lease"
	"github.com/dblease/dblease/pool"
)

// stage is a DB on a fake pool of one, in which the statement "block" runs until the test lets it go.
type stage struct {
	*lease.DB
	pool    *fakepool.Pool
	unblock chan struct{}
}

func onStage(t *testing.T, name string, cfg pool.Config, test func(*testing.T, *stage)) {
	t.Run(name, func(t *testing.T) {
		synctest.Test(t, func(t *testing.T) {
			cfg.Size = 1
			s := &stage{pool: fakepool.New(cfg), unblock: make(chan struct{})}
			s.pool.OnExec = func(_ context.Context, query string) error {
				if query == "block" {
					<-s.unblock
				}
				return nil
			}
			s.DB = lease.New(s.pool, lease.WithLogger(slog.New(slog.DiscardHandler)))
			test(t, s)
			synctest.Wait()
			require.Zero(t, s.LeaseStats().InUse+s.LeaseStats().Waiting)
			require.NoError(t, s.Close())
		})
	})
}

// start runs fn until it ends or blocks.
func start(fn func() error) <-chan error {
	outcome := make(chan error, 1)
	go func() { outcome <- fn() }()
	synctest.Wait()
	return outcome
}

func (s *stage) send(ctx context.Context, query string) <-chan error {
	return start(func() error { _, err := s.ExecContext(ctx, query); return err })
}

// lease starts a lease, which lasts until end is called.
func (s *stage) lease(parent context.Context) (ctx context.Context, end func()) {
	begun, ending := make(chan context.Context, 1), make(chan struct{})
	ended := start(func() error {
		return s.Run(parent, "test", func(ctx context.Context) error { begun <- ctx; <-ending; return nil })
	})
	return <-begun, func() { close(ending); <-ended }
}

func TestAGrantAgainstACancel(t *testing.T) {
	for _, order := range []string{"cancel first", "grant first", "both at once"} {
		onStage(t, order, pool.Config{}, func(t *testing.T, s *stage) {
			_, held, err := s.Acquire(t.Context(), "holder")
			require.NoError(t, err)
			impatient, cancel := context.WithCancel(t.Context())
			first, endFirst := s.lease(impatient)
			second, endSecond := s.lease(t.Context())
			racer, next := s.send(first, "read"), s.send(second, "read")
			switch order {
			case "cancel first":
				cancel()
				require.Equal(t, context.Canceled, <-racer)
				held.Release()
			case "grant first":
				held.Release()
				require.NoError(t, <-racer)
				cancel()
				require.Empty(t, next)
			default:
				s.pool.OnRelease = cancel
				held.Release()
				require.Contains(t, []error{nil, context.Canceled}, <-racer)
			}
			endFirst()
			require.NoError(t, <-next, "the slot reaches the next waiter")
			endSecond()
			cancel()
		})
	}
}

func TestASeizureAgainstItsHolderWaking(t *testing.T) {
	cfg := pool.Config{ReclaimIdle: time.Second}
	onStage(t, "the holder wakes first", cfg, func(t *testing.T, s *stage) {
		holder, end := s.lease(t.Context())
		other, endOther := s.lease(t.Context())
		require.NoError(t, <-s.send(holder, "read"))
		waiter := s.send(other, "read")
		<-time.After(cfg.ReclaimIdle - time.Millisecond)
		running := s.send(holder, "block")
		<-time.After(2 * cfg.ReclaimIdle)
		require.Empty(t, waiter, "a running statement keeps its connection")
		close(s.unblock)
		require.NoError(t, errors.Join(<-running, <-waiter))
		require.Equal(t, 1, s.Totals(holder).Checkouts)
		end()
		endOther()
	})
	onStage(t, "the holder wakes while its connection is leaving", cfg, func(t *testing.T, s *stage) {
		holder, end := s.lease(t.Context())
		other, endOther := s.lease(t.Context())
		require.NoError(t, <-s.send(holder, "read"))
		s.pool.OnRelease = func() { <-s.unblock }
		waiter := s.send(other, "read")
		<-time.After(2 * cfg.ReclaimIdle)
		woken := s.send(holder, "read")
		require.Empty(t, woken)
		close(s.unblock)
		require.NoError(t, <-waiter)
		endOther()
		require.NoError(t, <-woken)
		require.Equal(t, 2, s.Totals(holder).Checkouts)
		end()
	})
	onStage(t, "a call with no lease arrives during a statement", pool.Config{}, func(t *testing.T, s *stage) {
		holder, end := s.lease(t.Context())
		running, lone := s.send(holder, "block"), s.send(t.Context(), "read")
		require.Empty(t, lone)
		close(s.unblock)
		require.NoError(t, errors.Join(<-running, <-lone))
		end()
	})
	onStage(t, "a pinned connection stays", cfg, func(t *testing.T, s *stage) {
		holder, end := s.lease(t.Context())
		require.NoError(t, <-s.send(holder, "SET"))
		require.ErrorIs(t, <-s.send(t.Context(), "read"), dberrors.ErrConnectionTimeout)
		end()
	})
}

func TestTheEndOfALeaseAgainstARunningStatement(t *testing.T) {
	onStage(t, "the statement finishes first, and the end does not wait", pool.Config{}, func(t *testing.T, s *stage) {
		ctx, end := s.lease(t.Context())
		running, queued := s.send(ctx, "block"), s.send(ctx, "read")
		end()
		require.Equal(t, 1, s.LeaseStats().InUse)
		close(s.unblock)
		require.NoError(t, errors.Join(<-running, <-queued), "the queued statement runs with no lease")
	})
	t.Run("a spare's transaction does not wait for the main holder's statement", func(t *testing.T) {
		synctest.Test(t, func(t *testing.T) {
			p, unblock := fakepool.New(pool.Config{}), make(chan struct{})
			p.OnExec = func(context.Context, string) error { <-unblock; return nil }
			s := &stage{DB: lease.New(p, lease.WithLogger(slog.New(slog.DiscardHandler)))}
			ctx, end := s.lease(t.Context())
			first, second := s.MustBeginTx(ctx, nil), s.MustBeginTx(ctx, nil)
			running := start(func() error { _, err := first.Exec("block"); return err })
			end()
			require.ErrorIs(t, second.Commit(), dberrors.ErrLeaseEnded)
			close(unblock)
			require.NoError(t, errors.Join(<-running, s.Close()))
		})
	})
	onStage(t, "a queued statement does not go on without the lease's state", pool.Config{}, func(t *testing.T, s *stage) {
		ctx, end := s.lease(t.Context())
		require.NoError(t, <-s.send(ctx, "SET"))
		running, queued := s.send(ctx, "block"), s.send(ctx, "read")
		end()
		close(s.unblock)
		require.NoError(t, <-running)
		require.ErrorIs(t, <-queued, dberrors.ErrLeaseEnded)
	})
}

func TestShutdownAgainstAWaiter(t *testing.T) {
	onStage(t, "the waiter is refused, and the holder finishes", pool.Config{}, func(t *testing.T, s *stage) {
		running, waiter := s.send(t.Context(), "block"), s.send(t.Context(), "read")
		shutdown := start(func() error { return s.Shutdown(t.Context()) })
		require.ErrorIs(t, <-waiter, dberrors.ErrClosed)
		require.Empty(t, shutdown)
		close(s.unblock)
		require.NoError(t, errors.Join(<-running, <-shutdown))
	})
	onStage(t, "it begins while a connection is coming back", pool.Config{}, func(t *testing.T, s *stage) {
		_, held, err := s.Acquire(t.Context(), "holder")
		require.NoError(t, err)
		s.pool.OnRelease = func() { <-s.unblock }
		waiter := s.send(t.Context(), "read")
		start(func() error { held.Release(); return nil })
		shutdown := start(func() error { return s.Shutdown(t.Context()) })
		close(s.unblock)
		require.ErrorIs(t, <-waiter, dberrors.ErrClosed)
		require.NoError(t, <-shutdown)
	})
}

func TestLongHoldWarnsOnTime(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var log testdb.Log
		db := lease.New(fakepool.New(pool.Config{}), lease.WithLogger(log.Logger()), lease.WithWarnings(lease.Warnings{LongHold: time.Minute}))
		defer db.Close()
		for _, c := range []struct {
			hold  time.Duration
			warns bool
		}{{59 * time.Second, false}, {61 * time.Second, true}} {
			_, held, err := db.Acquire(t.Context(), "hog")
			require.NoError(t, err)
			<-time.After(c.hold)
			held.Release()
			require.Equal(t, c.warns, strings.Contains(log.String(), "hog"))
		}
	})
}
