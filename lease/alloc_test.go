//go:build !race

package lease_test

import (
	"context"
	"net/http"
	"net/http/httptest"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/dblease/dblease/lease"
	"github.com/dblease/dblease/reqcache"
)

// The race detector makes sync.Pool drop values, so these run without it.

func TestAllocationsOfACacheHit(t *testing.T) {
	db := open(lease.WithCache(reqcache.Config{MaxAge: -1}))
	defer db.Close()
	require.NoError(t, db.Run(lease.Cached(t.Context()), "test", func(ctx context.Context) (err error) {
		var row struct {
			ID   int64
			Name string
		}
		allocations := testing.AllocsPerRun(100, func() { err = db.GetContext(ctx, &row, "SELECT $1 AS id, 'a' AS name", 1) })
		t.Log(allocations)
		require.LessOrEqual(t, allocations, 2.0)
		return err
	}))
	require.EqualValues(t, 100, db.LeaseStats().CacheHits)
}

func TestAllocationsOfTheMiddleware(t *testing.T) {
	db := open()
	defer db.Close()
	handler := db.Middleware(http.HandlerFunc(func(http.ResponseWriter, *http.Request) {}))
	w, r := httptest.NewRecorder(), httptest.NewRequest(http.MethodGet, "/", nil)
	allocations := testing.AllocsPerRun(100, func() { handler.ServeHTTP(w, r) })
	t.Log(allocations)
	require.LessOrEqual(t, allocations, 4.0)
}
