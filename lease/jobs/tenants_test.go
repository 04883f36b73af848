package jobs

import (
	"context"
	"errors"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jmoiron/sqlx"
	"github.com/stretchr/testify/require"

	dberrors "github.com/dblease/dblease/errors"
	"github.com/dblease/dblease/internal/testdb"
	"github.com/dblease/dblease/lease"
	"github.com/dblease/dblease/lease/leasepgx"
	"github.com/dblease/dblease/pool"
)

func TestATransactionEnqueuesForAnyTenant(t *testing.T) {
	testdb.Each(t, func(t *testing.T, b testdb.Backend) {
		errUnknown := errors.New("no such tenant yet")
		known := func(ctx context.Context) (string, error) {
			if tenantOf(ctx) == "new" {
				return "", errUnknown
			}
			return tenantOf(ctx), nil
		}
		option := lease.WithSetup(known, func(context.Context, sqlx.ExecerContext, string) error { return nil })
		if b == testdb.Postgres {
			option = lease.WithSettings(func(ctx context.Context) (map[string]string, error) {
				name, err := known(ctx)
				if name == "" {
					return nil, err
				}
				return map[string]string{"app.tenant": name}, nil
			})
		}
		f := open(t, pool.Config{URL: b.URL(t)}, option)
		if b == testdb.Postgres {
			f.MustExec("ALTER TABLE dblease_jobs ADD writer text DEFAULT current_setting('app.tenant', true)")
		}
		r := f.runner(Config{})
		carryTenant(r)
		var ran []string
		kind := Register(r, "a", func(ctx context.Context, _ string) error { ran = append(ran, tenantOf(ctx)); return nil })
		large := slices.Repeat([]string{strings.Repeat("x", maxArgs-2)}, 10)
		for _, own := range []string{"", "a"} {
			ran = nil
			require.NoError(t, f.InTx(as(t.Context(), own), nil, func(ctx context.Context) error {
				require.NoError(t, errors.Join(kind.Enqueue(as(ctx, "b"), "", Unique("key")), kind.Enqueue(as(ctx, "b"), "", Unique("key"), ID(new(int64))),
					kind.EnqueueMany(as(ctx, "new"), large), kind.Enqueue(as(ctx, ""), "")))
				require.ErrorIs(t, f.GetContext(as(ctx, "b"), new(int), "SELECT 1"), dberrors.ErrLeaseOccupied)
				return nil
			}))
			tx := f.MustBeginTx(as(t.Context(), own), nil)
			require.NoError(t, errors.Join(kind.Enqueue(as(t.Context(), "c"), "", In(tx)), tx.Commit()))
			if b == testdb.Postgres {
				require.Zero(t, f.count("dblease_jobs WHERE coalesce(writer, '') <> '"+own+"'"))
			}
			require.NoError(t, r.Drain(t.Context()))
			require.Equal(t, []string{"b", "new", "", "c"}, slices.Compact(ran))
		}
		require.ErrorIs(t, kind.Enqueue(as(t.Context(), "new"), ""), errUnknown, "outside a transaction")
	})
}

func TestWithTxTiesAJobAndAHookToAPgxTransaction(t *testing.T) {
	onPostgres(t, func(t *testing.T, f *fixture) {
		conns, err := leasepgx.New(f.DB)
		require.NoError(t, err)
		r := f.runner(Config{})
		var events []string
		kind := Register(r, "a", func(_ context.Context, name string) error { events = append(events, "job "+name); return nil })
		work := func(ctx context.Context, tx pgx.Tx, name string) {
			ctx = leasepgx.WithTx(ctx, tx)
			require.NoError(t, kind.Enqueue(ctx, name))
			f.AfterCommit(ctx, func() { events = append(events, "commit "+name) })
			f.AfterRollback(ctx, func() { events = append(events, "rollback "+name) })
		}
		check := func(ctx context.Context, options pgx.TxOptions, end func(pgx.Tx, context.Context) error, want ...string) {
			events = nil
			tx, err := conns.BeginTx(ctx, options)
			require.NoError(t, err)
			work(ctx, tx, "outer")
			inner, err := tx.Begin(ctx)
			require.NoError(t, err)
			work(ctx, inner, "inner")
			require.Empty(t, events)
			require.NoError(t, errors.Join(end(tx, ctx), r.Drain(ctx)))
			require.Equal(t, want, events)
		}
		all := func(ctx context.Context) error {
			check(ctx, pgx.TxOptions{}, pgx.Tx.Rollback, "rollback outer", "rollback inner")
			check(ctx, pgx.TxOptions{}, pgx.Tx.Commit, "commit outer", "commit inner", "job outer", "job inner")
			check(ctx, pgx.TxOptions{CommitQuery: "COMMIT"}, pgx.Tx.Commit, "commit outer", "commit inner", "job outer", "job inner")
			return nil
		}
		require.NoError(t, errors.Join(all(t.Context()), f.Run(t.Context(), "request", all)))

		events = nil
		foreign := context.WithoutCancel(leasepgx.WithTx(t.Context(), struct{ pgx.Tx }{}))
		f.AfterCommit(foreign, func() { events = append(events, "commit") })
		require.ErrorContains(t, kind.Enqueue(foreign, "foreign"), "no leasepgx.DB began")
		require.NoError(t, r.Drain(t.Context()))
		require.Empty(t, events)
	})
}

func TestWithTxFollowsNestedTransactionsAndTheEndOfItsLease(t *testing.T) {
	onPostgres(t, func(t *testing.T, f *fixture) {
		conns, err := leasepgx.New(f.DB)
		require.NoError(t, err)
		r := f.runner(Config{})
		var events []string
		kind := Register(r, "a", func(_ context.Context, name string) error { events = append(events, name); return nil })
		require.NoError(t, pgx.BeginFunc(t.Context(), conns, func(tx pgx.Tx) error {
			ctx := leasepgx.WithTx(t.Context(), tx)
			require.Equal(t, errExited, pgx.BeginFunc(ctx, tx, func(pgx.Tx) error {
				require.NoError(t, kind.Enqueue(ctx, "undone"))
				return errExited
			}))
			return f.InTx(ctx, nil, func(ctx context.Context) error {
				_, err := tx.Exec(ctx, "SELECT 1")
				return errors.Join(err, kind.Enqueue(ctx, "kept", Unique("key")))
			})
		}))
		require.NoError(t, f.Run(t.Context(), "forgetful", func(ctx context.Context) error {
			for _, name := range []string{"outer", "inner"} {
				tx, err := conns.Begin(ctx)
				require.NoError(t, err)
				ctx = leasepgx.WithTx(ctx, tx)
				f.AfterRollback(ctx, func() { events = append(events, name) })
			}
			return kind.Enqueue(ctx, "duplicate", Unique("key"))
		}))
		require.Equal(t, []string{"outer", "inner"}, events)
		require.NoError(t, r.Drain(t.Context()))
		require.Equal(t, []string{"outer", "inner", "kept"}, events)
	})
}

func TestTheManualsGrantsAreEnoughAndAMissingOneIsNamed(t *testing.T) {
	t.Parallel()
	role := testdb.Role(t)
	url, ctx := testdb.Postgres.URL(t), t.Context()
	owner := open(t, pool.Config{URL: url})
	db := connect(t, pool.Config{URL: url, OnConnect: []string{"SET ROLE " + role}})
	needs := func(grant, named string, try func() error) {
		t.Helper()
		err := try()
		require.ErrorContains(t, err, named)
		require.NotContains(t, err.Error(), "upgrade")
		owner.MustExec("GRANT " + grant + " TO " + role)
		require.NoError(t, try())
	}
	var q Queue
	needs("SELECT ON dblease_jobs_format", "SELECT on dblease_jobs_format", func() (err error) {
		q, err = NewDatabaseQueue(ctx, db)
		return err
	})
	log := &testdb.Log{}
	r := NewRunner(db, q, Config{})
	kind := echo(r, "a", make(chan string, 9))
	needs("INSERT ON dblease_jobs", "INSERT on dblease_jobs", func() error { return kind.EnqueueMany(ctx, []string{"", ""}) })
	needs("SELECT (unique_key, was_due), UPDATE (unique_key) ON dblease_jobs", "UPDATE (unique_key)", func() error {
		return errors.Join(kind.Enqueue(ctx, "", Unique("key")), kind.Enqueue(ctx, "", Unique("key")))
	})
	needs("SELECT (id) ON dblease_jobs", "SELECT (id)", func() error { return kind.Enqueue(ctx, "", Unique("key"), ID(new(int64))) })
	needs("SELECT, UPDATE, DELETE ON dblease_jobs", "DELETE on dblease_jobs", func() error { return r.Drain(ctx) })

	r = NewRunner(connect(t, pool.Config{URL: url}, lease.WithLogger(log.Logger())), q, Config{PollInterval: time.Millisecond})
	ran := make(chan string, 1)
	echo(r, "a", ran).Every(1000*time.Hour, "recurring")
	owner.start(r)
	testdb.Until(t, "the runner names the grant", func() bool { return strings.Contains(log.String(), "UPDATE on dblease_jobs_windows") })
	owner.MustExec("GRANT SELECT, INSERT, UPDATE ON dblease_jobs_windows TO " + role)
	receive(t, ran)
}
