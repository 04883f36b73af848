package lease

import (
	"context"
	"database/sql"
	"database/sql/driver"
	"fmt"

	"github.com/jmoiron/sqlx"

	dberrors "github.com/dblease/dblease/errors"
	"github.com/dblease/dblease/pool"
)

var (
	errKeyInTx = fmt.Errorf("%w by a transaction that began with another WithSetup key", dberrors.ErrLeaseOccupied)
	errKeyHeld = fmt.Errorf("%w by connection state that a change of the WithSetup key would remove",
		dberrors.ErrLeaseOccupied)
)

type setup struct {
	key   func(context.Context) (string, error)
	apply func(context.Context, sqlx.ExecerContext, string) error
}

// WithSetup makes every statement run on a connection that is set up for its context, such as for a tenant or a role.
// key is called for each statement, and "" means no setup. apply runs before a connection's first statement with that
// key, and must use only conn, and only until it returns. The connection is reset before it serves another key.
//
// Under TransactionPooling apply runs at the start of each transaction, and may make only settings that end with it.
func WithSetup(key func(context.Context) (string, error),
	apply func(ctx context.Context, conn sqlx.ExecerContext, key string) error,
) Option {
	return func(db *DB) { db.setup = &setup{key, apply} }
}

// applySetup brings the connection to the call's key.
func (c *call) applySetup() error {
	l := c.lease
	switch {
	case c.tx != nil, c.key == l.key && !l.partial, c.key == "" && l.status.InTx:
		return nil
	case l.status.InTx:
		return errKeyInTx
	case l.state && !c.db.info.Config.TransactionPooling:
		return errKeyHeld
	}
	if l.dirty() {
		c.invalidate(pool.State, true)
		if err := l.conn.Reset(c.ctx); err != nil {
			return err
		}
		l.session = session{conn: l.conn, status: l.conn.Status(), watch: l.watch}
	}
	if c.key != "" && !c.db.info.Config.TransactionPooling {
		l.partial = true
		if err := c.runSetup(); err != nil {
			return err
		}
	}
	l.key, l.partial = c.key, false
	return nil
}

func (c *call) runSetup() error {
	conn := &setupConn{c}
	defer func() { conn.call = nil }()
	return c.db.setup.apply(withoutLease(c.ctx), conn, c.key)
}

// applySetupInTx applies the setup to a transaction that has just begun, if it cannot be applied to the connection. It
// rolls back if that fails.
func (c *call) applySetupInTx() (err error) {
	if c.key == "" || !c.db.info.Config.TransactionPooling {
		return nil
	}
	err = errPanicked
	defer func() {
		if err != nil {
			_ = c.lease.conn.Rollback(0)
		}
	}()
	return c.runSetup()
}

// wrap opens a transaction around a lone statement, if only that can carry its setup.
func (c *call) wrap() error {
	l := c.lease
	if c.key == "" || !c.db.info.Config.TransactionPooling || l.status.InTx {
		return nil
	}
	if c.class == pool.Boundary|pool.NeedsLease { // a BEGIN statement, whose options must come before any query
		c.setUpAfter = true
		return nil
	}
	if err := l.conn.Begin(c.ctx, 0, sql.TxOptions{}); err != nil {
		return err
	}
	err := c.applySetupInTx()
	// A BEGIN statement takes the transaction over. Raw is classed as a boundary only in case it is one.
	l.wrapped = err == nil && (!c.class.Has(pool.Boundary) || c.query == "")
	return err
}

// unwrap ends the transaction that wrap opened.
func (c *call) unwrap(failure error) (err error) {
	l := c.lease
	l.wrapped = false
	if failure == nil {
		err = l.conn.Commit(c.ctx, 0)
	} else {
		err = l.conn.Rollback(0)
	}
	l.status = l.conn.Status()
	c.invalidate(c.class, false)
	return err
}

// setupConn is the connection as apply sees it.
type setupConn struct{ call *call }

func (s *setupConn) ExecContext(ctx context.Context, query string, args ...any) (sql.Result, error) {
	c := s.call
	if c == nil {
		return nil, sql.ErrConnDone
	}
	named := make([]driver.NamedValue, len(args))
	for i, arg := range args {
		var err error
		if named[i], err = c.db.namedValue(i, arg); err != nil {
			return nil, fmt.Errorf("dblease: WithSetup's argument %d: %w", i+1, err)
		}
	}
	class, err := c.lease.conn.Classify(ctx, query)
	if err != nil {
		return nil, err
	}
	if class.Has(pool.State) && c.db.info.Config.TransactionPooling {
		return nil, errStateShared
	}
	defer c.invalidate(class&pool.Write, false)
	return c.lease.conn.Exec(ctx, query, named)
}
