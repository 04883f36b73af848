package faults

import (
	"context"
	"errors"
	"sync"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	dberrors "github.com/dblease/dblease/errors"
	"github.com/dblease/dblease/internal/testdb"
	"github.com/dblease/dblease/pool"
)

func onPostgres(t *testing.T) (*fixture, admin) {
	t.Parallel()
	f := open(t, pool.Config{URL: testdb.Postgres.URL(t), Size: 4})
	return f, connect(t, f.url)
}

func TestKilledWhileIdleOrBetweenStatements(t *testing.T) {
	f, a := onPostgres(t)
	f.onEveryConnection(func(context.Context) {})
	a.killAll()
	f.run(func(ctx context.Context) {
		require.NoError(t, f.try(ctx, enter, 1))
		a.killAll()
		require.NoError(t, f.try(ctx, enter, 2))
		require.NoError(t, f.try(ctx, "SET app.mark = 1"))
		a.killAll()
		require.ErrorIs(t, f.try(ctx, enter, 3), dberrors.ErrLeaseEnded)
	})
	require.Equal(t, []int64{1, 2}, f.stored())
}

func TestKilledInAStatement(t *testing.T) {
	f, a := onPostgres(t)
	for query, unknown := range map[string]bool{"SELECT pg_sleep(600)": false, "INSERT INTO entries SELECT 1 FROM pg_sleep(600)": true} {
		outcome := make(chan error)
		go func() { outcome <- f.try(t.Context(), query) }()
		a.await(1, "wait_event = 'PgSleep'")
		a.killAll()
		err := <-outcome
		require.Equal(t, "57P01", dberrors.Code(err))
		require.Equal(t, unknown, errors.Is(err, dberrors.ErrOutcomeUnknown), err)
	}
	require.Empty(t, f.stored())
}

func TestKilledInATransaction(t *testing.T) {
	f, a := onPostgres(t)
	for _, more := range []bool{true, false} {
		err := f.InTx(t.Context(), nil, func(ctx context.Context) error {
			require.NoError(t, f.try(ctx, enter, 1))
			a.killAll()
			if more {
				require.ErrorIs(t, f.try(ctx, enter, 2), dberrors.ErrLeaseEnded)
			}
			return nil
		})
		require.ErrorIs(t, err, dberrors.ErrLeaseEnded)
	}
	require.ErrorIs(t, a.duringCommit(func() error {
		return f.InTx(t.Context(), nil, func(ctx context.Context) error { return f.try(ctx, enter, 3) })
	}, a.killAll), dberrors.ErrOutcomeUnknown)
	require.Empty(t, f.stored())
}

func TestKilledAgainAndAgainUnderLoad(t *testing.T) {
	f, a := onPostgres(t)
	l := f.startLedger()
	for range soak(5, 200) {
		l.awaitProgress()
		a.killAll()
	}
	l.audit()
}

func TestCancelsStopQueriesAndKeepConnections(t *testing.T) {
	f, a := onPostgres(t)
	pids := func() (all []int) {
		f.onEveryConnection(func(ctx context.Context) { all = append(all, f.number(ctx, "SELECT pg_backend_pid()")) })
		return all
	}
	before := pids()
	for range soak(3, 50) {
		ctx, cancel := context.WithCancel(t.Context())
		var requests sync.WaitGroup
		for range 20 {
			requests.Go(func() { assert.ErrorIs(t, f.try(ctx, "SELECT pg_sleep(600)"), context.Canceled) })
		}
		a.await(4, "wait_event = 'PgSleep'")
		cancel()
		requests.Wait()
		a.await(0, "wait_event = 'PgSleep'")
	}
	require.ElementsMatch(t, before, pids())
}

func TestConnectionsHaveALifetimeAndAnIdleLimit(t *testing.T) {
	t.Parallel()
	url := testdb.With(testdb.Postgres.URL(t), "pool_health_check_period=10ms")
	aging := open(t, pool.Config{URL: url + "&pool_max_conn_lifetime=100ms", Size: 1})
	first := aging.number(t.Context(), "SELECT pg_backend_pid()")
	testdb.Until(t, "it is replaced", func() bool { return aging.number(t.Context(), "SELECT pg_backend_pid()") != first })
	idle := open(t, pool.Config{URL: url + "&pool_max_conn_idle_time=50ms"})
	testdb.Until(t, "it is closed", func() bool { return idle.LeaseStats().Open == 0 })
	require.Empty(t, idle.stored())
}

func TestASchemaChangeNeedsNoRestart(t *testing.T) {
	testdb.Each(t, func(t *testing.T, b testdb.Backend) {
		f := open(t, pool.Config{URL: b.URL(t), Size: 3})
		outside := open(t, pool.Config{URL: f.url})
		expect := func(want map[string]any, inTx bool) {
			f.onEveryConnection(func(ctx context.Context) {
				read := func(ctx context.Context) error {
					got := map[string]any{}
					require.NoError(t, f.QueryRowxContext(ctx, "SELECT * FROM t WHERE 1 = $1", 1).MapScan(got))
					require.Equal(t, want, got)
					return nil
				}
				if inTx {
					require.NoError(t, f.InTx(ctx, nil, read))
				}
				_ = read(ctx)
			})
		}
		f.MustExec("CREATE TABLE t AS SELECT 1 AS a")
		expect(map[string]any{"a": int64(1)}, true)
		outside.MustExec("ALTER TABLE t ADD COLUMN b TEXT DEFAULT 'new'")
		expect(map[string]any{"a": int64(1), "b": "new"}, false)
		outside.MustExec("DROP TABLE t; CREATE TABLE t AS SELECT 'x' AS c")
		expect(map[string]any{"c": "x"}, false)
		f.MustExec("DROP TABLE t; CREATE TABLE t AS SELECT 2 AS d, 3 AS e")
		expect(map[string]any{"d": int64(2), "e": int64(3)}, true)
	})
}
