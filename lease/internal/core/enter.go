package core

import (
	"fmt"

	dberrors "github.com/dblease/dblease/errors"
	"github.com/dblease/dblease/lease/internal/turn"
	"github.com/dblease/dblease/pool"
)

// This file chooses the holder for a call outside any transaction.

var errOneConn = fmt.Errorf("%w: this statement is outside an open transaction or beside an unread result, and a sql.Conn cannot use a "+
	"second connection. Use the Tx, or close the rows first",
	dberrors.ErrLeaseOccupied)

// route is the part of a call that says how it gets to a connection.
type route struct {
	detour detour
	sent   *Sending // nil unless another call has sent it ahead of its turn

	// Each of these is set when the faster way has been tried, and has failed.
	stays bool // it must not take a detour
	alone bool // it must not travel with other reads
}

// detour says why a call runs on a spare although the lease's own connection is not occupied.
type detour uint8

const (
	noDetour detour = iota
	asked           // by lease.Parallel
	waited          // behind a slow statement
)

// suits reports whether a statement would mean on the spare what it means on the lease's own connection.
func (d detour) suits(s pool.Statement) bool {
	switch d {
	case asked:
		return !s.Class.Has(pool.State | pool.NeedsLease | pool.LastWrite | pool.Boundary)
	case waited:
		return s.Portable
	}
	return true
}

// mayDetour reports whether the call could run on another connection than its lease's own.
func (c *Call) mayDetour() bool { return !c.stays && !c.OneConn && (c.Op.IsQuery() || c.Op == Exec) }

// Enter chooses the holder for a call outside any transaction, and takes its turn. That is the lease's own, a spare if that one is
// occupied or a detour is faster, or one with no lease if l is nil or has ended.
func Enter(c *Call, env *Env, l *Lease) (*Holder, error) {
	c.detour = noDetour
	if l == nil {
		return newHolder(env.Primary, nil, forOneCall), nil
	}
	if c.Parallel && c.mayDetour() {
		if l.main.tryEnter() {
			return &l.main, nil
		}
		if spare := l.takeDetour(c, asked); spare != nil {
			return spare, nil
		}
	}
	err := l.main.enter(c)
	for err == turn.ErrDismissed {
		if spare := l.takeDetour(c, waited); spare != nil {
			return spare, nil
		}
		err = l.main.enter(c)
	}
	switch {
	case err == errOccupied && c.OneConn:
		return nil, errOneConn
	case err != errOccupied && err != errEnded:
		return &l.main, err
	}
	c.forgetWait()
	if spare := l.newSpare(env.Primary); spare != nil {
		return spare, nil
	}
	return newHolder(env.Primary, nil, forOneCall), nil
}

// takeDetour returns a spare with a connection, whose turn the caller has. It returns nil if the pool has none free, or if a
// statement could mean something else there.
func (l *Lease) takeDetour(c *Call, why detour) *Holder {
	if l.main.Pins().Has(noDetours) {
		return nil
	}
	return l.connectSpare(c, l.env.Primary, why)
}

// connectSpare is takeDetour for any source, whatever the pins.
func (l *Lease) connectSpare(c *Call, source *Source, why detour) *Holder {
	spare := l.newSpare(source)
	if spare == nil {
		return nil
	}
	connected := false
	defer func() { // also when a hook panics
		if !connected {
			spare.Leave()
		}
	}()
	if err := spare.tryConnect(c.Ctx); err != nil {
		c.stays = err != errNoneFree
		return nil
	}
	connected = true
	c.detour = why
	return spare
}

// newSpare returns a holder whose turn the caller has, or nil if the lease has ended.
func (l *Lease) newSpare(source *Source) *Holder {
	spare := newHolder(source, l, asSpare)
	if !l.adopt(spare) {
		return nil
	}
	return spare
}
