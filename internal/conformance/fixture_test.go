package conformance

import (
	"cmp"
	"context"
	"database/sql"
	"fmt"
	"net/http"
	"net/http/httptest"
	"testing"
	"time"

	_ "github.com/jackc/pgx/v5/stdlib"
	"github.com/jmoiron/sqlx"
	"github.com/stretchr/testify/require"
	"go.uber.org/goleak"

	"github.com/dblease/dblease"
	"github.com/dblease/dblease/internal/testdb"
	"github.com/dblease/dblease/lease"
	"github.com/dblease/dblease/pool"
	"github.com/dblease/dblease/reqcache"
)

func TestMain(m *testing.M) {
	registerFunctions()
	testdb.SeedRapid()
	goleak.VerifyTestMain(m)
}

const (
	nameOf  = "SELECT name FROM users WHERE id = $1"
	rename  = "UPDATE users SET name = $1 WHERE id = $2"
	addUser = "INSERT INTO users (name) VALUES ($1)"
	count   = "SELECT count(*) FROM users"
)

// fixture is a DB on a new database that has the users 1 ann, 2 bob and 3 cy.
type fixture struct {
	*lease.DB
	testdb.Backend
	t   *testing.T
	url string
	log *testdb.Log
}

// open makes a fixture. Its timeouts and MaxAge are long unless the test sets them, so that a slow machine changes no
// outcome. At the end of the test, every connection must be back.
func open(t *testing.T, b testdb.Backend, cfg pool.Config, opts ...lease.Option) *fixture {
	t.Helper()
	if cfg.URL == "" {
		cfg.URL = b.URL(t)
	}
	cfg.Timeout, cfg.BusyTimeout = cmp.Or(cfg.Timeout, 30*time.Second), cmp.Or(cfg.BusyTimeout, 30*time.Second)
	f := &fixture{Backend: b, t: t, url: cfg.URL, log: &testdb.Log{}}
	defaults := []lease.Option{lease.WithLogger(f.log.Logger()), lease.WithCache(reqcache.Config{MaxAge: time.Hour})}
	var err error
	f.DB, err = dblease.Open(t.Context(), cfg, append(defaults, opts...)...)
	require.NoError(t, err)
	t.Cleanup(func() {
		f.awaitInUse(0)
		require.NoError(t, f.Close())
	})
	f.exec(context.Background(), "CREATE TABLE users (id "+b.Pick("INTEGER", "SERIAL")+" PRIMARY KEY, name TEXT UNIQUE);"+
		"INSERT INTO users (name) VALUES ('ann'), ('bob'), ('cy')")
	return f
}

// outside opens the same database with the plain driver, as another process would.
func (f *fixture) outside() *sqlx.DB {
	name := f.url
	if f.Backend == testdb.SQLite {
		name = testdb.With("file:"+f.url[len("sqlite:"):], "_pragma=busy_timeout(30000)&_pragma=foreign_keys(1)")
	}
	db := sqlx.MustOpen(f.Pick("sqlite", "pgx"), name)
	f.t.Cleanup(func() { require.NoError(f.t, db.Close()) })
	return db
}

// request runs fn as a handler behind the middleware.
func (f *fixture) request(fn func(ctx context.Context)) {
	f.Middleware(http.HandlerFunc(func(_ http.ResponseWriter, r *http.Request) { fn(r.Context()) })).
		ServeHTTP(httptest.NewRecorder(), httptest.NewRequest(http.MethodGet, "/test", nil))
}

// subtest runs fn as a named subtest, in a request. The fixture reports to that subtest meanwhile.
func (f *fixture) subtest(name string, fn func(t *testing.T, ctx context.Context)) {
	parent := f.t
	defer func() { f.t = parent }()
	parent.Run(name, func(t *testing.T) {
		f.t = t
		f.request(func(ctx context.Context) { fn(t, ctx) })
	})
}

func (f *fixture) run(fn func(ctx context.Context)) {
	require.NoError(f.t, f.Run(context.Background(), "test", func(ctx context.Context) error { fn(ctx); return nil }))
}

func (f *fixture) tx(ctx context.Context, fn func(ctx context.Context)) {
	f.t.Helper()
	require.NoError(f.t, f.InTx(ctx, nil, func(ctx context.Context) error { fn(ctx); return nil }))
}

func (f *fixture) exec(ctx context.Context, query string, args ...any) {
	f.t.Helper()
	require.NoError(f.t, f.try(ctx, query, args...))
}

func (f *fixture) try(ctx context.Context, query string, args ...any) error {
	_, err := f.ExecContext(ctx, query, args...)
	return err
}

// text returns a query's one value, with "" for NULL.
func (f *fixture) text(ctx context.Context, query string, args ...any) string {
	f.t.Helper()
	var value sql.NullString
	require.NoError(f.t, f.GetContext(ctx, &value, query, args...))
	return value.String
}

func (f *fixture) names() (names []string) {
	require.NoError(f.t, f.Select(&names, "SELECT name FROM users ORDER BY name"))
	return names
}

// cached runs a query twice, and reports whether the second answer came from the cache.
func (f *fixture) cached(ctx context.Context, query string, args ...any) bool {
	f.t.Helper()
	f.text(ctx, query, args...)
	before := f.LeaseStats().CacheHits
	f.text(ctx, query, args...)
	return f.LeaseStats().CacheHits > before
}

func (f *fixture) inUse() int { return f.LeaseStats().InUse }

func (f *fixture) awaitInUse(n int) {
	f.t.Helper()
	testdb.Until(f.t, fmt.Sprint("InUse is ", n), func() bool { return f.inUse() == n })
}

func (f *fixture) awaitWaiting(n int) {
	f.t.Helper()
	testdb.Until(f.t, fmt.Sprint("Waiting is ", n), func() bool { return f.LeaseStats().Waiting == n })
}

func (f *fixture) acquire(name string) (context.Context, *lease.Lease) {
	ctx, held, err := f.Acquire(context.Background(), name)
	require.NoError(f.t, err)
	return ctx, held
}

// setState returns a statement that sets connection state, which getState then reads as "1234".
func (f *fixture) setState() string {
	return f.Pick("PRAGMA cache_size = 1234", "SET app.mark = '1234'")
}

func (f *fixture) getState() string {
	return f.Pick("PRAGMA cache_size", "SELECT current_setting('app.mark', true)")
}

// series returns a query for the numbers 1 to n, each with a text of the given width.
func (f *fixture) series(n, width int) string {
	return fmt.Sprintf(f.Pick(
		"WITH RECURSIVE s(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM s WHERE i < %d) SELECT i, printf('%%%dd', i) AS pad FROM s",
		"SELECT generate_series(1, %d) AS i, repeat('x', %d) AS pad"), n, width)
}

// overlong returns a query whose result is larger than what another statement will buffer.
func (f *fixture) overlong() string { return f.series(3000, 10_000) }

// endless returns a query that runs until it is cancelled.
func (f *fixture) endless() string {
	return f.Pick("WITH RECURSIVE s(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM s) SELECT count(*) FROM s",
		"SELECT pg_sleep(600)")
}

func (f *fixture) query(ctx context.Context, query string) *sql.Rows {
	f.t.Helper()
	rows, err := f.QueryContext(ctx, query)
	require.NoError(f.t, err)
	return rows
}

// drain reads the rest of a series, checks that it has no gap, and returns its last number.
func drain(t *testing.T, rows *sql.Rows, last int) int {
	t.Helper()
	for rows.Next() {
		var i int
		var pad sql.RawBytes
		if err := rows.Scan(&i, &pad); err != nil || i != last+1 {
			t.Fatalf("row %d after %d: %v", i, last, err)
		}
		last = i
	}
	return last
}

func shortly(t *testing.T, ctx context.Context) context.Context {
	ctx, cancel := context.WithTimeout(ctx, 50*time.Millisecond)
	t.Cleanup(cancel)
	return ctx
}
