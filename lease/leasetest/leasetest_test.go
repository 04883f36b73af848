package leasetest

import (
	"context"
	"fmt"
	"log/slog"
	"net/http"
	"net/http/httptest"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/dblease/dblease/internal/testdb"
	"github.com/dblease/dblease/lease"
	"github.com/dblease/dblease/pool"
)

// witness is a test whose failures are expected.
type witness struct {
	testing.TB
	failures string
}

func (w *witness) Errorf(format string, args ...any) { w.failures += fmt.Sprintf(format, args...) }

func TestLeaksAndCountsFailTheTest(t *testing.T) {
	background := context.Background()
	cases := map[string]struct {
		body func(testing.TB, *lease.DB)
		want string
	}{
		"clean": {func(t testing.TB, db *lease.DB) {
			Statements(t, db, 1, func() { db.MustExec("CREATE TABLE t (x INT)") })
		}, "^$"},
		"cancelled on purpose": {func(t testing.TB, db *lease.DB) {
			ctx, cancel := context.WithCancel(t.Context())
			rows, _ := db.QueryContext(ctx, "SELECT 1")
			cancel()
			_ = rows.Close()
		}, "^$"},
		"count": {func(t testing.TB, db *lease.DB) {
			Statements(t, db, 2, func() { db.MustExec("CREATE TABLE t (x INT)") })
		}, "1 statements were sent; want 2"},
		"lease":                      {func(t testing.TB, db *lease.DB) { _, _, _ = db.Acquire(t.Context(), "hog") }, "not released.*hog"},
		"rows":                       {func(_ testing.TB, db *lease.DB) { _, _ = db.QueryContext(background, "SELECT 1") }, "left open"},
		"rows on the test's context": {func(t testing.TB, db *lease.DB) { _, _ = db.QueryContext(t.Context(), "SELECT 1") }, `rows were left open: SELECT \?`},
		"transaction":                {func(t testing.TB, db *lease.DB) { _, _ = db.BeginTx(t.Context(), nil) }, "a transaction was left open"},
		"in a handler with no route": {func(_ testing.TB, db *lease.DB) {
			db.Middleware(http.HandlerFunc(func(_ http.ResponseWriter, r *http.Request) {
				db.MustExecContext(r.Context(), "BEGIN")
			})).ServeHTTP(httptest.NewRecorder(), httptest.NewRequest("GET", "/", nil))
		}, `"\(unnamed\)" ended`},
		"in a lease": {func(_ testing.TB, db *lease.DB) {
			_ = db.Run(background, "report", func(ctx context.Context) error { _, err := db.ExecContext(ctx, "BEGIN"); return err })
		}, `"report" ended with rows or a transaction open`},
	}
	testdb.Each(t, func(t *testing.T, b testdb.Backend) {
		open := SQLite
		if b == testdb.Postgres {
			url := testdb.ServerURL(t)
			open = func(t testing.TB, opts ...lease.Option) *lease.DB { return Postgres(t, url, opts...) }
		}
		for name, c := range cases {
			t.Run(name, func(t *testing.T) {
				t.Parallel()
				w := &witness{TB: t}
				t.Cleanup(func() { require.Regexp(t, c.want, w.failures) })
				c.body(w, open(w, lease.WithLogger(slog.New(slog.DiscardHandler))))
			})
		}
	})
}

func TestATemplateAndARoleThatObeysRowSecurity(t *testing.T) {
	server := testdb.Postgres.URL(t)
	template := Postgres(t, server)
	template.MustExec(`CREATE TABLE notes AS SELECT generate_series(1, 2) AS n; ALTER TABLE notes ENABLE ROW LEVEL SECURITY;
		CREATE POLICY one ON notes USING (n = 1)`)
	var name string
	require.NoError(t, template.Get(&name, "SELECT current_database()"))
	require.Contains(t, template.Info().Config.URL, "/"+name)
	require.NoError(t, template.Close())
	for unprivileged, want := range map[bool]int{false: 2, true: 1} {
		db, seen := PostgresWith(t, Config{Pool: pool.Config{URL: server, Size: 3}, Template: name, Unprivileged: unprivileged}), 0
		require.NoError(t, db.Get(&seen, "SELECT count(*) FROM notes"))
		require.Equal(t, []int{want, 3}, []int{seen, db.LeaseStats().Size})
	}
}
