package jobs

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/dblease/dblease/internal/testdb"
	"github.com/dblease/dblease/pool"
)

func TestDrainRunsWhatIsDueAndJoinsTheErrors(t *testing.T) {
	eachQueue(t, func(t *testing.T, f *fixture) {
		r, ran, ctx := f.runner(Config{Concurrency: 3, Backoff: time.Hour}), make(chan string, 9), t.Context()
		require.NoError(t, r.Drain(ctx), "with no kinds")
		child := echo(r, "child", ran)
		child.Every(time.Millisecond, "recurring")
		parent := Register(r, "parent", func(ctx context.Context, _ int) error { return child.Enqueue(ctx, "child") })
		errs := []error{errors.New("once"), Permanent(errors.New("for good")), Snooze(time.Hour)}
		failing := Register(r, "failing", func(_ context.Context, i int) error { return errs[i] })
		require.NoError(t, errors.Join(parent.Enqueue(ctx, 0), failing.EnqueueMany(ctx, []int{0, 1, 2}), child.Enqueue(ctx, "later", After(time.Hour)),
			echo(f.runner(Config{}), "another runner's", nil).Enqueue(ctx, "")))
		err := r.Drain(ctx)
		require.ErrorIs(t, err, errs[0])
		require.ErrorIs(t, err, errs[1])
		require.NotErrorIs(t, err, errs[2])
		require.Len(t, ran, 1)
		require.Equal(t, []Count{{Kind: "another runner's", Due: 1}, {Kind: "child", Delayed: 1}, {Kind: "failing", Delayed: 2, Failed: 1}}, f.counts())
		for range 8 {
			require.NoError(t, errors.Join(child.Enqueue(ctx, "now", At(time.Now())), r.Drain(ctx)))
		}
		require.Len(t, ran, 9)
	})
}

func TestDrainStopsWithItsContextOrItsQueue(t *testing.T) {
	t.Parallel()
	f := open(t, pool.Config{URL: testdb.SQLite.URL(t)})
	r := f.runner(Config{Grace: -1})
	ctx, cancel := context.WithCancel(t.Context())
	kind := Register(r, "a", func(ctx context.Context, _ int) error { cancel(); <-ctx.Done(); return ctx.Err() })
	require.NoError(t, kind.Enqueue(ctx, 0))
	require.ErrorIs(t, r.Drain(ctx), context.Canceled)
	require.Equal(t, []Count{{Kind: "a", Due: 1}}, f.counts())
	f.MustExec("DROP TABLE dblease_jobs")
	require.ErrorContains(t, r.Drain(t.Context()), "dblease_jobs")
}

func TestAroundWrapsEachAttemptAndDecidesIt(t *testing.T) {
	eachQueue(t, func(t *testing.T, f *fixture) {
		type mark struct{}
		r := f.runner(Config{})
		carryTenant(r)
		var steps []string
		r.Around(func(ctx context.Context, job Job, run func(context.Context) error) error {
			err := run(context.WithValue(ctx, mark{}, "marked"))
			steps = append(steps, fmt.Sprint("outer ", tenantOf(ctx), " ", OutcomeOf(ctx, err), " ", err))
			if job.Attempts == 1 {
				return err
			}
			return nil
		})
		r.Around(func(ctx context.Context, _ Job, run func(context.Context) error) error {
			steps = append(steps, "inner")
			return run(ctx)
		})
		var id int64
		kind := Register(r, "a", func(ctx context.Context, _ int) error {
			job, _ := Current(ctx)
			assert.Equal(t, id, job.ID)
			panic(fmt.Sprint(ctx.Value(mark{}), " ", job.Kind, " ", job.Attempts, "/", job.MaxAttempts))
		})
		require.NoError(t, kind.Enqueue(as(t.Context(), "acme"), 0, MaxAttempts(2), ID(&id)))
		f.start(r)
		f.awaitCounts()
		require.Equal(t, []string{"inner", "outer acme retried panic: marked a 1/2", "inner", "outer acme failed panic: marked a 2/2"}, steps)
		_, inJob := Current(t.Context())
		require.False(t, inJob)
		require.ErrorContains(t, kind.EnqueueMany(t.Context(), []int{1}, ID(&id)), "only for Enqueue")
		require.ErrorContains(t, kind.Enqueue(t.Context(), 1, ID(&id), In(f.DB)), "ID and In")
	})
}

func TestDiscardRemovesAJobThatWaitsButNoneThatRuns(t *testing.T) {
	eachQueue(t, func(t *testing.T, f *fixture) {
		r, ctx := f.runner(Config{}), t.Context()
		var ran []int
		kind := Register(r, "a", func(ctx context.Context, n int) error {
			job, _ := Current(ctx)
			assert.ErrorIs(t, f.queue.Discard(ctx, job.ID), ErrRunning)
			ran = append(ran, n)
			return nil
		})
		var due, delayed int64
		require.NoError(t, errors.Join(kind.Enqueue(ctx, 1, ID(&due), Unique("key")), kind.Enqueue(ctx, 2, ID(&delayed), After(time.Hour))))
		require.NoError(t, errors.Join(f.queue.Discard(ctx, due), f.queue.Discard(ctx, delayed)))
		require.ErrorIs(t, f.queue.Discard(ctx, due), ErrNotFound)
		require.NoError(t, errors.Join(kind.Enqueue(ctx, 3, Unique("key")), r.Drain(ctx)))
		require.Equal(t, []int{3}, ran)
		require.Empty(t, f.counts())
	})
}

// The queue's front is sometimes full of jobs that the runner cannot take, so both ways to claim are used.
func TestJobsOfManyKindsRunInOrder(t *testing.T) {
	eachQueue(t, func(t *testing.T, f *fixture) {
		random := rand.New(rand.NewPCG(testdb.Seed(t), 0))
		r, other := f.runner(Config{}), f.runner(Config{})
		carryTenant(other)
		var ran []int
		var kinds []*Kind[int]
		for i := range 6 {
			kinds = append(kinds, Register(r, fmt.Sprint(i), func(_ context.Context, n int) error { ran = append(ran, n); return nil }))
		}
		unwanted := []*Kind[int]{Register[int](other, "0", nil), Register[int](other, "unknown", nil)}
		var byPriority [3][]int
		for n := range 90 {
			priority := random.IntN(3)
			byPriority[priority] = append(byPriority[priority], n)
			require.NoError(t, kinds[random.IntN(len(kinds))].Enqueue(t.Context(), n, Priority(priority-1)))
			if n%3 == 0 {
				require.NoError(t, unwanted[n%2].Enqueue(as(t.Context(), "acme"), -1, Priority(random.IntN(3)-1)))
			}
		}
		require.NoError(t, r.Drain(t.Context()))
		require.Equal(t, slices.Concat(byPriority[2], byPriority[1], byPriority[0]), ran)
	})
}
