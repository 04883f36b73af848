package jobs

import (
	"cmp"
	"context"
	"errors"
	"math"
	"sync"
	"time"

	"github.com/jmoiron/sqlx"

	"github.com/dblease/dblease/lease"
)

var (
	// ErrQueueFull means that a process queue has dropped the new job.
	ErrQueueFull = errors.New("dblease: the job queue is full")
	// ErrNotFound means that no job has the given ID. From Retry, it means that no failed job has.
	ErrNotFound = errors.New("dblease: there is no such job to retry or discard")
	// ErrRunning means that a job cannot be discarded, because a worker has it.
	ErrRunning = errors.New("dblease: the job is running")
)

// never is how long it is until a job is due, when there is none.
const never = time.Duration(math.MaxInt64)

// Queue holds jobs. Make one with [NewProcessQueue] or [NewDatabaseQueue]. Goroutines and runners may share it.
type Queue interface {
	// Failed lists up to limit jobs that have used up their attempts, by rising ID, starting above afterID.
	Failed(ctx context.Context, afterID int64, limit int) ([]Job, error)
	// Retry gives a failed job all its attempts again.
	Retry(ctx context.Context, id int64) error
	// Discard deletes a job that waits or has failed. It returns [ErrRunning] for one that is running.
	Discard(ctx context.Context, id int64) error
	// Counts describes each kind that has jobs, in the order of their names. It reads the whole queue.
	Counts(ctx context.Context) ([]Count, error)

	// add stores all of the jobs or none, as part of any InTx on the runner's db.
	add(ctx context.Context, db *lease.DB, b batch) error
	// beat adds the schedule's job if its time has come, and returns when to ask again.
	beat(ctx context.Context, db *lease.DB, s *schedule) (time.Duration, error)
	// next returns how long it is until a wanted job is due. It only reads.
	next(ctx context.Context, w wanted) (time.Duration, error)
	// claim takes up to n due jobs, and counts an attempt for each. It first finishes those that are done.
	claim(ctx context.Context, by claimant, w wanted, n int, done ...int64) ([]claimed, error)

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

// Count says how many jobs of one kind are in each state.
type Count struct {
	Kind      string        `db:"kind"`
	Due       int           `db:"due"`     // wait for a worker
	Delayed   int           `db:"delayed"` // wait for their time, or for a retry
	Running   int           `db:"running"`
	Failed    int           `db:"failed"`
	OldestDue time.Duration `db:"oldest_due"` // the longest that any job has waited for a worker
}

func byKind(a, b Count) int { return cmp.Compare(a.Kind, b.Kind) }

// batch is one or more new jobs that differ only in their arguments.
type batch struct {
	kind     string
	args     []string // JSON
	attempts int
	priority int
	delay    time.Duration // they are first due after this, and not before at
	at       time.Time
	key      string // see uniqueKey; "" if it is not unique
	carried  string
	trace    string
	id       *int64 // where the ID of the one job goes, if it is wanted
	tx       sqlx.ExecerContext
}

// claimed is a job as a runner gets it.
type claimed struct {
	Job
	Carried string `db:"carried"`
	Trace   string `db:"trace"`
}

// wanted says which jobs a runner can take now.
type wanted struct {
	room    map[string]int // how many of each kind; above 0
	carried bool           // also those with carried data

	// thorough is set about once in keyPatience. A quicker search may pass over a job whose duplicates keep it locked without taking
	// its key.
	thorough bool
}

// claimant is one call of Runner.Run.
type claimant struct {
	token   string
	timeout time.Duration
}

// verdict says what becomes of a job that has not succeeded. The zero verdict puts it back in its old place.
type verdict struct {
	ran     bool          // the attempt counts
	snoozed bool          // it does not count, and the job waits all the same
	delay   time.Duration // before the next attempt, if it ran or snoozed
	failed  bool          // there is no next attempt
	text    string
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
