package clients

import (
	"context"
	"io"
	"log"
	"net/http"
	"net/http/httptest"
	"os"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.uber.org/goleak"

	"github.com/dblease/dblease"
	"github.com/dblease/dblease/internal/testdb"
	"github.com/dblease/dblease/lease"
	"github.com/dblease/dblease/pool"
	"github.com/dblease/dblease/reqcache"
)

func TestMain(m *testing.M) {
	if lockFile := os.Getenv(lockVariable); lockFile == "" {
		goleak.VerifyTestMain(m)
	} else if err := migrateUp(lockFile); err != nil {
		log.Fatal(err)
	}
}

// openEmpty returns a pool of one, on which a client that needs a second connection would time out. The test fails
// unless it ends with nothing in use.
func openEmpty(t *testing.T, url string, opts ...lease.Option) *lease.DB {
	opts = append(opts, lease.WithCache(reqcache.Config{MaxAge: time.Hour}))
	db, err := dblease.Open(t.Context(), pool.Config{URL: url, Size: 1, Timeout: 30 * time.Second}, opts...)
	require.NoError(t, err)
	t.Cleanup(func() {
		idle(t, db)
		assert.Zero(t, db.LeaseStats().Timeouts)
		assert.NoError(t, db.Close())
	})
	return db
}

// open adds a table of authors, in which Ada is number 1.
func open(t *testing.T, b testdb.Backend, opts ...lease.Option) *lease.DB {
	db := openEmpty(t, b.URL(t), opts...)
	db.MustExec("CREATE TABLE authors (id BIGINT PRIMARY KEY, name TEXT NOT NULL UNIQUE)")
	db.MustExec("INSERT INTO authors VALUES (1, 'Ada')")
	return db
}

func idle(t *testing.T, db *lease.DB) {
	testdb.Until(t, "no connection is in use", func() bool { return db.LeaseStats().InUse == 0 })
}

// store is the way that a client reads and writes the name of author 1.
type store struct {
	read   func(ctx context.Context) (string, error)
	rename func(ctx context.Context, name string) error
}

func plain(db *lease.DB) store {
	return store{
		read: func(ctx context.Context) (name string, err error) {
			err = db.GetContext(ctx, &name, "SELECT name FROM authors WHERE id = 1")
			return name, err
		},
		rename: func(ctx context.Context, name string) error {
			_, err := db.ExecContext(ctx, "UPDATE authors SET name = $1 WHERE id = 1", name)
			return err
		},
	}
}

// visit reads twice, writes and reads twice more. It checks that the reads saw the write, that each second one was a
// cache hit, and that all of it took one checkout.
func (s store) visit(ctx context.Context, t *testing.T, db *lease.DB) {
	var seen []string
	for i := range 4 {
		if i == 2 {
			assert.NoError(t, s.rename(ctx, "Grace"))
		}
		name, err := s.read(ctx)
		assert.NoError(t, err)
		seen = append(seen, name)
	}
	assert.Equal(t, []string{"Ada", "Ada", "Grace", "Grace"}, seen)
	totals := db.Totals(ctx)
	assert.EqualValues(t, 1, totals.Checkouts)
	assert.EqualValues(t, 2, totals.CacheHits)
}

// request runs fn as the handler of one request.
func request(t *testing.T, db *lease.DB, fn func(ctx context.Context)) {
	get(t, serve(t, db.Middleware(http.HandlerFunc(func(_ http.ResponseWriter, r *http.Request) { fn(r.Context()) }))), "/")
	idle(t, db)
}

func serve(t *testing.T, handler http.Handler) *httptest.Server {
	server := httptest.NewServer(handler)
	t.Cleanup(server.Close)
	return server
}

// get returns the body of a response that must be 200.
func get(t *testing.T, server *httptest.Server, path string) string {
	response, err := server.Client().Get(server.URL + path)
	require.NoError(t, err)
	defer response.Body.Close()
	body, err := io.ReadAll(response.Body)
	require.NoError(t, err)
	require.Equal(t, http.StatusOK, response.StatusCode, "%s", body)
	return string(body)
}
