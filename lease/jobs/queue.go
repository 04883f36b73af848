package jobs

import (
	"context"
	"errors"
	"math"
	"sync"
	"time"

	"github.com/dblease/dblease/lease"
)

var (
	// ErrQueueFull means that a process queue has dropped the new job.
	ErrQueueFull = errors.New("dblease: the job queue is full")
	// ErrNotFound means that no failed job has the given ID.
	ErrNotFound = errors.New("dblease: there is no such failed job")
)

// never is how long it is until a job is due, when there is none.
const never = time.Duration(math.MaxInt64)

// Queue holds jobs. Make one with [NewProcessQueue] or [NewDatabaseQueue]. Goroutines and runners may share it.
type Queue interface {
	// Failed lists up to limit jobs that have used up their attempts, by rising ID, starting above afterID.
	Failed(ctx context.Context, afterID int64, limit int) ([]Job, error)
	// Retry gives a failed job all its attempts again.
	Retry(ctx context.Context, id int64) error
	// Discard deletes a failed job.
	Discard(ctx context.Context, id int64) error

	// add stores a job, as part of any InTx on the runner's db.
	add(ctx context.Context, db *lease.DB, j Job, w when) error
	// beat adds the schedule's job if its time has come, and returns when to ask again.
	beat(ctx context.Context, db *lease.DB, s *schedule) (time.Duration, error)
	// next returns how long it is until a job of these kinds is due. It only reads.
	next(ctx context.Context, kinds []string) (time.Duration, error)
	// claim takes up to n due jobs, and counts an attempt for each.
	claim(ctx context.Context, by claimant, kinds []string, n int) ([]Job, error)

	// These three pass over any job whose claim is no longer the claimant's.
	renew(ctx context.Context, by claimant, ids []int64) (kept []int64, err error)
	finish(ctx context.Context, by claimant, ids []int64) error
	release(ctx context.Context, by claimant, id int64, v verdict) error

	changes() *signal
	// stranded counts the waiting jobs that would be lost with this process.
	stranded() int
}

// Job is a job as a queue holds it.
type Job struct {
	ID          int64  `db:"id"`
	Kind        string `db:"kind"`
	Args        string `db:"args"` // JSON
	Attempts    int    `db:"attempts"`
	MaxAttempts int    `db:"max_attempts"`
	Error       string `db:"error"` // of the last attempt that failed
}

// when says when a job is first due: after a delay, and not before a time.
type when struct {
	delay time.Duration
	at    time.Time
}

// claimant is one call of Runner.Run.
type claimant struct {
	token   string
	timeout time.Duration
}

// verdict says what becomes of a job that has not succeeded. The zero verdict puts it back in its old place.
type verdict struct {
	ran    bool          // the attempt counts
	delay  time.Duration // before the next attempt, if it ran
	failed bool          // there is no next attempt
	text   string
}

// schedule is one call of Kind.Every.
type schedule struct {
	job      Job
	interval time.Duration
	due      time.Time // when to call beat; it belongs to the runner's loop
}

// signal wakes all who wait for a change.
type signal struct {
	mu   sync.Mutex // guards wake
	wake chan struct{}
}

// wait returns a channel that the next fire closes.
func (s *signal) wait() <-chan struct{} {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.wake == nil {
		s.wake = make(chan struct{})
	}
	return s.wake
}

func (s *signal) fire() {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.wake != nil {
		close(s.wake)
		s.wake = nil
	}
}
