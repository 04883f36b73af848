package jobs

import (
	"context"
	"database/sql"
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/dblease/dblease/internal/testdb"
	"github.com/dblease/dblease/pool"
)

func (f *fixture) counts() (counts []Count) {
	counts, err := f.queue.Counts(f.t.Context())
	require.NoError(f.t, err)
	for i := range counts {
		counts[i].OldestDue = 0
	}
	return counts
}

func (f *fixture) awaitCounts(want ...Count) {
	testdb.Until(f.t, fmt.Sprint("the counts are ", want), func() bool { return fmt.Sprint(f.counts()) == fmt.Sprint(want) })
}

func TestHigherPrioritiesGoFirstAndEqualOnesInOrder(t *testing.T) {
	eachQueue(t, func(t *testing.T, f *fixture) {
		r, ran, ctx := f.runner(Config{}), make(chan string, 9), t.Context()
		a, b := echo(r, "a", ran), echo(r, "b", ran)
		require.NoError(t, errors.Join(a.Enqueue(ctx, "6", Priority(-1)), b.EnqueueMany(ctx, []string{"3", "4"}), a.Enqueue(ctx, "5"),
			a.Enqueue(ctx, "never", Priority(9), After(time.Hour)), a.Enqueue(ctx, "2", Priority(1)), b.Enqueue(ctx, "1", Priority(2))))
		f.start(r)
		for i := range 6 {
			require.Equal(t, fmt.Sprint(i+1), receive(t, ran))
		}
		f.awaitCounts(Count{Kind: "a", Delayed: 1})
	})
}

func TestOnlyAJobThatHasNotStartedHoldsItsKey(t *testing.T) {
	eachQueue(t, func(t *testing.T, f *fixture) {
		r, ran, ctx, key := f.runner(Config{}), make(chan string, 9), t.Context(), Unique(strings.Repeat("\x00key", 9999))
		kind := Register(r, "a", func(_ context.Context, text string) error {
			ran <- text
			return fmt.Errorf("wrapped: %w", Snooze(time.Hour))
		})
		require.NoError(t, errors.Join(kind.Enqueue(ctx, "first", key, MaxAttempts(1)), echo(r, "b", ran).Enqueue(ctx, "b", key, After(time.Hour))))
		require.NoError(t, f.InTx(ctx, nil, func(ctx context.Context) error {
			require.NoError(t, kind.EnqueueMany(ctx, []string{"duplicate", "another"}, key))
			short, cancel := context.WithTimeout(t.Context(), 200*time.Millisecond) // on SQLite it waits for the write lock
			defer cancel()
			jobs, _ := f.queue.claim(short, claimant{"other", time.Hour}, wanted{room: map[string]int{"a": 1}}, 1)
			require.Empty(t, jobs)
			return f.PingContext(ctx)
		}))
		f.start(r)
		require.Equal(t, "first", receive(t, ran))
		require.NoError(t, kind.Enqueue(ctx, "second", key))
		require.Equal(t, "second", receive(t, ran))
		f.awaitCounts(Count{Kind: "a", Delayed: 2}, Count{Kind: "b", Delayed: 1})
	})
}

func TestAKindAtItsLimitKeepsNoWorkerFromOthers(t *testing.T) {
	eachQueue(t, func(t *testing.T, f *fixture) {
		r, ran, gate := f.runner(Config{Concurrency: 5}), make(chan string, 1), make(chan struct{})
		carryTenant(r)
		slow := Register(r, "slow", func(context.Context, int) error { <-gate; return nil }).Limit(2)
		for _, ctx := range []context.Context{t.Context(), as(t.Context(), "acme")} {
			require.NoError(t, slow.EnqueueMany(ctx, make([]int, 4), Priority(1)))
		}
		require.NoError(t, echo(r, "quick", ran).Enqueue(t.Context(), "quick"))
		f.start(r)
		defer close(gate)
		receive(t, ran)
		f.awaitCounts(Count{Kind: "slow", Due: 6, Running: 2})
		gate <- struct{}{}
		f.awaitCounts(Count{Kind: "slow", Due: 5, Running: 2})
	})
}

func TestTimeoutPermanentAndSnooze(t *testing.T) {
	eachQueue(t, func(t *testing.T, f *fixture) {
		var snoozes atomic.Int32
		r := f.runner(Config{})
		slow := Register(r, "slow", func(ctx context.Context, _ int) error { <-ctx.Done(); return ctx.Err() }).Timeout(time.Millisecond)
		moody := Register(r, "moody", func(context.Context, int) error {
			if snoozes.Add(1) < 5 {
				return Snooze(time.Millisecond)
			}
			return fmt.Errorf("wrapped: %w", Permanent(errors.New("no")))
		})
		require.NoError(t, errors.Join(slow.Enqueue(t.Context(), 0, MaxAttempts(2)), moody.Enqueue(t.Context(), 0, MaxAttempts(2))))
		f.start(r)
		require.Equal(t, []Job{{1, "slow", "0", 2, 2, "context deadline exceeded"}, {2, "moody", "0", 1, 2, "wrapped: no"}}, f.awaitFailed(2))
	})
}

func TestAJobThatHasTimedOutCannotSnooze(t *testing.T) {
	eachQueue(t, func(t *testing.T, f *fixture) {
		r := f.runner(Config{})
		kind := Register(r, "a", func(ctx context.Context, _ int) error { <-ctx.Done(); return Snooze(0) }).Timeout(time.Millisecond)
		require.NoError(t, kind.Enqueue(t.Context(), 0, MaxAttempts(2)))
		f.start(r)
		require.Equal(t, []Job{{1, "a", "0", 2, 2, "context deadline exceeded"}}, f.awaitFailed(1))
	})
}

func TestASnoozedJobGoesBehindThoseThatWait(t *testing.T) {
	eachQueue(t, func(t *testing.T, f *fixture) {
		var awaited atomic.Bool
		r := f.runner(Config{})
		kind := Register(r, "a", func(_ context.Context, waits bool) error {
			if waits && !awaited.Load() {
				return Snooze(0)
			}
			awaited.Store(true)
			return nil
		})
		require.NoError(t, kind.EnqueueMany(t.Context(), []bool{true, true, false}))
		f.start(r)
		f.awaitCounts()
	})
}

func TestARetriedJobHasWaitedOnlySinceItsRetry(t *testing.T) {
	f := inMemory(t)
	r := f.runner(Config{})
	require.NoError(t, Register(r, "a", func(context.Context, int) error { return Permanent(errExited) }).Enqueue(t.Context(), 0))
	stop := f.start(r)
	id := f.awaitFailed(1)[0].ID
	stop()
	retried := time.Now()
	require.NoError(t, f.queue.Retry(t.Context(), id))
	counts, err := f.queue.Counts(t.Context())
	require.NoError(t, err)
	require.LessOrEqual(t, counts[0].OldestDue, time.Since(retried))
}

func TestEnqueueManyAddsAllOrNothing(t *testing.T) {
	eachQueue(t, func(t *testing.T, f *fixture) {
		kind := echo(f.runner(Config{}), "a", nil)
		require.Error(t, kind.EnqueueMany(t.Context(), []string{"good", "\xff"}))
		require.NoError(t, kind.EnqueueMany(t.Context(), nil))
		require.Empty(t, f.counts())
	})
	f := inMemory(t)
	require.ErrorIs(t, echo(f.runner(Config{}), "a", nil).EnqueueMany(t.Context(), make([]string, processLimit+1)), ErrQueueFull)
	require.ErrorContains(t, echo(f.runner(Config{}), "a", nil).Enqueue(t.Context(), "", In(f.DB)), "needs a database queue")
	require.Empty(t, f.counts())

	f = open(t, pool.Config{URL: testdb.Postgres.URL(t)})
	f.MustExec(`ALTER TABLE dblease_jobs ADD CHECK (args <> '"last"')`)
	large := append(slices.Repeat([]string{strings.Repeat("x", maxArgs-2)}, 8), "last")
	kind, tx := echo(f.runner(Config{}), "a", nil), f.MustBegin()
	require.Error(t, kind.EnqueueMany(t.Context(), large))
	require.Error(t, kind.EnqueueMany(t.Context(), large, In(tx)))
	require.NoError(t, tx.Commit())
	require.Empty(t, f.counts())
}

func TestABatchOfSeveralStatementsIsWholeAndInOrder(t *testing.T) {
	testdb.Each(t, func(t *testing.T, b testdb.Backend) {
		f := open(t, pool.Config{URL: b.URL(t)})
		kind := echo(f.runner(Config{}), "a", nil)
		var args []string
		for _, letter := range "abcdefghij" {
			args = append(args, strings.Repeat(string(letter), maxArgs-2))
		}
		require.NoError(t, kind.EnqueueMany(t.Context(), args))
		tx := f.MustBegin()
		require.NoError(t, errors.Join(kind.EnqueueMany(t.Context(), args, In(tx)), tx.Commit()))
		var letters []string
		require.NoError(t, f.Select(&letters, "SELECT substr(args, 2, 1) FROM dblease_jobs ORDER BY id"))
		require.Equal(t, "abcdefghijabcdefghij", strings.Join(letters, ""))
	})
}

func TestInFollowsASQLTransaction(t *testing.T) {
	testdb.Each(t, func(t *testing.T, b testdb.Backend) {
		f := open(t, pool.Config{URL: b.URL(t)})
		kind, args := echo(f.runner(Config{}), "a", nil), []string{"\x00'", `"é\`, "3"}
		for _, end := range []func(*sql.Tx) error{(*sql.Tx).Rollback, (*sql.Tx).Commit} {
			tx := f.MustBegin().Tx
			require.NoError(t, errors.Join(kind.EnqueueMany(t.Context(), args, In(tx)), end(tx)))
		}
		var stored []string
		require.NoError(t, f.Select(&stored, "SELECT args FROM dblease_jobs ORDER BY id"))
		require.Equal(t, asJSON(args), "["+strings.Join(stored, ",")+"]")
	})
}

type tenantKey struct{}

func as(ctx context.Context, tenant string) context.Context {
	return context.WithValue(ctx, tenantKey{}, tenant)
}

func tenantOf(ctx context.Context) string { name, _ := ctx.Value(tenantKey{}).(string); return name }

func carryTenant(r *Runner) { r.Carry(tenantOf, as) }

func TestCarriedDataReachesOnlyARunnerThatRestoresIt(t *testing.T) {
	eachQueue(t, func(t *testing.T, f *fixture) {
		r, plain, ran := f.runner(Config{}), f.runner(Config{}), make(chan string, 9)
		job := func(ctx context.Context, n int) error {
			ran <- fmt.Sprint(tenantOf(ctx), n)
			return Permanent(errExited)
		}
		carryTenant(r)
		kind := Register(r, "a", job)
		Register(plain, "a", job)
		require.ErrorContains(t, kind.Enqueue(as(t.Context(), strings.Repeat("x", maxCarried+1)), 0), "8 KiB")
		require.NoError(t, errors.Join(kind.Enqueue(as(t.Context(), "acme"), 1), kind.Enqueue(t.Context(), 2)))
		f.start(plain)
		require.Equal(t, "2", receive(t, ran))
		f.start(r)
		require.Equal(t, "acme1", receive(t, ran))
		require.Equal(t, "a", f.awaitFailed(2)[0].Kind)
	})
}

func TestWhatJSONCarriesUnchangedIsAccepted(t *testing.T) {
	type args struct {
		Raw  json.RawMessage
		Text string
	}
	kind := Register(inMemory(t).runner(Config{}), "a", func(context.Context, args) error { return nil })
	require.NoError(t, kind.Enqueue(t.Context(), args{Raw: []byte(`"\ufffd"`)}))
	require.Error(t, kind.Enqueue(t.Context(), args{Raw: []byte(`"\ufffd"`), Text: "\xff"}))
	require.Error(t, kind.Enqueue(t.Context(), args{Raw: []byte("\"\xff\"")}))
}
