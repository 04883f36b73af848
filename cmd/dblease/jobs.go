package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"text/tabwriter"
	"time"

	"github.com/dblease/dblease"
	"github.com/dblease/dblease/internal/dburl"
	"github.com/dblease/dblease/lease"
	"github.com/dblease/dblease/lease/jobs"
)

type jobsCommand struct {
	URL string `placeholder:"URL" help:"The database. The default is DATABASE_URL."`

	Counts  jobsCounts  `cmd:"" default:"1" help:"Count the jobs by kind and state. This is the default."`
	Failed  jobsFailed  `cmd:"" help:"List the jobs that have failed for good."`
	Retry   jobsRetry   `cmd:"" help:"Give failed jobs all their attempts again."`
	Discard jobsDiscard `cmd:"" help:"Delete jobs that wait or have failed."`
	Upgrade jobsUpgrade `cmd:"" help:"Create the job tables, or bring them to this release's format."`
}

type (
	jobsCounts  struct{}
	jobsUpgrade struct{}
	jobsFailed  struct {
		Args  bool  `help:"Also print each job's arguments and its last error, which may quote them."`
		After int64 `placeholder:"ID" help:"Start after this job."`
		Limit int   `default:"100" help:"The most jobs to list."`
	}
	jobsRetry struct {
		IDs []int64 `arg:"" name:"id"`
	}
	jobsDiscard jobsRetry
)

// with opens the queue for fn. Only an upgrade may create or change the tables.
func (c *jobsCommand) with(ctx context.Context, upgrade bool, fn func(jobs.Queue) error) (err error) {
	cfg, err := target{URL: c.URL, Processes: 1}.config()
	if err != nil {
		return err
	}
	if u, err := dburl.Parse(cfg.URL); err == nil && u.Backend == dburl.SQLite {
		if path, err := u.File(); err == nil {
			if _, err := os.Stat(path); err != nil {
				return fmt.Errorf("DATABASE_URL names no database, and this command creates none: %s", dburl.Redact(err.Error()))
			}
		}
	}
	db, err := dblease.Open(ctx, cfg)
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, db.Close()) }()
	if err := db.GetContext(lease.Primary(ctx), new(int), "SELECT version FROM dblease_jobs_format WHERE version >= 3"); err != nil && !upgrade {
		return fmt.Errorf("cannot read job tables of this release's format; `dblease jobs upgrade` creates or upgrades them: %w", err)
	}
	q, err := jobs.NewDatabaseQueue(ctx, db)
	if err != nil {
		return err
	}
	return fn(q)
}

func (jobsUpgrade) Run(ctx context.Context, out io.Writer, c *jobsCommand) error {
	return c.with(ctx, true, func(jobs.Queue) error {
		_, err := fmt.Fprintln(out, "The job tables are up to date.")
		return err
	})
}

func (jobsCounts) Run(ctx context.Context, out io.Writer, c *jobsCommand) error {
	return c.with(ctx, false, func(q jobs.Queue) error {
		counts, err := q.Counts(ctx)
		if err != nil {
			return err
		}
		table := tabwriter.NewWriter(out, 0, 0, 2, ' ', 0)
		fmt.Fprintln(table, "kind\tdue\tdelayed\trunning\tfailed\toldest due")
		for _, n := range counts {
			fmt.Fprintf(table, "%q\t%d\t%d\t%d\t%d\t%v\n", n.Kind, n.Due, n.Delayed, n.Running, n.Failed, n.OldestDue.Round(time.Second))
		}
		return table.Flush()
	})
}

func (f jobsFailed) Run(ctx context.Context, out io.Writer, c *jobsCommand) error {
	if f.Limit < 1 {
		return fmt.Errorf("--limit is %d; want 1 or more", f.Limit)
	}
	return c.with(ctx, false, func(q jobs.Queue) error {
		failed, err := q.Failed(ctx, f.After, f.Limit)
		for _, j := range failed {
			fmt.Fprintf(out, "%d  %q  attempts: %d\n", j.ID, j.Kind, j.Attempts)
			if f.Args {
				fmt.Fprintf(out, "  arguments: %q\n  error: %q\n", j.Args, j.Error)
			}
		}
		switch {
		case len(failed) == f.Limit:
			fmt.Fprintf(out, "There may be more; add --after %d.\n", failed[len(failed)-1].ID)
		case len(failed) == 0 && err == nil:
			fmt.Fprintln(out, "There are no failed jobs to list.")
		}
		return err
	})
}

func (r jobsRetry) Run(ctx context.Context, out io.Writer, c *jobsCommand) error {
	return c.change(ctx, out, r.IDs, "will be tried again", jobs.Queue.Retry)
}

func (d jobsDiscard) Run(ctx context.Context, out io.Writer, c *jobsCommand) error {
	return c.change(ctx, out, d.IDs, "is discarded", jobs.Queue.Discard)
}

func (c *jobsCommand) change(ctx context.Context, out io.Writer, ids []int64, done string, fn func(jobs.Queue, context.Context, int64) error) error {
	return c.with(ctx, false, func(q jobs.Queue) error {
		var failures []error
		for _, id := range ids {
			if err := fn(q, ctx, id); err != nil {
				failures = append(failures, fmt.Errorf("%w (job %d)", err, id))
				continue
			}
			fmt.Fprintf(out, "Job %d %s.\n", id, done)
		}
		return errors.Join(failures...)
	})
}
