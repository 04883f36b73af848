// Package link is one physical connection to PostgreSQL: whether it is alive, how its statements are cancelled, and what it has
// yet to hear of the open transaction.
//
// It guarantees that the levels of a transaction reach the server in order and before anything that follows them, and that a
// call is marked Unsent only if it cannot have had any effect.
package link

import (
	"context"
	"crypto/tls"
	"errors"
	"time"

	"github.com/jackc/pgx/v5/pgconn"
)

// MinPatience is the least time that the server gets to answer, however short the pool's timeout.
const MinPatience = 500 * time.Millisecond

// ErrSilent means that the server has not answered a ping, so that other connections on the same route are in doubt too.
var ErrSilent = errors.New("the server did not answer")

// Link belongs to whoever has the connection.
type Link struct {
	Pg        *pgconn.PgConn
	Canceller Canceller
	PingLimit time.Duration // how long the server may take to answer a ping

	// About the current call.
	Unsent  bool // it has failed before it could have had any effect
	Unacked bool // the server has given up waiting for a standby to confirm its commit

	Retired bool // it leads to the wrong server, and must be closed once it has no transaction

	pending   []Step // what has yet to be sent of the open transaction
	abandoned bool   // a transaction has ended by closing the connection, which then reports it open for ever
	grouped   bool   // a group has the connection

	traffic           *traffic
	epoch             time.Time
	started, lastUsed time.Duration // since epoch: when the current call began, and when the server last answered
}

const dataKey = "dblease link"

// Of returns a connection's link. It is made on first use, which may be while pgx is still connecting.
func Of(pg *pgconn.PgConn) *Link {
	l, _ := pg.CustomData()[dataKey].(*Link)
	if l == nil {
		l = &Link{Pg: pg, Canceller: Canceller{Conn: pg}, PingLimit: MinPatience, traffic: new(traffic), epoch: time.Now()}
		pg.CustomData()[dataKey] = l
	}
	return l
}

// StartCall opens any call that talks to the server.
func (l *Link) StartCall(ctx context.Context) error {
	l.Unsent = false
	l.Unacked = false
	l.Canceller.Sent = false
	l.started = time.Since(l.epoch)
	if l.grouped { // the call has been sent already
		return nil
	}
	return l.ensureAlive(ctx, l.started)
}

// Elapsed returns the time since StartCall.
func (l *Link) Elapsed() time.Duration { return time.Since(l.epoch) - l.started }

// Answered notes that the server has just answered.
func (l *Link) Answered() { l.lastUsed = time.Since(l.epoch) }

// EndCall returns the time since StartCall. answered says that the call has succeeded.
func (l *Link) EndCall(answered bool) time.Duration {
	now := time.Since(l.epoch)
	if answered {
		l.lastUsed = now
	}
	return now - l.started
}

// EnsureAlive finds a dead connection before a statement is sent on it, while the statement can still move to another.
// Afterwards nobody could tell whether a write had arrived.
func (l *Link) EnsureAlive(ctx context.Context) error { return l.ensureAlive(ctx, time.Since(l.epoch)) }

func (l *Link) ensureAlive(ctx context.Context, now time.Duration) error {
	if l.Canceller.lent.Load() != nil {
		l.Canceller.lent.Store(nil)
	}
	if l.Pg.IsClosed() {
		l.Unsent = true
		return pgconn.ErrConnClosed
	}
	idle := now - l.lastUsed
	if idle < time.Millisecond {
		return nil
	}
	socket := l.Pg.Conn()
	if secure, ok := socket.(*tls.Conn); ok {
		socket = secure.NetConn()
	}
	if idle < min(l.PingLimit/2, time.Second) && !readable(socket) { // a dying server says so, or closes the socket
		return nil
	}
	// A timer closes the socket, since cancelling would wait on the silent server once more.
	silent := time.AfterFunc(l.PingLimit, func() { _ = socket.Close() })
	err := l.Pg.Ping(ctx)
	if !silent.Stop() {
		err = ErrSilent
		_ = l.Pg.Close(ctx)
	}
	if err == nil {
		l.Answered()
	}
	l.Unsent = err != nil
	return err
}

// Drop closes the connection at once, which makes the server roll back any transaction.
func (l *Link) Drop() {
	l.abandoned = true
	_ = l.Pg.Close(EndedContext())
}

// EndedContext returns a context with which pgx sends nothing and waits for nothing.
func EndedContext() context.Context {
	ended, cancel := context.WithCancel(context.Background())
	cancel()
	return ended
}
