//go:build soak

package conformance

import (
	"context"
	"runtime"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/dblease/dblease/internal/testdb"
	"github.com/dblease/dblease/pool"
)

func liveHeap() int {
	var stats runtime.MemStats
	runtime.GC()
	runtime.ReadMemStats(&stats)
	return int(stats.HeapAlloc)
}

// The heap is the whole process's, so this test runs alone.
func TestPromise03MemoryStaysFlat(t *testing.T) {
	for _, b := range []testdb.Backend{testdb.SQLite, testdb.Postgres} {
		t.Run(string(b), func(t *testing.T) {
			f := open(t, b, pool.Config{})
			peak := 0
			f.request(func(ctx context.Context) {
				rows, n := f.query(ctx, f.series(1_000_000, 50)), 0
				for ; rows.Next(); n++ {
					if n%100_000 == 0 {
						peak = max(peak, liveHeap())
					}
				}
				require.NoError(t, rows.Err())
				require.Equal(t, 1_000_000, n)
				for page := range 100_000 {
					if err := f.GetContext(ctx, new(string), "SELECT CAST($1 AS INT) || '"+string(b)+"'", page); err != nil {
						t.Fatal(err)
					}
				}
				peak = max(peak, liveHeap())
			})
			t.Logf("live heap peaked at %d KiB", peak>>10)
			require.Less(t, peak, 8<<20)
		})
	}
}
