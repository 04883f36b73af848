package jobs

import (
	"cmp"
	"context"
	"database/sql"
	"errors"
	"fmt"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/dblease/dblease/lease"
)

// processLimit bounds both the pending jobs and the failed ones.
const processLimit = 1000

type processQueue struct {
	changed signal

	mu       sync.Mutex // guards the fields below, and the entries
	lastID   int64
	lastTurn int64
	pending  []*entry          // by rising ID
	promised int               // places kept for jobs whose transactions are still open
	keys     map[string]*entry // the jobs that hold their unique keys, those of open transactions too
	full     bool              // a job has been dropped, and the queue has not been down to half since
	running  map[int64]*entry
	failed   []*entry // by rising ID
}

type entry struct {
	claimed
	due      time.Time
	priority int
	turn     int64  // its place among jobs of its priority; 0 until it is committed
	key      string // its unique key with its carried data, or ""
	open     int    // the open transactions that have enqueued it or a duplicate; it does not start while there are any
}

// NewProcessQueue returns a queue in memory, whose jobs are lost when the process ends. It holds 1,000 pending jobs,
// and keeps the newest 1,000 that have failed.
func NewProcessQueue() Queue {
	return &processQueue{running: map[int64]*entry{}, keys: map[string]*entry{}}
}

func (q *processQueue) changes() *signal { return &q.changed }

func (q *processQueue) add(ctx context.Context, db *lease.DB, b batch) error {
	if b.tx != nil {
		return errors.New("dblease: jobs.In needs a database queue, since a process queue cannot tell whether that transaction commits; use InTx")
	}
	due := time.Now().Add(b.delay)
	if b.at.After(due) {
		due = b.at
	}
	entries, first := q.promise(b)
	if entries == nil {
		if first {
			db.Logger().Warn("dblease: the process queue is full, and new jobs are being dropped", "job", b.kind)
		}
		return ErrQueueFull
	}
	var rolledBack atomic.Bool
	db.AfterRollback(ctx, func() {
		rolledBack.Store(true)
		q.settle(entries, b, due, false)
	})
	db.AfterCommit(ctx, func() { q.settle(entries, b, due, true) })
	if rolledBack.Load() {
		return fmt.Errorf("dblease: the job's transaction has ended, or is one that no leasepgx.DB began: %w", sql.ErrTxDone)
	}
	if b.id != nil {
		*b.id = entries[0].ID
	}
	return nil
}

// promise returns an entry for each job of the batch, which for a duplicate is the one that holds its key. If there are too few places it
// returns none, and reports whether this refusal is the first of its episode.
func (q *processQueue) promise(b batch) (entries []*entry, first bool) {
	q.mu.Lock()
	defer q.mu.Unlock()
	key := ""
	if b.key != "" {
		key = b.key + b.carried
	}
	if e := q.keys[key]; e != nil {
		e.open++
		return []*entry{e}, false
	}
	taken := len(q.pending) + q.promised
	if taken+len(b.args) > processLimit {
		first = !q.full
		q.full = true
		return nil, first
	}
	q.full = q.full && taken > processLimit/2
	q.promised += len(b.args)
	for range b.args {
		q.lastID++
		entries = append(entries, &entry{claimed: claimed{Job: Job{ID: q.lastID}}, key: key, open: 1})
	}
	if key != "" {
		q.keys[key] = entries[0]
	}
	return entries, false
}

// settle ends a promise. Of the transactions that share an entry, the first to commit gives it its arguments and options.
func (q *processQueue) settle(entries []*entry, b batch, due time.Time, commit bool) {
	defer q.changed.fire()
	q.mu.Lock()
	defer q.mu.Unlock()
	for i, e := range entries {
		e.open--
		switch {
		case e.turn != 0:
		case commit:
			e.Kind = b.kind
			e.Args = b.args[i]
			e.MaxAttempts = b.attempts
			e.Carried = b.carried
			e.Trace = b.trace
			e.due = due
			e.priority = b.priority
			q.lastTurn++
			e.turn = q.lastTurn
			q.promised--
			q.pending = insert(q.pending, e)
		case e.open == 0:
			q.promised--
			q.dropKeyLocked(e)
		}
	}
}

func (q *processQueue) dropKeyLocked(e *entry) {
	delete(q.keys, e.key)
	e.key = ""
}

func (q *processQueue) beat(ctx context.Context, db *lease.DB, s *schedule) (time.Duration, error) {
	fire, wait := !s.due.IsZero(), s.interval
	if s.calendar != nil {
		started, next := s.window(time.Now())
		fire = !started.IsZero()
		wait = min(time.Until(next), longestNap)
		s.coming = next
	} else if fire {
		wait -= time.Since(s.due) % s.interval
	}
	if fire {
		_ = q.add(ctx, db, s.batch) // a full queue has warned
	}
	return wait, nil
}

func (w wanted) wants(j claimed) bool { return w.room[j.Kind] > 0 && (w.carried || j.Carried == "") }

func (q *processQueue) next(_ context.Context, w wanted) (time.Duration, error) {
	q.mu.Lock()
	defer q.mu.Unlock()
	now, next := time.Now(), never
	for _, e := range q.pending {
		if w.wants(e.claimed) {
			next = min(next, e.due.Sub(now))
		}
	}
	return next, nil
}

func (q *processQueue) claim(ctx context.Context, by claimant, w wanted, n int, done ...int64) (jobs []claimed, _ error) {
	_ = q.finish(ctx, by, done) // it cannot fail
	q.mu.Lock()
	defer q.mu.Unlock()
	now, taken := time.Now(), map[string]int{}
	ready := slices.DeleteFunc(slices.Clone(q.pending), func(e *entry) bool { return !w.wants(e.claimed) || e.due.After(now) })
	slices.SortFunc(ready, func(a, b *entry) int { return cmp.Or(cmp.Compare(b.priority, a.priority), cmp.Compare(a.turn, b.turn)) })
	for _, e := range ready {
		if len(jobs) == n || taken[e.Kind] == w.room[e.Kind] {
			continue
		}
		if e.open == 0 || now.Sub(e.due) >= keyPatience {
			q.dropKeyLocked(e)
		}
		if e.open == 0 {
			taken[e.Kind]++
			e.Attempts++
			q.running[e.ID] = e
			jobs = append(jobs, e.claimed)
		}
	}
	q.pending = slices.DeleteFunc(q.pending, func(e *entry) bool { return q.running[e.ID] != nil })
	return jobs, nil
}

// renew keeps every claim: a worker cannot die without its queue.
func (q *processQueue) renew(_ context.Context, _ claimant, ids []int64) ([]int64, error) {
	return ids, nil
}

func (q *processQueue) finish(_ context.Context, _ claimant, ids []int64) error {
	q.mu.Lock()
	defer q.mu.Unlock()
	for _, id := range ids {
		delete(q.running, id)
	}
	return nil
}

func (q *processQueue) release(_ context.Context, _ claimant, id int64, v verdict) error {
	q.mu.Lock()
	defer q.mu.Unlock()
	e := q.running[id]
	delete(q.running, id)
	e.due = time.Now().Add(v.delay)
	e.Error = cmp.Or(v.text, e.Error)
	if !v.ran {
		e.Attempts--
	}
	if v.snoozed { // it may do so without end, and must not keep later jobs from running
		q.lastTurn++
		e.turn = q.lastTurn
	}
	if v.failed {
		q.failed = insert(q.failed, e)
		q.failed = slices.Delete(q.failed, 0, max(len(q.failed)-processLimit, 0))
	} else {
		q.pending = insert(q.pending, e) // even if it is full: the job was accepted long ago
	}
	return nil
}

func (q *processQueue) stranded() int {
	q.mu.Lock()
	defer q.mu.Unlock()
	return len(q.pending)
}

func (q *processQueue) Counts(context.Context) (counts []Count, _ error) {
	q.mu.Lock()
	defer q.mu.Unlock()
	of := func(e *entry) *Count {
		i, found := slices.BinarySearchFunc(counts, Count{Kind: e.Kind}, byKind)
		if !found {
			counts = slices.Insert(counts, i, Count{Kind: e.Kind})
		}
		return &counts[i]
	}
	for _, e := range q.pending {
		if c, waited := of(e), time.Since(e.due); waited < 0 {
			c.Delayed++
		} else {
			c.Due++
			c.OldestDue = max(c.OldestDue, waited)
		}
	}
	for _, e := range q.running {
		of(e).Running++
	}
	for _, e := range q.failed {
		of(e).Failed++
	}
	return counts, nil
}

func (q *processQueue) Failed(_ context.Context, afterID int64, limit int) (jobs []Job, _ error) {
	q.mu.Lock()
	defer q.mu.Unlock()
	for _, e := range q.failed {
		if e.ID > afterID && len(jobs) < limit {
			jobs = append(jobs, e.Job)
		}
	}
	return jobs, nil
}

func (q *processQueue) Retry(_ context.Context, id int64) error {
	defer q.changed.fire()
	q.mu.Lock()
	defer q.mu.Unlock()
	if len(q.pending)+q.promised >= processLimit {
		return ErrQueueFull
	}
	e, err := q.takeFailedLocked(id)
	if err == nil {
		q.pending = insert(q.pending, e)
		e.Attempts = 0
		e.due = time.Now()
	}
	return err
}

func (q *processQueue) Discard(_ context.Context, id int64) error {
	q.mu.Lock()
	defer q.mu.Unlock()
	if q.running[id] != nil {
		return ErrRunning
	}
	if i, waits := find(q.pending, id); waits {
		q.dropKeyLocked(q.pending[i])
		q.pending = slices.Delete(q.pending, i, i+1)
		return nil
	}
	_, err := q.takeFailedLocked(id)
	return err
}

func (q *processQueue) takeFailedLocked(id int64) (*entry, error) {
	i, found := find(q.failed, id)
	if !found {
		return nil, ErrNotFound
	}
	e := q.failed[i]
	q.failed = slices.Delete(q.failed, i, i+1)
	return e, nil
}

func find(entries []*entry, id int64) (int, bool) {
	return slices.BinarySearchFunc(entries, id, func(e *entry, id int64) int { return cmp.Compare(e.ID, id) })
}

func insert(entries []*entry, e *entry) []*entry {
	i, _ := find(entries, e.ID)
	return slices.Insert(entries, i, e)
}
