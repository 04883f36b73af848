package jobs

import (
	"context"
	"database/sql"
	"errors"
	"fmt"
	"io/fs"
	"runtime"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/dblease/dblease/internal/testdb"
	"github.com/dblease/dblease/lease"
)

func TestOneWorkerRunsDueJobsInOrder(t *testing.T) {
	eachQueue(t, func(t *testing.T, f *fixture) {
		r, ran := f.runner(Config{}), make(chan string, 50)
		kinds := []*Kind[string]{echo(r, "a", ran), echo(r, `b'"é`, ran)}
		require.NoError(t, kinds[0].Enqueue(t.Context(), "never", After(never)))
		require.NoError(t, kinds[1].Enqueue(t.Context(), "never", At(time.Now().AddDate(500, 0, 0))))
		for i := range 20 {
			require.NoError(t, kinds[i%3%2].Enqueue(t.Context(), fmt.Sprint(i, "\x00'\\ufffd\uFFFD")))
		}
		f.start(r)
		for i := range 20 {
			require.Equal(t, fmt.Sprint(i, "\x00'\\ufffd\uFFFD"), receive(t, ran))
		}
		start := time.Now()
		require.NoError(t, kinds[0].Enqueue(t.Context(), "later", After(50*time.Millisecond)))
		require.Equal(t, "later", receive(t, ran))
		require.GreaterOrEqual(t, time.Since(start), 50*time.Millisecond)
		testdb.Until(t, "the idle runner holds no connection", func() bool { return f.LeaseStats().InUse == 0 })
	})
}

func TestAJobHasItsOwnLeaseAndNothingOfTheRequest(t *testing.T) {
	eachQueue(t, func(t *testing.T, f *fixture) {
		type key struct{}
		r, ran := f.runner(Config{}), make(chan string, 1)
		kind := Register(r, "report", func(ctx context.Context, _ int) error {
			assert.Nil(t, ctx.Value(key{}))
			assert.NoError(t, errors.Join(f.GetContext(ctx, new(int), "SELECT 1"), f.GetContext(ctx, new(int), "SELECT 1")))
			ran <- fmt.Sprint(f.Holders())
			return nil
		})
		f.start(r)
		require.NoError(t, kind.Enqueue(lease.Cached(context.WithValue(t.Context(), key{}, 1)), 0))
		require.Contains(t, receive(t, ran), `"report"`)
		require.Zero(t, f.LeaseStats().CacheHits)
	})
}

func TestEnqueueFollowsTheTransaction(t *testing.T) {
	eachQueue(t, func(t *testing.T, f *fixture) {
		r, ran, undo := f.runner(Config{}), make(chan string, 9), errors.New("undo")
		kind := echo(r, "a", ran)
		f.start(r)
		var finished context.Context
		require.ErrorIs(t, f.InTx(t.Context(), nil, func(ctx context.Context) error {
			finished = ctx
			return errors.Join(f.InTx(ctx, nil, func(ctx context.Context) error { return kind.Enqueue(ctx, "outer undone") }), undo)
		}), undo)
		require.ErrorIs(t, kind.Enqueue(finished, "too late"), sql.ErrTxDone)
		require.NoError(t, f.InTx(t.Context(), nil, func(ctx context.Context) error {
			_ = f.InTx(ctx, nil, func(ctx context.Context) error { return errors.Join(kind.Enqueue(ctx, "inner undone"), undo) })
			return kind.Enqueue(ctx, "kept")
		}))
		require.Equal(t, "kept", receive(t, ran))
	})
}

func TestFailuresAreRetriedAndThenKept(t *testing.T) {
	eachQueue(t, func(t *testing.T, f *fixture) {
		var runs atomic.Int32
		r, ctx := f.runner(Config{Concurrency: 8}), t.Context()
		kind := Register(r, "bad", func(ctx context.Context, how string) error {
			runs.Add(1)
			switch how {
			case "panic":
				panic("boom\x00\xff")
			case "exit":
				runtime.Goexit()
			}
			_, err := f.ExecContext(ctx, "SELECT secret_column")
			return err
		})
		for _, how := range []string{"panic", "exit", "error"} {
			require.NoError(t, kind.Enqueue(ctx, how, MaxAttempts(3)))
		}
		f.start(r)
		failed := f.awaitFailed(3)
		require.EqualValues(t, 9, runs.Load())
		require.Equal(t, Job{failed[0].ID, "bad", `"panic"`, 3, 3, "panic: boom\uFFFD"}, failed[0])
		require.Contains(t, failed[2].Error, "secret_column")
		require.Zero(t, f.logged("secret_column"))
		require.Equal(t, 1, f.logged("workers alone can fill the pool"))

		page, err := f.queue.Failed(ctx, failed[0].ID, 1)
		require.NoError(t, err)
		require.Equal(t, failed[1:2], page)
		require.NoError(t, f.queue.Discard(ctx, failed[0].ID))
		require.ErrorIs(t, f.queue.Retry(ctx, failed[0].ID), ErrNotFound)
		require.NoError(t, f.queue.Retry(ctx, failed[1].ID))
		require.Equal(t, failed[1:], f.awaitFailed(2))
		require.EqualValues(t, 12, runs.Load())
	})
}

func TestATypedNilErrorFailsOnlyItsJob(t *testing.T) {
	f := inMemory(t)
	r := f.runner(Config{})
	kind := Register(r, "a", func(context.Context, int) error { return (*fs.PathError)(nil) })
	require.NoError(t, kind.Enqueue(t.Context(), 0, MaxAttempts(1)))
	f.start(r)
	f.awaitFailed(1)
	require.Equal(t, 1, f.logged("*fs.PathError"))
}

func TestBackoffDoublesWithJitterUpToAnHour(t *testing.T) {
	r := inMemory(t).runner(Config{Backoff: time.Second})
	for attempts, full := range map[int]time.Duration{1: time.Second, 4: 8 * time.Second, 5000: time.Hour} {
		a := &attempt{claimed: claimed{Job: Job{Attempts: attempts, MaxAttempts: 9999}}, err: errExited}
		delay := r.judge(a).delay
		require.True(t, delay <= full && delay >= full*3/4, delay)
		require.NotEqual(t, delay, r.judge(a).delay)
	}
}

func TestStrangeJobsNeitherBlockNorVanish(t *testing.T) {
	eachQueue(t, func(t *testing.T, f *fixture) {
		other, r, ran := f.runner(Config{}), f.runner(Config{}), make(chan string, 9)
		require.NoError(t, echo(other, "unknown", ran).Enqueue(t.Context(), "waited"))
		number := Register(f.runner(Config{}), "a", func(context.Context, int) error { return nil })
		require.NoError(t, number.Enqueue(t.Context(), 4711, MaxAttempts(2)))
		require.NoError(t, echo(r, "a", ran).Enqueue(t.Context(), "ordinary"))
		f.start(r)
		require.Equal(t, "ordinary", receive(t, ran))
		failed := f.awaitFailed(1)[0]
		require.Equal(t, "4711", failed.Args)
		require.Contains(t, failed.Error, "do not decode as string")
		f.start(other)
		require.Equal(t, "waited", receive(t, ran))
	})
}

func TestShutdownGivesGraceAndThenPutsJobsBack(t *testing.T) {
	eachQueue(t, func(t *testing.T, f *fixture) {
		ran, stopping := make(chan string, 9), make(chan struct{})
		r := f.runner(Config{Grace: 20 * time.Millisecond})
		kind := Register(r, "a", func(ctx context.Context, text string) error {
			return f.InTx(ctx, nil, func(ctx context.Context) error { ran <- text; <-ctx.Done(); return ctx.Err() })
		})
		require.NoError(t, errors.Join(kind.Enqueue(t.Context(), "first", MaxAttempts(1)), kind.Enqueue(t.Context(), "second")))
		stop := f.start(r)
		require.Equal(t, "first", receive(t, ran))
		stop()
		require.Equal(t, f.queue.stranded()/2, f.logged("left=2"))

		// It has kept its place and its one attempt. This time it ends within the grace period.
		r = f.runner(Config{Grace: time.Hour})
		ctx, cancel := context.WithCancel(t.Context())
		context.AfterFunc(ctx, func() { close(stopping) })
		Register(r, "a", func(ctx context.Context, text string) error {
			cancel()
			<-stopping
			ran <- text
			return f.PingContext(ctx)
		})
		require.NoError(t, r.Run(ctx))
		require.Equal(t, "first", receive(t, ran))
		require.Empty(t, ran)

		r = f.runner(Config{})
		echo(r, "a", ran)
		f.start(r)
		require.Equal(t, "second", receive(t, ran))
	})
}

func TestEveryRecurs(t *testing.T) {
	eachQueue(t, func(t *testing.T, f *fixture) {
		r, ran := f.runner(Config{}), make(chan string, 10_000)
		kind := echo(r, "a", ran)
		kind.Every(20*time.Millisecond, "x")
		f.start(r)
		kind.Every(20*time.Millisecond, "y")
		for seen := map[string]int{}; seen["x"] < 3 || seen["y"] < 3; {
			seen[receive(t, ran)]++
		}
	})
}

func TestTheProcessQueueIsBounded(t *testing.T) {
	f := inMemory(t)
	r, ran := f.runner(Config{}), make(chan string, 2*processLimit)
	kind := echo(r, "a", ran)
	fill := func(ctx context.Context) error {
		for range processLimit {
			require.NoError(t, kind.Enqueue(ctx, "kept"))
		}
		require.ErrorIs(t, kind.Enqueue(ctx, "dropped"), ErrQueueFull)
		return kind.Enqueue(ctx, "dropped")
	}
	require.ErrorIs(t, f.InTx(t.Context(), nil, fill), ErrQueueFull) // the rollback frees the places
	require.Equal(t, 1, f.logged("queue is full"))
	require.ErrorIs(t, fill(t.Context()), ErrQueueFull)
	require.Equal(t, 2, f.logged("queue is full"))
	stop := f.start(r)
	for range processLimit {
		require.Equal(t, "kept", receive(t, ran))
	}
	stop()
	require.Zero(t, f.queue.stranded())
}

func TestMistakesAreNamed(t *testing.T) {
	f := inMemory(t)
	kind := echo(f.runner(Config{}), "a", nil)
	require.ErrorContains(t, kind.Enqueue(t.Context(), strings.Repeat("x", maxArgs)), "the limit is 1 MiB")
	require.ErrorContains(t, kind.Enqueue(t.Context(), "caf\xe9"), "not valid UTF-8")
	require.ErrorContains(t, kind.Enqueue(t.Context(), "", MaxAttempts(0)), "MaxAttempts is 0")
	require.ErrorContains(t, f.runner(Config{Concurrency: -1}).Run(t.Context()), "WORKER_CONCURRENCY")
	for want, mistake := range map[string]func(*Runner){
		"registered twice":    func(r *Runner) { echo(r, "a", nil); echo(r, "a", nil) },
		"1 to 200 bytes":      func(r *Runner) { echo(r, "", nil) },
		"recurs every 0s":     func(r *Runner) { echo(r, "a", nil).Every(0, "") },
		"string is not valid": func(r *Runner) { echo(r, "a", nil).Every(time.Hour, "\xff") },
	} {
		r := f.runner(Config{})
		mistake(r)
		require.ErrorContains(t, r.Run(t.Context()), want)
	}
}
