package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/jmoiron/sqlx"

	"github.com/dblease/dblease"
	dberrors "github.com/dblease/dblease/errors"
	"github.com/dblease/dblease/internal/testdb"
	"github.com/dblease/dblease/lease"
	"github.com/dblease/dblease/lease/jobs"
	"github.com/dblease/dblease/pool"
)

// service is one pool, as a handler uses it. request gives a handler whatever lease it has.
type service struct {
	name      string
	request   func(ctx context.Context, handle func(context.Context) error) error
	statement func(ctx context.Context, query string) error
}

func unleased(ctx context.Context, handle func(context.Context) error) error { return handle(ctx) }

func sqlService(name string, db sqlx.ExecerContext) service {
	s := service{name, unleased, func(ctx context.Context, query string) error { _, err := db.ExecContext(ctx, query); return err }}
	if leases, ok := db.(*lease.DB); ok {
		s.request = func(ctx context.Context, handle func(context.Context) error) error {
			return leases.Run(ctx, "request", handle)
		}
	}
	return s
}

// outcome is what became of one request.
type outcome struct {
	began, took time.Duration
	statements  int
	err         error
}

// arrive starts requests at a fixed rate, and returns their outcomes. Each client hangs up after patience.
func arrive(rate float64, length, patience time.Duration, request func(context.Context, *outcome) error) []outcome {
	outcomes, start := make([]outcome, int(rate*length.Seconds())), time.Now()
	var clients sync.WaitGroup
	for n := range outcomes {
		o := &outcomes[n]
		o.began = time.Duration(float64(n) / rate * float64(time.Second))
		time.Sleep(o.began - time.Since(start))
		clients.Go(func() {
			ctx, hangUp := context.WithCancel(context.Background())
			defer hangUp()
			defer time.AfterFunc(patience, hangUp).Stop()
			began := time.Now()
			o.err = request(ctx, o)
			o.took = time.Since(began)
		})
	}
	clients.Wait()
	return outcomes
}

func count(outcomes []outcome, keep func(outcome) bool) (n float64) {
	for _, o := range outcomes {
		if keep(o) {
			n++
		}
	}
	return n
}

func served(o outcome) bool  { return o.err == nil }
func refused(o outcome) bool { return dberrors.Retryable(o.err) }

func p99(outcomes []outcome) time.Duration {
	sorted := slices.SortedFunc(slices.Values(outcomes), func(a, b outcome) int { return cmp.Compare(a.took, b.took) })
	return sorted[len(sorted)*99/100].took.Round(100 * time.Microsecond)
}

// fourStatements is the request of the overload rows.
func (s service) fourStatements(ctx context.Context, o *outcome) error {
	return s.request(ctx, func(ctx context.Context) error {
		for ; o.statements < 4; o.statements++ {
			if err := s.statement(ctx, "SELECT pg_sleep(0.005)"); err != nil {
				return err
			}
		}
		return nil
	})
}

func quietly(cfg pool.Config) *lease.DB {
	return open(cfg, lease.WithLogger(slog.New(slog.DiscardHandler)))
}

func (s *suite) overload() {
	server := must(testdb.NewServer())
	defer server.Close()
	db, hasty := quietly(pool.Config{URL: server.URL()}), quietly(pool.Config{URL: server.URL(), Timeout: 500 * time.Millisecond})
	conns, std := openPgx(server.URL()), sized("pgx", server.URL(), poolSize)
	defer func() { check(errors.Join(db.Close(), hasty.Close(), std.Close())); conns.Close() }()
	ours := sqlService("dblease", db)
	native := service{"pgxpool", unleased, func(ctx context.Context, query string) error { _, err := conns.Exec(ctx, query); return err }}
	capacity := max(capacityOf(native.fourStatements), capacityOf(ours.fourStatements))
	fmt.Printf("\nOverload: capacity is %.0f requests a second\n", capacity)
	for _, times := range []float64{2, 10} {
		for _, service := range []service{ours, sqlService("sqlx", std), native} {
			goodput(service.name, times, capacity, service.fourStatements)
		}
	}
	burst := arrive(1e6, time.Duration(3*capacity)*time.Microsecond, time.Minute, ours.fourStatements)
	fmt.Printf("  a burst of %d patient callers: %.0f served\n", len(burst), count(burst, served))
	pingsBeside(hasty, capacity)
	jobsBeside(hasty, capacity)
	s.manyRefusals()
	s.queuedWriters()
	slowNeighbour(server.URL(), std)
	s.overloadWithPauses(server.URL())
	s.overloadOfWriters()
}

// goodput prints the requests that succeed under a steady overload, as a share of capacity.
func goodput(name string, times, capacity float64, request func(context.Context, *outcome) error) {
	const warmUp, length = 5 * time.Second, 9 * time.Second
	all := arrive(times*capacity, length, time.Second, request)
	late := all[len(all)*int(warmUp.Seconds())/int(length.Seconds()):]
	finished := count(all, func(o outcome) bool { return served(o) && o.began+o.took > warmUp && o.began+o.took < length })
	fmt.Printf("  %4.1f times, %-8s goodput %3.0f%%; of the rest, %3.0f%% got a retryable error\n", times, name,
		100*finished/(length-warmUp).Seconds()/capacity, 100*count(late, refused)/(float64(len(late))-count(late, served)))
}

// capacityOf returns the best rate of a closed loop.
func capacityOf(request func(context.Context, *outcome) error) (capacity float64) {
	for range 2 {
		rate, _ := (&suite{slice: time.Second}).measure(entrant{clients: 2 * poolSize, work: func(ctx context.Context, _ int) error {
			return request(ctx, new(outcome))
		}})
		capacity = max(capacity, rate)
	}
	return capacity
}

func (s *suite) overloadWithPauses(url string) {
	db := quietly(pool.Config{URL: url, ReclaimIdle: time.Millisecond})
	defer db.Close()
	request := func(ctx context.Context, _ *outcome) error {
		return db.Run(ctx, "request", func(ctx context.Context) error {
			_, err := db.ExecContext(ctx, "SELECT 1")
			time.Sleep(5 * time.Millisecond)
			for i := 0; i < 3 && err == nil; i++ {
				_, err = db.ExecContext(ctx, "SELECT pg_sleep(0.01)")
			}
			return err
		})
	}
	capacity := capacityOf(request)
	fmt.Printf("A read, a pause of 5 ms and three 10 ms statements, with ReclaimIdle at 1 ms: capacity is %.0f\n", capacity)
	goodput("dblease", 1.5, capacity, request)
	goodput("dblease", 2, capacity, request)
}

func (s *suite) overloadOfWriters() {
	db := quietly(pool.Config{URL: s.file()})
	defer db.Close()
	db.MustExec("CREATE TABLE visits (n INT)")
	request := func(ctx context.Context, _ *outcome) error {
		return db.InTx(ctx, nil, func(ctx context.Context) (err error) {
			for i := 0; i < 4 && err == nil; i++ {
				_, err = db.ExecContext(ctx, "INSERT INTO visits VALUES (1)")
				time.Sleep(2 * time.Millisecond)
			}
			return err
		})
	}
	capacity := capacityOf(request)
	fmt.Printf("SQLite, a transaction of four inserts 2 ms apart: capacity is %.0f\n", capacity)
	goodput("dblease", 2, capacity, request)
	goodput("dblease", 4, capacity, request)
}

func pingsBeside(db *lease.DB, capacity float64) {
	var pings sync.WaitGroup
	pings.Go(func() {
		arrive(2, 5*time.Second, time.Second, func(ctx context.Context, _ *outcome) error { return db.PingContext(ctx) })
	})
	all := arrive(1.7*capacity, 5*time.Second, time.Second, sqlService("", db).fourStatements)
	pings.Wait()
	fmt.Printf("  1.7 times, with pings that have no lease: %.0f fail midway; %.3f checkouts a request\n",
		count(all, func(o outcome) bool { return o.err != nil && o.statements > 0 }), float64(db.LeaseStats().Checkouts)/count(all, served))
}

func jobsBeside(db *lease.DB, capacity float64) {
	ctx, stop := context.WithCancel(context.Background())
	runner := jobs.NewRunner(db, must(jobs.NewDatabaseQueue(ctx, db)), jobs.Config{Concurrency: 2})
	var ran, failed atomic.Int64
	kind := jobs.Register(runner, "work", func(ctx context.Context, _ int) error {
		err := sqlService("", db).fourStatements(ctx, new(outcome))
		ran.Add(1)
		if err != nil {
			failed.Add(1)
		}
		return err
	})
	for n := range 500 {
		check(kind.Enqueue(ctx, n))
	}
	var running sync.WaitGroup
	running.Go(func() {
		time.Sleep(time.Second)
		time.AfterFunc(3500*time.Millisecond, stop)
		check(runner.Run(ctx))
	})
	arrive(2*capacity, 5*time.Second, time.Second, sqlService("", db).fourStatements)
	running.Wait()
	fmt.Printf("  2 times, with two job workers: %d jobs ran in 3.5 s, and %d failed\n", ran.Load(), failed.Load())
}

func (s *suite) manyRefusals() {
	const size = 500
	db := must(dblease.Open(context.Background(), pool.Config{URL: s.file(), Size: size, Timeout: 300 * time.Millisecond},
		lease.WithLogger(slog.New(slog.DiscardHandler))))
	defer db.Close()
	for range size {
		ctx, held, err := db.Acquire(context.Background(), "holder")
		check(err)
		defer held.Release()
		check(sqlxStore(db).point(ctx, 1))
	}
	all := arrive(10_000, 2*time.Second, time.Minute, func(ctx context.Context, _ *outcome) error { return leased(db, sqlxStore(db).point)(ctx, 1) })
	fmt.Printf("  500 holders, 10,000 refusals a second, Timeout 300 ms: p99 %v\n", p99(all))
}

func (s *suite) queuedWriters() {
	db := quietly(pool.Config{URL: s.file()})
	defer db.Close()
	store, long := sqlxStore(db), db.MustBegin()
	time.AfterFunc(3*time.Second, func() { check(long.Commit()) })
	var writes []outcome
	var writers sync.WaitGroup
	var n atomic.Int64
	writers.Go(func() {
		writes = arrive(20, 3*time.Second, time.Minute, func(ctx context.Context, _ *outcome) error {
			return leased(db, func(ctx context.Context, n int) error {
				check(store.point(ctx, n))
				if n%2 == 0 {
					return store.write(ctx, n)
				}
				return db.InTx(ctx, nil, func(ctx context.Context) error { return store.write(ctx, n) })
			})(ctx, int(n.Add(1)))
		})
	})
	reads := arrive(100, 3*time.Second, time.Minute, func(ctx context.Context, _ *outcome) error { return leased(db, store.point)(ctx, 1) })
	writers.Wait()
	fmt.Printf("  SQLite, behind a 3 s write: read p99 %v; %.0f of %d writers served\n", p99(reads), count(writes, served), len(writes))
}

// slowNeighbour runs 200 requests at once that each read, wait 300 ms on another service, and read again.
func slowNeighbour(url string, std *sqlx.DB) {
	services := []service{sqlService("sqlx", std)}
	for _, idle := range []time.Duration{0, 10 * time.Millisecond, time.Millisecond} {
		db := quietly(pool.Config{URL: url, ReclaimIdle: idle})
		defer db.Close()
		services = append(services, sqlService(fmt.Sprint("dblease, ReclaimIdle ", idle), db))
	}
	for _, s := range services {
		burst := func(pause time.Duration) []outcome {
			return arrive(1e6, 200*time.Microsecond, time.Minute, func(ctx context.Context, _ *outcome) error {
				return s.request(ctx, func(ctx context.Context) error {
					if err := s.statement(ctx, "SELECT 1"); err != nil {
						return err
					}
					time.Sleep(pause)
					return s.statement(ctx, "SELECT 2")
				})
			})
		}
		burst(0) // opens the connections
		all := burst(300 * time.Millisecond)
		fmt.Printf("  200 requests that wait 300 ms between two reads, %s: %.0f served, p99 %v\n", s.name, count(all, served), p99(all))
	}
}
