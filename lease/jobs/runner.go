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
	"maps"
	"sync"
	"sync/atomic"
	"time"

	"github.com/dblease/dblease/internal/lender"
	"github.com/dblease/dblease/lease"
)

// Runner runs the jobs of the kinds that are registered with it. Goroutines may share it. A process that only enqueues
// registers its kinds and never calls Run.
type Runner struct {
	db      *lease.DB
	queue   Queue
	cfg     Config
	running atomic.Bool
	warning sync.Once

	mu sync.Mutex // guards the registry
	registry
}

// registry is what has been set up. A copy stays valid, since the map is replaced and the slices are only appended to.
type registry struct {
	handlers  map[string]handler
	schedules []*schedule
	save      func(context.Context) string
	restore   func(context.Context, string) context.Context
	saveTrace func(context.Context) string
	arounds   []func(context.Context, Job, func(context.Context) error) error
	err       error // the first mistake in the set-up
}

// handler is how the jobs of one kind are run.
type handler struct {
	run     func(ctx context.Context, args string) error
	limit   int
	timeout time.Duration
}

// NewRunner makes a runner whose jobs get their leases from db. Run reports a bad cfg.
func NewRunner(db *lease.DB, q Queue, cfg Config) *Runner {
	r := &Runner{db: db, queue: q, registry: registry{handlers: map[string]handler{}}}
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

func (r *Runner) setLocked(kind string, h handler) {
	r.handlers = maps.Clone(r.handlers)
	r.handlers[kind] = h
}

func (r *Runner) registered() registry {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.registry
}

// Carry takes something from the context of Enqueue to the job, such as a tenant. What save returns is stored with the job, and
// may be up to 8 KiB of text. Unless it is empty, restore gets it before each attempt, and returns the job's context, which must
// come from the one that it is given. A runner that has not called Carry leaves such jobs to one that has.
func (r *Runner) Carry(save func(context.Context) string, restore func(context.Context, string) context.Context) {
	_ = r.change(func() error { // Run reports it
		if save == nil || restore == nil {
			return errors.New("dblease: Carry needs both save and restore")
		}
		r.save = save
		r.restore = restore
		return nil
	})
}

// Around wraps each attempt in fn, which calls run to run the job. The first one that is added is the outermost. What fn returns
// decides the attempt. Its context has the job's lease, timeout and carried data already. If the job panics, run returns an error.
func (r *Runner) Around(fn func(ctx context.Context, job Job, run func(context.Context) error) error) {
	_ = r.change(func() error { // Run reports it
		if fn == nil {
			return errors.New("dblease: Around needs a function")
		}
		r.arounds = append(r.arounds, fn)
		return nil
	})
}

// SaveTrace stores what save returns with each job that r enqueues, for [SavedTrace]. Unlike what [Runner.Carry] saves, that is no part
// of a unique key, and any runner may take the job. The package jobsotel uses it to link an attempt to the span that enqueued it.
func (r *Runner) SaveTrace(save func(context.Context) string) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.saveTrace = save
}

// Run runs jobs until ctx ends. Then it claims no more, gives running jobs the grace period, cancels those that are
// left and puts them back, and returns nil. It outlasts a database outage, and fails only for a mistake in the set-up.
//
// A job's context has the values of ctx, a lease named after the job, and no cache.
func (r *Runner) Run(ctx context.Context) error {
	if err := r.dispatch(ctx, func(d *dispatcher) { d.serve(ctx) }); err != nil {
		return err
	}
	if left := r.queue.stranded(); left > 0 {
		r.db.Logger().Warn("dblease: the job runner has stopped with jobs left in memory", "left", left)
	}
	return nil
}

// dispatch calls serve with a new dispatcher, and then sees the running jobs out.
func (r *Runner) dispatch(ctx context.Context, serve func(*dispatcher)) error {
	if !r.running.CompareAndSwap(false, true) {
		return errors.New("dblease: this job runner is already running; raise its Concurrency instead")
	}
	defer r.running.Store(false)
	setUp := r.registered()
	if setUp.err != nil {
		return setUp.err
	}
	if size := r.db.Info().Config.Size; r.cfg.Concurrency >= size {
		r.warning.Do(func() {
			r.db.Logger().Warn("dblease: job workers alone can fill the pool; raise DATABASE_POOL_SIZE or lower "+
				"WORKER_CONCURRENCY", "workers", r.cfg.Concurrency, "size", size)
		})
	}
	d := &dispatcher{
		Runner: r, base: lender.WithGroup(lease.Detach(ctx)), me: claimant{rand.Text(), r.cfg.ClaimTimeout},
		held: map[int64]*attempt{}, busy: map[string]int{}, ended: make(chan *attempt, r.cfg.Concurrency),
		changed: r.queue.changes().wait(), onFailure: func(Job, error) {},
	}
	d.run(ctx, serve)
	return nil
}
