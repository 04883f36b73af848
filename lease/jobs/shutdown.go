package jobs

import (
	"context"
	"sync"
	"time"
)

// cancelWait is how long a cancelled job gets to return before it is put back regardless.
const cancelWait = 5 * time.Second

// run calls serve, and then sees the running jobs out. A goroutine of its own keeps the time for that, since a
// pass may be waiting for a lock, even one that a job holds.
func (d *dispatcher) run(ctx context.Context, serve func(*dispatcher)) {
	ctx, stop := context.WithCancel(ctx)
	working, cancelJobs := context.WithCancelCause(d.base)
	patient, giveUp := context.WithCancel(d.base)
	d.working = working
	d.patient = patient
	var clock sync.WaitGroup
	defer clock.Wait()
	defer giveUp()
	clock.Go(func() {
		pause := func(limit time.Duration) {
			select {
			case <-time.After(limit):
			case <-patient.Done():
			}
		}
		select {
		case <-ctx.Done():
		case <-patient.Done():
		}
		pause(d.cfg.Grace)
		cancelJobs(errStopping)
		pause(cancelWait)
		giveUp()
	})
	serve(d)
	stop()
	d.windDown(ctx)
}

// windDown records the jobs as they end, and puts back those that do not.
func (d *dispatcher) windDown(stopped context.Context) {
	for d.patient.Err() == nil {
		wait := d.pass(d.patient, stopped, nil)
		if d.active == 0 && len(d.held) == 0 {
			return
		}
		select {
		case a := <-d.ended:
			d.collect(a)
		case <-time.After(wait):
		case <-d.patient.Done():
		}
	}
	if len(d.ended) > 0 {
		d.collect(<-d.ended)
	}
	for _, a := range d.held {
		if !a.collected {
			d.db.Logger().Warn("dblease: a job ignores its cancellation, and is put back while it runs",
				"job", a.Kind, "id", a.ID)
			a.collected = true
			a.verdict = &verdict{}
		}
	}
	last, cancel := context.WithTimeout(d.base, cancelWait)
	defer cancel()
	d.pass(last, stopped, nil) // what it cannot record is taken over when the claim runs out
}
