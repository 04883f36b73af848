package jobs

import (
	"cmp"
	"context"
	"os"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.uber.org/goleak"

	"github.com/dblease/dblease"
	"github.com/dblease/dblease/internal/testdb"
	"github.com/dblease/dblease/lease"
	"github.com/dblease/dblease/pool"
)

func TestMain(m *testing.M) {
	if role := os.Getenv(roleVariable); role != "" {
		beWorker(role)
		return
	}
	goleak.VerifyTestMain(m)
}

// fixture is a DB with a queue.
type fixture struct {
	*lease.DB
	t     *testing.T
	queue Queue
	log   *testdb.Log
}

func open(t *testing.T, cfg pool.Config, opts ...lease.Option) *fixture {
	f := &fixture{t: t, log: &testdb.Log{}}
	cfg.Timeout, cfg.BusyTimeout = time.Minute, time.Minute
	var err error
	f.DB, err = dblease.Open(t.Context(), cfg, append(opts, lease.WithLogger(f.log.Logger()))...)
	require.NoError(t, err)
	t.Cleanup(func() { require.NoError(t, f.Close()) })
	f.queue, err = NewDatabaseQueue(t.Context(), f.DB)
	require.NoError(t, err)
	return f
}

// eachQueue runs a test on the database queue of both backends, and on the process queue.
func eachQueue(t *testing.T, test func(*testing.T, *fixture)) {
	testdb.Each(t, func(t *testing.T, b testdb.Backend) { test(t, open(t, pool.Config{URL: b.URL(t)})) })
	t.Run("process", func(t *testing.T) { test(t, inMemory(t)) })
}

func inMemory(t *testing.T) *fixture {
	f := open(t, pool.Config{URL: ":memory:"})
	f.queue = NewProcessQueue()
	return f
}

// runner does not poll unless the test asks, so that a missed wake-up shows.
func (f *fixture) runner(cfg Config) *Runner {
	cfg.PollInterval, cfg.Backoff = cmp.Or(cfg.PollInterval, time.Hour), cmp.Or(cfg.Backoff, time.Millisecond)
	return NewRunner(f.DB, f.queue, cfg)
}

// start runs r until stop is called or the test ends.
func (f *fixture) start(r *Runner) (stop func()) {
	ctx, cancel := context.WithCancel(context.Background())
	var running sync.WaitGroup
	running.Go(func() { assert.NoError(f.t, r.Run(ctx)) })
	stop = func() { cancel(); running.Wait() }
	f.t.Cleanup(stop)
	return stop
}

func (f *fixture) count(from string) (n int) {
	f.t.Helper()
	require.NoError(f.t, f.Get(&n, "SELECT count(*) FROM "+from))
	return n
}

func (f *fixture) await(from string, n int) {
	f.t.Helper()
	testdb.Until(f.t, "the count is right for "+from, func() bool { return f.count(from) == n })
}

func (f *fixture) awaitFailed(n int) (jobs []Job) {
	testdb.Until(f.t, "the jobs have failed", func() bool {
		var err error
		jobs, err = f.queue.Failed(context.Background(), 0, 100)
		require.NoError(f.t, err)
		return len(jobs) == n
	})
	return jobs
}

func (f *fixture) logged(text string) int { return strings.Count(f.log.String(), text) }

// echo registers a job that sends its argument to the channel.
func echo(r *Runner, name string, ran chan<- string) *Kind[string] {
	return Register(r, name, func(_ context.Context, text string) error { ran <- text; return nil })
}

func receive[T any](t *testing.T, from <-chan T) (value T) {
	t.Helper()
	select {
	case value = <-from:
	case <-time.After(time.Minute):
		t.Fatal("nothing arrived")
	}
	return value
}
