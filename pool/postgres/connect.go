package postgres

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"net"
	"strings"
	"sync"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"
	"github.com/jackc/pgx/v5/pgconn/ctxwatch"
	"github.com/jackc/pgx/v5/pgxpool"

	dberrors "github.com/dblease/dblease/errors"
)

const (
	// minPatience is the least time that the server gets to answer, however short the pool's timeout.
	minPatience = 500 * time.Millisecond

	// A cancel request costs the server a process, so a statement gets cancelGrace to finish by itself. If the
	// request has had no effect after cancelLimit, the connection is given up.
	cancelGrace = 10 * time.Millisecond
	cancelLimit = time.Second

	minBackoff = 20 * time.Millisecond
	maxBackoff = 500 * time.Millisecond

	sessionKey = "dblease"
)

// session is what stays with a physical connection from one checkout to the next.
type session struct {
	schema   uint64 // the pool's count when its statements were prepared
	lastUsed time.Time
	writable bool // as the server reported on connecting
}

// ownAcquire marks the contexts with which this package, and not a user of Pgx, takes a connection.
type ownAcquire struct{ context.Context }

// patience bounds the round trips that this package makes on its own account.
func (p *Pool) patience() time.Duration { return max(p.cfg.Timeout, 2*time.Second) }

func canceller(conn *pgconn.PgConn) ctxwatch.Handler {
	return &pgconn.CancelRequestContextWatcherHandler{
		Conn: conn, CancelRequestDelay: cancelGrace, DeadlineDelay: cancelLimit,
	}
}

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
	cc.BuildContextWatcherHandler = canceller // pgx's default closes the connection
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
	config.BeforeConnect = func(ctx context.Context, cc *pgx.ConnConfig) error {
		if err := p.backoff.admit(); err != nil || beforeConnect == nil {
			return err
		}
		return beforeConnect(ctx, cc)
	}
	config.AfterConnect = func(ctx context.Context, conn *pgx.Conn) error {
		pg := conn.PgConn()
		pg.CustomData()[sessionKey] = &session{
			schema:   p.schema.Load(),
			lastUsed: time.Now(),
			writable: pg.ParameterStatus("default_transaction_read_only") == "off" &&
				pg.ParameterStatus("in_hot_standby") == "off",
		}
		if err := p.setUp(ctx, conn); err != nil {
			return err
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
		c.session = c.pgx.PgConn().CustomData()[sessionKey].(*session)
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

// connectError tells an outage, which may pass, from a refusal, which will not.
func connectError(err error) error {
	code := dberrors.Code(err)
	for _, class := range []string{"28", "3D", "42", "22"} { // login, database, privilege or setting, setting's value
		if strings.HasPrefix(code, class) {
			return fmt.Errorf("dblease: the server at DATABASE_URL refused the connection: %w", err)
		}
	}
	if errors.Is(err, context.DeadlineExceeded) { // not the caller's deadline, so it must not match as one
		return fmt.Errorf("%w: the server at DATABASE_URL did not answer in time", dberrors.ErrUnavailable)
	}
	return fmt.Errorf("%w: %w", dberrors.ErrUnavailable, err)
}

// backoff spaces out attempts to connect while they fail. Callers in between get the last failure at once.
type backoff struct {
	mu    sync.Mutex // guards all fields
	err   error
	delay time.Duration
	next  time.Time
}

// repeated is a failure that backoff has remembered.
type repeated struct{ error }

func (r repeated) Unwrap() error { return r.error }

func (b *backoff) admit() error {
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.err == nil {
		return nil
	}
	if time.Now().Before(b.next) {
		return repeated{b.err}
	}
	b.delay = min(2*b.delay, maxBackoff)
	b.next = time.Now().Add(b.delay/2 + rand.N(b.delay/2))
	return nil
}

func (b *backoff) fail(err error) {
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.err == nil {
		b.delay, b.next = minBackoff, time.Time{} // one failure may be chance, so the next attempt goes ahead
	}
	b.err = err
}

func (b *backoff) succeed() {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.err = nil
}
