package main

import (
	"context"
	"errors"
	"net/http"
	"net/http/httptest"
	"strconv"

	"github.com/jmoiron/sqlx"

	"github.com/dblease/dblease/lease"
)

const (
	tableRows = 10_000
	fill      = `CREATE TABLE items (id INTEGER PRIMARY KEY, name TEXT NOT NULL, email TEXT NOT NULL, score BIGINT NOT NULL);
		INSERT INTO items WITH RECURSIVE s(i) AS (SELECT 0 UNION ALL SELECT i + 1 FROM s WHERE i < 10099)
		SELECT i, 'name ' || i, 'address' || i || '@example.com', i * 7 FROM s`
	pointSQL = "SELECT id, name, email, score FROM items WHERE id = $1"
	rangeSQL = "SELECT id, name, email, score FROM items WHERE id >= $1 ORDER BY id LIMIT 100"
	writeSQL = "UPDATE items SET score = score + 1 WHERE id = $1"
)

type item struct {
	ID          int64
	Name, Email string
	Score       int64
}

// store is a set-up's three operations, each on the row with the given id.
type store struct{ point, many, write work }

// sqlxStore serves a lease.DB and a sqlx.DB alike.
func sqlxStore(db interface {
	sqlx.ExecerContext
	GetContext(context.Context, any, string, ...any) error
	SelectContext(context.Context, any, string, ...any) error
},
) store {
	return store{
		point: func(ctx context.Context, n int) error { return db.GetContext(ctx, new(item), pointSQL, n%tableRows) },
		many: func(ctx context.Context, n int) error {
			return db.SelectContext(ctx, new([]item), rangeSQL, n%tableRows)
		},
		write: func(ctx context.Context, n int) error {
			_, err := db.ExecContext(ctx, writeSQL, n%tableRows)
			return err
		},
	}
}

// leased gives each operation a lease of its own, which does not cache.
func leased(db *lease.DB, w work) work {
	return func(ctx context.Context, n int) error {
		return db.Run(ctx, "compare", func(ctx context.Context) error { return w(ctx, n) })
	}
}

// scanRow reads through QueryContext, which on a lease.DB is the bridge.
func scanRow(db *sqlx.DB) work {
	return func(ctx context.Context, n int) error {
		var it item
		return db.QueryRowContext(ctx, pointSQL, n%tableRows).Scan(&it.ID, &it.Name, &it.Email, &it.Score)
	}
}

// page is a handler that makes 10 reads, 5 of them repeats. One request in writeEvery then writes.
func (s store) page(writeEvery int, middleware func(http.Handler) http.Handler) work {
	template := httptest.NewRequest(http.MethodGet, "/page", nil)
	return func(ctx context.Context, n int) (err error) {
		var handler http.Handler = http.HandlerFunc(func(_ http.ResponseWriter, r *http.Request) {
			for i := range 10 {
				err = errors.Join(err, s.point(r.Context(), n*5+i%5))
			}
			if writeEvery > 0 && n%writeEvery == 0 {
				err = errors.Join(err, s.write(r.Context(), n))
			}
		})
		if middleware != nil {
			handler = middleware(handler)
		}
		handler.ServeHTTP(httptest.NewRecorder(), template.WithContext(ctx))
		return err
	}
}

// overHTTP runs w in the handler of a loopback server. The work that it returns is one request, on a kept-alive connection.
func overHTTP(w work, middleware func(http.Handler) http.Handler) (request work, stop func()) {
	var handler http.Handler = http.HandlerFunc(func(_ http.ResponseWriter, r *http.Request) {
		check(w(r.Context(), must(strconv.Atoi(r.URL.RawQuery))))
	})
	if middleware != nil {
		handler = middleware(handler)
	}
	server := httptest.NewServer(handler)
	server.Client().Transport.(*http.Transport).MaxIdleConnsPerHost = goroutines
	return func(_ context.Context, n int) error {
		response, err := server.Client().Get(server.URL + "?" + strconv.Itoa(n))
		if err != nil {
			return err
		}
		return response.Body.Close()
	}, server.Close
}
