package postgres

import (
	"context"
	"errors"
	"fmt"
	"net"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"
	"github.com/jackc/pgx/v5/pgconn/ctxwatch"
	"github.com/jackc/pgx/v5/pgxpool"
)

// minPatience is the least time that the server gets to answer, however short the pool's timeout.
const minPatience = 500 * time.Millisecond

// ownAcquire marks the contexts with which this package, and not a user of Pgx, takes a connection.
type ownAcquire struct {
	context.Context
	idleOnly bool // it has no deadline, so it must not wait for a new connection
}

type idleOnlyKey struct{}

var errNoneIdle = errors.New("dblease: no connection is idle")

func (a ownAcquire) Value(key any) any {
	if key == (idleOnlyKey{}) {
		return a.idleOnly
	}
	return a.Context.Value(key)
}

// patience bounds the round trips that this package makes on its own account.
func (p *Pool) patience() time.Duration { return max(p.cfg.Timeout, 2*time.Second) }

// setDefaults makes the settings that Configure may change.
func (p *Pool) setDefaults(config *pgxpool.Config) {
	config.MaxConns = int32(p.cfg.Size)
	config.PingTimeout = p.patience()
	config.ShouldPing = func(ctx context.Context, params pgxpool.ShouldPingParams) bool {
		_, own := ctx.(ownAcquire) // checked before each statement instead; see ensureAlive
		return !own && params.IdleDuration > time.Second
	}
	cc := config.ConnConfig
	if cc.ConnectTimeout <= 0 {
		cc.ConnectTimeout = p.patience() / time.Duration(countHosts(cc)) // a silent one must leave time for the next
	}
	cc.BuildContextWatcherHandler = func(pg *pgconn.PgConn) ctxwatch.Handler { return &sessionOf(pg).cancels } // pgx's default closes the connection
	dialer := &net.Dialer{
		Timeout:         cc.ConnectTimeout,
		KeepAliveConfig: net.KeepAliveConfig{Enable: true, Idle: 15 * time.Second, Interval: 5 * time.Second, Count: 3},
	}
	cc.DialFunc = dialer.DialContext
	if p.cfg.TransactionPooling {
		cc.DefaultQueryExecMode = pgx.QueryExecModeCacheDescribe
	}
}

func countHosts(cc *pgx.ConnConfig) int {
	hosts := map[string]bool{fmt.Sprint(cc.Host, ":", cc.Port): true}
	for _, f := range cc.Fallbacks { // a host may be there twice, with and without TLS
		hosts[fmt.Sprint(f.Host, ":", f.Port)] = true
	}
	return len(hosts)
}

// installHooks wraps the user's hooks in this package's own.
func (p *Pool) installHooks(config *pgxpool.Config) {
	beforeConnect, beforeClose := config.BeforeConnect, config.BeforeClose
	p.afterConnect, p.tracer = config.AfterConnect, config.ConnConfig.Tracer
	p.mode = config.ConnConfig.DefaultQueryExecMode
	p.hooked = config.PrepareConn != nil || config.BeforeAcquire != nil //nolint:staticcheck // pgxpool still calls it
	aside := config.ConnConfig.Copy()
	aside.Tracer = nil
	aside.BuildContextWatcherHandler = func(pg *pgconn.PgConn) ctxwatch.Handler {
		return &pgconn.DeadlineContextWatcherHandler{Conn: pg.Conn()}
	}
	p.connectAside = func(ctx context.Context) (*pgx.Conn, error) {
		cc := aside.Copy()
		if beforeConnect != nil {
			if err := beforeConnect(ctx, cc); err != nil {
				return nil, err
			}
		}
		return pgx.ConnectConfig(ctx, cc)
	}
	onNotice := config.ConnConfig.OnNotice
	config.ConnConfig.OnNotice = func(pg *pgconn.PgConn, notice *pgconn.Notice) {
		if notice.Routine == "BeginTransactionBlock" { // a BEGIN in a transaction, which no tracer sees if it is sent through the PgConn
			sessionOf(pg).loan.began = true
		}
		if notice.Routine == "SyncRepWaitForLSN" {
			sessionOf(pg).unacked = true
		}
		if onNotice != nil {
			onNotice(pg, notice)
		}
	}
	config.BeforeConnect = func(ctx context.Context, cc *pgx.ConnConfig) error {
		if ctx.Value(idleOnlyKey{}) == true {
			return errNoneIdle
		}
		tap(cc)
		defer func() { cc.Tracer = newTracer(cc.Tracer) }()
		if err := p.backoff.holdBack(); err != nil || beforeConnect == nil {
			return err
		}
		return beforeConnect(ctx, cc)
	}
	config.AfterConnect = func(ctx context.Context, conn *pgx.Conn) error {
		s := sessionOf(conn.PgConn())
		s.lastUsed = time.Now()
		s.init(config.ConnConfig)
		if err := p.setUp(ctx, conn); err != nil {
			return err
		}
		if s.writable = !readOnly(conn.PgConn()); s.writable {
			p.wasWritable.Store(true)
		}
		s.loan.calls = 0
		p.backoff.succeed()
		return p.noteConnected(ctx, conn)
	}
	config.BeforeClose = func(conn *pgx.Conn) {
		if p.replica != nil {
			p.replica.sockets.Delete(conn)
		}
		if beforeClose != nil {
			beforeClose(conn)
		}
		if conn.IsClosed() {
			_ = conn.PgConn().Conn().Close() // or pgx keeps the slot for 15 s, waiting for a silent server
		}
	}
}

// setUp makes the settings that every holder may rely on.
func (p *Pool) setUp(ctx context.Context, conn *pgx.Conn) error {
	if p.afterConnect != nil {
		if err := p.afterConnect(ctx, conn); err != nil {
			return err
		}
	}
	for i, query := range p.cfg.OnConnect {
		if _, err := conn.Exec(ctx, query); err != nil {
			return fmt.Errorf("OnConnect[%d]: %w", i, err)
		}
	}
	return nil
}
