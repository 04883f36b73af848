package main

import (
	"context"
	"fmt"
	"io"
	"slices"
	"text/tabwriter"
	"time"

	"github.com/dblease/dblease/internal/dburl"
	"github.com/dblease/dblease/lease"
	"github.com/dblease/dblease/lease/jobs"
	"github.com/dblease/dblease/pool"
)

type doctorCommand struct{ target }

// checkup gathers what the doctor finds.
type checkup struct {
	cfg       pool.Config // as the service would have it
	processes int
	facts     [][2]string
	advice    []string
}

func (c *checkup) fact(name, value string) { c.facts = append(c.facts, [2]string{name, value}) }

func (c *checkup) advise(format string, args ...any) {
	c.advice = append(c.advice, fmt.Sprintf(format, args...))
}

// Run is called by kong.
func (d *doctorCommand) Run(ctx context.Context, out io.Writer) error {
	cfg, err := d.config()
	if err != nil {
		return err
	}
	workers, err := jobs.ConfigFromEnv()
	if err != nil {
		return err
	}
	u, err := dburl.Parse(cfg.URL)
	if err != nil {
		return err
	}
	c := &checkup{cfg: cfg, processes: d.Processes}
	if u.Backend == dburl.Postgres {
		err = c.postgres(ctx)
	} else {
		err = c.sqlite(ctx, u)
	}
	if err != nil {
		return err
	}
	concurrency := workers.Concurrency
	if concurrency >= c.cfg.Size {
		c.advise("WORKER_CONCURRENCY is %d, so job workers alone can fill the pool of %d. Raise DATABASE_POOL_SIZE to "+
			"cover concurrent requests plus workers.", concurrency, c.cfg.Size)
	}

	table := tabwriter.NewWriter(out, 0, 0, 2, ' ', 0)
	fmt.Fprintf(table, "backend\t%s\nDATABASE_URL\t%s\nDATABASE_POOL_SIZE\t%d\nDATABASE_POOL_TIMEOUT_MS\t%d\n"+
		"DATABASE_BUSY_TIMEOUT_MS\t%d\nDATABASE_POOL_RECLAIM_MS\t%d\nWORKER_CONCURRENCY\t%d\nprocesses\t%d\n",
		u.Backend, dburl.Redact(cfg.URL), c.cfg.Size, max(c.cfg.Timeout, 0).Milliseconds(),
		max(c.cfg.BusyTimeout, 0).Milliseconds(), c.cfg.ReclaimIdle.Milliseconds(), concurrency, c.processes)
	for _, fact := range c.facts {
		fmt.Fprintf(table, "%s\t%s\n", fact[0], fact[1])
	}
	fmt.Fprintln(table)
	for _, advice := range c.advice {
		fmt.Fprintln(table, "Advice:", advice)
	}
	if len(c.advice) == 0 {
		fmt.Fprintln(table, "No advice: all looks well.")
	}
	return table.Flush()
}

// roundTrip notes the median time of the simplest statement.
func (c *checkup) roundTrip(ctx context.Context, db *lease.DB) error {
	times := make([]time.Duration, 11)
	for i := range times {
		start := time.Now()
		if err := db.PingContext(ctx); err != nil {
			return err
		}
		times[i] = time.Since(start)
	}
	slices.Sort(times)
	median := times[len(times)/2].Round(time.Microsecond)
	c.fact("round-trip time", median.String())
	if median > 2*time.Millisecond {
		c.advise("A round trip takes %v, and a request holds its connection through every one. Move the service "+
			"closer to the database, or expect to need a larger pool.", median)
	}
	return nil
}
