package jobs

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"math"
	"math/rand/v2"
	"strings"
	"time"

	dberrors "github.com/dblease/dblease/errors"
)

const (
	maxBackoff   = time.Hour
	maxErrorText = 4000
)

// Outcome is what an attempt comes to.
type Outcome string

// The outcomes of an attempt.
const (
	Succeeded   Outcome = "succeeded"
	Retried     Outcome = "retried"     // it failed, and the job will be tried again
	Failed      Outcome = "failed"      // the job has failed for good
	Snoozed     Outcome = "snoozed"     // see [Snooze]
	Interrupted Outcome = "interrupted" // by a shutdown or a lost claim, so it does not count as a failure
)

// OutcomeOf returns what the attempt that ctx belongs to comes to if it ends now with err. It is for [Runner.Around], and returns ""
// outside a job.
func OutcomeOf(ctx context.Context, err error) Outcome {
	a, ok := ctx.Value(attemptKey{}).(*attempt)
	if !ok {
		return ""
	}
	return a.outcomeOf(a.unlessTimedOut(err))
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

// inside returns the error of type E that a job's error wraps, or nil.
func inside[E error](err error) (found E) {
	defer func() { _ = recover() }() // it may be a nil pointer, whose methods panic
	found, _ = errors.AsType[E](err)
	return found
}

func snoozes(err error) bool { return inside[*snooze](err) != nil && inside[*permanent](err) == nil }

// unlessTimedOut replaces a Snooze that comes after the timeout. Otherwise a job that always times out could run for ever.
func (a *attempt) unlessTimedOut(err error) error {
	if snoozes(err) && a.timed.Err() != nil {
		return a.timed.Err()
	}
	return err
}

func (a *attempt) outcomeOf(err error) Outcome {
	switch {
	case err == nil:
		return Succeeded
	case a.ctx.Err() != nil:
		return Interrupted
	case snoozes(err):
		return Snoozed
	case inside[*permanent](err) != nil, a.Attempts >= a.MaxAttempts:
		return Failed
	}
	return Retried
}

// judge decides what becomes of a job that has returned, and logs a failure.
func (r *Runner) judge(a *attempt) *verdict {
	switch a.outcome {
	case Succeeded:
		return nil
	case Interrupted:
		return &verdict{}
	case Snoozed:
		return &verdict{snoozed: true, delay: inside[*snooze](a.err).delay}
	}
	text := fmt.Sprint(a.err)
	text = strings.ToValidUTF8(strings.ReplaceAll(text[:min(len(text), maxErrorText)], "\x00", ""), "\uFFFD")
	v := &verdict{ran: true, failed: a.outcome == Failed, text: text}
	log := r.db.Logger().With("job", a.Kind, "id", a.ID, "attempt", a.Attempts, loggable(a.err))
	if p := inside[*panicked](a.err); p != nil {
		log = log.With("stack", string(p.stack))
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
