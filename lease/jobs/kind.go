package jobs

import (
	"cmp"
	"context"
	"encoding/json"
	"fmt"
	"strings"
	"time"
	"unicode/utf8"

	"github.com/dblease/dblease/internal/env"
)

const maxName = 200

// Kind enqueues jobs for one function. Goroutines may share it.
type Kind[T any] struct {
	runner *Runner
	name   string
	err    error // from Register
}

// Register makes r run the jobs of this name with fn. Their arguments travel as JSON. A job may run more than once, so
// fn should be safe to repeat.
//
// The name must be new to r, and 1 to 200 bytes of text. If it is not, Run and Enqueue say so.
func Register[T any](r *Runner, name string, fn func(context.Context, T) error) *Kind[T] {
	k := &Kind[T]{runner: r, name: name}
	k.err = r.change(func() error {
		switch {
		case name == "" || len(name) > maxName || !isText(name):
			return fmt.Errorf("dblease: a job's name is %.50q; want 1 to %d bytes of text", name, maxName)
		case strings.Contains(name, carriedPrefix):
			return fmt.Errorf("dblease: a job's name may not contain %q", carriedPrefix)
		case r.handlers[name].run != nil:
			return fmt.Errorf("dblease: the job %q is registered twice", name)
		}
		run := func(ctx context.Context, text string) error {
			var args T
			if json.Unmarshal([]byte(text), &args) != nil { // its message may quote them
				return fmt.Errorf("dblease: the job's arguments do not decode as %T", args)
			}
			return fn(ctx, args)
		}
		r.setLocked(name, handler{run: run, limit: maxConcurrency})
		return nil
	})
	return k
}

func isText(s string) bool { return utf8.ValidString(s) && !strings.ContainsRune(s, 0) }

// Limit lets this runner run at most n jobs of the kind at once. Its other workers go on with other kinds. Run reports an n
// below 1.
func (k *Kind[T]) Limit(n int) *Kind[T] {
	return k.adjust(func(h *handler) error {
		h.limit = n
		if n < 1 {
			return fmt.Errorf("dblease: the Limit of the job %q is %d; want 1 or more", k.name, n)
		}
		return nil
	})
}

// Timeout cancels the context of an attempt after d. Any error that the job then returns counts as a failed attempt, even one
// from [Snooze]. Zero, the default, means no timeout.
func (k *Kind[T]) Timeout(d time.Duration) *Kind[T] {
	return k.adjust(func(h *handler) error {
		h.timeout = d
		if d < 0 {
			return fmt.Errorf("dblease: the Timeout of the job %q is %v; want 0 or more", k.name, d)
		}
		return env.CheckUnit(fmt.Sprintf("the Timeout of the job %q", k.name), d, time.Millisecond)
	})
}

func (k *Kind[T]) adjust(fn func(*handler) error) *Kind[T] {
	_ = k.runner.change(func() error { // Run reports it
		h := k.runner.handlers[k.name]
		err := cmp.Or(k.err, fn(&h))
		if err == nil {
			k.runner.setLocked(k.name, h)
		}
		return err
	})
	return k
}
