package postgres

import (
	"context"
	"errors"
	"time"

	"github.com/jackc/pgx/v5/pgconn"
	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/dblease/dblease/internal/native"
)

const sessionKey = "dblease"

// session is what stays with a physical connection from one checkout to the next.
type session struct {
	keeper
	parsed     settings      // the last that a holder used, which the next is likely to use too
	shown      shown         // if its server is a standby
	types      *native.Types // made when leasepgx first needs them
	loan       loan
	path       searchPath // while no holder has changed it
	lastUsed   time.Time
	writable   bool // as the server reported once the connection was set up
	unacked    bool // the server has given up waiting for a standby to confirm a commit
	plans      planScope
	earlierIDs bool // lastval and currval may give an earlier holder's values
	cancels    canceller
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

// attach puts a physical connection in the slot.
func (c *conn) attach(ctx context.Context, limit time.Duration) error {
	p := c.pool
	var held *pgxpool.Conn
	err := errNoneIdle
	if c.warm && !p.lent.Load() { // a connection is most likely idle, and a deadline would cost as much as taking it
		held, err = p.pgx.Acquire(ownAcquire{ctx, true})
	}
	if errors.Is(err, errNoneIdle) {
		bounded, cancel := context.WithTimeout(ctx, limit)
		defer cancel()
		held, err = p.pgx.Acquire(ownAcquire{bounded, false})
	}
	c.warm = err == nil
	switch {
	case err == nil:
		c.checkout = checkout{held: held, pgx: held.Conn()}
		c.session = sessionOf(c.pgx.PgConn())
		if p.hooked && c.session.loan.calls > 0 { // a hook has sent statements, which may have set a role
			c.drift.lasting = unseenSettings
		}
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
	c.warm = !c.pgx.IsClosed()
	c.leaveLeftovers()
	if c.drift.changed() != 0 {
		c.session.renew()
	}
	c.session.loan.calls = 0
	c.held.Release()
	c.checkout = checkout{}
}
