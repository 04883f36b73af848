package jobs

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"math"
	"math/rand/v2"
	"runtime/debug"
	"strings"
	"time"

	dberrors "github.com/dblease/dblease/errors"
)

const (
	maxBackoff   = time.Hour
	maxErrorText = 4000
)

var (
	errStopping  = errors.New("dblease: the job runner is stopping")
	errClaimLost = errors.New("dblease: the job's claim was lost")
	errExited    = errors.New("dblease: the job called runtime.Goexit")
)

// attempt is one run of a job.
type attempt struct {
	Job
	cancel context.CancelCauseFunc

	// These belong to the job's goroutine until it sends the attempt to the dispatcher.
	err, cause error
	stack      []byte

	// These belong to the dispatcher.
	collected bool
	verdict   *verdict // nil for a success
}

// launch starts a job that has been claimed, unless it is too late for that.
func (d *dispatcher) launch(j Job, stopping bool) {
	if d.held[j.ID] != nil {
		return // its claim ran out behind a long wait for a lock, and has come back to us
	}
	ctx, cancel := context.WithCancelCause(d.working)
	a := &attempt{Job: j, cancel: cancel}
	d.held[j.ID] = a
	switch {
	case stopping:
		a.collected, a.verdict = true, &verdict{}
	case j.Attempts > j.MaxAttempts:
		const text = "its last attempt never ended: the process died, or could not renew its claim"
		d.db.Logger().Error("dblease: a job has failed for good", "job", j.Kind, "id", j.ID, "error", text)
		a.collected, a.verdict = true, &verdict{failed: true, text: text}
	default:
		d.active++
		go d.work(ctx, a, d.ended)
	}
}

func (r *Runner) work(ctx context.Context, a *attempt, ended chan<- *attempt) {
	r.mu.Lock()
	handler := r.handlers[a.Kind]
	r.mu.Unlock()
	defer func() {
		if value := recover(); value != nil {
			cause, isError := value.(error)
			if !isError {
				cause = fmt.Errorf("%v", value)
			}
			a.err, a.stack = fmt.Errorf("panic: %w", cause), debug.Stack()
		}
		a.cause = context.Cause(ctx)
		a.cancel(nil)
		ended <- a
	}()
	a.err = errExited
	a.err = r.db.Run(ctx, a.Kind, func(ctx context.Context) error { return handler(ctx, a.Args) })
}

// judge decides what becomes of a job that has returned, and logs a failure.
func (r *Runner) judge(a *attempt) *verdict {
	switch {
	case a.err == nil:
		return nil
	case a.cause != nil: // it was cancelled, through no fault of its own
		return &verdict{}
	}
	text := fmt.Sprint(a.err)
	text = strings.ToValidUTF8(strings.ReplaceAll(text[:min(len(text), maxErrorText)], "\x00", ""), "\uFFFD")
	v := &verdict{ran: true, failed: a.Attempts >= a.MaxAttempts, text: text}
	log := r.db.Logger().With("job", a.Kind, "id", a.ID, "attempt", a.Attempts, loggable(a.err))
	if a.stack != nil {
		log = log.With("stack", string(a.stack))
	}
	if v.failed {
		log.Error("dblease: a job has failed for good")
		return v
	}
	full := min(float64(r.cfg.Backoff)*math.Exp2(float64(a.Attempts-1)), float64(max(maxBackoff, r.cfg.Backoff)))
	v.delay = time.Duration(full * (1 - rand.Float64()/4))
	log.Warn("dblease: a job has failed, and will be tried again", "in", v.delay.Round(time.Millisecond))
	return v
}

// loggable gives only the code of an engine's error, whose text may quote data.
func loggable(err error) (attr slog.Attr) {
	defer func() { // a job's error may be a nil pointer, whose methods panic
		if recover() != nil {
			attr = slog.String("error", fmt.Sprintf("a %T that panics when examined", err))
		}
	}()
	if code := dberrors.Code(err); code != "" {
		return slog.String("code", code)
	}
	return slog.Any("error", err)
}
