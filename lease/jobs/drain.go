package jobs

import (
	"context"
	"errors"
	"fmt"
)

// Drain runs the jobs of r's kinds until none is due or running, those that they enqueue too. It is meant for tests. It returns the
// errors of the attempts that failed, joined, and stops at the first error of the queue itself. It adds no recurring jobs, and
// waits for a due job that an open transaction holds up through [Unique].
//
// If ctx ends first, Drain stops as Run does, and also returns the context's error. It cannot be called while r is running.
func (r *Runner) Drain(ctx context.Context) error {
	var failures []error
	err := r.dispatch(ctx, func(d *dispatcher) {
		d.onFailure = func(j Job, err error) {
			failures = append(failures, fmt.Errorf("dblease: the job %q with the ID %d has failed: %w", j.Kind, j.ID, err))
		}
		if err := d.runDue(ctx); err != nil {
			failures = append(failures, err)
		}
	})
	return errors.Join(append(failures, err)...)
}

// runDue runs jobs until there is nothing more to do now.
func (d *dispatcher) runDue(ctx context.Context) error {
	for ctx.Err() == nil {
		wait := d.pass(d.patient, ctx, nil)
		if d.failure != nil || d.idle {
			return d.failure
		}
		d.await(ctx, wait)
	}
	return ctx.Err()
}
