package faults

import (
	"context"
	"database/sql"
	"errors"
	"net"
	"os"
	"path/filepath"
	"strings"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/stretchr/testify/require"

	"github.com/dblease/dblease"
	dberrors "github.com/dblease/dblease/errors"
	"github.com/dblease/dblease/internal/testdb"
	"github.com/dblease/dblease/pool"
)

func TestARestartUnderLoad(t *testing.T) {
	t.Parallel()
	server := testdb.Own(t)
	var dials atomic.Int64
	f := openConfigured(t, pool.Config{URL: server.URL()}, func(config *pgxpool.Config) {
		dial := config.ConnConfig.DialFunc
		config.ConnConfig.DialFunc = func(ctx context.Context, network, addr string) (net.Conn, error) {
			dials.Add(1)
			return dial(ctx, network, addr)
		}
	})
	l := f.startLedger()
	for round := range soak(2, 20) {
		l.awaitProgress()
		server.Stop([]syscall.Signal{syscall.SIGINT, syscall.SIGQUIT}[round%2])
		testdb.Until(t, "the outage is known", func() bool { return errors.Is(f.Ping(), dberrors.ErrUnavailable) })
		before, start, goal := dials.Load(), time.Now(), l.last.Load()+2000
		testdb.Until(t, "many writes have been refused", func() bool { return l.last.Load() > goal })
		require.Less(t, dials.Load()-before, 25+int64(time.Since(start)/(250*time.Millisecond)), "a storm of reconnects")
		require.NoError(t, server.Start())
	}
	l.awaitProgress()
	l.audit()
}

func TestMaxConnectionsReached(t *testing.T) {
	t.Parallel()
	server := testdb.Own(t)
	server.Stop(syscall.SIGINT)
	require.NoError(t, server.Start("max_connections=3", "superuser_reserved_connections=0"))
	other := connect(t, server.URL())
	other.await(0, "true")
	f := open(t, pool.Config{URL: server.URL(), Size: 3})
	for range 2 {
		_, held, err := f.Acquire(t.Context(), "holder")
		require.NoError(t, err)
		defer held.Release()
	}
	_, _, err := f.Acquire(t.Context(), "third")
	require.ErrorIs(t, err, dberrors.ErrUnavailable)
	require.Equal(t, "53300", dberrors.Code(err))
	require.NoError(t, other.conn.Close(t.Context()))
	testdb.Until(t, "the pool recovers", func() bool { return f.Ping() == nil })
}

// withPassword starts a server at which the role app needs the password hunter2.
func withPassword(t *testing.T) *testdb.Server {
	server := testdb.Own(t)
	testdb.Admin(t, server.URL(), "CREATE ROLE app SUPERUSER LOGIN PASSWORD 'hunter2'")
	server.Stop(syscall.SIGINT)
	rules := "host all app 127.0.0.1/32 scram-sha-256\nhost all postgres 127.0.0.1/32 trust\n"
	require.NoError(t, os.WriteFile(filepath.Join(server.Data(), "pg_hba.conf"), []byte(rules), 0o600))
	require.NoError(t, server.Start())
	return server
}

func TestAWrongPasswordIsNotRetryable(t *testing.T) {
	t.Parallel()
	server := withPassword(t)
	url := strings.Replace(server.URL(), "postgres@", "app:hunter2@", 1)
	f, a := open(t, pool.Config{URL: url}), connect(t, server.URL())
	a.exec("ALTER ROLE app PASSWORD 'other'")
	a.killAll()
	_, atOpen := dblease.Open(t.Context(), pool.Config{URL: url})
	for _, err := range []error{atOpen, f.Ping(), f.Ping(), f.Ping()} {
		require.ErrorContains(t, err, "password authentication failed")
		require.NotContains(t, err.Error(), "hunter2")
		require.False(t, dberrors.Retryable(err))
	}
	a.exec("ALTER ROLE app PASSWORD 'hunter2'")
	testdb.Until(t, "the pool recovers", func() bool { return f.Ping() == nil })
}

func TestFailover(t *testing.T) {
	t.Parallel()
	primary := testdb.Own(t)
	standby, err := primary.NewStandby()
	require.NoError(t, err)
	t.Cleanup(standby.Close)
	// Only a synchronous standby is sure to have every acknowledged write.
	testdb.Admin(t, primary.URL(), "ALTER SYSTEM SET synchronous_standby_names = '*'", "SELECT pg_reload_conf()")
	f := open(t, pool.Config{
		URL: "postgres://postgres@" + standby.Addr + "," + primary.Addr + "/postgres?sslmode=disable&target_session_attrs=read-write",
	})
	l := f.startLedger()
	l.awaitProgress()
	primary.Stop(syscall.SIGQUIT)
	testdb.Until(t, "the outage is known", func() bool { return errors.Is(f.Ping(), dberrors.ErrUnavailable) })
	testdb.Admin(t, standby.URL(), "SELECT pg_promote()")
	l.awaitProgress()
	l.audit()
}

func TestConnectionsThatTurnReadOnlyAreDropped(t *testing.T) {
	t.Parallel()
	first, second := testdb.Own(t), testdb.Own(t)
	testdb.Admin(t, second.URL(), entries)
	f := open(t, pool.Config{
		URL: "postgres://postgres@" + first.Addr + "," + second.Addr + "/postgres?sslmode=disable&target_session_attrs=read-write",
	})
	f.onEveryConnection(func(context.Context) {})

	// A refusal that the caller asked for costs no connection.
	err := f.InTx(t.Context(), &sql.TxOptions{ReadOnly: true}, func(ctx context.Context) error { return f.try(ctx, enter, 0) })
	require.Equal(t, "25006", dberrors.Code(err))
	require.Equal(t, 8, f.LeaseStats().Open)

	testdb.Admin(t, first.URL(), "ALTER SYSTEM SET default_transaction_read_only = on", "SELECT pg_reload_conf()")
	testdb.Until(t, "a write is refused", func() bool { return dberrors.Code(f.try(t.Context(), enter, 1)) == "25006" })
	f.onEveryConnection(func(ctx context.Context) { require.NoError(t, f.try(ctx, enter, 2)) })
	require.Equal(t, 8, connect(t, second.URL()).number("SELECT count(*) FROM entries"))
}

func TestAFailingOnConnectCausesNoStorm(t *testing.T) {
	t.Parallel()
	url := testdb.Postgres.URL(t)
	other := connect(t, url)
	other.exec("CREATE SEQUENCE tries; CREATE TABLE needed ()")
	f := open(t, pool.Config{URL: url, Size: 2, OnConnect: []string{"SELECT nextval('tries')", "TABLE needed"}})
	_, held, err := f.Acquire(t.Context(), "holder")
	require.NoError(t, err)
	defer held.Release()
	other.exec("DROP TABLE needed")
	const calls = 200
	for range calls {
		require.ErrorContains(t, f.Ping(), "OnConnect[1]")
	}
	require.Less(t, other.number("SELECT last_value FROM tries"), calls/2)
	other.exec("CREATE TABLE needed ()")
	testdb.Until(t, "the pool recovers", func() bool { return f.Ping() == nil })
}
