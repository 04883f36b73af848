package jobs

import (
	"context"
	"errors"
	"fmt"
	"runtime/debug"
	"slices"
)

var (
	errStopping  = errors.New("dblease: the job runner is stopping")
	errClaimLost = errors.New("dblease: the job's claim was lost")
	errExited    = errors.New("dblease: the job called runtime.Goexit")
	errAbandoned = errors.New("its last attempt never ended: the process died, or could not renew its claim")
)

// attempt is one run of a job.
type attempt struct {
	claimed
	ctx    context.Context // it ends only by the runner's doing
	cancel context.CancelCauseFunc
	timed  context.Context // it also ends with the kind's Timeout; fixed before the job starts

	// These belong to the job's goroutine until it sends the attempt to the dispatcher.
	err     error
	outcome Outcome

	// These belong to the dispatcher.
	collected bool
	verdict   *verdict // nil for a success
}

// launch starts a job that has been claimed, unless it is too late for that.
func (d *dispatcher) launch(j claimed, stopping bool) {
	if d.held[j.ID] != nil {
		return // its claim ran out behind a long wait for a lock, and has come back to us
	}
	ctx, cancel := context.WithCancelCause(d.working)
	a := &attempt{claimed: j, ctx: ctx, cancel: cancel}
	d.held[j.ID] = a
	switch {
	case stopping:
		a.collected = true
		a.verdict = &verdict{}
	case j.Attempts > j.MaxAttempts:
		text := errAbandoned.Error()
		d.db.Logger().Error("dblease: a job has failed for good", "job", j.Kind, "id", j.ID, "error", text)
		d.onFailure(j.Job, errAbandoned)
		a.collected = true
		a.verdict = &verdict{failed: true, text: text}
	default:
		d.active++
		d.busy[j.Kind]++
		go d.work(a, d.ended)
	}
}

func (r *Runner) work(a *attempt, ended chan<- *attempt) {
	setUp := r.registered()
	h := setUp.handlers[a.Kind]
	a.timed = a.ctx
	if h.timeout > 0 {
		var cancel context.CancelFunc
		a.timed, cancel = context.WithTimeout(a.ctx, h.timeout)
		defer cancel()
	}
	defer func() {
		a.outcome = a.outcomeOf(a.err)
		a.cancel(nil)
		ended <- a
	}()
	defer catch(&a.err)
	a.err = errExited
	ctx := context.WithValue(a.timed, attemptKey{}, a)
	if a.Carried != "" {
		ctx = setUp.restore(ctx, a.Carried)
	}
	run := func(ctx context.Context) (err error) {
		defer catch(&err)
		return h.run(ctx, a.Args)
	}
	for _, around := range slices.Backward(setUp.arounds) {
		inner := run
		run = func(ctx context.Context) error { return around(ctx, a.Job, inner) }
	}
	a.err = a.unlessTimedOut(r.db.Run(ctx, a.Kind, run))
}

// panicked is the error of a job that has panicked.
type panicked struct {
	cause error
	stack []byte
}

func (p *panicked) Error() string { return fmt.Sprint("panic: ", p.cause) }

func (p *panicked) Unwrap() error { return p.cause }

// catch turns a panic into an error. It must be deferred.
func catch(err *error) {
	value := recover()
	if value == nil {
		return
	}
	cause, isError := value.(error)
	if !isError {
		cause = fmt.Errorf("%v", value)
	}
	*err = &panicked{cause, debug.Stack()}
}

type attemptKey struct{}

// Current returns the job that ctx belongs to, if it is the context of one. Its Attempts includes the one that is running.
func Current(ctx context.Context) (Job, bool) {
	a, ok := ctx.Value(attemptKey{}).(*attempt)
	if !ok {
		return Job{}, false
	}
	return a.Job, true
}

// SavedTrace returns what [Runner.SaveTrace] stored with the job that ctx belongs to, or "".
func SavedTrace(ctx context.Context) string {
	if a, ok := ctx.Value(attemptKey{}).(*attempt); ok {
		return a.Trace
	}
	return ""
}
