package jobs

import (
	"cmp"
	"context"
	"database/sql"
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
	pending  []*entry // by rising ID, which is the order of arrival
	promised int      // places kept for jobs whose transactions are still open
	full     bool     // a job has been dropped, and the queue has not been down to half since
	running  map[int64]*entry
	failed   []*entry // by rising ID
}

type entry struct {
	Job
	due time.Time
}

// NewProcessQueue returns a queue in memory, whose jobs are lost when the process ends. It holds 1,000 pending jobs,
// and keeps the newest 1,000 that have failed.
func NewProcessQueue() Queue { return &processQueue{running: map[int64]*entry{}} }

func (q *processQueue) changes() *signal { return &q.changed }

func (q *processQueue) add(ctx context.Context, db *lease.DB, j Job, w when) error {
	e := &entry{Job: j, due: time.Now().Add(w.delay)}
	if w.at.After(e.due) {
		e.due = w.at
	}
	if kept, first := q.promise(); !kept {
		if first {
			db.Logger().Warn("dblease: the process queue is full, and new jobs are being dropped", "job", j.Kind)
		}
		return ErrQueueFull
	}
	var rolledBack atomic.Bool
	db.AfterRollback(ctx, func() {
		rolledBack.Store(true)
		q.mu.Lock()
		defer q.mu.Unlock()
		q.promised--
	})
	db.AfterCommit(ctx, func() {
		defer q.changed.fire()
		q.mu.Lock()
		defer q.mu.Unlock()
		q.promised--
		q.lastID++
		e.ID, q.pending = q.lastID, append(q.pending, e)
	})
	if rolledBack.Load() {
		return sql.ErrTxDone
	}
	return nil
}

// promise keeps a place if there is one, and otherwise reports whether this refusal is the first of its episode.
func (q *processQueue) promise() (kept, first bool) {
	q.mu.Lock()
	defer q.mu.Unlock()
	taken := len(q.pending) + q.promised
	if taken >= processLimit {
		first, q.full = !q.full, true
		return false, first
	}
	q.full = q.full && taken > processLimit/2
	q.promised++
	return true, false
}

func (q *processQueue) beat(ctx context.Context, db *lease.DB, s *schedule) (time.Duration, error) {
	if s.due.IsZero() {
		return s.interval, nil
	}
	_ = q.add(ctx, db, s.job, when{}) // a full queue has warned
	return s.interval - time.Since(s.due)%s.interval, nil
}

func (q *processQueue) next(_ context.Context, kinds []string) (time.Duration, error) {
	q.mu.Lock()
	defer q.mu.Unlock()
	now, next := time.Now(), never
	for _, e := range q.pending {
		if slices.Contains(kinds, e.Kind) {
			next = min(next, e.due.Sub(now))
		}
	}
	return next, nil
}

func (q *processQueue) claim(_ context.Context, _ claimant, kinds []string, n int) (jobs []Job, _ error) {
	q.mu.Lock()
	defer q.mu.Unlock()
	now := time.Now()
	q.pending = slices.DeleteFunc(q.pending, func(e *entry) bool {
		if len(jobs) == n || e.due.After(now) || !slices.Contains(kinds, e.Kind) {
			return false
		}
		e.Attempts++
		q.running[e.ID], jobs = e, append(jobs, e.Job)
		return true
	})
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
	if e.due, e.Error = time.Now().Add(v.delay), cmp.Or(v.text, e.Error); !v.ran {
		e.Attempts--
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
		e.Attempts, q.pending = 0, insert(q.pending, e)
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
