package jobs

import (
	"cmp"
	"fmt"
	"time"

	"github.com/dblease/dblease/internal/env"
)

const maxConcurrency = 10_000

// Config describes a [Runner]. A zero field means its default.
type Config struct {
	// Concurrency is how many jobs run at once (WORKER_CONCURRENCY, 1).
	Concurrency int
	// PollInterval is how often an idle runner looks for jobs from other processes (1 s). A job enqueued in this
	// process wakes it at once.
	PollInterval time.Duration
	// ClaimTimeout is how long a claim lasts without being renewed, before another worker takes the job over (1 min).
	ClaimTimeout time.Duration
	// Grace is how long running jobs get to finish once the runner's context has ended (10 s). Negative means none.
	Grace time.Duration
	// Backoff is the wait before a job's second attempt (1 s). It doubles with each attempt up to an hour, and is cut
	// by up to a quarter at random.
	Backoff time.Duration
}

// ConfigFromEnv reads WORKER_CONCURRENCY. If that is unset, Concurrency is 1.
func ConfigFromEnv() (Config, error) {
	n, _, err := env.Int("WORKER_CONCURRENCY", "", 1, maxConcurrency)
	return Config{Concurrency: cmp.Or(n, 1)}, err
}

func (c Config) resolve() (Config, error) {
	c.Concurrency = cmp.Or(c.Concurrency, 1)
	c.PollInterval = cmp.Or(c.PollInterval, time.Second)
	c.ClaimTimeout = cmp.Or(c.ClaimTimeout, time.Minute)
	c.Grace = cmp.Or(c.Grace, 10*time.Second)
	c.Backoff = cmp.Or(c.Backoff, time.Second)
	switch {
	case c.Concurrency < 1 || c.Concurrency > maxConcurrency:
		return c, fmt.Errorf("dblease: WORKER_CONCURRENCY (Config.Concurrency) is %d; want 1 to %d",
			c.Concurrency, maxConcurrency)
	case c.PollInterval < 0 || c.Backoff < 0:
		return c, fmt.Errorf("dblease: the jobs' PollInterval is %v and Backoff %v; want neither below 0",
			c.PollInterval, c.Backoff)
	case c.ClaimTimeout < 10*time.Millisecond:
		return c, fmt.Errorf("dblease: the jobs' ClaimTimeout is %v; want 10 * time.Millisecond or more", c.ClaimTimeout)
	}
	return c, cmp.Or(
		env.CheckUnit("the jobs' PollInterval", c.PollInterval, time.Millisecond),
		env.CheckUnit("the jobs' Grace", c.Grace, time.Millisecond),
		env.CheckUnit("the jobs' Backoff", c.Backoff, time.Millisecond),
	)
}
