package jobs

import (
	"cmp"
	"context"
	"database/sql"
	"errors"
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
	pending  []*entry       // by rising ID, which is the order of arrival
	promised int            // places kept for jobs whose transactions are still open
	open     map[string]int // the unique keys of those transactions; a job that holds one does not start
	full     bool           // a job has been dropped, and the queue has not been down to half since
	running  map[int64]*entry
	failed   []*entry // by rising ID
}

type entry struct {
	claimed
	due      time.Time
	priority int
	turn     int64  // its place among jobs of its priority
	key      string // until it first starts
}

// NewProcessQueue returns a queue in memory, whose jobs are lost when the process ends. It holds 1,000 pending jobs,
// and keeps the newest 1,000 that have failed.
func NewProcessQueue() Queue {
	return &processQueue{running: map[int64]*entry{}, open: map[string]int{}}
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
	places, kept, first := q.promise(b)
	if !kept {
		if first {
			db.Logger().Warn("dblease: the process queue is full, and new jobs are being dropped", "job", b.kind)
		}
		return ErrQueueFull
	}
	end := func(commit bool) {
		defer q.changed.fire()
		q.mu.Lock()
		defer q.mu.Unlock()
		q.promised -= places
		q.open[b.key]--
		if q.open[b.key] <= 0 {
			delete(q.open, b.key)
		}
		if !commit || q.holdsLocked(b.key) {
			return
		}
		for _, args := range b.args {
			q.lastID++
			q.lastTurn++
			job := Job{ID: q.lastID, Kind: b.kind, Args: args, MaxAttempts: b.attempts}
			q.pending = append(q.pending, &entry{claimed{job, b.carried}, due, b.priority, q.lastTurn, b.key})
		}
	}
	var rolledBack atomic.Bool
	db.AfterRollback(ctx, func() { rolledBack.Store(true); end(false) })
	db.AfterCommit(ctx, func() { end(true) })
	if rolledBack.Load() {
		return sql.ErrTxDone
	}
	return nil
}

func (q *processQueue) holdsLocked(key string) bool {
	return key != "" && slices.ContainsFunc(q.pending, func(e *entry) bool { return e.key == key })
}

// promise keeps the places that a batch needs if there are enough, and otherwise reports whether this refusal is the first of its
// episode.
func (q *processQueue) promise(b batch) (places int, kept, first bool) {
	q.mu.Lock()
	defer q.mu.Unlock()
	if !q.holdsLocked(b.key) {
		places = len(b.args)
	}
	taken := len(q.pending) + q.promised
	if places > 0 && taken+places > processLimit {
		first = !q.full
		q.full = true
		return 0, false, first
	}
	q.full = q.full && taken > processLimit/2
	q.promised += places
	if b.key != "" {
		q.open[b.key]++
	}
	return places, true, false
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

func (q *processQueue) offersLocked(e *entry, w wanted) bool {
	return w.room[e.Kind] > 0 && (w.carried || e.Carried == "") && q.open[e.key] == 0
}

func (q *processQueue) next(_ context.Context, w wanted) (time.Duration, error) {
	q.mu.Lock()
	defer q.mu.Unlock()
	now, next := time.Now(), never
	for _, e := range q.pending {
		if q.offersLocked(e, w) {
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
	due := slices.DeleteFunc(slices.Clone(q.pending), func(e *entry) bool { return e.due.After(now) || !q.offersLocked(e, w) })
	slices.SortFunc(due, func(a, b *entry) int { return cmp.Or(cmp.Compare(b.priority, a.priority), cmp.Compare(a.turn, b.turn)) })
	for _, e := range due {
		if len(jobs) < n && taken[e.Kind] < w.room[e.Kind] {
			taken[e.Kind]++
			e.Attempts = e.Attempts + 1
			e.key = ""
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
			c.Due = c.Due + 1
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
