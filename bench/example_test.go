package bench_test

import (
	"context"
	"fmt"
	"log"
	"net/http"
	"net/http/httptest"
	"time"

	"github.com/dblease/dblease/bench"
	"github.com/dblease/dblease/lease"
	"github.com/dblease/dblease/pool"
)

func ExampleHandler() {
	routes := func(db *lease.DB) http.Handler {
		return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			if err := db.PingContext(r.Context()); err != nil {
				lease.ServeError(w, err)
			}
		})
	}
	report, err := bench.Sweep(context.Background(), bench.Config{
		Pool:     pool.Config{URL: "sqlite::memory:"},
		Workload: bench.Handler(routes, httptest.NewRequest("GET", "/", nil)),
		Sizes:    []int{1, 4},
		Duration: 100 * time.Millisecond, // leave this out for a real sweep
	})
	if err != nil {
		log.Fatal(err)
	}
	for _, result := range report.Results {
		fmt.Println("size", result.Size, "errors", result.Errors)
	}
	// Output:
	// size 1 errors 0
	// size 4 errors 0
}
