package bench

import (
	"bytes"
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"io"
	mathrand "math/rand/v2"
	"net/http"
	"net/http/httptest"
	"strings"
	"time"

	"github.com/dblease/dblease/lease"
	"github.com/dblease/dblease/pool"
)

const (
	maxThink  = time.Minute
	tableRows = 1000
	leaseName = "bench"
)

// BuiltIn is a request that makes three point reads, one of them a repeat. It holds its lease for think after the first
// read. The given share of requests, from 0 to 1, then update a row.
//
// It uses a table of its own, named dblease_bench_ and a random suffix, and drops it.
func BuiltIn(writes float64, think time.Duration) Workload {
	return Workload{
		about: fmt.Sprintf("built in, writes %g, think %v", writes, think),
		adjust: func(pool.Info, *pool.Config) error {
			return cmp.Or(within("writes", writes, 0, 1), within("think", think, 0, maxThink))
		},
		start: func(ctx context.Context, db *lease.DB) (running, error) {
			table := "dblease_bench_" + strings.ToLower(rand.Text()[:16])
			read := "SELECT name FROM " + table + " WHERE id = $1"
			write := "UPDATE " + table + " SET hits = hits + 1 WHERE id = $1"
			r := running{request: cachedRun(db, func(ctx context.Context) error {
				var name string
				id := mathrand.N(tableRows)
				err := db.GetContext(ctx, &name, read, id)
				if err == nil {
					pause(ctx, think)
					err = cmp.Or(db.GetContext(ctx, &name, read, id+1), db.GetContext(ctx, &name, read, id))
				}
				if err == nil && mathrand.Float64() < writes {
					_, err = db.ExecContext(ctx, write, id)
				}
				return err
			})}
			_, err := db.ExecContext(ctx, "CREATE TABLE "+table+" (id INTEGER PRIMARY KEY, name TEXT, hits BIGINT)")
			if err != nil {
				return r, fmt.Errorf("dblease: cannot create the benchmark's table %s: %w", table, err)
			}
			r.cleanUp = func() error {
				if _, err := db.ExecContext(ctx, "DROP TABLE "+table); err != nil {
					return fmt.Errorf("dblease: drop the table %s by hand: %w", table, err)
				}
				return nil
			}
			_, err = db.ExecContext(ctx, fmt.Sprintf("INSERT INTO %s WITH RECURSIVE s(i) AS (SELECT 0 UNION ALL "+
				"SELECT i + 1 FROM s WHERE i < %d) SELECT i, 'row ' || i, 0 FROM s", table, tableRows))
			return r, err
		},
	}
}

// cachedRun gives each call of fn a lease like a request's.
func cachedRun(db *lease.DB, fn func(context.Context) error) func(context.Context, int) error {
	return func(ctx context.Context, _ int) error { return db.Run(lease.Cached(ctx), leaseName, fn) }
}

// Func is a request that runs fn on a lease of its own. Its reads are cached only under [lease.Cached].
func Func(fn func(context.Context, *lease.DB) error) Workload {
	return Workload{start: func(_ context.Context, db *lease.DB) (running, error) {
		bound := func(ctx context.Context) error { return fn(ctx, db) }
		return running{request: func(ctx context.Context, _ int) error { return db.Run(ctx, leaseName, bound) }}, nil
	}}
}

// Handler replays the requests in turn, in this process, to the handler that build makes for each DB. It adds the DB's
// middleware. A status of 500 or more, or a panic, is a failure. The requests' bodies are read now.
func Handler(build func(*lease.DB) http.Handler, requests ...*http.Request) Workload {
	var invalid error
	if len(requests) == 0 {
		invalid = errors.New("dblease: bench.Handler has no requests to replay")
	}
	bodies := make([][]byte, len(requests))
	for i, r := range requests {
		if r.Body != nil {
			var err error
			bodies[i], err = io.ReadAll(r.Body)
			invalid = cmp.Or(invalid, err)
		}
	}
	return Workload{start: func(_ context.Context, db *lease.DB) (running, error) {
		handler := db.Middleware(build(db))
		return running{kinds: len(requests), request: func(ctx context.Context, n int) (err error) {
			n %= len(requests)
			r, w := requests[n].Clone(ctx), httptest.NewRecorder()
			r.Body = io.NopCloser(bytes.NewReader(bodies[n]))
			w.Body = nil
			defer func() {
				if cause := recover(); cause != nil {
					err = fmt.Errorf("%s %s panicked: %v", r.Method, r.URL.EscapedPath(), cause)
				}
			}()
			handler.ServeHTTP(w, r)
			if w.Code >= http.StatusInternalServerError {
				return fmt.Errorf("%s %s answered %d", r.Method, r.URL.EscapedPath(), w.Code)
			}
			return nil
		}}, invalid
	}}
}

// pause waits for d, and reports whether ctx is still alive.
func pause(ctx context.Context, d time.Duration) bool {
	if d > 0 {
		select {
		case <-time.After(d):
		case <-ctx.Done():
		}
	}
	return ctx.Err() == nil
}
