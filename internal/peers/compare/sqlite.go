package main

import (
	"context"
	"fmt"
	"os"
	"path/filepath"
	"runtime"
	"strings"
	"sync/atomic"
	"time"

	"github.com/jmoiron/sqlx"
	_ "github.com/mattn/go-sqlite3"
	zombie "zombiezen.com/go/sqlite"
	"zombiezen.com/go/sqlite/sqlitex"

	"github.com/dblease/dblease"
	"github.com/dblease/dblease/internal/testdb"
	"github.com/dblease/dblease/lease"
	"github.com/dblease/dblease/pool"
	"github.com/dblease/dblease/reqcache"
)

// The same durability and pragmas as dblease, in the spelling that both modernc and mattn accept.
const pragmas = "?_journal_mode=WAL&_synchronous=FULL&_busy_timeout=5000&_foreign_keys=on"

// file makes a filled database in WAL mode. Each set-up has its own.
func (s *suite) file() string {
	path := filepath.Join(s.dir, testdb.Name()+".db")
	db := sqlx.MustOpen("sqlite", path+pragmas)
	db.MustExec(fill)
	check(db.Close())
	return path
}

func open(cfg pool.Config, opts ...lease.Option) *lease.DB {
	cfg.Size = poolSize
	return must(dblease.Open(context.Background(), cfg, opts...))
}

func sized(driver, name string, size int) *sqlx.DB {
	db := sqlx.MustOpen(driver, name)
	db.SetMaxOpenConns(size)
	db.SetMaxIdleConns(size)
	return db
}

// expert has prepared statements, a pool of readers and one IMMEDIATE writer.
func expert(driver, path string) store {
	readers, writer := sized(driver, path+pragmas, poolSize), sized(driver, path+pragmas+"&_txlock=immediate", 1)
	point, many, write := must(readers.Preparex(pointSQL)), must(readers.Preparex(rangeSQL)), must(writer.Preparex(writeSQL))
	return store{
		point: func(ctx context.Context, n int) error { return point.GetContext(ctx, new(item), n%tableRows) },
		many:  func(ctx context.Context, n int) error { return many.SelectContext(ctx, new([]item), n%tableRows) },
		write: func(ctx context.Context, n int) error {
			_, err := write.ExecContext(ctx, n%tableRows)
			return err
		},
	}
}

func zombiezen(path string) work {
	conns := must(sqlitex.NewPool(path, sqlitex.PoolOptions{PoolSize: poolSize, PrepareConn: func(c *zombie.Conn) error {
		return sqlitex.ExecuteTransient(c, "PRAGMA foreign_keys = on", nil)
	}}))
	return func(ctx context.Context, n int) error {
		conn, err := conns.Take(ctx)
		if err != nil {
			return err
		}
		defer conns.Put(conn)
		stmt, it := conn.Prep(pointSQL), new(item)
		stmt.BindInt64(1, int64(n%tableRows))
		if found, err := stmt.Step(); !found {
			return fmt.Errorf("no row: %w", err)
		}
		*it = item{stmt.ColumnInt64(0), stmt.ColumnText(1), stmt.ColumnText(2), stmt.ColumnInt64(3)}
		return stmt.Reset()
	}
}

func (s *suite) sqlite() {
	fmt.Printf("a 4 KiB append and fsync takes %v\n", s.syncTime())
	db, usualDB := open(pool.Config{URL: s.file()}), sized("sqlite", s.file()+pragmas, poolSize)
	defer db.Close()
	ours, usual := sqlxStore(db), sqlxStore(usualDB)
	best, mattn := expert("sqlite", s.file()), expert("sqlite3", s.file())
	point := leased(db, ours.point)

	s.row("SQLite point read", entrant{name: "dblease", work: point}, entrant{name: "usual", work: usual.point},
		entrant{name: "expert", work: best.point}, entrant{name: "mattn", work: mattn.point},
		entrant{name: "zombiezen", work: zombiezen(s.file())})
	ourRequest, stopOurs := overHTTP(ours.point, db.Middleware)
	usualRequest, stopUsual := overHTTP(usual.point, nil)
	s.row("SQLite point read behind an HTTP server", entrant{name: "dblease", work: ourRequest}, entrant{name: "usual", work: usualRequest})
	stopOurs() // now, or their idle connections would count in the heap of later rows
	stopUsual()
	s.row("SQLite 100 rows", entrant{name: "dblease", work: leased(db, ours.many)}, entrant{name: "usual", work: usual.many},
		entrant{name: "expert", work: best.many})
	s.row("SQLite durable write", entrant{name: "dblease", work: leased(db, ours.write)}, entrant{name: "expert", work: best.write})
	s.row("SQLite page", entrant{name: "dblease", work: ours.page(10, db.Middleware)},
		entrant{name: "usual", work: usual.page(10, nil)}, entrant{name: "expert", work: best.page(10, nil)})
	s.row("SQLite bridge", entrant{name: "dblease", work: leased(db, scanRow(db.DB))}, entrant{name: "usual", work: scanRow(usualDB)})

	const batch = 1000
	hits := leased(db, func(ctx context.Context, n int) (err error) {
		var it item
		for i, ctx := 0, lease.Cached(ctx); i < batch && err == nil; i++ {
			err = db.GetContext(ctx, &it, pointSQL, n%tableRows)
		}
		return err
	})
	s.row("SQLite cache hits, by the thousand", entrant{name: "cache hit", work: hits},
		entrant{name: "point read", work: func(ctx context.Context, n int) (err error) {
			for i := 0; i < batch && err == nil; i++ {
				err = point(ctx, n+i)
			}
			return err
		}})

	one := open(pool.Config{URL: s.file(), Shards: 1})
	defer one.Close()
	s.row("SQLite shards", entrant{name: fmt.Sprint(db.Info().Config.Shards, " shards"), work: point, clients: poolSize},
		entrant{name: "1 shard", work: leased(one, sqlxStore(one).point), clients: poolSize})
	s.row("SQLite crowd", entrant{name: "640 goroutines", work: point, clients: 640},
		entrant{name: "64 goroutines", work: point})
	s.besideWrites()
	s.waitingHandler(db, usual)
	if strings.Contains("SQLite hit rates and memory", s.only) {
		s.hitRates()
		s.memory(point)
	}
}

func (s *suite) waitingHandler(db *lease.DB, usual store) {
	waits := func(read work, pause func(context.Context) bool) work {
		return func(ctx context.Context, n int) error {
			check(read(ctx, n))
			if pause != nil {
				pause(ctx)
			}
			time.Sleep(10 * time.Millisecond)
			return read(ctx, n+1)
		}
	}
	each := entrant{name: "a checkout each query", work: waits(usual.point, nil)}
	read := sqlxStore(db).point
	s.row("SQLite waiting handler, Yield", entrant{name: "dblease", work: leased(db, waits(read, db.Yield))}, each)
	for _, idle := range []time.Duration{time.Millisecond, 250 * time.Microsecond} {
		reclaims := open(pool.Config{URL: s.file(), ReclaimIdle: idle})
		s.row(fmt.Sprint("SQLite waiting handler, ReclaimIdle ", idle),
			entrant{name: "dblease", work: leased(reclaims, waits(sqlxStore(reclaims).point, nil))}, each)
		check(reclaims.Close())
	}
	s.row("SQLite waiting handler, held throughout", entrant{name: "dblease", work: leased(db, waits(read, nil))}, each)
}

func (s *suite) hitRates() {
	fmt.Println("\nShare of the page's reads that hit the cache (at most 50%), by the share of requests that write")
	for _, own := range []bool{false, true} {
		fmt.Printf("  OwnWritesOnly %-5v", own)
		for _, every := range []int{0, 100, 10, 2, 1} {
			db := open(pool.Config{URL: s.file()}, lease.WithCache(reqcache.Config{OwnWritesOnly: own}))
			var pages atomic.Int64
			page := sqlxStore(db).page(every, db.Middleware)
			s.measure(entrant{work: func(ctx context.Context, n int) error { pages.Add(1); return page(ctx, n) }})
			fmt.Printf("  %d%%: %.1f%%", min(every, 1)*100/max(every, 1), 10*float64(db.LeaseStats().CacheHits)/float64(pages.Load()))
			check(db.Close())
		}
		fmt.Println()
	}
}

func (s *suite) memory(point work) {
	fmt.Println("\nLive heap and stacks under point reads")
	for _, clients := range []int{64, 640} {
		sampled := make(chan runtime.MemStats)
		time.AfterFunc(s.slice/2, func() {
			var stats runtime.MemStats
			runtime.GC()
			runtime.ReadMemStats(&stats)
			sampled <- stats
		})
		s.measure(entrant{work: point, clients: clients})
		stats := <-sampled
		fmt.Printf("  %d goroutines: %.1f MiB\n", clients, float64(stats.HeapAlloc+stats.StackInuse)/(1<<20))
	}
}

func (s *suite) syncTime() time.Duration {
	file := must(os.Create(filepath.Join(s.dir, "sync")))
	defer file.Close()
	times := make([]float64, 101)
	for i := range times {
		start := time.Now()
		must(file.Write(make([]byte, 4096)))
		check(file.Sync())
		times[i] = float64(time.Since(start))
	}
	return time.Duration(median(times)).Round(time.Microsecond)
}
