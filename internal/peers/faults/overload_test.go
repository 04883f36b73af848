package faults

import (
	"context"
	"fmt"
	"net/http"
	"net/http/httptest"
	"runtime"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/dblease/dblease/internal/testdb"
	"github.com/dblease/dblease/lease"
	"github.com/dblease/dblease/pool"
)

// The tests in this file weigh the heap, so nothing runs beside them.

func eachAlone(t *testing.T, test func(*testing.T, testdb.Backend)) {
	for _, b := range []testdb.Backend{testdb.SQLite, testdb.Postgres} {
		t.Run(string(b), func(t *testing.T) { test(t, b) })
	}
}

func liveMiB() float64 {
	var stats runtime.MemStats
	runtime.GC()
	runtime.ReadMemStats(&stats)
	return float64(stats.HeapAlloc) / (1 << 20)
}

func TestTenTimesCapacity(t *testing.T) {
	eachAlone(t, func(t *testing.T, b testdb.Backend) {
		const size, hold, gap = 2, 20 * time.Millisecond, time.Millisecond // 100 a second can be served, and 1,000 come
		f := open(t, pool.Config{URL: b.URL(t), Size: size, Timeout: 500 * time.Millisecond})
		site := f.Middleware(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			if r.URL.Path == "/up" {
				return
			}
			if err := f.PingContext(r.Context()); err != nil {
				lease.ServeError(w, err)
				return
			}
			<-time.After(hold)
		}))
		get := func(path string) (*httptest.ResponseRecorder, time.Duration) {
			w, start := httptest.NewRecorder(), time.Now()
			site.ServeHTTP(w, httptest.NewRequest(http.MethodGet, path, nil))
			return w, time.Since(start)
		}
		var served, refused atomic.Int64
		var requests sync.WaitGroup
		var early float64
		var slowestUp time.Duration
		total, start := int(soak(3*time.Second, time.Minute)/gap), time.Now()
		for n := range total {
			<-time.After(time.Until(start.Add(time.Duration(n) * gap)))
			requests.Go(func() {
				if w, _ := get("/work"); w.Code == http.StatusOK {
					served.Add(1)
				} else if assert.Equal(t, http.StatusServiceUnavailable, w.Code) && assert.Equal(t, "1", w.Header().Get("Retry-After")) {
					refused.Add(1)
				}
			})
			if n%100 == 0 {
				w, took := get("/up")
				require.Equal(t, http.StatusOK, w.Code)
				slowestUp = max(slowestUp, took)
			}
			if n == 1000 {
				early = liveMiB()
			}
		}
		late, end := liveMiB(), time.Now()
		requests.Wait()
		w, _ := get("/work")
		lines := strings.Count(f.log.String(), "\n")
		t.Logf("served %d, refused %d, heap %.1f then %.1f MiB, %d log lines, slowest /up %v, normal after %v",
			served.Load(), refused.Load(), early, late, lines, slowestUp, time.Since(end))
		require.Equal(t, http.StatusOK, w.Code)
		require.Positive(t, served.Load())
		require.Greater(t, refused.Load(), served.Load())
		require.EqualValues(t, refused.Load(), f.LeaseStats().Timeouts)
		require.Less(t, late, early+4)
		require.LessOrEqual(t, lines, 1+int(time.Since(start).Seconds()))
	})
}

func TestDistinctStatementsGrowNoCache(t *testing.T) {
	eachAlone(t, func(t *testing.T, b testdb.Backend) {
		f := open(t, pool.Config{URL: b.URL(t), Size: 1})
		pad := strings.Repeat("x", 1000) // so that whatever kept the texts would show
		require.NoError(t, f.Run(lease.Cached(t.Context()), "request", func(ctx context.Context) error {
			var early float64
			for i := range soak(6000, 100_000) {
				require.Equal(t, i, f.number(ctx, fmt.Sprintf("SELECT abs(%d) AS c%[1]d -- %s", i, pad)))
				if i == 3000 {
					early = liveMiB()
				}
			}
			late := liveMiB()
			t.Logf("heap %.1f then %.1f MiB", early, late)
			require.Less(t, late, early+1.5)
			if b == testdb.Postgres {
				require.LessOrEqual(t, f.number(ctx, "SELECT count(*) FROM pg_prepared_statements"), 513)
			}
			return nil
		}))
	})
}
