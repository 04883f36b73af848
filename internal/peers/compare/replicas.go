package main

import (
	"context"
	"fmt"
	"net/http"
	"net/http/httptest"
	"time"

	"github.com/dblease/dblease/internal/testdb"
	"github.com/dblease/dblease/pool"
)

// replicas measures the share of reads that reach a standby, by the standby's own count of index scans.
func (s *suite) replicas() {
	primary := must(testdb.NewServer())
	defer primary.Close()
	setUp := sized("pgx", primary.URL(), 1)
	defer setUp.Close()
	setUp.MustExec(fill + "; CREATE TABLE visits (n int); ANALYZE")
	standby := must(primary.NewStandby())
	defer standby.Close()
	counter := sized("pgx", standby.URL(), 1)
	defer counter.Close()
	count := func(query string) (n int) {
		check(counter.Get(&n, query))
		return n
	}
	const scans = "SELECT sum(idx_scan) FROM pg_stat_user_tables"
	fmt.Println("\nShare of reads that reach the replica; one request in ten writes to another table")
	for _, full := range []bool{false, true} {
		db, before := open(pool.Config{URL: primary.URL(), Replicas: []string{standby.URL()}}), count(scans)
		ctx, release := context.WithCancel(context.Background())
		for i := 0; full && i < poolSize; i++ {
			_, held, err := db.Acquire(ctx, "hog")
			check(err)
			context.AfterFunc(ctx, func() { held.Release() })
		}
		point, reads := sqlxStore(db).point, make(chan int, poolSize)
		for client := range poolSize { // more clients than the replica has connections would overflow to the primary
			go func() {
				n := 0
				for start := time.Now(); time.Since(start) < 5*s.slice; n++ {
					db.Middleware(http.HandlerFunc(func(_ http.ResponseWriter, r *http.Request) {
						check(point(r.Context(), client*997+n))
					})).ServeHTTP(httptest.NewRecorder(), httptest.NewRequest(http.MethodGet, "/", nil))
					if n%9 == 0 && full {
						setUp.MustExec("INSERT INTO visits VALUES (1)")
					} else if n%9 == 0 {
						db.MustExec("INSERT INTO visits VALUES (1)")
					}
				}
				reads <- n
			}()
		}
		time.AfterFunc(5*s.slice, release) // reads that the replica has not taken wait until then
		total := 0
		for range poolSize {
			total += <-reads
		}
		release()
		check(db.Close())
		for count("SELECT count(*) FROM pg_stat_activity WHERE backend_type = 'client backend'") > 1 {
			time.Sleep(10 * time.Millisecond) // a session reports its counts when it ends
		}
		fmt.Printf("  primary's pool full: %-5v %6.1f%% of %d\n", full, 100*float64(count(scans)-before)/float64(total), total)
	}
}
