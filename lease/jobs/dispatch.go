package jobs

import (
	"context"
	"log/slog"
	"maps"
	"slices"
	"time"

	dberrors "github.com/dblease/dblease/errors"
)

const (
	// contended is the pause after a claim got nothing though a job was due: another claim has that job locked.
	contended = 10 * time.Millisecond
	// queueWait is the time that one pass over the queue may take before it is given up.
	queueWait = 30 * time.Second
)

// dispatcher is the state of one call of Run or Drain, and belongs to its goroutine. It alone talks to the queue,
// so that outcomes, renewals and claims go in batches and the bookkeeping never needs more than one connection.
type dispatcher struct {
	*Runner
	base    context.Context // never ends
	working context.Context // of the jobs; ends with the grace period
	patient context.Context // of the passes; ends cancelWait later
	me      claimant
	held    map[int64]*attempt // the claims: running, or ended and not yet recorded
	active  int                // jobs that are running, those with lost claims too
	busy    map[string]int     // the same by kind
	ended   chan *attempt      // has room for all of them
	changed <-chan struct{}    // from the queue's signal

	renewAt    time.Time
	thoroughAt time.Time
	eager      bool             // a job is probably due, so a claim need not look first
	idle       bool             // the last pass found no job due, and none was running
	failure    error            // of the last pass
	onFailure  func(Job, error) // hears of each attempt that fails
}

// serve runs jobs until ctx ends.
func (d *dispatcher) serve(ctx context.Context) {
	for _, s := range d.registered().schedules {
		s.due = time.Time{}
		s.coming = time.Time{}
	}
	for ctx.Err() == nil {
		d.await(ctx, d.pass(d.patient, ctx, d.registered().schedules))
	}
}

// await waits until there may be something for a pass to do.
func (d *dispatcher) await(ctx context.Context, limit time.Duration) {
	select {
	case <-d.changed:
		d.changed = d.queue.changes().wait()
		d.eager = true
	case a := <-d.ended:
		d.collect(a)
	case <-time.After(limit):
	case <-ctx.Done():
	}
}

// collect takes in a job that has returned, and any others that have.
func (d *dispatcher) collect(a *attempt) {
	for {
		d.active--
		d.busy[a.Kind]--
		a.verdict = d.judge(a)
		a.collected = true
		if a.verdict != nil && a.verdict.ran {
			d.onFailure(a.Job, a.err)
		}
		select {
		case a = <-d.ended:
		default:
			return
		}
	}
}

// pass does what is due on the queue, and returns how long until more is. It starts nothing once serving has ended.
// The end of serving cuts no statement short, which would leave its outcome unknown.
func (d *dispatcher) pass(ctx, serving context.Context, schedules []*schedule) time.Duration {
	ctx, cancel := context.WithTimeout(ctx, queueWait)
	defer cancel()
	wait := d.cfg.PollInterval
	err := d.release(ctx)
	if err == nil && !d.eager { // otherwise the claim takes the successes along
		err = d.finish(ctx)
	}
	if err == nil {
		err = d.renew(ctx)
	}
	if err == nil && serving.Err() == nil {
		wait, err = d.start(ctx, serving, schedules)
	}
	if err == nil {
		err = d.finish(ctx)
	} else {
		d.eager = false // so that a claim which keeps failing holds up no success
	}
	if err != nil {
		wait = min(d.cfg.PollInterval, d.cfg.ClaimTimeout/3, time.Second)
		if d.failure == nil {
			d.warn(err)
		}
	} else if len(d.held) > 0 {
		wait = min(wait, time.Until(d.renewAt))
	}
	d.failure = err
	return wait
}

// warn logs an error of the queue.
func (d *dispatcher) warn(err error) {
	cause := loggable(err)
	if dberrors.Code(err) == notAllowed { // its text names the grant, and quotes no data
		cause = slog.Any("error", err)
	}
	d.db.Logger().Warn("dblease: the job runner cannot use its queue, and will keep trying", cause)
}

// release tells the queue of the jobs that have returned without success. Like finish, it is safe to repeat.
func (d *dispatcher) release(ctx context.Context) error {
	for id, a := range d.held {
		if a.collected && a.verdict != nil {
			if err := d.queue.release(ctx, d.me, id, *a.verdict); err != nil {
				return err
			}
			delete(d.held, id)
		}
	}
	return nil
}

// finish tells the queue of the jobs that have succeeded.
func (d *dispatcher) finish(ctx context.Context) (err error) {
	if done := d.succeeded(); len(done) > 0 {
		err = d.queue.finish(ctx, d.me, done)
		if err == nil {
			d.forget(done)
		}
	}
	return err
}

func (d *dispatcher) succeeded() (ids []int64) {
	for id, a := range d.held {
		if a.collected && a.verdict == nil {
			ids = append(ids, id)
		}
	}
	return ids
}

func (d *dispatcher) forget(ids []int64) {
	for _, id := range ids {
		delete(d.held, id)
	}
}

// renew extends all claims when a third of their time has gone, and cancels the jobs whose claims are lost.
func (d *dispatcher) renew(ctx context.Context) error {
	now := time.Now()
	if len(d.held) > 0 {
		if now.Before(d.renewAt) {
			return nil
		}
		kept, err := d.queue.renew(ctx, d.me, slices.Collect(maps.Keys(d.held)))
		if err != nil {
			return err
		}
		slices.Sort(kept)
		for id, a := range d.held {
			if _, ok := slices.BinarySearch(kept, id); !ok {
				d.db.Logger().Warn("dblease: a job's claim was lost, so it is cancelled here", "job", a.Kind, "id", id)
				a.cancel(errClaimLost)
				delete(d.held, id)
			}
		}
	}
	d.renewAt = now.Add(d.cfg.ClaimTimeout / 3)
	return nil
}

// start adds the recurring jobs that are due, and starts as many jobs as there are free workers.
func (d *dispatcher) start(ctx, serving context.Context, schedules []*schedule) (time.Duration, error) {
	wait := d.cfg.PollInterval
	for _, s := range schedules {
		if time.Until(s.due) <= 0 {
			next, err := d.queue.beat(ctx, d.db, s)
			if err != nil {
				return 0, err
			}
			s.due = time.Now().Add(next)
		}
		wait = min(wait, time.Until(s.due))
	}
	free := d.cfg.Concurrency - d.active
	if free == 0 {
		return wait, nil
	}
	w := d.wants()
	if len(w.room) == 0 {
		d.idle = d.active == 0
		return wait, nil
	}
	if !d.eager {
		if next, err := d.queue.next(ctx, w); err != nil || next > 0 {
			d.idle = d.active == 0
			return min(wait, next), err
		}
	}
	if time.Until(d.thoroughAt) <= 0 {
		w.thorough = true
		d.thoroughAt = time.Now().Add(keyPatience)
	}
	done := d.succeeded()
	jobs, err := d.queue.claim(ctx, d.me, w, free, done...)
	if err == nil {
		d.forget(done)
	}
	for _, j := range jobs {
		d.launch(j, serving.Err() != nil)
	}
	d.eager = len(jobs) == free
	if len(jobs) == 0 {
		return min(wait, contended), err
	}
	return 0, nil
}

// wants says which jobs the kinds' limits leave room for.
func (d *dispatcher) wants() wanted {
	setUp := d.registered()
	w := wanted{room: make(map[string]int, len(setUp.handlers)), carried: setUp.restore != nil}
	for kind, h := range setUp.handlers {
		if room := h.limit - d.busy[kind]; room > 0 {
			w.room[kind] = room
		}
	}
	return w
}
