package main

import (
	"context"
	"database/sql"
	"errors"
	"fmt"
	"math/rand/v2"
	"runtime"
	"runtime/metrics"
	"strings"
	"sync"
	"time"

	"github.com/jmoiron/sqlx"

	"github.com/dblease/dblease/internal/testdb"
	"github.com/dblease/dblease/lease"
	"github.com/dblease/dblease/pool"
)

// handle is what a lease.DB and a sqlx.DB have in common.
type handle interface {
	sqlx.ExtContext
	GetContext(context.Context, any, string, ...any) error
	SelectContext(context.Context, any, string, ...any) error
	NamedExecContext(context.Context, string, any) (sql.Result, error)
	BeginTxx(context.Context, *sql.TxOptions) (*sqlx.Tx, error)
	PreparexContext(context.Context, string) (*sqlx.Stmt, error)
}

// habit is an ordinary use of sqlx. prepare builds its input for a size, outside the measurement.
type habit struct {
	name    string
	size    int
	prepare func(n int) func(context.Context, handle)
}

func repeated(each func(ctx context.Context, db handle, i int)) func(int) func(context.Context, handle) {
	return func(n int) func(context.Context, handle) {
		return func(ctx context.Context, db handle) {
			for i := range n {
				each(ctx, db, i)
			}
		}
	}
}

func inOneTx(each func(ctx context.Context, tx *sqlx.Tx, i int)) func(int) func(context.Context, handle) {
	return func(n int) func(context.Context, handle) {
		return func(ctx context.Context, db handle) {
			tx := must(db.BeginTxx(ctx, nil))
			for i := range n {
				each(ctx, tx, i)
			}
			check(tx.Rollback())
		}
	}
}

// withText builds a text for the size, and passes it on.
func withText(text func(n int) string, use func(context.Context, handle, string)) func(int) func(context.Context, handle) {
	return func(n int) func(context.Context, handle) {
		built := text(n)
		return func(ctx context.Context, db handle) { use(ctx, db, built) }
	}
}

func manyRows(n int) string {
	return fmt.Sprintf("SELECT a.id, a.name, a.email, a.score FROM items a, items b WHERE a.id < %d AND b.id < %d", min(n, 10_000), max(n/10_000, 1))
}

func eachRow(scan func(*sqlx.Rows) error) func(context.Context, handle, string) {
	return func(ctx context.Context, db handle, query string) {
		rows := must(db.QueryxContext(ctx, query))
		for rows.Next() {
			check(scan(rows))
		}
		check(rows.Err())
	}
}

func execute(ctx context.Context, db handle, query string) { must(db.ExecContext(ctx, query)) }

func longInsert(kib int) string {
	return "INSERT INTO scratch VALUES (0, '')" + strings.Repeat(",(1234,'abcde')", kib<<10/15)
}

func habits() []habit {
	const insert = "INSERT INTO scratch VALUES ($1, $2)"
	into := func(dest func() any) func(context.Context, handle, string) {
		return func(ctx context.Context, db handle, query string) { check(db.SelectContext(ctx, dest(), query)) }
	}
	return []habit{
		{"a new text on every call", 50, repeated(func(ctx context.Context, db handle, _ int) {
			check(db.GetContext(ctx, new(item), fmt.Sprint("SELECT * FROM items WHERE id = 7 AND score <> ", rand.Uint32())))
		})},
		{"the same through QueryRow", 50, repeated(func(ctx context.Context, db handle, _ int) {
			check(db.QueryRowxContext(ctx, fmt.Sprint("SELECT * FROM items WHERE id = 7 AND score <> ", rand.Uint32())).StructScan(new(item)))
		})},
		{"Get with no row", 50, repeated(func(ctx context.Context, db handle, i int) { _ = db.GetContext(ctx, new(item), pointSQL, -1-i) })},
		{"Get of the first of many", 5, repeated(func(ctx context.Context, db handle, i int) { check(db.GetContext(ctx, new(item), rangeSQL, i)) })},
		{"a broken constraint", 30, repeated(func(ctx context.Context, db handle, _ int) {
			_, _ = db.ExecContext(ctx, "INSERT INTO items VALUES ($1, '', '', 0)", 1)
		})},
		{"INSERT … RETURNING", 10, repeated(func(ctx context.Context, db handle, i int) {
			check(db.GetContext(ctx, new(int), insert+" RETURNING n", i, ""))
		})},
		{"Prepare, use once, close", 30, repeated(func(ctx context.Context, db handle, i int) {
			stmt := must(db.PreparexContext(ctx, pointSQL))
			check(errors.Join(stmt.GetContext(ctx, new(item), i), stmt.Close()))
		})},
		{"short transactions", 10, repeated(func(ctx context.Context, db handle, i int) {
			tx := must(db.BeginTxx(ctx, nil))
			tx.MustExec(writeSQL, i)
			check(tx.Commit())
		})},
		{"a long transaction of writes", 200, inOneTx(func(ctx context.Context, tx *sqlx.Tx, i int) { tx.MustExecContext(ctx, insert, i, "x") })},
		{"a long transaction of reads", 200, inOneTx(func(ctx context.Context, tx *sqlx.Tx, i int) { check(tx.GetContext(ctx, new(item), pointSQL, i)) })},
		{"Select into structs", 50_000, withText(manyRows, into(func() any { return new([]item) }))},
		{"Select into pointers", 1000, withText(manyRows, into(func() any { return new([]*item) }))},
		{"Select into Null types", 1000, withText(manyRows, into(func() any {
			return new([]struct {
				ID, Score   sql.NullInt64
				Name, Email sql.NullString
			})
		}))},
		{"a loop of StructScan", 1000, withText(manyRows, eachRow(func(r *sqlx.Rows) error { return r.StructScan(new(item)) }))},
		{"a filtered loop of MapScan", 1000, withText(func(n int) string { return fmt.Sprint("SELECT * FROM items WHERE score % 2 = 0 AND id < ", n) },
			eachRow(func(r *sqlx.Rows) error { return r.MapScan(map[string]any{}) }))},
		{"wide rows", 100, withText(func(n int) string { return "SELECT id" + strings.Repeat(", name", n) + " FROM items WHERE id < 100" },
			eachRow(func(r *sqlx.Rows) error { _, err := r.SliceScan(); return err }))},
		{"a large blob, in KiB", 1000, func(n int) func(context.Context, handle) {
			blob := make([]byte, n<<10)
			return func(ctx context.Context, db handle) {
				query := map[bool]string{true: "SELECT $1::bytea", false: "SELECT $1"}[db.DriverName() == "pgx"]
				check(db.GetContext(ctx, new([]byte), query, blob))
			}
		}},
		{"arguments of sqlx.In", 1000, func(n int) func(context.Context, handle) {
			query, args, err := sqlx.In("SELECT count(*) FROM items WHERE id IN (?)", make([]int, n))
			check(err)
			return func(ctx context.Context, db handle) { check(db.GetContext(ctx, new(int), db.Rebind(query), args...)) }
		}},
		{"NamedExec in bulk", 100, func(n int) func(context.Context, handle) {
			return func(ctx context.Context, db handle) {
				must(db.NamedExecContext(ctx, "INSERT INTO scratch (n, s) VALUES (:id, :name)", make([]item, n)))
			}
		}},
		{"a script of statements", 100, withText(func(n int) string {
			return "BEGIN;" + strings.Repeat("INSERT INTO scratch VALUES (1, 'a');", n) + "COMMIT"
		}, execute)},
		{"one long INSERT, in KiB", 410, withText(longInsert, execute)},
	}
}

// cost runs fn, and returns how long it took and by how much the heap grew at most.
func cost(fn func()) (time.Duration, float64) {
	heap := func() float64 {
		sample := []metrics.Sample{{Name: "/memory/classes/heap/objects:bytes"}}
		metrics.Read(sample)
		return float64(sample[0].Value.Uint64())
	}
	runtime.GC()
	base, peak, done := heap(), make(chan float64), make(chan struct{})
	go func() {
		for most := 0.0; ; most = max(most, heap()) {
			select {
			case <-done:
				peak <- max(most, heap())
				return
			case <-time.After(2 * time.Millisecond):
			}
		}
	}()
	start := time.Now()
	fn()
	took := time.Since(start)
	close(done)
	return took, <-peak - base
}

// habits runs each habit in a request, at its usual size and at ten times that.
func (s *suite) habits() {
	server := must(testdb.NewServer())
	defer server.Close()
	ours, theirs := []*lease.DB{open(pool.Config{URL: s.file()}), open(pool.Config{URL: server.URL()})},
		[]*sqlx.DB{sized("sqlite", s.file()+pragmas, poolSize), sized("pgx", server.URL(), poolSize)}
	ours[1].MustExec(fill + "; ANALYZE")
	for i, db := range ours {
		fmt.Printf("\nHabits on %s: dblease's time and peak heap as a share of sqlx's, at the usual size and at ten times that\n", db.Info().Backend)
		for _, both := range []*sqlx.DB{db.DB, theirs[i]} {
			both.MustExec("CREATE TABLE IF NOT EXISTS scratch (n BIGINT, s TEXT)")
		}
		for _, h := range habits() {
			if strings.Contains(h.name, s.only) {
				fmt.Printf("  %-30s %s | %s\n", h.name, s.compareHabit(db, theirs[i], h, h.size), s.compareHabit(db, theirs[i], h, 10*h.size))
			}
		}
		defer func() { check(errors.Join(db.Close(), theirs[i].Close())) }()
	}
	if s.only == "" {
		s.latencies(ours[1], theirs[1], server.URL())
	}
}

func (s *suite) compareHabit(db *lease.DB, plain *sqlx.DB, h habit, size int) string {
	const leastHeap = 1 << 20 // below this, the heap's growth says little
	ctx, cancel := context.WithCancel(context.Background())
	defer cancel()
	use := h.prepare(size)
	var times, heaps []float64
	var ourHeap float64
	sides := [2]func(){func() {
		check(db.Run(lease.Cached(ctx), "habit", func(ctx context.Context) error { use(ctx, db); return nil }))
	}, func() { use(ctx, plain) }}
	// Most habits take about a millisecond, so they need many rounds. The first warms up.
	for round, began := -1, time.Now(); round < s.rounds || time.Since(began) < s.slice; round++ {
		var took [2]time.Duration
		var heap [2]float64
		for _, side := range []int{round & 1, ^round & 1} {
			took[side], heap[side] = cost(sides[side])
		}
		if round >= 0 {
			times, ourHeap = append(times, float64(took[0])/float64(took[1])), heap[0]
			heaps = append(heaps, max(heap[0], leastHeap)/max(heap[1], leastHeap))
		}
	}
	return fmt.Sprintf("%6d: time %.2f, heap %.2f (%5.1f MiB)", size, median(times), median(heaps), ourHeap/(1<<20))
}

func fiveSlowReads(ctx context.Context, db handle) {
	var group sync.WaitGroup
	for range 5 {
		group.Go(func() { check(db.GetContext(ctx, new(string), "SELECT pg_sleep(0.2)::text")) })
	}
	group.Wait()
}

// latencies times what only PostgreSQL can make slow.
func (s *suite) latencies(db *lease.DB, plain *sqlx.DB, url string) {
	fmt.Println("\nLatencies on PostgreSQL, in ms")
	for _, row := range []struct {
		title string
		use   func(context.Context, handle)
	}{
		{"five goroutines of one request, each a 200 ms query", fiveSlowReads},
		{"the same with lease.Parallel", func(ctx context.Context, db handle) { fiveSlowReads(lease.Parallel(ctx), db) }},
		{"the first row of an export of 1 kB every 5 ms", func(ctx context.Context, db handle) {
			ctx, cancel := context.WithCancel(ctx)
			defer cancel()
			must(db.QueryContext(ctx, "SELECT repeat('x', 1000) || pg_sleep(0.005) FROM generate_series(1, 1000)")).Next()
		}},
		{"a statement with a 20 ms deadline", func(ctx context.Context, db handle) {
			ctx, cancel := context.WithTimeout(ctx, 20*time.Millisecond)
			defer cancel()
			_, _ = db.ExecContext(ctx, "SELECT pg_sleep(5)")
		}},
	} {
		var ours, theirs []float64
		for range s.rounds {
			check(db.Run(context.Background(), "habit", func(ctx context.Context) error {
				took, _ := cost(func() { row.use(ctx, db) })
				ours = append(ours, took.Seconds()*1000)
				time.Sleep(20 * time.Millisecond) // for database/sql to close what was cancelled
				return nil
			}))
			took, _ := cost(func() { row.use(context.Background(), plain) })
			theirs = append(theirs, took.Seconds()*1000)
		}
		fmt.Printf("  %-54s dblease %5.0f, sqlx %5.0f\n", row.title, median(ours), median(theirs))
	}
	one := open(pool.Config{URL: url})
	defer one.Close()
	beside := func(habit func(context.Context) error) work {
		return leased(one, func(ctx context.Context, n int) error {
			if n%100 == 0 {
				return habit(ctx)
			}
			return sqlxStore(one).point(ctx, n)
		})
	}
	s.row("PostgreSQL point reads, with one lease in a hundred doing something else",
		entrant{name: "a SET", work: beside(func(ctx context.Context) error { _, err := one.ExecContext(ctx, "SET app.a = 1"); return err })},
		entrant{name: "Raw", work: beside(func(ctx context.Context) error { return one.Raw(ctx, func(any) error { return nil }) })},
		entrant{name: "a temporary table", work: beside(func(ctx context.Context) error {
			_, err := one.ExecContext(ctx, "CREATE TEMP TABLE t (n int)")
			return err
		})})
}
