package jobs

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"math"
	"strings"
	"time"
	"unicode/utf8"
)

const (
	maxArgs         = 1 << 20
	maxName         = 200
	defaultAttempts = 20
)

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
		case name == "" || len(name) > maxName || !utf8.ValidString(name) || strings.ContainsRune(name, 0):
			return fmt.Errorf("dblease: a job's name is %.50q; want 1 to %d bytes of text", name, maxName)
		case r.handlers[name] != nil:
			return fmt.Errorf("dblease: the job %q is registered twice", name)
		}
		r.kinds = append(r.kinds, name)
		r.handlers[name] = func(ctx context.Context, text string) error {
			var args T
			if json.Unmarshal([]byte(text), &args) != nil { // its message may quote them
				return fmt.Errorf("dblease: the job's arguments do not decode as %T", args)
			}
			return fn(ctx, args)
		}
		return nil
	})
	return k
}

// Option adjusts one job.
type Option func(*options)

type options struct {
	when
	attempts int
}

// After makes the job wait for d.
func After(d time.Duration) Option { return func(o *options) { o.delay = max(d, 0) } }

// At makes the job wait until t. A database queue goes by the database's clock.
func At(t time.Time) Option { return func(o *options) { o.at = t } }

// MaxAttempts sets how often the job is tried before it is kept as failed. The default is 20.
func MaxAttempts(n int) Option { return func(o *options) { o.attempts = n } }

// Enqueue adds a job. Inside InTx the job exists only if the transaction commits. The arguments may take 1 MiB as JSON.
func (k *Kind[T]) Enqueue(ctx context.Context, args T, opts ...Option) error {
	o := options{attempts: defaultAttempts}
	for _, opt := range opts {
		opt(&o)
	}
	if o.attempts < 1 {
		return fmt.Errorf("dblease: MaxAttempts is %d for the job %q; want 1 or more", o.attempts, k.name)
	}
	j, err := k.job(args, min(o.attempts, math.MaxInt32-1))
	if err != nil {
		return err
	}
	return k.runner.queue.add(ctx, k.runner.db, j, o.when)
}

// Every adds a job once in each interval, for as long as the runner runs.
//
// On a database queue the windows are counted from 1970 in UTC, and all processes together add one job in each window
// during which any of them runs. On a process queue the first job comes one interval after the runner starts.
func (k *Kind[T]) Every(interval time.Duration, args T) {
	r := k.runner
	j, err := k.job(args, defaultAttempts)
	_ = r.change(func() error { // Run reports it
		if interval < time.Millisecond {
			return fmt.Errorf("dblease: the job %q recurs every %v; want 1ms or more", k.name, interval)
		}
		if err == nil {
			r.schedules = append(r.schedules, &schedule{job: j, interval: interval})
		}
		return err
	})
}

func (k *Kind[T]) job(args T, attempts int) (Job, error) {
	data, err := json.Marshal(args)
	j := Job{Kind: k.name, Args: string(data), MaxAttempts: attempts}
	switch {
	case err != nil:
	case len(data) > maxArgs:
		err = fmt.Errorf("they take %d bytes as JSON, and the limit is 1 MiB; store the data and pass its key", len(data))
	case strings.Contains(strings.ReplaceAll(j.Args, `\\`, ""), `\ufffd`): // how Marshal marks the bytes that it drops
		err = errors.New("a string is not valid UTF-8; use []byte")
	}
	if err != nil {
		err = fmt.Errorf("dblease: the arguments of the job %q are refused: %w", k.name, err)
	}
	return j, cmp.Or(k.err, err)
}
