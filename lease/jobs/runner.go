// Package jobs runs background jobs, each on a lease of its own, from a queue in memory or in the database.
//
// Delivery from the database is at least once: if a process dies, or cannot renew its claim, another runs the job
// again.
package jobs

import (
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"sync"
	"sync/atomic"

	"github.com/dblease/dblease/lease"
	"github.com/dblease/dblease/lease/internal/lender"
)

// Runner runs the jobs of the kinds that are registered with it. Goroutines may share it. A process that only enqueues
// registers its kinds and never calls Run.
type Runner struct {
	db      *lease.DB
	queue   Queue
	cfg     Config
	running atomic.Bool
	warning sync.Once

	mu        sync.Mutex // guards the fields below; the slices are only appended to
	handlers  map[string]func(ctx context.Context, args string) error
	kinds     []string
	schedules []*schedule
	err       error // the first mistake in the set-up
}

// NewRunner makes a runner whose jobs get their leases from db. Run reports a bad cfg.
func NewRunner(db *lease.DB, q Queue, cfg Config) *Runner {
	r := &Runner{db: db, queue: q, handlers: map[string]func(context.Context, string) error{}}
	r.cfg, r.err = cfg.resolve()
	return r
}

// change makes a change under mu, and keeps its error for Run.
func (r *Runner) change(fn func() error) error {
	r.mu.Lock()
	err := fn()
	r.err = cmp.Or(r.err, err)
	r.mu.Unlock()
	if err != nil && r.running.Load() {
		r.db.Logger().Error("dblease: a job was not set up", "error", err)
	}
	r.queue.changes().fire()
	return err
}

func (r *Runner) registered() (kinds []string, schedules []*schedule, err error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.kinds, r.schedules, r.err
}

// Run runs jobs until ctx ends. Then it claims no more, gives running jobs the grace period, cancels those that are
// left and puts them back, and returns nil. It outlasts a database outage, and fails only for a mistake in the set-up.
//
// A job's context has the values of ctx, a lease named after the job, and no cache.
func (r *Runner) Run(ctx context.Context) error {
	if !r.running.CompareAndSwap(false, true) {
		return errors.New("dblease: this job runner is already running; raise its Concurrency instead")
	}
	defer r.running.Store(false)
	_, schedules, err := r.registered()
	if err != nil {
		return err
	}
	if size := r.db.Info().Config.Size; r.cfg.Concurrency >= size {
		r.warning.Do(func() {
			r.db.Logger().Warn("dblease: job workers alone can fill the pool; raise DATABASE_POOL_SIZE or lower "+
				"WORKER_CONCURRENCY", "workers", r.cfg.Concurrency, "size", size)
		})
	}
	for _, s := range schedules {
		*s = schedule{job: s.job, interval: s.interval}
	}
	d := &dispatcher{
		Runner: r, base: lender.WithGroup(lease.Detach(ctx)), me: claimant{rand.Text(), r.cfg.ClaimTimeout},
		held: map[int64]*attempt{}, ended: make(chan *attempt, r.cfg.Concurrency),
	}
	d.run(ctx)
	if left := r.queue.stranded(); left > 0 {
		r.db.Logger().Warn("dblease: the job runner has stopped with jobs left in memory", "left", left)
	}
	return nil
}
