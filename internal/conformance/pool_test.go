package conformance

import (
	"context"
	"database/sql"
	"errors"
	"math/rand/v2"
	"sync"
	"testing"
	"time"

	"github.com/jackc/pgx/v5/pgconn"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"modernc.org/sqlite"

	"github.com/dblease/dblease"
	dberrors "github.com/dblease/dblease/errors"
	"github.com/dblease/dblease/internal/testdb"
	"github.com/dblease/dblease/pool"
)

func TestPromise14WaitersAreServedInOrder(t *testing.T) {
	testdb.Each(t, func(t *testing.T, b testdb.Backend) {
		f := open(t, b, pool.Config{Size: 2, Shards: 2})
		_, first := f.acquire("first")
		_, second := f.acquire("second")
		defer second.Release()
		_, _, err := f.Acquire(shortly(t, t.Context()), "impatient")
		require.Equal(t, context.DeadlineExceeded, err)

		served := make(chan int, 8)
		for i := range cap(served) {
			go func() {
				assert.NoError(t, f.Run(t.Context(), "waiter", func(ctx context.Context) error {
					defer func() { served <- i }()
					return f.try(ctx, count)
				}))
			}()
			f.awaitWaiting(i + 1)
		}
		first.Release()
		for i := range cap(served) {
			require.Equal(t, i, <-served)
		}
	})
}

func TestPromise14TimeoutIsADiagnosis(t *testing.T) {
	testdb.Each(t, func(t *testing.T, b testdb.Backend) {
		f := open(t, b, pool.Config{Size: 1, Timeout: 300 * time.Millisecond})
		f.request(func(ctx context.Context) {
			f.text(ctx, count)
			f.Yield(ctx)
			f.text(ctx, count+" WHERE name <> 'hunter2' AND id <> 4242 AND name <> $1 -- hunter2", "hunter2")
			err := f.Run(t.Context(), "late", func(ctx context.Context) error { return f.try(ctx, count) })
			timeout, ok := errors.AsType[*dberrors.ConnectionTimeout](err)
			require.True(t, ok && dberrors.Retryable(err), err)
			require.GreaterOrEqual(t, min(timeout.Waited, timeout.Holders[0].Idle), 300*time.Millisecond)
			for _, text := range []string{err.Error(), f.log.String()} {
				require.Regexp(t, `pool of 1 .*GET /test.*name <> \? AND id <> \? AND name <> \$1\).*idle.*Yield.*ReclaimIdle`, text)
				require.NotRegexp(t, "hunter2|4242", text)
			}
		})
		require.EqualValues(t, 1, f.LeaseStats().Timeouts)
	})
}

func TestPromise14EverySlotComesBack(t *testing.T) {
	testdb.Each(t, func(t *testing.T, b testdb.Backend) {
		f := open(t, b, pool.Config{Size: 3, ReclaimIdle: time.Millisecond})
		actions := []func(context.Context){
			func(ctx context.Context) { _ = f.GetContext(ctx, new(int), count) },
			func(ctx context.Context) { _ = f.try(ctx, addUser, testdb.Name()) },
			func(ctx context.Context) { _ = f.try(ctx, f.setState()) },
			func(ctx context.Context) { _, _ = f.QueryContext(ctx, f.series(3000, 100)) },
			func(ctx context.Context) { _, _ = f.BeginTx(ctx, nil) },
			func(ctx context.Context) { _ = f.InTx(ctx, nil, func(context.Context) error { panic("boom") }) },
			func(ctx context.Context) { _ = f.Raw(ctx, func(any) error { panic("boom") }) },
			func(ctx context.Context) {
				_ = f.try(ctx, f.Pick("UPDATE users SET name = explode()", "SELECT pg_terminate_backend(pg_backend_pid())"))
			},
			func(ctx context.Context) { f.Yield(ctx) },
		}
		var clients sync.WaitGroup
		seed := testdb.Seed(t)
		for client := range uint64(12) {
			clients.Go(func() {
				random := rand.New(rand.NewPCG(seed, client))
				for range 20 {
					f.request(func(ctx context.Context) {
						defer func() { assert.Contains(t, []any{nil, "boom"}, recover()) }()
						ctx, cancel := context.WithTimeout(ctx, time.Duration(random.IntN(100))*time.Millisecond)
						defer cancel()
						for range 4 {
							actions[random.IntN(len(actions))](ctx)
							assert.LessOrEqual(t, f.LeaseStats().Open, 3)
						}
					})
				}
			})
		}
		clients.Wait()
		f.awaitInUse(0)
		for range 3 {
			ctx, held := f.acquire("all")
			defer held.Release()
			f.exec(ctx, addUser, testdb.Name())
			require.NotEqual(t, "1234", f.text(ctx, f.getState()))
		}
	})
}

func TestPromise14AnUnreachableServer(t *testing.T) {
	_, err := dblease.Open(t.Context(), pool.Config{URL: "postgres://me:hunter2@" + testdb.FreeAddr() + "/db"})
	require.ErrorIs(t, err, dberrors.ErrUnavailable)
	require.NotContains(t, err.Error(), "hunter2")
}

func TestShutdownWaitsForHolders(t *testing.T) {
	testdb.Each(t, func(t *testing.T, b testdb.Backend) {
		f := open(t, b, pool.Config{Size: 1})
		ctx, held := f.acquire("slow job")
		waiter, shutdown := make(chan error), make(chan error)
		go func() { waiter <- f.try(t.Context(), count) }()
		f.awaitWaiting(1)
		go func() { shutdown <- f.Shutdown(t.Context()) }()
		require.ErrorIs(t, <-waiter, dberrors.ErrClosed)
		f.exec(ctx, addUser, "finished in time")
		err := f.Shutdown(shortly(t, t.Context()))
		require.ErrorIs(t, err, context.DeadlineExceeded)
		require.ErrorContains(t, err, "slow job")
		held.Release()
		require.NoError(t, <-shutdown)
		require.Zero(t, f.LeaseStats().Open)
	})
}

func TestPromise15ReadThenWriteLosesNothing(t *testing.T) {
	testdb.Each(t, func(t *testing.T, b testdb.Backend) {
		f := open(t, b, pool.Config{})
		f.MustExec("CREATE TABLE c (n INT); INSERT INTO c VALUES (0)")
		var writers sync.WaitGroup
		for range 64 {
			writers.Go(func() {
				for range 5 {
					assert.NoError(t, f.InTx(t.Context(), nil, func(ctx context.Context) error {
						var n int
						return errors.Join(f.GetContext(ctx, &n, "SELECT n FROM c"+f.Pick("", " FOR UPDATE")),
							f.try(ctx, "UPDATE c SET n = $1", n+1))
					}))
				}
			})
		}
		writers.Wait()
		require.Equal(t, "320", f.text(t.Context(), "SELECT n FROM c"))
	})
}

func TestPromise15Busy(t *testing.T) {
	testdb.Each(t, func(t *testing.T, b testdb.Backend) {
		const limit = 100 * time.Millisecond
		cfg := pool.Config{BusyTimeout: limit}
		if b == testdb.Postgres {
			cfg.OnConnect = []string{"SET lock_timeout = 100"}
		}
		f := open(t, b, cfg)
		busy := func() *dberrors.Busy {
			require.Equal(t, "ann", f.text(t.Context(), nameOf, 1), "a reader does not wait")
			err := f.try(t.Context(), rename, "late", 1)
			busy, ok := errors.AsType[*dberrors.Busy](err)
			require.True(t, ok && errors.Is(err, dberrors.ErrBusy), err)
			require.GreaterOrEqual(t, busy.Waited, limit)
			return busy
		}
		ctx, held := f.acquire("hog")
		tx := f.MustBeginTx(ctx, nil)
		tx.MustExec(rename, "hogged", 1)
		if holder := busy().Holder; b == testdb.SQLite {
			require.True(t, holder.Name == "hog" && holder.InTx, holder)
		}
		require.NoError(t, tx.Rollback())
		held.Release()

		tx = f.outside().MustBegin()
		tx.MustExec(rename, "hogged", 1)
		outside := busy()
		require.Nil(t, outside.Holder)
		require.Equal(t, f.Pick("5", "55P03"), dberrors.Code(outside))
		require.NoError(t, tx.Rollback())
		require.EqualValues(t, 2, f.LeaseStats().Busy)

		if err := f.try(t.Context(), addUser, "ann"); b == testdb.SQLite {
			require.IsType(t, &sqlite.Error{}, err)
		} else {
			require.IsType(t, &pgconn.PgError{}, err)
			err = f.InTx(t.Context(), &sql.TxOptions{Isolation: sql.LevelSerializable}, func(ctx context.Context) error {
				f.text(ctx, count)
				f.MustExec(rename, "first", 1)
				return f.try(ctx, rename, "second", 1)
			})
			require.True(t, errors.Is(err, dberrors.ErrBusy) && dberrors.Code(err) == "40001", err)
		}
	})
}

func TestPromise15AWaitForALockHonoursTheContext(t *testing.T) {
	testdb.Each(t, func(t *testing.T, b testdb.Backend) {
		f := open(t, b, pool.Config{BusyTimeout: time.Hour})
		for _, begin := range []func() (*sql.Tx, error){f.Begin, f.outside().Begin} {
			tx, err := begin()
			require.NoError(t, err)
			_, err = tx.Exec(addUser, "contested")
			require.NoError(t, err)
			require.Equal(t, context.DeadlineExceeded, f.try(shortly(t, t.Context()), addUser, "contested"))
			require.NoError(t, tx.Rollback())
			f.exec(t.Context(), rename, "ann", 1)
			require.Len(t, f.names(), 3)
		}
	})
}

func TestPromise17ConfigIsCopiedAndTextsKeepSecrets(t *testing.T) {
	testdb.Each(t, func(t *testing.T, b testdb.Backend) {
		cfg := pool.Config{Size: 1, OnConnect: []string{b.Pick("PRAGMA cache_size = 1234", "SET app.mark = '1234'")}}
		f := open(t, b, cfg)
		cfg.OnConnect[0], f.Info().Config.OnConnect[0] = "broken", "broken"
		f.run(func(ctx context.Context) { f.exec(ctx, "CREATE TEMP TABLE dirt (i INT)") })
		require.Equal(t, "1234", f.text(t.Context(), f.getState()))

		err := f.try(t.Context(), nameOf, struct{ Password string }{"hunter2"})
		require.ErrorContains(t, err, "argument")
		require.NotContains(t, err.Error(), "hunter2")
	})
}
