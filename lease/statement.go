package lease

import (
	"cmp"
	"context"
	"database/sql/driver"
	"fmt"

	dberrors "github.com/dblease/dblease/errors"
	"github.com/dblease/dblease/pool"
)

var (
	errStateVanishes = fmt.Errorf("%w: it only sets connection state, which would be gone before the next "+
		"statement. Send it inside Run, or put it in Config.OnConnect", dberrors.ErrNoLease)
	errLeftOpen = fmt.Errorf("%w: it left a transaction open, which has been rolled back. Send it inside Run, or "+
		"use InTx", dberrors.ErrNoLease)
	errStateOnSpare = fmt.Errorf("%w by a transaction or an unread result, and connection state set on a spare "+
		"would be lost", dberrors.ErrLeaseOccupied)
	errLastWrite = fmt.Errorf("%w that still holds the connection on which it last wrote, since it asks about that "+
		"write. Use RETURNING or the write's Result, or run both in InTx", dberrors.ErrNoLease)
	errStateShared = fmt.Errorf("dblease: connection state cannot be set under TransactionPooling, where it would " +
		"reach other clients. Use SET LOCAL, set_config(…, true) or pg_advisory_xact_lock inside InTx")
)

// exec runs the call as a statement whose rows are not wanted.
func (c *call) exec() (result driver.Result, err error) {
	if err := c.open(); err != nil {
		return nil, err
	}
	err = c.do(func() error {
		if err := c.admit(); err != nil {
			return err
		}
		result, err = c.lease.conn.Exec(c.ctx, c.query, c.args)
		return c.conclude(err)
	})
	if c.observe(EventStatement, c.query, err); err != nil {
		return nil, err
	}
	return result, nil
}

// check asks the engine to compile the call's statement.
func (c *call) check() error {
	if err := c.open(); err != nil {
		return err
	}
	return c.do(func() error { return c.lease.conn.Check(c.ctx, c.query) })
}

// Raw calls fn with the driver's own connection: a *pgx.Conn, or modernc's driver.Conn. It is for what SQL cannot do,
// such as COPY, LISTEN or a backup. It counts as a write that sets connection state, and joins the InTx in ctx.
//
// fn has the lease's turn, so it must not run statements on that lease, and it must not keep the connection.
func (db *DB) Raw(ctx context.Context, fn func(native any) error) error {
	c := db.newCall(ctx, db.route(ctx), "")
	defer c.recycle()
	if err := c.open(); err != nil {
		return err
	}
	return c.do(func() error {
		if c.borrowed && c.home != nil {
			return errStateOnSpare
		}
		c.class = pool.Write | pool.State | pool.Boundary
		if err := c.wrap(); err != nil {
			return err
		}
		returned := false
		defer func() {
			if !returned { // fn may have written before it panicked
				_ = c.conclude(errPanicked)
			}
		}()
		err := c.lease.conn.Raw(ctx, fn)
		returned = true
		return c.conclude(err)
	})
}

// admit classifies the statement, and refuses it if it would not mean here what its author meant.
func (c *call) admit() error {
	l := c.lease
	class, err := l.conn.Classify(c.ctx, c.query)
	fleeting := l.anonymous && c.tx == nil
	switch {
	case err != nil:
	case class.Has(pool.State) && c.db.info.Config.TransactionPooling:
		err = errStateShared
	case class.Has(pool.State|pool.NeedsLease) && fleeting && l.owner != nil:
		err = errStateOnSpare
	case class.Has(pool.NeedsLease) && fleeting:
		err = errStateVanishes
	case class.Has(pool.LastWrite) && (!l.wrote || l.spareWrote.Load() && c.tx == nil):
		err = errLastWrite
	default:
		c.class = class
		return c.wrap()
	}
	c.invalidate(class&^pool.Boundary, true)
	return err
}

// record notes what the statement may have done to the connection and the data. For a stream it runs twice: when the
// first rows are handed out, and after the last.
func (c *call) record(err error) {
	l := c.lease
	if l.status = l.conn.Status(); l.status.Unsent {
		return
	}
	c.class |= l.status.Seen
	l.used, c.sent = true, true
	l.state = l.state || c.class.Has(pool.State) && err == nil
	l.doubt = l.doubt || c.class.Has(pool.Doubt) || c.class.Has(pool.State) && err != nil
	if c.class.Has(pool.Write | pool.Doubt) {
		l.wrote = true
		cmp.Or(l.owner, l).spareWrote.Store(l.owner != nil)
	}
	c.invalidate(c.class, l.status.InTx)
}

// conclude ends a statement that is done with the connection, and returns the error for the caller.
func (c *call) conclude(err error) error {
	l := c.lease
	if c.setUpAfter && err == nil {
		err = c.applySetupInTx()
	}
	c.record(err)
	if l.wrapped {
		err = cmp.Or(c.unwrap(err), err)
	}
	if !l.status.Unsent {
		c.db.slots[l.status.Slot].statements.Add(1)
		cmp.Or(c.home, l).count(c.query)
	}
	if l.anonymous && l.tx == nil && l.status.InTx && !l.status.Broken {
		return cmp.Or(err, l.conn.Rollback(0), errLeftOpen)
	}
	return err
}

// invalidate outdates the caches that a statement of this class may have made wrong. It runs after the statement, and a
// read is stamped before it starts, so a read that overlaps a write is never served once the write has returned.
func (c *call) invalidate(class pool.Class, uncommitted bool) {
	if c.home != nil && class&^(pool.Volatile|pool.LastWrite) != 0 {
		c.home.writes.Add(1)
	}
	if class.Has(pool.Boundary) || class.Has(pool.Write|pool.Doubt) && !uncommitted {
		c.db.writes.Add(1)
	}
}
