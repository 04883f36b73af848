// Package bench measures a workload at several pool sizes, and recommends one.
//
// [Sweep] runs the sizes in interleaved rounds, so that a drift in the machine's speed falls on all alike. Each
// measurement has a new [lease.DB] and a warm-up, and only one pool is open at a time.
package bench

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/dblease/dblease/internal/connlimit"
	"github.com/dblease/dblease/internal/dburl"
	"github.com/dblease/dblease/lease"
	"github.com/dblease/dblease/pool"
)

// sweep is one call of Sweep.
type sweep struct {
	Config
	backend  string
	inEffect pool.Config // with the pool's defaults filled in
	limit    int         // of connections at the server; 0 if there is none
	skipped  []int       // sizes above the limit
}

// Sweep measures each size and recommends one. It fails if the workload's first request does.
//
// If ctx ends, it cleans up and returns a report of what it has measured so far, along with the context's error.
func Sweep(ctx context.Context, cfg Config) (*Report, error) {
	cfg, err := cfg.resolve()
	if err != nil {
		return nil, err
	}
	s, start := &sweep{Config: cfg}, time.Now()
	if err := s.survey(ctx); err != nil {
		return nil, err
	}
	tallies := make([]tally, len(s.Sizes))
	total := s.Rounds * len(s.Sizes)
	s.Progress(0, total)
	for step := 0; step < total && ctx.Err() == nil; step++ {
		i := (step + step/len(s.Sizes)) % len(s.Sizes) // each round starts one size further on
		if err := s.measure(ctx, s.Sizes[i], &tallies[i]); err != nil {
			return nil, err
		}
		s.Progress(step+1, total)
	}
	report := &Report{Backend: s.backend, Clients: s.Clients, Rate: s.Rate, Interrupted: ctx.Err() != nil, Settings: s.settings(start)}
	for i := range tallies {
		if len(tallies[i].rates) > 0 {
			report.Results = append(report.Results, tallies[i].result(s.Sizes[i]))
		}
	}
	s.advise(report)
	return report, ctx.Err()
}

// survey learns what the database is, and drops the sizes that would take all of a server's connections.
func (s *sweep) survey(ctx context.Context) error {
	db, err := s.open(ctx, s.Sizes[0])
	if err != nil {
		return err
	}
	defer db.Close()
	info := db.Info()
	s.backend = info.Backend
	s.inEffect = info.Config
	if s.Workload.adjust != nil {
		if err := s.Workload.adjust(info, &s.Pool); err != nil {
			return err
		}
	}
	if info.Backend != dburl.Postgres || info.Config.TransactionPooling {
		return nil
	}
	s.limit, err = connlimit.Read(ctx, db)
	if err != nil {
		return err
	}
	fit, _ := slices.BinarySearch(s.Sizes, s.limit+1)
	s.skipped = s.Sizes[fit:]
	s.Sizes = s.Sizes[:fit]
	if fit == 0 {
		return fmt.Errorf("dblease: every size is above the %d connections that max_connections allows", s.limit)
	}
	return nil
}

func (s *sweep) open(ctx context.Context, size int) (*lease.DB, error) {
	cfg := s.Pool
	cfg.Size = size
	return s.Open(ctx, cfg)
}

// measure adds one round at one size to t. The end of ctx is no error here.
func (s *sweep) measure(ctx context.Context, size int, t *tally) (err error) {
	// Setting up and cleaning up are never interrupted, or a table might be made and not dropped.
	steady := context.WithoutCancel(ctx)
	db, err := s.open(steady, size)
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, db.Close()) }()
	r, err := s.Workload.start(steady, db)
	if r.cleanUp != nil {
		defer func() { err = errors.Join(err, r.cleanUp()) }()
	}
	if err != nil {
		return err
	}
	for n := 0; n < max(r.kinds, 1) && len(t.rates) == 0; n++ {
		if err := r.request(ctx, n); err != nil && ctx.Err() == nil {
			return fmt.Errorf("dblease: the workload failed: %w", err)
		}
	}
	window := s.Duration / time.Duration(s.Rounds)
	newLoad(s.Config, db, r.request).run(ctx, window, t)
	return nil
}

// Workload is what one request does. Make one with [BuiltIn], [Script], [Func] or [Handler].
type Workload struct {
	about string // for the report
	// adjust may refuse the workload, or change how its pools are opened.
	adjust func(pool.Info, *pool.Config) error
	start  func(context.Context, *lease.DB) (running, error)
}

// running is a workload that has been set up on one DB.
type running struct {
	request func(ctx context.Context, n int) error // n counts the requests; goroutines call this at once
	kinds   int                                    // how many values of n it takes to try everything
	cleanUp func() error                           // may be nil
}
