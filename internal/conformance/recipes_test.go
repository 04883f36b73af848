package conformance

import (
	"context"
	"errors"
	"net/http"
	"net/http/httptest"
	"sync/atomic"
	"testing"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/stretchr/testify/require"

	dberrors "github.com/dblease/dblease/errors"
	"github.com/dblease/dblease/internal/testdb"
	"github.com/dblease/dblease/lease"
	"github.com/dblease/dblease/lease/jobs"
	"github.com/dblease/dblease/lease/leasepgx"
	"github.com/dblease/dblease/lease/leasetest"
	"github.com/dblease/dblease/pool"
	"github.com/dblease/dblease/pool/postgres"
)

// These tests run the recipes of the manual.

func TestAuthenticationSharesTheLeaseAndTheRouteKeepsItsName(t *testing.T) {
	testdb.Each(t, func(t *testing.T, b testdb.Backend) {
		f := open(t, b, pool.Config{Size: 1})
		auth := func(next http.Handler) http.Handler {
			return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
				next.ServeHTTP(w, r.WithContext(as(r.Context(), f.text(r.Context(), nameOf, 1))))
			})
		}
		served := 0
		show := http.HandlerFunc(func(_ http.ResponseWriter, r *http.Request) {
			require.True(t, f.cached(r.Context(), nameOf, 1))
			f.text(r.Context(), nameOf, 2)
			require.Equal(t, 1, f.Totals(r.Context()).Checkouts)
			require.Equal(t, "GET /users/{id}", f.Holders()[0].Name)
			served++
		})
		plain, guarded := http.NewServeMux(), http.NewServeMux()
		plain.Handle("GET /users/{id}", show)
		guarded.Handle("GET /users/{id}", auth(show))
		for _, handler := range []http.Handler{f.Middleware(auth(f.Middleware(plain))), f.Middleware(guarded)} {
			handler.ServeHTTP(httptest.NewRecorder(), httptest.NewRequest("GET", "/users/1", nil))
		}
		require.Equal(t, 2, served)
	})
}

func TestAnExistingPgxpoolConfigComesAlong(t *testing.T) {
	t.Parallel()
	config, err := pgxpool.ParseConfig(testdb.With(testdb.Postgres.URL(t), "pool_max_conns=9"))
	require.NoError(t, err)
	config.MaxConns = 3
	config.ConnConfig.RuntimeParams["application_name"] = "shop"
	config.AfterConnect = func(ctx context.Context, conn *pgx.Conn) error {
		_, err := conn.Exec(ctx, "SET work_mem = '5MB'")
		return err
	}
	before := config.ConnConfig.Copy()

	p, err := postgres.Open(t.Context(), pool.Config{}, postgres.From(config))
	require.NoError(t, err)
	db := lease.New(p)
	conns, err := leasepgx.New(db)
	require.NoError(t, err)
	defer conns.Close()

	require.Equal(t, 3, db.LeaseStats().Size)
	require.NoError(t, db.Run(t.Context(), "request", func(ctx context.Context) error {
		const query = "SELECT current_setting('application_name') || current_setting('work_mem') || pg_backend_pid()"
		first, err := lease.Get[string](ctx, db, query)
		require.NoError(t, err)
		require.Contains(t, first, "shop5MB")
		_, err = conns.Exec(shortly(t, ctx), "SELECT pg_sleep(60)")
		require.ErrorIs(t, err, context.DeadlineExceeded)
		second, err := lease.Get[string](ctx, db, query)
		require.Equal(t, first, second, "a cancelled statement keeps its connection")
		return err
	}))
	require.Equal(t, before.RuntimeParams, config.ConnConfig.RuntimeParams)
	require.Nil(t, config.ConnConfig.OnNotice, "the caller's copy has none of dblease's hooks")
	_, err = postgres.Open(t.Context(), pool.Config{URL: "postgres://127.0.0.1:1/other"}, postgres.From(config))
	require.ErrorContains(t, err, "leave Config.URL empty")
}

func TestTheTenantsExampleFailsClosed(t *testing.T) {
	t.Parallel()
	type systemKey struct{}
	server, appUser := testdb.ServerURL(t), testdb.Role(t)
	errNoTenant := errors.New("this context has no tenant")
	settings := lease.WithSettings(func(ctx context.Context) (map[string]string, error) {
		if tenant, _ := ctx.Value(tenantKey{}).(string); tenant != "" {
			return map[string]string{"app.tenant": tenant, "role": appUser}, nil
		}
		if ctx.Value(systemKey{}) != nil {
			return nil, nil
		}
		return nil, errNoTenant
	})
	db := leasetest.PostgresWith(t, leasetest.Config{Pool: pool.Config{URL: server}, Unprivileged: true}, settings)
	system := context.WithValue(t.Context(), systemKey{}, true)
	db.MustExecContext(system, `CREATE TABLE notes AS SELECT unnest('{a,b,b}'::text[]) AS tenant; ALTER TABLE notes ENABLE ROW LEVEL SECURITY;
		CREATE POLICY own_notes ON notes USING (tenant = NULLIF(current_setting('app.tenant', true), '')); GRANT SELECT ON notes TO `+appUser)
	queue, err := jobs.NewDatabaseQueue(system, db)
	require.NoError(t, err)
	db.MustExecContext(system, "GRANT INSERT ON dblease_jobs TO "+appUser)

	const countNotes = "SELECT count(*) FROM notes"
	_, err = lease.Get[int](t.Context(), db, countNotes)
	require.ErrorIs(t, err, errNoTenant)
	require.NoError(t, db.PingContext(system))
	runner := jobs.NewRunner(db, queue, jobs.Config{})
	runner.Carry(func(ctx context.Context) string { tenant, _ := ctx.Value(tenantKey{}).(string); return tenant }, as)
	var seen []int
	kind := jobs.Register(runner, "count", func(ctx context.Context, _ int) error {
		n, err := lease.Get[int](ctx, db, countNotes)
		seen = append(seen, n)
		return err
	})
	require.NoError(t, errors.Join(kind.Enqueue(as(t.Context(), "a"), 0), kind.Enqueue(as(t.Context(), "b"), 0), kind.Enqueue(system, 0)))
	require.NoError(t, runner.Drain(system))
	require.Equal(t, []int{1, 2, 3}, seen)
}

func TestErrLeaseOccupiedSaysWhichMistakeWasMade(t *testing.T) {
	testdb.Each(t, func(t *testing.T, b testdb.Backend) {
		f := open(t, b, pool.Config{}, withTenants(b, new(atomic.Int64)))
		says := func(ctx context.Context, text string) {
			err := f.try(ctx, count)
			require.ErrorIs(t, err, dberrors.ErrLeaseOccupied)
			require.ErrorContains(t, err, text)
		}
		f.run(func(request context.Context) {
			f.exec(request, "CREATE TEMP TABLE staged (n int)")
			f.tx(request, func(outer context.Context) {
				says(request, "outside the lease's open transaction")
				says(as(outer, "7"), "tenant is not its transaction's")
				f.tx(outer, func(context.Context) { says(outer, "while a nested transaction is open") })
			})
		})
	})
}
