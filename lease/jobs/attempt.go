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
	claimed
	cancel context.CancelCauseFunc

	// These belong to the job's goroutine until it sends the attempt to the dispatcher.
	err, cause error
	stack      []byte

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
	a := &attempt{claimed: j, cancel: cancel}
	d.held[j.ID] = a
	switch {
	case stopping:
		a.collected = true
		a.verdict = &verdict{}
	case j.Attempts > j.MaxAttempts:
		const text = "its last attempt never ended: the process died, or could not renew its claim"
		d.db.Logger().Error("dblease: a job has failed for good", "job", j.Kind, "id", j.ID, "error", text)
		a.collected = true
		a.verdict = &verdict{failed: true, text: text}
	default:
		d.active++
		d.busy[j.Kind]++
		go d.work(ctx, a, d.ended)
	}
}

func (r *Runner) work(ctx context.Context, a *attempt, ended chan<- *attempt) {
	setUp := r.registered()
	h := setUp.handlers[a.Kind]
	defer func() {
		if value := recover(); value != nil {
			cause, isError := value.(error)
			if !isError {
				cause = fmt.Errorf("%v", value)
			}
			a.err = fmt.Errorf("panic: %w", cause)
			a.stack = debug.Stack()
		}
		a.cause = context.Cause(ctx)
		a.cancel(nil)
		ended <- a
	}()
	a.err = errExited
	timed := ctx // the cause of ctx is the runner's doing, while a timeout is the job's
	if h.timeout > 0 {
		var cancel context.CancelFunc
		timed, cancel = context.WithTimeout(ctx, h.timeout)
		defer cancel()
	}
	own := timed
	if a.Carried != "" {
		own = setUp.restore(own, a.Carried)
	}
	a.err = r.db.Run(own, a.Kind, func(ctx context.Context) error { return h.run(ctx, a.Args) })
	if forGood, later := wishes(a.err); later != nil && forGood == nil && timed.Err() != nil {
		a.err = timed.Err() // otherwise a job that always times out could run for ever
	}
}

// Permanent marks an error, so that the job which returns it fails at once, with no further attempt. It may be wrapped. A nil
// error stays nil.
func Permanent(err error) error {
	if err == nil {
		return nil
	}
	return &permanent{err}
}

type permanent struct{ error }

func (p *permanent) Unwrap() error { return p.error }

// Snooze returns an error that makes its job run again after d, without using up an attempt. It may be wrapped.
func Snooze(d time.Duration) error { return &snooze{d} }

type snooze struct{ delay time.Duration }

func (s *snooze) Error() string { return fmt.Sprint("dblease: the job is put off for ", s.delay) }

// wishes finds what a job's error asks for.
func wishes(err error) (forGood *permanent, later *snooze) {
	defer func() { _ = recover() }() // it may be a nil pointer, whose methods panic
	forGood, _ = errors.AsType[*permanent](err)
	later, _ = errors.AsType[*snooze](err)
	return forGood, later
}

// judge decides what becomes of a job that has returned, and logs a failure.
func (r *Runner) judge(a *attempt) *verdict {
	forGood, later := wishes(a.err)
	switch {
	case a.err == nil:
		return nil
	case a.cause != nil: // it was cancelled, through no fault of its own
		return &verdict{}
	case later != nil && forGood == nil:
		return &verdict{snoozed: true, delay: later.delay}
	}
	text := fmt.Sprint(a.err)
	text = strings.ToValidUTF8(strings.ReplaceAll(text[:min(len(text), maxErrorText)], "\x00", ""), "\uFFFD")
	v := &verdict{ran: true, failed: forGood != nil || a.Attempts >= a.MaxAttempts, text: text}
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
