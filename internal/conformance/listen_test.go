package conformance

import (
	"bufio"
	"context"
	"fmt"
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	dberrors "github.com/dblease/dblease/errors"
	"github.com/dblease/dblease/internal/testdb"
	"github.com/dblease/dblease/lease"
	"github.com/dblease/dblease/lease/leasepgx"
	"github.com/dblease/dblease/pool"
)

func (f *fixture) tryListen(ctx context.Context, channel string) (<-chan leasepgx.Notification, error) {
	conns, err := leasepgx.New(f.DB)
	require.NoError(f.t, err)
	return conns.Listen(ctx, channel)
}

func (f *fixture) listen(ctx context.Context, channel string) <-chan leasepgx.Notification {
	events, err := f.tryListen(ctx, channel)
	require.NoError(f.t, err)
	return events
}

func (f *fixture) notify(channel, payload string) {
	f.exec(f.t.Context(), "SELECT pg_notify($1, $2)", channel, payload)
}

func hear(t *testing.T, events <-chan leasepgx.Notification) leasepgx.Notification {
	t.Helper()
	testdb.Until(t, "a notification has come", func() bool { return len(events) > 0 })
	return <-events
}

func awaitClose(t *testing.T, events <-chan leasepgx.Notification) {
	t.Helper()
	select {
	case n, open := <-events:
		require.False(t, open, n)
	case <-time.After(time.Minute):
		t.Fatal("the channel stays open")
	}
}

const otherSessions = " FROM pg_stat_activity WHERE datname = current_database() AND pid <> pg_backend_pid() AND backend_type = 'client backend'"

func TestPromise14SubscribersShareOneConnectionOutsideThePool(t *testing.T) {
	t.Parallel()
	f := open(t, testdb.Postgres, pool.Config{Size: 1})
	const odd = `Odd"; DROP TABLE users; --`
	ctx, cancel := context.WithCancel(t.Context())
	first, second, other := f.listen(ctx, odd), f.listen(ctx, odd), f.listen(ctx, strings.ToLower(odd))
	require.Equal(t, "1", f.text(t.Context(), "SELECT count(*)"+otherSessions))
	f.notify(odd, "one")
	f.notify(strings.ToLower(odd), "two")
	require.Equal(t, []string{"one", "one", "two"}, []string{hear(t, first).Payload, hear(t, second).Payload, hear(t, other).Payload})
	for _, bad := range []string{"", strings.Repeat("x", 64), "a\x00b", "\xff"} {
		_, err := f.tryListen(ctx, bad)
		require.ErrorContains(t, err, "1 to 63 bytes")
	}
	cancel()
	awaitClose(t, first)
	testdb.Until(t, "the connection is gone", func() bool { return f.text(t.Context(), "SELECT count(*)"+otherSessions) == "0" })

	again := f.listen(t.Context(), "again")
	conns, err := leasepgx.New(f.DB)
	require.NoError(t, err)
	conns.Close()
	awaitClose(t, again)
	_, err = conns.Listen(t.Context(), "late")
	require.ErrorIs(t, err, dberrors.ErrClosed)
}

func TestASubscriberThatFallsBehindHoldsUpNobody(t *testing.T) {
	t.Parallel()
	f := open(t, testdb.Postgres, pool.Config{})
	slow, quick := f.listen(t.Context(), "c"), f.listen(t.Context(), "c")
	for range 3 {
		f.exec(t.Context(), "SELECT pg_notify('c', n::text) FROM generate_series(1, 500) AS n")
		for n := range 500 {
			require.Equal(t, leasepgx.Notification{Payload: fmt.Sprint(n + 1)}, hear(t, quick))
		}
	}
	for range 1024 {
		require.False(t, hear(t, slow).Missed)
	}
	require.Equal(t, leasepgx.Notification{Missed: true}, hear(t, slow))
	f.notify("c", "next")
	require.Equal(t, "next", hear(t, slow).Payload)
}

func TestListenOutlivesADeadOrSilentConnection(t *testing.T) {
	t.Parallel()
	f := open(t, testdb.Postgres, pool.Config{Size: 1})
	proxy := testdb.Through(t, f.url)
	f.MustExec("DROP TABLE users")
	far := open(t, testdb.Postgres, pool.Config{URL: proxy.URL})
	events := far.listen(t.Context(), "c")
	silenceAndJoin := func() {
		proxy.Silence()
		far.listen(t.Context(), "c")
		require.Len(t, events, 1, "Listen returns only once there is a connection that works")
	}
	kill := func() { f.exec(t.Context(), "SELECT pg_terminate_backend(pid)"+otherSessions) }
	for _, fault := range []func(){kill, proxy.Silence, silenceAndJoin} {
		fault()
		require.Equal(t, leasepgx.Notification{Missed: true}, hear(t, events))
		f.notify("c", "after")
		require.Equal(t, leasepgx.Notification{Payload: "after"}, hear(t, events))
	}
}

func TestListenSaysWhyItCannot(t *testing.T) {
	t.Parallel()
	for name, settings := range map[string]string{"declared": "pgbouncer=true", "undeclared": "default_query_exec_mode=exec"} {
		url := testdb.With(testdb.Bouncer(t, testdb.Postgres.URL(t), "transaction", 2), settings)
		_, err := open(t, testdb.Postgres, pool.Config{URL: url}).tryListen(t.Context(), "c")
		require.ErrorContains(t, err, "transaction pooler", name)
	}
	f := open(t, testdb.Postgres, pool.Config{URL: testdb.Bouncer(t, testdb.Postgres.URL(t), "session", 4)})
	events := f.listen(t.Context(), "c")
	f.notify("c", "through a session pooler")
	require.Equal(t, "through a session pooler", hear(t, events).Payload)

	f = open(t, testdb.Postgres, pool.Config{})
	testdb.Admin(t, testdb.ServerURL(t), "ALTER DATABASE "+f.Info().Database+" ALLOW_CONNECTIONS false")
	_, err := f.tryListen(t.Context(), "c")
	require.ErrorContains(t, err, "not currently accepting connections")
}

// This is the recipe in docs/pgx.md.
func TestAnEventStreamHoldsNoConnection(t *testing.T) {
	t.Parallel()
	f := open(t, testdb.Postgres, pool.Config{Size: 1})
	conns, err := leasepgx.New(f.DB)
	require.NoError(t, err)
	server := httptest.NewServer(f.Middleware(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		ctx := lease.Streaming(r.Context())
		changes, err := conns.Listen(ctx, "users")
		if err != nil {
			lease.ServeError(w, err)
			return
		}
		w.Header().Set("Content-Type", "text/event-stream")
		for open := true; open; _, open = <-changes {
			var users int
			if err := conns.QueryRow(ctx, "SELECT count(*) FROM users").Scan(&users); err != nil {
				return
			}
			fmt.Fprintf(w, "data: %d\n\n", users)
			assert.NoError(t, http.NewResponseController(w).Flush())
		}
	})))
	defer server.Close()
	response, err := server.Client().Get(server.URL)
	require.NoError(t, err)
	defer response.Body.Close()
	lines := bufio.NewReader(response.Body)
	for users := 3; users < 6; users++ {
		var got int
		_, err := fmt.Fscanf(lines, "data: %d\n\n", &got)
		require.NoError(t, err)
		require.Equal(t, users, got)
		f.exec(t.Context(), "INSERT INTO users DEFAULT VALUES; NOTIFY users")
	}
}
