package jobs

import (
	"context"
	"os"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/jmoiron/sqlx"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/dblease/dblease"
	dberrors "github.com/dblease/dblease/errors"
	"github.com/dblease/dblease/internal/testdb"
	"github.com/dblease/dblease/lease"
	"github.com/dblease/dblease/pool"
	"github.com/dblease/dblease/reqcache"
)

func TestEveryChangeOfStateChecksTheClaim(t *testing.T) {
	testdb.Each(t, func(t *testing.T, b testdb.Backend) {
		f, ctx := open(t, pool.Config{URL: b.URL(t)}), t.Context()
		q, kind := f.queue, echo(f.runner(Config{}), "a", nil)
		slow, next := claimant{"slow", 0}, claimant{"next", time.Hour}
		claim := func(by claimant) (ids []int64) {
			jobs, err := q.claim(ctx, by, wanted{room: map[string]int{"a": 5}}, 5)
			require.NoError(t, err)
			for _, j := range jobs {
				ids = append(ids, j.ID)
			}
			return ids
		}

		// Found overdue, and then finished: it stays done.
		require.NoError(t, kind.Enqueue(ctx, ""))
		ids := claim(slow)
		wait, err := q.next(ctx, wanted{room: map[string]int{"a": 5}})
		require.NoError(t, err)
		require.LessOrEqual(t, wait, time.Duration(0))
		require.NoError(t, q.finish(ctx, slow, ids))
		require.Empty(t, claim(next))

		// Taken over: the old claim can do nothing.
		require.NoError(t, kind.Enqueue(ctx, ""))
		ids = claim(slow)
		require.Equal(t, ids, claim(next))
		kept, err := q.renew(ctx, slow, ids)
		require.NoError(t, err)
		require.Empty(t, kept)
		require.NoError(t, q.finish(ctx, slow, ids))
		require.NoError(t, q.release(ctx, slow, ids[0], verdict{ran: true, failed: true}))
		require.Equal(t, 1, f.count("dblease_jobs WHERE claim = 'next' AND attempts = 2 AND due > 0"))
		require.Empty(t, claim(slow))

		// Overdue, and claimed again by the runner that still has it: that is no new attempt.
		require.NoError(t, kind.Enqueue(ctx, ""))
		require.Equal(t, claim(slow), claim(slow))
		require.Equal(t, 1, f.count("dblease_jobs WHERE claim = 'slow' AND attempts = 1"))

		// Overdue, and finished by the very claim that could have taken it again.
		jobs, err := q.claim(ctx, slow, wanted{room: map[string]int{"a": 5}}, 5, claim(slow)...)
		require.NoError(t, err)
		require.Zero(t, len(jobs)+f.count("dblease_jobs WHERE claim = 'slow'"))
	})
}

func TestAClaimIsRenewedUntilItIsLost(t *testing.T) {
	testdb.Each(t, func(t *testing.T, b testdb.Backend) {
		f := open(t, pool.Config{URL: b.URL(t), Size: 1}) // so the renewal must take the job's own connection
		r, events := f.runner(Config{ClaimTimeout: 60 * time.Millisecond}), make(chan error, 2)
		kind := Register(r, "a", func(ctx context.Context, _ int) error {
			events <- f.GetContext(ctx, new(int), "SELECT 1")
			<-ctx.Done()
			events <- context.Cause(ctx)
			return nil
		})
		require.NoError(t, kind.Enqueue(t.Context(), 0))
		stop := f.start(r)
		require.NoError(t, receive(t, events))
		f.await("dblease_jobs WHERE attempts = 1 AND due > was_due + 500", 1)
		f.MustExec("UPDATE dblease_jobs SET claim = 'another', due = due + 3600000")
		require.ErrorIs(t, receive(t, events), errClaimLost)
		stop()
		require.Equal(t, 1, f.count("dblease_jobs WHERE claim = 'another'"))
	})
}

func TestIdlePollingOnlyReads(t *testing.T) {
	testdb.Each(t, func(t *testing.T, b testdb.Backend) {
		url := b.URL(t)
		f, outside := open(t, pool.Config{URL: url}, lease.WithCache(reqcache.Config{MaxAge: -1})), open(t, pool.Config{URL: url})
		r, ran := f.runner(Config{PollInterval: time.Millisecond}), make(chan string, 1)
		echo(r, "a", ran)
		require.NoError(t, outside.InTx(t.Context(), nil, func(ctx context.Context) error {
			outside.MustExecContext(ctx, b.Pick("SELECT 1", "LOCK dblease_jobs IN SHARE MODE")) // no one else may write
			return f.Run(lease.Cached(t.Context()), "request", func(ctx context.Context) error {
				require.NoError(t, f.GetContext(ctx, new(int), "SELECT 1"))
				before := f.LeaseStats().Statements
				f.start(r)
				testdb.Until(t, "it has polled", func() bool { return f.LeaseStats().Statements > before+10 })
				return f.GetContext(ctx, new(int), "SELECT 1")
			})
		}))
		require.EqualValues(t, 1, f.LeaseStats().CacheHits)
		require.NoError(t, echo(outside.runner(Config{}), "a", nil).Enqueue(t.Context(), "from outside"))
		require.Equal(t, "from outside", receive(t, ran))
		f.await("dblease_jobs", 0)
	})
}

func TestTablesAreMadeOnceAndNewerOnesRefused(t *testing.T) {
	testdb.Each(t, func(t *testing.T, b testdb.Backend) {
		url := b.URL(t)
		var racers sync.WaitGroup
		for range 6 {
			db, err := dblease.Open(t.Context(), pool.Config{URL: url, BusyTimeout: time.Minute})
			require.NoError(t, err)
			defer db.Close()
			racers.Go(func() {
				_, err := NewDatabaseQueue(t.Context(), db)
				assert.NoError(t, err)
			})
		}
		racers.Wait()
		f := open(t, pool.Config{URL: url})
		require.Equal(t, 1, f.count("dblease_jobs_format"))
		f.MustExec("UPDATE dblease_jobs_format SET version = 99")
		_, err := NewDatabaseQueue(t.Context(), f.DB)
		require.ErrorContains(t, err, "format version 99")
	})
}

// The files in testdata are what released versions stored. They never change.
func TestStoredFormatsStillOpen(t *testing.T) {
	testdb.Each(t, func(t *testing.T, b testdb.Backend) {
		url := b.URL(t)
		script, err := os.ReadFile("testdata/format1_" + string(b) + ".sql")
		require.NoError(t, err)
		db, err := dblease.Open(t.Context(), pool.Config{URL: url})
		require.NoError(t, err)
		db.MustExec(string(script))
		require.NoError(t, db.Close())

		f, ran := open(t, pool.Config{URL: url}), make(chan string, 9)
		r := f.runner(Config{})
		echo(r, "a", ran).Every(1000*24*time.Hour, "recurring") // its record says that it has fired
		f.start(r)
		require.Equal(t, []string{"waiting", "abandoned"}, []string{receive(t, ran), receive(t, ran)})
		require.Equal(t, []Job{{3, "a", `"failed"`, 20, 20, "why"}}, f.awaitFailed(1))
		f.await("dblease_jobs", 1)
		require.Empty(t, ran)
	})
}

func TestEnqueueUnderATenantsSearchPath(t *testing.T) {
	t.Parallel()
	type tenant struct{}
	f := open(t, pool.Config{URL: testdb.Postgres.URL(t)}, lease.WithSetup(
		func(ctx context.Context) (string, error) { name, _ := ctx.Value(tenant{}).(string); return name, nil },
		func(ctx context.Context, conn sqlx.ExecerContext, name string) error {
			_, err := conn.ExecContext(ctx, "SELECT set_config('search_path', $1, false)", name)
			return err
		}))
	require.NoError(t, echo(f.runner(Config{}), "a", nil).Enqueue(context.WithValue(t.Context(), tenant{}, "acme"), ""))
	require.Equal(t, 1, f.count("public.dblease_jobs"))
}

func TestAJobNeverCarriesOnWithoutItsLock(t *testing.T) {
	t.Parallel()
	url := testdb.Postgres.URL(t)
	f, errs := open(t, pool.Config{URL: url}), make(chan error, 3)
	r := f.runner(Config{})
	kind := Register(r, "a", func(ctx context.Context, _ int) error {
		var pid int
		f.MustExecContext(ctx, "SELECT pg_advisory_lock(1)")
		assert.NoError(t, f.GetContext(ctx, &pid, "SELECT pg_backend_pid()"))
		f.MustExec("SELECT pg_terminate_backend($1, 60000)", pid)
		for range cap(errs) {
			errs <- f.GetContext(ctx, new(int), "SELECT 1")
		}
		return nil
	})
	require.NoError(t, kind.Enqueue(t.Context(), 0))
	f.start(r)
	require.Error(t, receive(t, errs))
	require.ErrorIs(t, receive(t, errs), dberrors.ErrLeaseEnded)
	require.ErrorIs(t, receive(t, errs), dberrors.ErrLeaseEnded)
}

func TestAProcessThatStallsInItsBeatStopsNoOther(t *testing.T) {
	t.Parallel()
	url, stalled, resume := testdb.Postgres.URL(t), make(chan struct{}, 1), make(chan struct{})
	defer close(resume)
	ran := make(chan string, 9)
	for _, f := range []*fixture{
		open(t, pool.Config{URL: url}, lease.WithObserver(func(_ context.Context, e lease.Event) {
			if strings.Contains(e.SQL(), "INSERT INTO public.dblease_jobs_windows") {
				stalled <- struct{}{}
				<-resume
			}
		})),
		open(t, pool.Config{URL: url}),
	} {
		r := f.runner(Config{})
		echo(r, "a", ran).Every(1000*24*time.Hour, "recurring")
		f.start(r)
		testdb.Until(t, "the first has stalled", func() bool { return len(stalled) == 1 })
	}
	require.Equal(t, "recurring", receive(t, ran))
}

// The dispatcher waits for the write lock throughout, so only the clock can move the shutdown on.
func TestShutdownKeepsTimeAndOutcomesWhileTheQueueIsLocked(t *testing.T) {
	t.Parallel()
	url := testdb.SQLite.URL(t)
	var gaveUp atomic.Bool
	f, steps := open(t, pool.Config{URL: url}, lease.WithObserver(func(_ context.Context, e lease.Event) {
		if e.Err != nil {
			gaveUp.Store(true)
		}
	})), make(chan struct{})
	blocked := func() bool { _, waiters := f.WriteLock(); return len(waiters) > 0 }
	r := f.runner(Config{Concurrency: 2, Grace: time.Millisecond})
	kind := Register(r, "a", func(ctx context.Context, _ int) error {
		steps <- struct{}{}
		<-ctx.Done()
		assert.True(t, blocked() && !gaveUp.Load(), "the grace period waited for the claim")
		close(steps)
		return nil
	})
	require.NoError(t, kind.Enqueue(t.Context(), 0))
	stop := f.start(r)
	receive(t, steps)
	tx := connect(t, pool.Config{URL: url}).MustBegin()
	defer func() { _ = tx.Rollback() }()
	f.queue.changes().fire()
	testdb.Until(t, "a claim waits", blocked)
	go stop()
	receive(t, steps)
	testdb.Until(t, "the claim is given up, and the outcome waits", func() bool { return gaveUp.Load() && blocked() })
	require.NoError(t, tx.Rollback())
	stop()
	require.Zero(t, f.count("dblease_jobs")+f.logged("ignores its cancellation"))
}
