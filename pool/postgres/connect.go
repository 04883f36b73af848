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

const (
	// minPatience is the least time that the server gets to answer, however short the pool's timeout.
	minPatience = 500 * time.Millisecond

	sessionKey = "dblease"
)

// session is what stays with a physical connection from one checkout to the next.
type session struct {
	schema   uint64 // the pool's count when its statements were prepared
	lastUsed time.Time
	writable bool // as the server reported once the connection was set up
	unacked  bool // the server has given up waiting for a standby to confirm a commit
	cancels  canceller
}

// sessionOf returns the connection's session. It is made on first use, which may be while pgx is still connecting.
func sessionOf(pg *pgconn.PgConn) *session {
	s, _ := pg.CustomData()[sessionKey].(*session)
	if s == nil {
		s = &session{cancels: canceller{conn: pg}}
		pg.CustomData()[sessionKey] = s
	}
	return s
}

// ownAcquire marks the contexts with which this package, and not a user of Pgx, takes a connection.
type ownAcquire struct{ context.Context }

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
	p.afterConnect = config.AfterConnect
	onNotice := config.ConnConfig.OnNotice
	config.ConnConfig.OnNotice = func(pg *pgconn.PgConn, notice *pgconn.Notice) {
		if notice.Routine == "SyncRepWaitForLSN" {
			sessionOf(pg).unacked = true
		}
		if onNotice != nil {
			onNotice(pg, notice)
		}
	}
	config.BeforeConnect = func(ctx context.Context, cc *pgx.ConnConfig) error {
		if err := p.backoff.admit(); err != nil || beforeConnect == nil {
			return err
		}
		return beforeConnect(ctx, cc)
	}
	config.AfterConnect = func(ctx context.Context, conn *pgx.Conn) error {
		s := sessionOf(conn.PgConn())
		s.schema, s.lastUsed = p.schema.Load(), time.Now()
		if err := p.setUp(ctx, conn); err != nil {
			return err
		}
		if s.writable = !readOnly(conn.PgConn()); s.writable {
			p.wasWritable.Store(true)
		}
		p.backoff.succeed()
		return nil
	}
	config.BeforeClose = func(conn *pgx.Conn) {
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

// attach puts a physical connection in the slot.
func (c *conn) attach(ctx context.Context, limit time.Duration) error {
	p := c.pool
	bounded, cancel := context.WithTimeout(ctx, limit)
	defer cancel()
	held, err := p.pgx.Acquire(ownAcquire{bounded})
	switch {
	case err == nil:
		c.checkout = checkout{held: held, pgx: held.Conn()}
		c.session = sessionOf(c.pgx.PgConn())
		return nil
	case ctx.Err() != nil:
		return ctx.Err()
	case errors.Is(err, context.DeadlineExceeded) && p.takenByOthers():
		return p.gate.Timeout()
	}
	if again, ok := errors.AsType[repeated](err); ok {
		return again.error
	}
	err = connectError(err)
	p.backoff.fail(err)
	return err
}

// takenByOthers reports whether users of Pgx hold the connections that the gate has promised.
func (p *Pool) takenByOthers() bool {
	stat := p.pgx.Stat()
	return stat.AcquiredConns() == stat.MaxConns() && stat.AcquiredConns() > 0
}

func (c *conn) detach() {
	c.held.Release()
	c.checkout = checkout{}
}
