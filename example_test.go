package dblease_test

import (
	"context"
	"fmt"
	"log"
	"net/http"
	"net/http/httptest"

	"github.com/dblease/dblease"
	"github.com/dblease/dblease/lease"
	"github.com/dblease/dblease/pool"
)

func Example() {
	db, err := dblease.Open(context.Background(), pool.Config{URL: "sqlite::memory:"})
	if err != nil {
		log.Fatal(err)
	}
	defer db.Close()
	db.MustExec("CREATE TABLE users (id INTEGER PRIMARY KEY, name TEXT); INSERT INTO users VALUES (1, 'root')")

	handler := db.Middleware(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		for range 3 {
			var name string
			if err := db.GetContext(r.Context(), &name, "SELECT name FROM users WHERE id = $1", 1); err != nil {
				lease.ServeError(w, err)
				return
			}
			fmt.Fprint(w, name, " ")
		}
	}))
	w := httptest.NewRecorder()
	handler.ServeHTTP(w, httptest.NewRequest("GET", "/", nil))

	stats := db.LeaseStats()
	fmt.Printf("%scache hits: %d, in use: %d", w.Body, stats.CacheHits, stats.InUse)
	// Output: root root root cache hits: 2, in use: 0
}
