package main

import (
	"context"
	"fmt"
	"slices"
	"strings"

	"github.com/jackc/pgx/v5/pgxpool"
	"golang.org/x/sync/errgroup"

	"github.com/dblease/dblease/internal/testdb"
	"github.com/dblease/dblease/lease"
	"github.com/dblease/dblease/lease/leasepgx"
	"github.com/dblease/dblease/pool"
)

const (
	fanOutWidth = 30
	fanOutTitle = "PostgreSQL request of 30 goroutines, one row each"
)

// fannedOut reads a different row in each of many goroutines.
func fannedOut(point work) work {
	return func(ctx context.Context, n int) error {
		group, ctx := errgroup.WithContext(ctx)
		for i := range fanOutWidth {
			group.Go(func() error { return point(ctx, n*fanOutWidth+i) })
		}
		return group.Wait()
	}
}

// asRequest runs the work in a lease that caches, as a request's does.
func asRequest(db *lease.DB, w work) work {
	inLease := leased(db, w)
	return func(ctx context.Context, n int) error { return inLease(lease.Cached(ctx), n) }
}

// fanOut compares such requests under load, and one at a time.
func (s *suite) fanOut(where string, db *lease.DB, conns *pgxpool.Pool) {
	ours, theirs := asRequest(db, fannedOut(pgxStore(must(leasepgx.New(db))).point)), fannedOut(pgxStore(conns).point)
	s.row(fanOutTitle+", "+where, entrant{name: "dblease", work: asRequest(db, fannedOut(sqlxStore(db).point))}, entrant{name: "pgxpool", work: theirs})
	s.row(fanOutTitle+", through leasepgx, "+where, entrant{name: "leasepgx", work: ours}, entrant{name: "pgxpool", work: theirs})
	s.row(fanOutTitle+", one request at a time, "+where,
		entrant{name: "leasepgx", work: ours, clients: 1}, entrant{name: "pgxpool", work: theirs, clients: 1})
}

// countFanOutTrips prints how many round trips such a request makes on a free pool.
func (s *suite) countFanOutTrips(direct string) {
	if !strings.Contains(fanOutTitle, s.only) {
		return
	}
	proxy, closeProxy, err := testdb.NewProxy(direct, 0)
	check(err)
	defer closeProxy()
	db := open(pool.Config{URL: proxy.URL})
	defer db.Close()
	request := asRequest(db, fannedOut(sqlxStore(db).point))
	var trips []float64
	for n := range 210 {
		trips = append(trips, float64(proxy.Trips(func() { check(request(context.Background(), n)) })))
	}
	trips = trips[10:] // those have connected and prepared
	fmt.Printf("\n%s: %.0f round trips at the median, %.0f at most\n", fanOutTitle, median(trips), slices.Max(trips))
}
