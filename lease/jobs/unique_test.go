package jobs

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/dblease/dblease/internal/testdb"
	"github.com/dblease/dblease/pool"
)

func TestAKeyBelongsToItsTenant(t *testing.T) {
	eachQueue(t, func(t *testing.T, f *fixture) {
		r := f.runner(Config{})
		carryTenant(r)
		var ran []string
		kind := Register(r, "a", func(ctx context.Context, _ int) error { ran = append(ran, tenantOf(ctx)); return nil })
		tenants := []string{"a", "", "b'", strings.Repeat("é", maxCarried/2)}
		ids := map[string]int64{}
		for _, tenant := range tenants {
			var id int64
			require.NoError(t, kind.Enqueue(as(t.Context(), tenant), 0, Unique("digest"), ID(&id)))
			ids[tenant] = id
		}
		for _, tenant := range tenants {
			var id int64
			require.NoError(t, kind.Enqueue(as(t.Context(), tenant), 0, Unique("digest")))
			require.NoError(t, kind.Enqueue(as(t.Context(), tenant), 0, Unique("digest"), ID(&id)))
			require.Equal(t, ids[tenant], id)
		}
		require.NoError(t, r.Drain(t.Context()))
		require.Equal(t, tenants, ran)
	})
}

// editor is an open transaction that has enqueued a job. On the process queue it belongs to a DB on PostgreSQL, where several can be open.
type editor struct {
	end   chan error
	ended chan error
}

func startEditor(f *fixture, enqueue func(context.Context) error) editor {
	e, enqueued := editor{make(chan error, 1), make(chan error, 1)}, make(chan error, 1)
	go func() {
		e.ended <- f.InTx(f.t.Context(), nil, func(ctx context.Context) error {
			enqueued <- enqueue(ctx)
			select {
			case err := <-e.end:
				return err
			case <-ctx.Done():
				return ctx.Err()
			}
		})
	}()
	require.NoError(f.t, receive(f.t, enqueued))
	return e
}

func (e editor) finish(t *testing.T, err error) {
	e.end <- err
	require.Equal(t, err, receive(t, e.ended))
}

// onPostgres runs a test on both queues, with a DB whose transactions can overlap.
func onPostgres(t *testing.T, test func(*testing.T, *fixture)) {
	t.Parallel()
	for _, name := range []string{"database", "process"} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			f := open(t, pool.Config{URL: testdb.Postgres.URL(t), Size: 8})
			if name == "process" {
				f.queue = NewProcessQueue()
			}
			test(t, f)
		})
	}
}

// Each editor ends only after the next has enqueued, so the key is never free. Other jobs keep the worker busy all the while.
func TestEditorsInARelayDoNotHoldAJobUp(t *testing.T) {
	for _, otherKinds := range []int{0, 1, 9} {
		t.Run(fmt.Sprint(otherKinds, " other kinds"), func(t *testing.T) {
			onPostgres(t, func(t *testing.T, f *fixture) {
				f.MustExec("CREATE TABLE edits (n int)")
				var seen, runs atomic.Int64
				r := f.runner(Config{})
				digest := Register(r, "digest", func(ctx context.Context, _ int) error {
					var edits int64
					err := f.GetContext(ctx, &edits, "SELECT count(*) FROM edits")
					seen.Store(edits)
					runs.Add(1)
					return err
				})
				for i := range otherKinds {
					busy := Register(r, fmt.Sprint("busy ", i), func(context.Context, int) error { return Snooze(0) })
					require.NoError(t, busy.Enqueue(t.Context(), 0, Priority(-1)))
				}
				edits := int64(0)
				edit := func(ctx context.Context) error {
					edits++
					_, err := f.ExecContext(ctx, "INSERT INTO edits VALUES (1)")
					return errors.Join(err, digest.Enqueue(ctx, 0, Unique("key")))
				}
				require.NoError(t, edit(t.Context()))
				last := startEditor(f, edit)
				f.start(r)
				testdb.Until(t, "the job has run", func() bool {
					next := make(chan editor, 1)
					go func() { next <- startEditor(f, edit) }()
					testdb.Until(t, "the next editor has enqueued, or waits for the last one's new job", func() bool {
						return len(next) > 0 || f.count("pg_stat_activity WHERE datname = current_database() AND wait_event = 'transactionid'") > 0
					})
					last.finish(t, nil)
					last = receive(t, next)
					return runs.Load() > 0
				})
				last.finish(t, nil)
				testdb.Until(t, "a run has seen the last edit", func() bool { return seen.Load() == edits })
			})
		})
	}
}

func TestAJobThatHasLostItsKeyStillWaitsForItsEditorAndBlocksNoOther(t *testing.T) {
	onPostgres(t, func(t *testing.T, f *fixture) {
		r, ran := f.runner(Config{}), make(chan string, 9)
		kind := echo(r, "a", ran)
		var first, id int64
		require.NoError(t, kind.Enqueue(t.Context(), "first", Unique("key"), ID(&first)))
		slow := startEditor(f, func(ctx context.Context) error { return kind.Enqueue(ctx, "duplicate", Unique("key")) })
		f.start(r)
		testdb.Until(t, "the key is free", func() bool {
			assert.NoError(t, kind.Enqueue(t.Context(), "second", Unique("key"), ID(&id)))
			return id != first
		})
		require.Equal(t, "second", receive(t, ran))
		f.awaitCounts(Count{Kind: "a", Due: 1})
		slow.finish(t, nil)
		require.Equal(t, "first", receive(t, ran))
	})
}

func TestNoEditGoesUnseen(t *testing.T) {
	eachQueue(t, func(t *testing.T, f *fixture) {
		const editors, keys, each = 4, 25, 3
		f.MustExec("CREATE TABLE edits (k int)")
		var seen [keys]atomic.Int64
		r := f.runner(Config{})
		kind := Register(r, "a", func(ctx context.Context, key int) error {
			var edits int64
			err := f.GetContext(ctx, &edits, "SELECT count(*) FROM edits WHERE k = $1", key)
			seen[key].Store(edits)
			return err
		})
		f.start(r)
		var all sync.WaitGroup
		for range editors {
			all.Go(func() {
				for i := range keys * each {
					assert.NoError(t, f.InTx(t.Context(), nil, func(ctx context.Context) error {
						err := kind.Enqueue(ctx, i/each, Unique(fmt.Sprint(i/each)))
						f.MustExecContext(ctx, "INSERT INTO edits VALUES ($1)", i/each)
						return err
					}))
				}
			})
		}
		all.Wait()
		f.awaitCounts()
		for key := range seen {
			require.EqualValues(t, editors*each, seen[key].Load())
		}
	})
}

func TestADuplicateOutlivesTheRollbackOfTheFirst(t *testing.T) {
	t.Parallel()
	f := open(t, pool.Config{URL: testdb.Postgres.URL(t)})
	f.queue = NewProcessQueue()
	r := f.runner(Config{})
	var ran []Job
	kind := Register(r, "a", func(ctx context.Context, _ string) error { j, _ := Current(ctx); ran = append(ran, j); return nil })
	var id int64
	first := startEditor(f, func(ctx context.Context) error { return kind.Enqueue(ctx, "first", Unique("key")) })
	second := startEditor(f, func(ctx context.Context) error { return kind.Enqueue(ctx, "second", Unique("key"), ID(&id)) })
	first.finish(t, errExited)
	second.finish(t, nil)
	require.NoError(t, r.Drain(t.Context()))
	require.Equal(t, []Job{{ID: id, Kind: "a", Args: `"second"`, Attempts: 1, MaxAttempts: defaultAttempts}}, ran)
	q := f.queue.(*processQueue)
	require.Zero(t, q.promised+len(q.keys))
}
