package faults

import (
	"context"
	"net"
	"net/url"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	toxiproxy "github.com/Shopify/toxiproxy/v2"
	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/jmoiron/sqlx"
	"github.com/rs/zerolog"
	"github.com/stretchr/testify/require"

	dberrors "github.com/dblease/dblease/errors"
	"github.com/dblease/dblease/internal/testdb"
	"github.com/dblease/dblease/lease"
	"github.com/dblease/dblease/pool"
)

// link is a proxy in front of a database.
type link struct {
	*toxiproxy.Proxy
	t   *testing.T
	url string
}

func newLink(t *testing.T, address string) *link {
	u, err := url.Parse(address)
	require.NoError(t, err)
	proxy := toxiproxy.NewProxy(toxiproxy.NewServer(toxiproxy.NewMetricsContainer(nil), zerolog.Nop()), "link", "127.0.0.1:0", u.Host)
	require.NoError(t, proxy.Start())
	t.Cleanup(proxy.Stop)
	u.Host = proxy.Listen
	return &link{proxy, t, u.String()}
}

func (l *link) add(toxic string) {
	_, err := l.Toxics.AddToxicJson(strings.NewReader(toxic))
	require.NoError(l.t, err)
}

func (l *link) cutAtNextReply() { l.add(`{"type": "limit_data", "attributes": {"bytes": 0}}`) }
func (l *link) goSilent()       { l.add(`{"type": "timeout", "attributes": {"timeout": 0}}`) }
func (l *link) mend()           { l.Toxics.ResetToxics(context.Background()) }

type tenantKey struct{}

func withTenants(local string) lease.Option {
	return lease.WithSetup(
		func(ctx context.Context) (string, error) {
			name, _ := ctx.Value(tenantKey{}).(string)
			return name, nil
		},
		func(ctx context.Context, conn sqlx.ExecerContext, name string) error {
			_, err := conn.ExecContext(ctx, "SELECT set_config('app.tenant', $1, "+local+")", name)
			return err
		})
}

func TestAWriteWithNoAnswerIsNeverReplayed(t *testing.T) {
	for name, write := range map[string]func(context.Context, *fixture) error{
		"ExecContext": func(ctx context.Context, f *fixture) error { return f.try(ctx, enter, 1) },
		"SQL":         func(ctx context.Context, f *fixture) error { _, err := f.SQL().ExecContext(ctx, enter, 1); return err },
		"RETURNING": func(ctx context.Context, f *fixture) error {
			return f.QueryRowContext(ctx, enter+" RETURNING n", 1).Scan(new(int))
		},
		"InTx": func(ctx context.Context, f *fixture) error {
			return f.InTx(ctx, nil, func(ctx context.Context) error { return f.try(ctx, enter, 1) })
		},
		"a statement wrapped for its setup": func(ctx context.Context, f *fixture) error {
			return f.try(context.WithValue(ctx, tenantKey{}, "acme"), enter, 1)
		},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			direct := testdb.Postgres.URL(t)
			l, a := newLink(t, direct), connect(t, direct)
			f := open(t, pool.Config{URL: l.url, TransactionPooling: strings.HasSuffix(name, "setup")}, withTenants("true"))
			err := a.duringCommit(func() error { return write(t.Context(), f) }, l.cutAtNextReply)
			require.ErrorIs(t, err, dberrors.ErrOutcomeUnknown)
			require.False(t, dberrors.Retryable(err))
			l.mend()
			require.Equal(t, []int64{1}, f.stored())
		})
	}
}

// restFor waits until the pool's connections have been idle for d.
func restFor(a admin, d string) { a.await(0, "state_change > clock_timestamp() - interval '"+d+"'") }

func TestIdleConnectionsGoSilentWhileNewOnesWork(t *testing.T) {
	t.Parallel()
	direct := testdb.Postgres.URL(t)
	old, fresh := newLink(t, direct), newLink(t, direct)
	var route atomic.Pointer[link]
	route.Store(old)
	const timeout = 4 * time.Second
	f := openConfigured(t, pool.Config{URL: old.url, Size: 8, Timeout: timeout}, func(config *pgxpool.Config) {
		config.ConnConfig.DialFunc = func(ctx context.Context, network, _ string) (net.Conn, error) {
			return new(net.Dialer).DialContext(ctx, network, route.Load().Listen)
		}
	})
	f.onEveryConnection(func(context.Context) {})
	old.goSilent()
	route.Store(fresh)
	restFor(connect(t, direct), "1.5 s")
	start := time.Now()
	require.NoError(t, f.try(context.Background(), enter, 1))
	require.Less(t, time.Since(start), timeout)
	require.Equal(t, []int64{1}, f.stored())
}

func TestASilentNetwork(t *testing.T) {
	t.Parallel()
	direct := testdb.Postgres.URL(t)
	l := newLink(t, direct)
	f := open(t, pool.Config{URL: l.url, Size: 2, Timeout: 2 * time.Second})
	f.onEveryConnection(func(context.Context) {})
	f.run(func(ctx context.Context) {
		require.NoError(t, f.PingContext(ctx))
		l.goSilent()
		ctx, cancel := context.WithTimeout(ctx, 50*time.Millisecond)
		defer cancel()
		require.ErrorIs(t, f.PingContext(ctx), context.DeadlineExceeded)
	})
	restFor(connect(t, direct), "1 s")
	start := time.Now()
	require.ErrorIs(t, f.try(context.Background(), enter, 1), dberrors.ErrUnavailable)
	require.Less(t, time.Since(start), 2800*time.Millisecond, "the search for a connection shares one Timeout")
	l.mend()
	testdb.Until(t, "the pool recovers", func() bool { return f.Ping() == nil })
	require.Empty(t, f.stored())
}

func TestASilentFirstHostLeavesTimeForTheNext(t *testing.T) {
	t.Parallel()
	silent, err := net.Listen("tcp", "127.0.0.1:0") // it never accepts
	require.NoError(t, err)
	defer silent.Close()
	address := strings.Replace(testdb.Postgres.URL(t), "@", "@"+silent.Addr().String()+",", 1)
	f := open(t, pool.Config{URL: address, Size: 2, Timeout: 6 * time.Second})
	f.onEveryConnection(func(ctx context.Context) { require.NoError(t, f.PingContext(ctx)) })
}
