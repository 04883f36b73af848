package conformance

import (
	"context"
	"fmt"
	"net/http"
	"net/http/httptest"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/jmoiron/sqlx"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/dblease/dblease"
	"github.com/dblease/dblease/internal/testdb"
	"github.com/dblease/dblease/lease"
	"github.com/dblease/dblease/pool"
)

// hog takes all of the primary's pool. A read can then succeed only on a replica, and waits long enough for one on a slow machine too.
func (f *fixture) hog() (release func()) {
	var all []*lease.Lease
	for range f.Info().Config.Size {
		_, held := f.acquire("hog")
		all = append(all, held)
	}
	return func() {
		for _, held := range all {
			held.Release()
		}
	}
}

func TestPromise21ARequestSeesEveryEarlierWrite(t *testing.T) {
	t.Parallel()
	r := replicate(t, 1, pool.Config{})
	standby, outside, written := r.standbys[0].URL(), r.outside(), 0
	write := func() {
		written++
		outside.MustExec(rename, fmt.Sprint(written), 1)
	}
	read := func(ctx context.Context) { require.Equal(t, fmt.Sprint(written), r.text(ctx, nameOf, 1)) }
	for _, state := range [][]string{
		{"SELECT 'current'"},
		{"ALTER SYSTEM SET recovery_min_apply_delay = '100ms'", "SELECT pg_reload_conf()"},
		{"SELECT pg_wal_replay_pause()"},
	} {
		r.awaitReplica()
		testdb.Admin(t, standby, state...)
		r.request(func(ctx context.Context) {
			stream := lease.Streaming(ctx)
			for range 20 {
				write()
				read(stream)
			}
		})
		for range 20 {
			write()
			r.request(read)
		}
	}
	testdb.Until(t, "it is seen to be behind", func() bool { return strings.Contains(r.Replicas()[0].Problem, "behind") })
	require.Empty(t, r.log.String())
}

func TestPromise21ExactAnswersNeedNothingOfThePrimarysPool(t *testing.T) {
	t.Parallel()
	r := replicate(t, 1, pool.Config{Size: 2})
	outside := r.outside()
	defer r.hog()()
	for i := range 20 {
		outside.MustExec(rename, fmt.Sprint(i), 1)
		w := httptest.NewRecorder()
		r.Middleware(http.HandlerFunc(func(_ http.ResponseWriter, request *http.Request) {
			require.Equal(t, fmt.Sprint(i), r.text(lease.Replica(request.Context()), nameOf, 1))
		})).ServeHTTP(w, httptest.NewRequest(http.MethodPost, "/", nil))
		require.Empty(t, w.Result().Cookies())
	}
	r.request(func(ctx context.Context) {
		for i := range 5 {
			outside.MustExec(rename, fmt.Sprint("streamed ", i), 1)
			require.Equal(t, fmt.Sprint("streamed ", i), r.text(lease.Streaming(ctx), nameOf, 1))
		}
	})
}

func TestPromise21AStreamReturnsToItsReplicaUnlessItHasState(t *testing.T) {
	t.Parallel()
	r := replicate(t, 1, pool.Config{ReplicaLag: time.Minute})
	r.request(func(ctx context.Context) {
		ctx = lease.Streaming(ctx)
		onReplica := func(want string) bool {
			before := r.LeaseStats().ReplicaReads
			require.Equal(t, want, r.text(ctx, nameOf, 1))
			return r.LeaseStats().ReplicaReads > before
		}
		r.exec(ctx, rename, "anna", 1)
		testdb.Until(t, "it is back", func() bool { return onReplica("anna") })
		testdb.Admin(t, r.standbys[0].URL(), "SELECT pg_wal_replay_pause()")
		r.outside().MustExec(rename, "annie", 1)
		require.Equal(t, "annie", r.text(lease.Primary(ctx), nameOf, 1))
		require.False(t, onReplica("annie"), "it must not read backwards")
		testdb.Admin(t, r.standbys[0].URL(), "SELECT pg_wal_replay_resume()")
		testdb.Until(t, "it is back", func() bool { return onReplica("annie") })
		testdb.Admin(t, r.standbys[0].URL(), "SELECT pg_wal_replay_pause()")
		r.outside().MustExec(rename, "anne", 1)
		require.False(t, onReplica("anne"), "each new connection needs an exact answer")
		testdb.Admin(t, r.standbys[0].URL(), "SELECT pg_wal_replay_resume()")
		testdb.Until(t, "it is back", func() bool { return onReplica("anne") })
		r.exec(ctx, r.setState())
		require.False(t, onReplica("anne"))
	})
	testdb.Admin(t, r.standbys[0].URL(), "SELECT pg_wal_replay_pause()")
	r.outside().MustExec(rename, "nan", 1)
	r.request(func(ctx context.Context) {
		ctx = lease.Streaming(ctx)
		require.Equal(t, []string{"nan", "nan"}, []string{r.text(lease.Primary(ctx), nameOf, 1), r.text(ctx, nameOf, 1)})
	})
}

func TestPromise21WithinARequest(t *testing.T) {
	t.Parallel()
	r := replicate(t, 1, pool.Config{})
	standby, outside := r.standbys[0].URL(), r.outside()
	pausedAfterARead := func(fn func(ctx context.Context, began time.Time)) {
		testdb.Admin(t, standby, "SELECT pg_wal_replay_resume()")
		testdb.Until(t, "a request starts on the replica", func() (started bool) {
			began := time.Now()
			r.request(func(ctx context.Context) {
				before := r.LeaseStats().ReplicaReads
				r.text(ctx, count)
				started = r.LeaseStats().ReplicaReads > before
				if started {
					testdb.Admin(t, standby, "SELECT pg_wal_replay_pause()")
					fn(ctx, began)
				}
			})
			return started
		})
	}
	pausedAfterARead(func(ctx context.Context, _ time.Time) {
		r.MustExec(rename, "own", 1)
		require.Equal(t, "own", r.text(ctx, nameOf, 1), "this process's write shows at once")
	})
	pausedAfterARead(func(ctx context.Context, began time.Time) {
		outside.MustExec(rename, "other", 1)
		early := r.text(ctx, nameOf, 1)
		require.True(t, early == "own" || time.Since(began) > time.Second, "the request has no need to ask again yet")
		<-time.After(time.Second) // the promise is about this very time
		require.Equal(t, "other", r.text(ctx, nameOf+" LIMIT 1", 1))
	})
}

func TestPromise21AReadThatWasSentTooEarlyIsSentAgain(t *testing.T) {
	t.Parallel()
	r := replicate(t, 1, pool.Config{Size: 1})
	r.MustExec("CREATE TABLE other AS SELECT 'old' AS v")
	testdb.Until(t, "the replica knows both", func() bool {
		return r.onReplica(func(ctx context.Context) { r.text(ctx, "TABLE other"); r.text(ctx, nameOf, 1) }) == 2
	})
	r.request(func(ctx context.Context) {
		r.text(ctx, nameOf, 3)
		testdb.Admin(t, r.standbys[0].URL(), "SELECT pg_wal_replay_pause()")
		r.MustExec("UPDATE other SET v = 'new'")
		r.inLine(ctx, r.reads(ctx, "ann", nameOf, 1), r.reads(ctx, "new", "TABLE other"), r.reads(ctx, "bob", nameOf, 2))
	})
}

func TestPromise21AMigrationsLockOnAPausedStandby(t *testing.T) {
	t.Parallel()
	primary := testdb.Own(t)
	standby := testdb.StandbyOf(t, primary)
	for name, c := range map[string]struct {
		replica  string
		pooled   bool
		settings []string
		setUp    string
	}{
		"with a setup's timeout":  {replica: standby.URL(), setUp: "SET lock_timeout = 0"},
		"directly":                {replica: standby.URL()},
		"with a tenant's timeout": {replica: standby.URL(), settings: []string{"lock_timeout", "0"}},
		"behind PgBouncer":        {replica: testdb.Bouncer(t, standby.URL(), "transaction", 4), pooled: true},
	} {
		t.Run(name, func(t *testing.T) {
			testdb.Admin(t, standby.URL(), "SELECT pg_wal_replay_resume()")
			testdb.Admin(t, primary.URL(), "DROP TABLE IF EXISTS users")
			cfg := pool.Config{URL: primary.URL(), Replicas: []string{c.replica}, ReplicaLag: time.Hour, TransactionPooling: c.pooled}
			f := open(t, testdb.Postgres, cfg, withSettings(), lease.WithSetup(
				func(context.Context) (string, error) { return c.setUp, nil },
				func(ctx context.Context, conn sqlx.ExecerContext, query string) error {
					_, err := conn.ExecContext(ctx, query)
					return err
				}))
			f.awaitReplica()
			migration := f.outside().MustBegin()
			migration.MustExec("LOCK users")
			testdb.Admin(t, primary.URL(), "SELECT pg_switch_wal()") // so that the lock's record is sent
			admin := (&fixture{Backend: testdb.Postgres, t: t, url: standby.URL()}).outside()
			testdb.Until(t, "the standby has the lock", func() bool {
				return admin.Get(new(int), "SELECT 1 FROM pg_locks WHERE relation = 'users'::regclass AND mode = 'AccessExclusiveLock'") == nil
			})
			admin.MustExec("SELECT pg_wal_replay_pause()")
			require.NoError(t, migration.Commit())
			f.request(func(ctx context.Context) {
				ctx, cancel := context.WithTimeout(with(ctx, c.settings...), 30*time.Second)
				defer cancel()
				var group sync.WaitGroup
				for i, name := range []string{"ann", "bob", "cy"} {
					group.Go(f.reads(ctx, name, nameOf, i+1))
				}
				group.Wait()
			})
		})
	}
}

func TestPromise21AReplicaThatWouldAnswerDifferentlyIsNotUsed(t *testing.T) {
	t.Parallel()
	primary := testdb.Own(t)
	testdb.Admin(t, primary.URL(), "CREATE DATABASE other", "CREATE ROLE reader LOGIN")
	standby := testdb.StandbyOf(t, primary).URL()
	for _, c := range []struct{ primary, replica, reason string }{
		{"", strings.Replace(standby, "/postgres?", "/other?", 1), "another database"},
		{"", strings.Replace(standby, "postgres@", "reader@", 1), "another user or role"},
		{"", testdb.With(standby, "role=reader"), "another user or role"},
		{"", testdb.With(standby, "search_path=elsewhere"), "search_path differs"},
		{"timezone=Asia/Tokyo", standby, "TimeZone differs"},
		{"options=-capp.secret%3Dhunter2", standby, "app.secret differs"},
		{"app.a=1&application_name=a", testdb.With(standby, "app.a=1&application_name=b&work_mem=9MB"), ""},
	} {
		var log testdb.Log
		url := strings.TrimSuffix(testdb.With(primary.URL(), c.primary), "&")
		db, err := dblease.Open(t.Context(), pool.Config{URL: url, Replicas: []string{c.replica}}, lease.WithLogger(log.Logger()))
		require.NoError(t, err)
		f := &fixture{DB: db, t: t}
		if c.reason == "" {
			testdb.Until(t, "it answers", func() bool { return f.readsOnReplica("SELECT 1") })
			assert.Empty(t, log.String())
		} else {
			assert.False(t, f.readsOnReplica("SELECT 1") || f.readsOnReplica("SELECT 2"), c.reason)
			assert.Contains(t, db.Replicas()[0].Problem, c.reason)
			assert.Equal(t, 1, strings.Count(log.String(), "\n"), log.String())
			assert.Contains(t, log.String(), c.reason)
			assert.NotContains(t, log.String(), "hunter2")
		}
		require.NoError(t, db.Close())
	}
}

func TestAReplicasStatementKeepsItsRoute(t *testing.T) {
	t.Parallel()
	var last lease.Event
	r := replicate(t, 1, pool.Config{}, lease.WithObserver(func(_ context.Context, e lease.Event) {
		if e.Replica != "" {
			last = e
		}
	}))
	defer r.hog()()
	mux := http.NewServeMux()
	mux.HandleFunc("GET /users/{id}", func(_ http.ResponseWriter, request *http.Request) {
		r.text(request.Context(), nameOf, 1)
		require.Contains(t, fmt.Sprint(r.Holders()), "GET /users/{id}")
	})
	r.Middleware(mux).ServeHTTP(httptest.NewRecorder(), httptest.NewRequest(http.MethodGet, "/users/1", nil))
	require.Equal(t, "GET /users/{id}", last.Label)
}

func TestAPrimaryThatRefusesItsPositionIsAskedLessAndLess(t *testing.T) {
	t.Parallel()
	primary := testdb.Own(t)
	testdb.Admin(t, primary.URL(), "CREATE ROLE app LOGIN", "REVOKE EXECUTE ON FUNCTION pg_current_wal_flush_lsn() FROM PUBLIC")
	asApp := func(url string) string { return strings.Replace(url, "postgres@", "app@", 1) }
	standby, proxy := testdb.StandbyOf(t, primary), testdb.Through(t, primary.URL())
	var log testdb.Log
	began := time.Now()
	db, err := dblease.Open(t.Context(), pool.Config{URL: asApp(proxy.URL), Replicas: []string{asApp(standby.URL())}}, lease.WithLogger(log.Logger()))
	require.NoError(t, err)
	defer db.Close()
	f := &fixture{DB: db, t: t}
	testdb.Until(t, "it has asked three times", func() bool {
		require.False(t, f.readsOnReplica("SELECT 1"))
		return strings.Count(proxy.Sent(), "pg_walfile_name") >= 3
	})
	require.GreaterOrEqual(t, time.Since(began), 3*time.Second)
	require.Equal(t, 1, strings.Count(log.String(), "the primary refuses to tell the position of its log (SQLSTATE 42501)"), log.String())
	testdb.Admin(t, primary.URL(), "GRANT EXECUTE ON FUNCTION pg_current_wal_flush_lsn() TO app")
	testdb.Until(t, "the replica answers", func() bool { return f.readsOnReplica("SELECT 1") })
}

func TestAnIdleDBStopsAskingAndStartsAgain(t *testing.T) {
	t.Parallel()
	primary := testdb.Own(t)
	first, second := testdb.Through(t, primary.URL()), testdb.Through(t, testdb.StandbyOf(t, primary).URL())
	f := open(t, testdb.Postgres, pool.Config{URL: first.URL, Replicas: []string{second.URL}, Size: 1})
	f.awaitReplica()
	defer f.hog()()
	sent, since := 0, time.Now()
	testdb.Until(t, "nothing is sent for a second", func() bool {
		if now := len(first.Sent()) + len(second.Sent()); now != sent {
			sent, since = now, time.Now()
		}
		return time.Since(since) > 1200*time.Millisecond
	})
	testdb.Admin(t, primary.URL(), "SELECT pg_terminate_backend(pid, 60000) FROM pg_stat_activity WHERE query LIKE '%walfile%' AND pid <> pg_backend_pid()",
		"INSERT INTO users (name) VALUES ('di')")
	f.request(func(ctx context.Context) { require.Equal(t, "4", f.text(ctx, count)) })
	require.Empty(t, f.log.String())
}

func TestAnOpenBulkLoadKeepsNoReadFromTheStandby(t *testing.T) {
	t.Parallel()
	r := replicate(t, 1, pool.Config{ReplicaLag: time.Millisecond})
	tx := r.outside().MustBegin()
	defer func() { _ = tx.Rollback() }()
	testdb.Admin(t, r.standbys[0].URL(), "SELECT pg_wal_replay_pause()") // it can no more get on than inside a record that is half flushed
	tx.MustExec("CREATE TABLE big AS SELECT generate_series(1, 20000)")
	tx.MustExec("SELECT pg_switch_wal()")
	since := time.Now()
	testdb.Until(t, "a later request reads from the standby", func() bool { return time.Since(since) > 100*time.Millisecond && r.readsOnReplica(count) })
	tx.MustExec(addUser, "di")
	require.NoError(t, tx.Commit())
	testdb.Until(t, "the commit shows", func() bool { return !r.readsOnReplica(count) })
}

func TestALongResultOutlivesAQuestionThatAPoolerKeepsWaiting(t *testing.T) {
	t.Parallel()
	primary := testdb.Own(t)
	bounced := testdb.Bouncer(t, testdb.StandbyOf(t, primary).URL(), "transaction", 1)
	f := open(t, testdb.Postgres, pool.Config{URL: primary.URL(), Size: 1, TransactionPooling: true, Replicas: []string{bounced}})
	testdb.Until(t, "the replica gives the result", func() bool {
		return f.onReplica(func(ctx context.Context) {
			rows := f.query(ctx, f.series(6000, 10_000))
			if f.Replicas()[0].InUse == 1 {
				testdb.Until(t, "the question has timed out", func() bool { return strings.Contains(f.log.String(), "cannot be reached") })
			}
			require.Equal(t, 6000, drain(t, rows, 0))
		}) == 1
	})
}

func TestAReplicaWhoseSetUpFailsSaysSo(t *testing.T) {
	t.Parallel()
	primary := testdb.Own(t)
	f := open(t, testdb.Postgres, pool.Config{
		URL: primary.URL(), Replicas: []string{testdb.StandbyOf(t, primary).URL()}, OnConnect: []string{"CREATE TEMP TABLE scratch ()"},
	})
	testdb.Until(t, "it has a problem", func() bool { return !f.readsOnReplica(count) && strings.Contains(f.Replicas()[0].Problem, "25006") })
	require.False(t, f.readsOnReplica(count))
	require.Equal(t, 1, strings.Count(f.log.String(), "refuses the pool's connections"))
}
