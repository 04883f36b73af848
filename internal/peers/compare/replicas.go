package main

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"sync/atomic"
	"time"

	"github.com/jmoiron/sqlx"

	"github.com/dblease/dblease/internal/testdb"
	"github.com/dblease/dblease/lease"
	"github.com/dblease/dblease/pool"
)

// replicated is a primary and its standby. The writer stands for another process.
type replicated struct {
	primary, standby string
	writer, counter  *sqlx.DB
}

// replicas measures what exact answers cost, and the share of reads that still reach the standby.
func (s *suite) replicas() {
	primary := must(testdb.NewServer())
	defer primary.Close()
	r := replicated{primary: primary.URL(), writer: sized("pgx", primary.URL(), 1)}
	defer r.writer.Close()
	r.writer.MustExec(fill + "; ANALYZE")
	standby := must(primary.NewStandby())
	defer standby.Close()
	r.standby = standby.URL()
	r.counter = sized("pgx", r.standby, 1)
	defer r.counter.Close()

	fmt.Println("\nA request of one read on a replica, one at a time: median and p99 in ms, exact and with ReplicaLag at 1 s")
	for _, delay := range []time.Duration{0, time.Millisecond} {
		for _, rate := range []int{0, 100} {
			s.priceOfExactness(r, delay, rate)
		}
	}
	fmt.Println("\nShare of reads that the standby answers, while another process writes to their table")
	for _, rate := range []int{0, 100, 1000} {
		s.standbysShare(r, rate)
	}
}

// write changes the table that is read, so many times a second, until it is stopped.
func (r replicated) write(rate int) (stop func() (achieved float64)) {
	var stopped atomic.Bool
	var writing sync.WaitGroup
	began, written := time.Now(), 0
	writing.Go(func() {
		for ; rate > 0 && !stopped.Load(); written++ {
			time.Sleep(time.Until(began.Add(time.Duration(written) * time.Second / time.Duration(rate))))
			r.writer.MustExec(writeSQL, written%tableRows)
		}
	})
	return func() float64 {
		stopped.Store(true)
		writing.Wait()
		return float64(written) / time.Since(began).Seconds()
	}
}

func onReplica(db *lease.DB) work {
	read := leased(db, sqlxStore(db).point)
	return func(ctx context.Context, n int) error { return read(lease.Replica(ctx), n) }
}

// priceOfExactness times the two kinds of request in turn. delay is added to each round trip to either server.
func (s *suite) priceOfExactness(r replicated, delay time.Duration, rate int) {
	urls := []string{r.primary, r.standby}
	for i := 0; i < len(urls) && delay > 0; i++ {
		proxy, closeProxy, err := testdb.NewProxy(urls[i], delay)
		check(err)
		defer closeProxy()
		urls[i] = proxy.URL
	}
	exact := open(pool.Config{URL: urls[0], Replicas: urls[1:]})
	lagging := open(pool.Config{URL: urls[0], Replicas: urls[1:], ReplicaLag: time.Second})
	defer r.write(rate)()
	var times [2][]float64
	for n, began := 0, time.Now(); time.Since(began) < 10*s.slice; n++ {
		for i, db := range []*lease.DB{exact, lagging} {
			asked := time.Now()
			check(onReplica(db)(context.Background(), n))
			times[i] = append(times[i], time.Since(asked).Seconds()*1000)
		}
	}
	check(errors.Join(exact.Close(), lagging.Close()))
	fmt.Printf("  %3v added, %3d writes a second: %.2f and %.2f, against %.2f and %.2f\n",
		delay, rate, median(times[0]), percentile99(times[0]), median(times[1]), percentile99(times[1]))
}

// standbysShare goes by the standby's own count of index scans.
func (s *suite) standbysShare(r replicated, rate int) {
	count := func(query string) (n int) {
		check(r.counter.Get(&n, query))
		return n
	}
	scans := func() int {
		for count("SELECT count(*) FROM pg_stat_activity WHERE backend_type = 'client backend'") > 1 {
			time.Sleep(10 * time.Millisecond) // a session reports its counts when it ends
		}
		return count("SELECT sum(idx_scan) FROM pg_stat_user_tables")
	}
	before := scans()
	db := open(pool.Config{URL: r.primary, Replicas: []string{r.standby}})
	stopWriting := r.write(rate)
	var reads atomic.Int64
	var clients sync.WaitGroup
	for client := range poolSize { // more clients than the replica has connections would overflow to the primary
		clients.Go(func() {
			for n, began := 0, time.Now(); time.Since(began) < 10*s.slice; n++ {
				check(onReplica(db)(context.Background(), client*997+n))
				reads.Add(1)
			}
		})
	}
	clients.Wait()
	achieved := stopWriting()
	check(db.Close())
	fmt.Printf("  %4.0f writes a second: %5.1f%% of %d\n", achieved, 100*float64(scans()-before)/float64(reads.Load()), reads.Load())
}
