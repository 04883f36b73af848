package main

import (
	"context"
	"fmt"
	"log/slog"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/riverqueue/river"
	"github.com/riverqueue/river/riverdriver/riverpgxv5"
	"github.com/riverqueue/river/rivermigrate"

	"github.com/dblease/dblease/internal/testdb"
	"github.com/dblease/dblease/lease"
	"github.com/dblease/dblease/lease/jobs"
	"github.com/dblease/dblease/pool"
)

// queue is one library's database queue, of jobs that do nothing.
type queue struct {
	fill   func(n int) // empties it, and adds n jobs
	left   func() bool // whether any job is not yet recorded as done
	insert func(n int) // adds n jobs in one call of the library
	// start runs workers, which call ran for each job.
	start func(workers int, ran func()) (enqueue, stop func())
}

func (s *suite) jobs() {
	server := must(testdb.NewServer())
	defer server.Close()
	db, conns := open(pool.Config{URL: server.URL()}, lease.WithLogger(slog.New(slog.DiscardHandler))), openPgx(server.URL())
	defer db.Close()
	defer conns.Close()
	ours, theirs := leaseQueue(db), riverQueue(conns)
	for _, workers := range []int{1, 8, 100, 1000} {
		n := min(workers*1000, 20_000)
		s.row(fmt.Sprintf("Jobs drained by %d workers", workers), ours.drain("dblease", workers, n), theirs.drain("River", workers, n))
	}
	s.row("Enqueue to start (the rate is 1 / the median delay)", ours.delay("dblease"), theirs.delay("River"))
	s.row("Jobs inserted 10,000 at a time", ours.batch("dblease"), theirs.batch("River"))

	db.MustExec("CREATE SCHEMA few; CREATE SCHEMA many")
	s.backlog("PostgreSQL", server.URL()+"&search_path=few", server.URL()+"&search_path=many")
	s.kinds("PostgreSQL", server.URL())
	s.kinds("SQLite", filepath.Join(s.dir, "kinds.db"))
	s.backlog("SQLite", filepath.Join(s.dir, "few.db"), filepath.Join(s.dir, "many.db"))
}

func (s *suite) kinds(backend, url string) {
	db := open(pool.Config{URL: url}, lease.WithLogger(slog.New(slog.DiscardHandler)))
	defer db.Close()
	for _, workers := range []int{1, 8, 100} {
		s.row(fmt.Sprintf("Jobs of many kinds drained by %d workers, %s", workers, backend),
			ofKinds("one kind", db, workers, 1, 1), ofKinds("100 kinds, 3 priorities", db, workers, 100, 3))
	}
}

// ofKinds times a drain of jobs that are spread evenly over kinds and priorities.
func ofKinds(name string, db *lease.DB, workers, kinds, priorities int) entrant {
	ctx, n := context.Background(), min(900*workers, 6000)
	return entrant{name: name, trial: func() (float64, time.Duration) {
		leaseQueue(db).fill(n)
		db.MustExec(fmt.Sprintf("UPDATE dblease_jobs SET kind = 'kind ' || (id %% %d), priority = id %% %d", kinds, priorities))
		runner := jobs.NewRunner(db, must(jobs.NewDatabaseQueue(ctx, db)), jobs.Config{Concurrency: workers})
		for i := range kinds {
			jobs.Register(runner, fmt.Sprint("kind ", i), func(context.Context, noop) error { return nil })
		}
		began := time.Now()
		check(runner.Drain(ctx))
		return float64(n) / time.Since(began).Seconds(), 0
	}}
}

func (s *suite) backlog(backend, fewURL, manyURL string) {
	few, many := open(pool.Config{URL: fewURL}), open(pool.Config{URL: manyURL})
	defer few.Close()
	defer many.Close()
	small, large := leaseQueue(few).behind("1,000 waiting", 1000), leaseQueue(many).behind("1,000,000 waiting", 1_000_000)
	s.row("One worker behind a backlog, "+backend, small, large)
	if title := "One worker behind a backlog that is delayed or of lower priority, " + backend; strings.Contains(title, s.only) {
		for _, db := range []*lease.DB{few, many} { // the statistics stay as they were
			db.MustExec(`UPDATE dblease_jobs SET priority = id % 2 * 2 - 1, due = due + id % 2 * 9000000000000
				WHERE id < (SELECT max(id) - 500 FROM dblease_jobs)`)
			if backend == "PostgreSQL" {
				db.MustExec("VACUUM dblease_jobs") // the update has left a million dead rows
			}
		}
		s.row(title, small, large)
	}
	if title := "One worker behind a backlog of a kind at its limit, " + backend; strings.Contains(title, s.only) {
		s.row(title, behindLimit("1,000 waiting", few, 1000), behindLimit("1,000,000 waiting", many, 1_000_000))
	}
}

// behindLimit times 300 jobs that are due after a backlog of another kind. That kind has a limit of one, and its first job
// does not end until they have.
func behindLimit(name string, db *lease.DB, backlog int) entrant {
	const n = 300
	ctx := context.Background()
	fill := sync.OnceFunc(func() { leaseQueue(db).fill(backlog) })
	return entrant{name: name, trial: func() (float64, time.Duration) {
		fill()
		runner := jobs.NewRunner(db, must(jobs.NewDatabaseQueue(ctx, db)), jobs.Config{Concurrency: 2})
		started, done := make(chan time.Time, n), make(chan struct{})
		jobs.Register(runner, "noop", func(context.Context, noop) error { <-done; return nil }).Limit(1)
		quick := jobs.Register(runner, "quick", func(context.Context, noop) error { started <- time.Now(); return nil })
		check(quick.EnqueueMany(ctx, make([]noop, n)))
		running, cancel := context.WithCancel(ctx)
		var stopped sync.WaitGroup
		stopped.Go(func() { check(runner.Run(running)) })
		defer func() { cancel(); close(done); stopped.Wait() }()
		first := <-started
		for range n - 1 {
			<-started
		}
		return n / time.Since(first).Seconds(), 0
	}}
}

// batch times one insertion of many jobs into an empty queue.
func (q queue) batch(name string) entrant {
	const n = 10_000
	return entrant{name: name, trial: func() (float64, time.Duration) {
		q.fill(0)
		began := time.Now()
		q.insert(n)
		return n / time.Since(began).Seconds(), 0
	}}
}

// drain times n jobs from the start of the first until the database has them all as done.
func (q queue) drain(name string, workers, n int) entrant {
	return entrant{name: name, trial: func() (float64, time.Duration) {
		q.fill(n)
		first, stop := q.run(workers, n, func() {})
		defer stop()
		for q.left() {
			time.Sleep(time.Millisecond)
		}
		return float64(n) / time.Since(first).Seconds(), 0
	}}
}

// behind times 300 jobs at the head of a backlog, and then replaces them.
func (q queue) behind(name string, backlog int) entrant {
	const n = 300
	fill := sync.OnceFunc(func() { q.fill(backlog) })
	return entrant{name: name, trial: func() (float64, time.Duration) {
		fill()
		var ran atomic.Int64
		first, stop := q.run(1, n, func() { ran.Add(1) })
		rate := n / time.Since(first).Seconds()
		stop()
		enqueue, stop := q.start(0, nil)
		defer stop()
		for range ran.Load() {
			enqueue()
		}
		return rate, 0
	}}
}

// run starts workers, and returns once n jobs have started, with the time at which the first did.
func (q queue) run(workers, n int, each func()) (first time.Time, stop func()) {
	var count atomic.Int64
	began, last := make(chan time.Time, 1), make(chan struct{})
	_, stop = q.start(workers, func() {
		each()
		switch count.Add(1) {
		case 1:
			began <- time.Now()
		case int64(n):
			close(last)
		}
	})
	<-last
	return <-began, stop
}

// delay times single jobs that reach idle workers in the same process.
func (q queue) delay(name string) entrant {
	return entrant{name: name, trial: func() (float64, time.Duration) {
		q.fill(0)
		started := make(chan time.Time)
		enqueue, stop := q.start(poolSize, func() { started <- time.Now() })
		defer stop()
		delays := make([]time.Duration, 101)
		for i := range delays {
			time.Sleep(10 * time.Millisecond) // longer than River's cooldown
			began := time.Now()
			enqueue()
			delays[i] = (<-started).Sub(began)
		}
		slices.Sort(delays)
		return 1 / delays[50].Seconds(), delays[99]
	}}
}

func leaseQueue(db *lease.DB) queue {
	ctx := context.Background()
	table := must(jobs.NewDatabaseQueue(ctx, db))
	return queue{
		fill: func(n int) {
			if db.Info().Backend == "postgres" {
				db.MustExec("TRUNCATE dblease_jobs")
			} else {
				db.MustExec("DELETE FROM dblease_jobs")
			}
			db.MustExec(fmt.Sprintf(`WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n WHERE i < %d)
				INSERT INTO dblease_jobs (kind, args, max_attempts, due) SELECT 'noop', '{}', 20, i FROM n WHERE i <= %[1]d;
				ANALYZE dblease_jobs`, n))
		},
		insert: func(n int) {
			check(jobs.Register[noop](jobs.NewRunner(db, table, jobs.Config{}), "noop", nil).EnqueueMany(ctx, make([]noop, n)))
		},
		left: func() (left bool) {
			check(db.Get(&left, "SELECT EXISTS (SELECT 1 FROM dblease_jobs)"))
			return left
		},
		start: func(workers int, ran func()) (enqueue, stop func()) {
			runner := jobs.NewRunner(db, table, jobs.Config{Concurrency: workers})
			kind := jobs.Register(runner, "noop", func(context.Context, noop) error { ran(); return nil })
			running, cancel := context.WithCancel(ctx)
			var stopped sync.WaitGroup
			if workers > 0 {
				stopped.Go(func() { check(runner.Run(running)) })
			}
			return func() { check(kind.Enqueue(ctx, noop{})) }, func() { cancel(); stopped.Wait() }
		},
	}
}

type noop struct{}

func (noop) Kind() string { return "noop" }

// riverQueue has the shortest pauses between fetches that River allows, where its default is 100 ms.
func riverQueue(conns *pgxpool.Pool) queue {
	ctx, driver, quiet := context.Background(), riverpgxv5.New(conns), slog.New(slog.DiscardHandler)
	must(must(rivermigrate.New(driver, &rivermigrate.Config{Logger: quiet})).Migrate(ctx, rivermigrate.DirectionUp, nil))
	return queue{
		fill: func(n int) {
			must(conns.Exec(ctx, fmt.Sprintf(`TRUNCATE river_job; INSERT INTO river_job (kind, args, max_attempts, state)
				SELECT 'noop', '{}', 20, 'available' FROM generate_series(1, %d); ANALYZE river_job`, n)))
		},
		insert: func(n int) {
			must(must(river.NewClient(driver, &river.Config{Logger: quiet})).InsertMany(ctx, slices.Repeat([]river.InsertManyParams{{Args: noop{}}}, n)))
		},
		left: func() (left bool) {
			check(conns.QueryRow(ctx, "SELECT EXISTS (SELECT 1 FROM river_job WHERE state IN ('available', 'running'))").Scan(&left))
			return left
		},
		start: func(workers int, ran func()) (enqueue, stop func()) {
			kinds := river.NewWorkers()
			river.AddWorker(kinds, river.WorkFunc(func(context.Context, *river.Job[noop]) error { ran(); return nil }))
			client := must(river.NewClient(driver, &river.Config{
				Workers: kinds, Logger: quiet, FetchCooldown: river.FetchCooldownMin, FetchPollInterval: 20 * time.Millisecond,
				Queues: map[string]river.QueueConfig{river.QueueDefault: {MaxWorkers: workers}},
			}))
			check(client.Start(ctx))
			return func() { must(client.Insert(ctx, noop{}, nil)) }, func() { check(client.Stop(ctx)) }
		},
	}
}
