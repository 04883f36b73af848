package jobs

import (
	"context"
	"database/sql"
	"errors"
	"fmt"
	"os"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/dblease/dblease"
	"github.com/dblease/dblease/internal/testdb"
	"github.com/dblease/dblease/lease"
	"github.com/dblease/dblease/lease/internal/core"
	"github.com/dblease/dblease/pool"
)

func connect(t *testing.T, cfg pool.Config, opts ...lease.Option) *lease.DB {
	cfg.BusyTimeout = time.Minute
	db, err := dblease.Open(t.Context(), cfg, opts...)
	require.NoError(t, err)
	t.Cleanup(func() { require.NoError(t, db.Close()) })
	return db
}

// stored returns the address of a database that holds the tables of a released format.
func stored(t *testing.T, b testdb.Backend, format int) string {
	url := b.URL(t)
	script, err := os.ReadFile(fmt.Sprintf("testdata/format%d_%s.sql", format, b))
	require.NoError(t, err)
	connect(t, pool.Config{URL: url}).MustExec(string(script))
	return url
}

func TestProcessesUpgradeTogether(t *testing.T) {
	testdb.Each(t, func(t *testing.T, b testdb.Backend) {
		url := stored(t, b, 1)
		var racers sync.WaitGroup
		for i := range 4 {
			db := connect(t, pool.Config{URL: url, TransactionPooling: b == testdb.Postgres && i%2 == 0})
			racers.Go(func() {
				_, err := NewDatabaseQueue(t.Context(), db)
				assert.NoError(t, err)
			})
		}
		racers.Wait()
		f := open(t, pool.Config{URL: url})
		require.Equal(t, 1, f.count("dblease_jobs_format WHERE version = 3"))
		r := f.runner(Config{})
		carryTenant(r)
		require.NoError(t, echo(r, "a", nil).Enqueue(as(t.Context(), "acme"), ""))
		require.Equal(t, []Count{{Kind: "a", Due: 3, Failed: 1}}, f.counts())
		require.Equal(t, 3, f.count("dblease_jobs WHERE kind = 'a'"), "all that a runner without Carry would claim")
	})
}

func TestAnUpgradeKeepsEveryRowAndGrant(t *testing.T) {
	testdb.Each(t, func(t *testing.T, b testdb.Backend) {
		for format, columns := range map[int]string{1: "", 2: " || priority || carried"} {
			url := stored(t, b, format)
			db := connect(t, pool.Config{URL: url})
			db.MustExec(b.Pick("CREATE VIEW broken AS SELECT * FROM missing", "GRANT SELECT ON dblease_jobs_format TO pg_monitor"))
			rows := func() (all []string) {
				require.NoError(t, db.Select(&all, `SELECT id || kind || args || attempts || max_attempts || coalesce(due, -1) ||
					coalesce(was_due, -1) || coalesce(claim, '') || error`+columns+` FROM dblease_jobs
					UNION ALL SELECT schedule || started FROM dblease_jobs_windows ORDER BY 1`))
				return all
			}
			before := rows()
			require.Len(t, before, 3+format)
			f := open(t, pool.Config{URL: url})
			require.Equal(t, before, rows())
			require.Error(t, f.Get(new(int), "SELECT revision FROM dblease_jobs_format"))
			require.Equal(t, 1, f.count("dblease_jobs_format WHERE version = 3"+b.Pick("", " AND has_table_privilege('pg_monitor', tableoid, 'SELECT')")))
		}
	})
}

// A process of format 2 that still runs after the upgrade stores a tenant's key without the tenant.
func TestAKeyOfFormat2DropsNoOtherTenantsJob(t *testing.T) {
	testdb.Each(t, func(t *testing.T, b testdb.Backend) {
		f := open(t, pool.Config{URL: b.URL(t)})
		f.MustExec(`INSERT INTO dblease_jobs (kind, args, max_attempts, due, carried, unique_key) VALUES ($1, '""', 1, 0, 'acme', $2)`,
			carriedPrefix+"a", uniqueKey("a", "key"))
		require.NoError(t, echo(f.runner(Config{}), "a", nil).Enqueue(t.Context(), "", Unique("key")))
		require.Equal(t, 2, f.count("dblease_jobs"))
	})
}

func TestAnInvalidIndexIsRebuiltByARoleThatMay(t *testing.T) {
	t.Parallel()
	url := stored(t, testdb.Postgres, 1)
	reader := connect(t, pool.Config{URL: url, OnConnect: []string{"SET ROLE pg_read_all_data"}})
	_, err := NewDatabaseQueue(t.Context(), reader)
	require.ErrorContains(t, err, "dblease jobs upgrade")
	f := open(t, pool.Config{URL: url})
	_, err = NewDatabaseQueue(t.Context(), reader)
	require.NoError(t, err)
	f.MustExec("UPDATE pg_index SET indisvalid = false WHERE indexrelid = 'dblease_jobs_unique'::regclass")
	require.Zero(t, open(t, pool.Config{URL: url, Size: 1}).count("pg_index WHERE NOT indisvalid"))
}

func TestRunnersAreNamedAndDoNotConflictUnderASerializableDefault(t *testing.T) {
	t.Parallel()
	for _, level := range []string{"serializable", "read committed"} {
		var mu sync.Mutex // guards names
		names, url := map[string]bool{}, testdb.Postgres.URL(t)
		f := open(t, pool.Config{URL: url, OnConnect: []string{"SET default_transaction_isolation = '" + level + "'"}},
			lease.WithObserver(func(_ context.Context, e lease.Event) {
				mu.Lock()
				defer mu.Unlock()
				names[e.Label] = true
			}))
		other := open(t, pool.Config{URL: url})
		require.NoError(t, echo(other.runner(Config{}), "a", nil).EnqueueMany(t.Context(), make([]string, 300)))
		clear(names)
		var stops []func()
		for range 3 {
			r := f.runner(Config{Concurrency: 2})
			echo(r, "a", make(chan string, 300))
			stops = append(stops, f.start(r))
		}
		other.await("dblease_jobs", 0)
		for _, stop := range stops {
			stop()
		}
		require.Empty(t, strings.TrimSpace(f.log.String()))
		require.True(t, names[core.JobRunner] && !names[""], names)
	}
}

func TestFormat2StillOpens(t *testing.T) {
	testdb.Each(t, func(t *testing.T, b testdb.Backend) {
		f, ran := open(t, pool.Config{URL: stored(t, b, 2)}), make(chan string, 9)
		r := f.runner(Config{})
		carryTenant(r)
		kind := Register(r, "a", func(ctx context.Context, text string) error { ran <- tenantOf(ctx) + text; return nil })
		require.NoError(t, kind.Enqueue(as(t.Context(), "acme"), "duplicate", Unique("key")))
		require.NoError(t, kind.Enqueue(t.Context(), "no tenant's", Unique("key")))
		f.start(r)
		require.Equal(t, []string{"acmeurgent", "waiting", "abandoned"}, []string{receive(t, ran), receive(t, ran), receive(t, ran)})
		require.Equal(t, "no tenant's", receive(t, ran))
		f.awaitCounts(Count{Kind: "a", Failed: 1})
		require.Empty(t, ran)
	})
}

// alwaysSet gives every statement a setting, also when its context has no tenant.
func alwaysSet() lease.Option {
	return lease.WithSettings(func(ctx context.Context) (map[string]string, error) {
		return map[string]string{"app.tenant": tenantOf(ctx)}, nil
	})
}

func TestARunnerWorksWithSettingsUnderASerializableDefault(t *testing.T) {
	t.Parallel()
	f := open(t, pool.Config{URL: testdb.Postgres.URL(t), OnConnect: []string{"SET default_transaction_isolation = serializable"}}, alwaysSet())
	require.NoError(t, echo(f.runner(Config{}), "a", nil).Enqueue(t.Context(), ""))
	jobs, err := f.queue.claim(t.Context(), claimant{"me", time.Hour}, wanted{room: map[string]int{"a": 1}}, 1)
	require.NoError(t, err)
	require.Len(t, jobs, 1)
}

func TestAnUpgradeThatSettingsPreventSaysWhatToDo(t *testing.T) {
	t.Parallel()
	url := stored(t, testdb.Postgres, 1)
	db := connect(t, pool.Config{URL: url}, alwaysSet())
	_, err := NewDatabaseQueue(t.Context(), db)
	require.ErrorContains(t, err, "dblease jobs upgrade")
	open(t, pool.Config{URL: url})
	_, err = NewDatabaseQueue(t.Context(), db)
	require.NoError(t, err)
}

func TestAnUpgradeOutlastsALongTransaction(t *testing.T) {
	t.Parallel()
	for query, lockTimeout := range map[string]string{
		"SELECT count(*) FROM dblease_jobs": "0",  // it holds up the new columns, whose wait has a limit of its own
		"SELECT 1":                          "50", // its snapshot holds up the indexes
	} {
		url, log, upgraded := stored(t, testdb.Postgres, 1), &testdb.Log{}, make(chan error, 1)
		long := connect(t, pool.Config{URL: url}).MustBeginTx(t.Context(), &sql.TxOptions{Isolation: sql.LevelRepeatableRead})
		long.MustExec(query)
		db := connect(t, pool.Config{URL: url, OnConnect: []string{"SET lock_timeout = " + lockTimeout}}, lease.WithLogger(log.Logger()))
		go func() { _, err := NewDatabaseQueue(t.Context(), db); upgraded <- err }()
		testdb.Until(t, "the upgrade waits", func() bool {
			return len(upgraded) > 0 || strings.Contains(log.String(), "waits for another transaction")
		})
		require.NoError(t, errors.Join(long.Rollback(), receive(t, upgraded)))
	}
}
