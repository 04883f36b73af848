package conformance

import (
	"context"
	"database/sql"
	"errors"
	"net/http"
	"net/http/httptest"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/jmoiron/sqlx"
	"github.com/stretchr/testify/require"

	"github.com/dblease/dblease"
	"github.com/dblease/dblease/internal/testdb"
	"github.com/dblease/dblease/lease"
	"github.com/dblease/dblease/pool"
)

// replicated is a DB on a primary and its standbys, with the plain driver on each server.
type replicated struct {
	*fixture
	primary  *testdb.Server
	standbys []*testdb.Server
}

func replicate(t *testing.T, n int, cfg pool.Config, opts ...lease.Option) *replicated {
	r := &replicated{primary: testdb.Own(t)}
	for range n {
		standby := testdb.StandbyOf(t, r.primary)
		r.standbys, cfg.Replicas = append(r.standbys, standby), append(cfg.Replicas, standby.URL())
	}
	cfg.URL = r.primary.URL()
	r.fixture = open(t, testdb.Postgres, cfg, opts...)
	r.awaitReplica()
	return r
}

// onReplica runs fn as a GET request, and returns how many of its reads a replica answered.
func (f *fixture) onReplica(fn func(ctx context.Context)) int {
	before := f.LeaseStats().ReplicaReads
	f.request(fn)
	return int(f.LeaseStats().ReplicaReads - before)
}

func (f *fixture) readsOnReplica(query string) bool {
	return f.onReplica(func(ctx context.Context) { f.text(ctx, query) }) == 1
}

func (f *fixture) awaitReplica() {
	testdb.Until(f.t, "a replica answers", func() bool { return f.readsOnReplica(count) })
}

func TestPromise21WhatGoesWhere(t *testing.T) {
	t.Parallel()
	r := replicate(t, 1, pool.Config{Size: 1, ReplicaLag: time.Minute}, withSettings())
	r.MustExec(`CREATE UNLOGGED TABLE scratch AS SELECT 1; CREATE SEQUENCE s; CREATE TABLE other (n int);
		CREATE FUNCTION murky() RETURNS int LANGUAGE plpgsql AS $$ BEGIN EXECUTE 'SELECT 1'; RETURN 1; END $$`)
	r.awaitReplica()
	for query, want := range map[string]bool{
		count: true, count + ", pg_sleep(0)": true, "SELECT now(), random() FROM users": true, "TABLE users": true, "TABLE scratch": false, "SELECT last_value FROM s": false,
		"SELECT id FROM users FOR SHARE": false, "SELECT pg_is_in_recovery()": false, "SELECT count(*) FROM pg_stat_activity": false,
		"SHOW transaction_read_only": false, "SELECT current_setting('transaction_read_only')": false, "SELECT nextval('s')": false,
	} {
		require.Equal(t, want, r.onReplica(func(ctx context.Context) { require.NoError(t, r.query(ctx, query).Close()) }) == 1, query)
	}
	read := func(ctx context.Context) error { return r.GetContext(ctx, new(int), count) }
	for name, c := range map[string]struct {
		want int
		do   func(context.Context) error
	}{
		"Primary":      {0, func(ctx context.Context) error { return read(lease.Replica(lease.Primary(ctx))) }},
		"Uncached":     {0, func(ctx context.Context) error { return read(lease.Uncached(ctx)) }},
		"InTx":         {0, func(ctx context.Context) error { return r.InTx(ctx, &sql.TxOptions{ReadOnly: true}, read) }},
		"Run":          {0, func(context.Context) error { return r.Run(t.Context(), "job", read) }},
		"Run, Replica": {1, func(context.Context) error { return r.Run(lease.Replica(t.Context()), "job", read) }},
		"leasepgx":     {1, func(ctx context.Context) error { return r.pgx().QueryRow(ctx, count).Scan(new(int)) }},
		"a tenant": {1, func(ctx context.Context) error {
			return r.GetContext(with(ctx, "app.mark", "7"), new(int), r.getState())
		}},
		"state": {0, func(ctx context.Context) error { r.exec(ctx, r.setState()); return read(ctx) }},
		"no going back": {1, func(ctx context.Context) error {
			r.text(ctx, nameOf, 1)
			r.text(ctx, "TABLE scratch")
			return read(ctx)
		}},
		"a full primary": {1, func(ctx context.Context) error {
			_, held := r.acquire("hog")
			defer held.Release()
			return read(ctx)
		}},
		"a full replica": {1, func(ctx context.Context) error {
			r.text(ctx, nameOf, 1)
			r.request(func(ctx context.Context) { r.text(ctx, count) })
			return nil
		}},
	} {
		require.Equal(t, c.want, r.onReplica(func(ctx context.Context) { require.NoError(t, c.do(ctx), name) }), name)
	}

	t.Run("a paused replica answers only for tables that have not changed", func(t *testing.T) {
		testdb.Admin(t, r.standbys[0].URL(), "SELECT pg_wal_replay_pause()")
		r.MustExec("INSERT INTO other VALUES (1)")
		require.True(t, r.readsOnReplica(count))
		r.tx(t.Context(), func(ctx context.Context) {
			r.exec(ctx, "SET LOCAL synchronous_commit = off")
			r.exec(ctx, addUser, "di")
		})
		r.request(func(ctx context.Context) { require.Equal(t, "4", r.text(ctx, count)) })
		testdb.Admin(t, r.standbys[0].URL(), "SELECT pg_wal_replay_resume()")
		r.awaitReplica()
		require.False(t, r.readsOnReplica("SELECT murky()"))
	})
	t.Run("the cookie", func(t *testing.T) {
		r.awaitReplica()
		serve := func(method string, cookies ...*http.Cookie) (set []*http.Cookie, onReplica bool) {
			request, w, before := httptest.NewRequest(method, "/a/b", nil), httptest.NewRecorder(), r.LeaseStats().ReplicaReads
			for _, cookie := range cookies {
				request.AddCookie(cookie)
			}
			r.Middleware(http.HandlerFunc(func(_ http.ResponseWriter, request *http.Request) { r.text(request.Context(), count) })).ServeHTTP(w, request)
			return w.Result().Cookies(), r.LeaseStats().ReplicaReads > before
		}
		set, onReplica := serve(http.MethodPost)
		require.Equal(t, []any{false, "/", 61, true}, []any{onReplica, set[0].Path, set[0].MaxAge, set[0].HttpOnly})
		again, onReplica := serve(http.MethodGet, set...)
		require.Empty(t, again)
		testdb.Until(t, "the cookie's client reads on a replica that has caught up", func() bool {
			_, onReplica = serve(http.MethodGet, set...)
			return onReplica
		})
		testdb.Admin(t, r.standbys[0].URL(), "SELECT pg_wal_replay_pause()")
		r.outside().MustExec(addUser, "ed")
		_, onReplica = serve(http.MethodGet, set...)
		require.False(t, onReplica)
		_, onReplica = serve(http.MethodHead)
		require.True(t, onReplica)
	})
}

func TestPromise21AReplicasFailureIsNotTheCallers(t *testing.T) {
	t.Parallel()
	r := replicate(t, 1, pool.Config{ReplicaLag: 300 * time.Millisecond})
	standby, outside := r.standbys[0], r.outside()
	t.Run("another process's write shows within the lag", func(t *testing.T) {
		testdb.Admin(t, standby.URL(), "SELECT pg_wal_replay_pause()")
		outside.MustExec(addUser, "di")
		<-time.After(300 * time.Millisecond) // the promise is about this very time
		r.request(func(ctx context.Context) { require.Equal(t, "4", r.text(ctx, count)) })
		testdb.Until(t, "a poll has found it too far behind", func() bool { return r.Replicas()[0].Problem != "" })
		testdb.Admin(t, standby.URL(), "SELECT pg_wal_replay_resume()")
		r.awaitReplica()
	})
	during := func(t *testing.T, fault func()) {
		r.awaitReplica()
		admin := sqlx.MustOpen("pgx", standby.URL())
		defer admin.Close()
		for running, tries := false, 0; !running; tries++ { // a slow machine may send it to the primary
			require.Less(t, tries, 10, "the read never reached the replica")
			outcome := make(chan error, 1)
			go r.request(func(ctx context.Context) { outcome <- r.GetContext(ctx, new(int), count+", pg_sleep(1)") })
			testdb.Until(t, "it runs", func() bool {
				running = admin.Get(new(int), "SELECT pid FROM pg_stat_activity WHERE wait_event = 'PgSleep'") == nil
				return running || len(outcome) > 0
			})
			if running {
				fault()
			}
			require.NoError(t, <-outcome)
		}
	}
	t.Run("a recovery conflict", func(t *testing.T) {
		testdb.Admin(t, standby.URL(), "ALTER SYSTEM SET max_standby_streaming_delay = 0", "SELECT pg_reload_conf()")
		during(t, func() { outside.MustExec("ALTER TABLE users ADD extra int") })
	})
	t.Run("it is killed", func(t *testing.T) {
		during(t, func() { standby.Stop(syscall.SIGQUIT) })
		other, err := dblease.Open(t.Context(), pool.Config{URL: r.url, Replicas: []string{standby.URL()}}, lease.WithLogger(r.log.Logger()))
		require.NoError(t, err)
		require.Contains(t, r.log.String(), "it cannot be reached")
		require.NoError(t, errors.Join(other.Close(), standby.Start()))
		r.awaitReplica()
	})
	t.Run("it is promoted", func(t *testing.T) {
		testdb.Admin(t, standby.URL(), "SELECT pg_promote()")
		testdb.Until(t, "that is noticed", func() bool { return strings.Contains(r.log.String(), "not a standby") })
		require.False(t, r.readsOnReplica(count))
		require.Equal(t, 1, strings.Count(r.log.String(), "not a standby"))
	})
}

func TestPromise21OnlyThePrimarysOwnStandbysAreUsed(t *testing.T) {
	t.Parallel()
	r := replicate(t, 2, pool.Config{ReplicaLag: time.Minute})
	testdb.Until(t, "both answer", func() bool { return r.readsOnReplica(count) && min(r.Replicas()[0].Reads, r.Replicas()[1].Reads) > 0 })
	t.Run("another cluster", func(t *testing.T) {
		f := open(t, testdb.Postgres, pool.Config{Replicas: []string{r.standbys[0].URL()}})
		require.False(t, f.readsOnReplica(count))
		require.Equal(t, 1, strings.Count(f.log.String(), "another cluster"), f.log)
	})
	t.Run("an old timeline that is ahead, after a failover", func(t *testing.T) {
		testdb.Admin(t, r.standbys[0].URL(), "SELECT pg_promote()", "DROP TABLE users")
		r.MustExec("CREATE TABLE ahead AS SELECT generate_series(1, 100000)")
		f := open(t, testdb.Postgres, pool.Config{URL: r.standbys[0].URL(), Replicas: []string{r.standbys[1].URL()}})
		require.False(t, f.readsOnReplica(count))
		require.Contains(t, f.log.String(), "timeline")
	})
	t.Run("a malformed URL", func(t *testing.T) {
		for _, bad := range []string{"postgres://me:hunter2@127.0.0.1:port/x", "postgres://me:hun@ter2@127.0.0.1/x", "sqlite:hunter.db"} {
			_, err := dblease.Open(t.Context(), pool.Config{URL: r.url, Replicas: []string{bad}})
			require.ErrorContains(t, err, "DATABASE_POOL_REPLICAS")
			require.NotContains(t, err.Error(), "ter2")
		}
	})
}

func TestAReplicaCostsAWriteAndAReadNoRoundTripOfTheirOwn(t *testing.T) {
	t.Parallel()
	primary := testdb.Own(t)
	first, second := testdb.Through(t, primary.URL()), testdb.Through(t, testdb.StandbyOf(t, primary).URL())
	f := open(t, testdb.Postgres, pool.Config{URL: first.URL, Replicas: []string{second.URL}, Size: 1, ReplicaLag: time.Minute})
	for range 2 {
		f.awaitReplica()
		f.MustExec(rename, "ann", 1)
	}
	require.Equal(t, 1, first.Trips(func() { f.MustExec(rename, "ann", 1) }))
	require.Equal(t, 1, second.Trips(f.awaitReplica))
}
