package clients

import (
	"context"
	"encoding/json"
	"fmt"
	"net/http"
	"net/http/httptest"
	"slices"
	"strings"
	"testing"

	"github.com/graph-gophers/graphql-go"
	"github.com/graph-gophers/graphql-go/relay"
	"github.com/stretchr/testify/require"

	"github.com/dblease/dblease/internal/testdb"
	"github.com/dblease/dblease/lease"
)

const librarySchema = `
	type Query { books: [Book!]! }
	type Book { title: String!, author: Author! }
	type Author { name: String! }`

// These resolvers are the naive ones, with a query for each book's author.

type library struct{ db *lease.DB }

type book struct {
	db       *lease.DB
	Title    string
	AuthorID int `db:"author_id"`
}

type writer struct{ Name string }

func (l *library) Books(ctx context.Context) (books []*book, err error) {
	err = l.db.SelectContext(ctx, &books, "SELECT title, author_id FROM books ORDER BY author_id")
	for _, b := range books {
		b.db = l.db
	}
	return books, err
}

func (b *book) Author(ctx context.Context) (*writer, error) {
	var a writer
	return &a, b.db.GetContext(ctx, &a, "SELECT name FROM writers WHERE id = $1", b.AuthorID)
}

func TestAGraphQLPageNeedsNoDataLoader(t *testing.T) {
	const books = 30
	proxy := testdb.Through(t, testdb.Postgres.URL(t))
	db := openEmpty(t, proxy.URL)
	db.MustExec(fmt.Sprintf(`CREATE TABLE writers AS SELECT id, 'writer ' || id AS name FROM generate_series(1, %d) id;
		CREATE TABLE books AS SELECT 'book ' || id AS title, id AS author_id FROM writers`, books))
	schema := graphql.MustParseSchema(librarySchema, &library{db}, graphql.UseFieldResolvers(), graphql.MaxParallelism(books))
	handler := db.Middleware(&relay.Handler{Schema: schema})

	var trips []int
	for range 21 {
		w := httptest.NewRecorder()
		r := httptest.NewRequest(http.MethodPost, "/", strings.NewReader(`{"query": "{ books { title author { name } } }"}`))
		trips = append(trips, proxy.Trips(func() { handler.ServeHTTP(w, r) }))
		var page struct {
			Data struct {
				Books []struct {
					Title  string
					Author writer
				}
			}
		}
		require.NoError(t, json.Unmarshal(w.Body.Bytes(), &page))
		require.Len(t, page.Data.Books, books, w.Body.String())
		for i, b := range page.Data.Books {
			require.Equal(t, fmt.Sprintf("book %d by writer %[1]d", i+1), b.Title+" by "+b.Author.Name)
		}
	}
	t.Log(trips)
	// How many reads are waiting when the connection comes free is up to the scheduler.
	require.LessOrEqual(t, slices.Min(trips), 1+4, "one for the list, and the rest for 30 authors")
}
