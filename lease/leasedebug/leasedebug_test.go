package leasedebug

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"net/http/httptest"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/dblease/dblease"
	"github.com/dblease/dblease/internal/testdb"
	"github.com/dblease/dblease/lease"
	"github.com/dblease/dblease/pool"
)

func TestItShowsAnExhaustedPool(t *testing.T) {
	h := New()
	db, err := dblease.Open(t.Context(), pool.Config{URL: ":memory:", Size: 1, Timeout: time.Minute}, h.Option())
	require.NoError(t, err)
	defer db.Close()
	get := func(target string) string {
		w := httptest.NewRecorder()
		db.Middleware(h).ServeHTTP(w, httptest.NewRequest("GET", target, nil))
		return w.Body.String()
	}
	ctx, held, err := db.Acquire(t.Context(), "<script>")
	require.NoError(t, err)
	require.NoError(t, db.InTx(ctx, nil, func(context.Context) error { return nil })) // its boundaries are no statements
	_, err = db.ExecContext(ctx, "SELECT json('secret')")
	require.Error(t, err) // it was sent, so it counts
	served := make(chan error)
	go func() { served <- db.Run(t.Context(), "next", db.PingContext) }()
	testdb.Until(t, "it waits", func() bool { return db.LeaseStats().Waiting == 1 })

	var v view
	require.NoError(t, json.Unmarshal([]byte(get("/?format=json")), &v))
	require.Equal(t, "<script> SELECT json(?) next", fmt.Sprint(v.Holders[0].Name, " ", v.Holders[0].LastSQL, " ", v.Waiters[0].Name))
	require.Regexp(t, "(?s)1 of 1 connections in use, 1 waiting.*&lt;script&gt;.*next", get("/"))
	require.NotRegexp(t, "<script>|secret", get("/"))

	held.Release()
	require.NoError(t, <-served)
	for i := range 2 * maxRoutes {
		require.NoError(t, db.Run(t.Context(), fmt.Sprint(i), func(context.Context) error { return nil }))
	}
	routes := h.snapshot().Routes
	require.NoError(t, db.Run(lease.Cached(t.Context()), "cached", func(ctx context.Context) error {
		return errors.Join(db.GetContext(ctx, new(int), "SELECT 1"), db.GetContext(ctx, new(int), "SELECT 1"))
	}))
	require.Contains(t, get("/"), "The cache answered <b>25%</b>")
	require.Len(t, routes, maxRoutes+1)
	for _, r := range routes[:2] {
		require.Equal(t, [3]int64{1, 1, 1}, [3]int64{r.Leases, r.Checkouts, r.Statements}, r.Name)
	}
}
