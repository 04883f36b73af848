package main

import (
	"context"
	"fmt"
	"sync/atomic"
	"time"

	"github.com/dblease/dblease/internal/testdb"
	"github.com/dblease/dblease/lease"
	"github.com/dblease/dblease/pool"
)

// tables measures what it costs and gains to follow tables.
func (s *suite) tables() {
	server := must(testdb.NewServer())
	defer server.Close()
	fmt.Println("\nShare of the possible hits, with 5 ms between reads and every request writing to another table")
	for _, url := range []string{s.file(), server.URL()} {
		db := open(pool.Config{URL: url})
		if url == server.URL() {
			db.MustExec(fill)
		}
		db.MustExec("CREATE TABLE visits (n INT)")
		store := sqlxStore(db)
		var requests atomic.Int64
		s.measure(entrant{clients: poolSize, work: leased(db, func(ctx context.Context, n int) error {
			requests.Add(1)
			ctx = lease.Cached(ctx)
			check(store.point(ctx, n))
			time.Sleep(5 * time.Millisecond)
			check(store.point(ctx, n))
			_, err := db.ExecContext(ctx, "INSERT INTO visits VALUES (1)")
			return err
		})})
		fmt.Printf("  %s: %.1f%%\n", db.Info().Backend, 100*float64(db.LeaseStats().CacheHits)/float64(requests.Load()))
		check(db.Close())
	}
	db := open(pool.Config{URL: server.URL()})
	defer db.Close()
	for batch := range 20 {
		db.MustExec(fmt.Sprintf(`DO $$ BEGIN FOR i IN %d..%[1]d + 499 LOOP EXECUTE format('CREATE TABLE t%%s (id int, a int, b int)', i);
			END LOOP; END $$`, batch*500))
	}
	for _, used := range []int{10, 100, 1000} {
		for i := range used {
			db.MustExec(fmt.Sprint("SELECT * FROM t", i))
		}
		looks := make([]float64, 3)
		for i := range looks {
			time.Sleep(1850 * time.Millisecond)
			start := time.Now()
			check(db.Ping())
			looks[i] = time.Since(start).Seconds()
		}
		fmt.Printf("  a look at the schema, with %d of 10,000 tables in use: %.1f ms\n", used, 1000*median(looks))
	}
}
