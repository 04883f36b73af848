package main

import (
	"bytes"
	"context"
	"fmt"
	"net"
	"sync/atomic"
	"time"

	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/dblease/dblease/internal/testdb"
	"github.com/dblease/dblease/lease"
	"github.com/dblease/dblease/pool"
	"github.com/dblease/dblease/pool/postgres"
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
	s.checks(server.URL())
}

// checks measures the pool's checks for changes to the schema, as more and more tables come into use.
func (s *suite) checks(url string) {
	const tables = 3000
	ctx := context.Background()
	var spent atomic.Int64
	db := lease.New(must(postgres.Open(ctx, pool.Config{URL: url, Size: poolSize}, postgres.Configure(func(config *pgxpool.Config) {
		dial := config.ConnConfig.DialFunc
		config.ConnConfig.DialFunc = func(ctx context.Context, network, address string) (net.Conn, error) {
			conn, err := dial(ctx, network, address)
			return &timedConn{Conn: conn, spent: &spent}, err
		}
	}))))
	defer db.Close()
	for first := 0; first < tables; first += 500 {
		db.MustExec(fmt.Sprintf(`DO $$ BEGIN FOR i IN %d..%[1]d + 499 LOOP
			EXECUTE format('CREATE TABLE t%%s (id int PRIMARY KEY, a int, b text)', i); END LOOP; END $$`, first))
	}
	ours := entrant{name: "dblease", clients: poolSize / 2, work: func(ctx context.Context, _ int) error {
		return db.GetContext(ctx, new(int), "SELECT 1")
	}}
	fmt.Println("\nShare of one connection's time that checks of the schema take, in a database of", tables, "tables")
	for _, used := range []int{30, 300, tables} {
		for i := range used {
			db.MustExec(fmt.Sprint("SELECT * FROM t", i))
		}
		keepBusy := func(d time.Duration) {
			for began := time.Now(); time.Since(began) < d; time.Sleep(time.Millisecond) {
				check(ours.work(ctx, 0))
			}
		}
		keepBusy(4 * time.Second) // what has just been learnt is checked once by itself
		spent.Store(0)
		began := time.Now()
		keepBusy(10 * time.Second)
		fmt.Printf("  %4d in use: %.2f%%\n", used, 100*float64(spent.Load())/float64(time.Since(began)))
	}
	conns := openPgx(url)
	defer conns.Close()
	long := *s
	long.slice = max(s.slice, 2*time.Second) // so that each round has a check
	long.rounds = min(s.rounds, 5)
	long.row("PostgreSQL SELECT 1, with all those tables in use", ours, entrant{name: "pgxpool", clients: ours.clients,
		work: func(ctx context.Context, _ int) error { return conns.QueryRow(ctx, "SELECT 1").Scan(new(int)) }})
}

// timedConn adds up the time from each of dblease's questions about the schema to the end of its answer.
type timedConn struct {
	net.Conn
	spent *atomic.Int64
	since atomic.Pointer[time.Time] // up to when the current question has been counted; nil if the last message was no question
}

func (c *timedConn) Write(p []byte) (int, error) {
	c.since.Store(nil)
	if bytes.Contains(p, []byte("SET LOCAL jit")) {
		c.since.Store(new(time.Now()))
	}
	return c.Conn.Write(p)
}

func (c *timedConn) Read(p []byte) (int, error) {
	n, err := c.Conn.Read(p)
	if since := c.since.Load(); since != nil {
		c.spent.Add(int64(time.Since(*since)))
		c.since.Store(new(time.Now()))
	}
	return n, err
}
