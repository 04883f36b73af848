package sqlite

import (
	"context"
	"database/sql"
	"fmt"

	"github.com/dblease/dblease/internal/classify"
	"github.com/dblease/dblease/internal/sqltext"
	"github.com/dblease/dblease/pool"
)

var errRolledBack = fmt.Errorf("dblease: an earlier failure made SQLite roll the whole transaction back: %w",
	sql.ErrTxDone)

// Tx implements [pool.Conn].
func (c *conn) Tx(ctx context.Context, r pool.TxRequest) pool.Outcome {
	c.startCall(r.Place)
	switch {
	case r.Tenant.Settings != "":
		return c.outcome(errNoSettings)
	case r.Op == pool.Begin:
		return c.outcome(c.begin(ctx, r.Depth, r.Options))
	case r.Op == pool.Commit:
		return c.outcome(c.commitLevel(r.Depth))
	}
	return c.outcome(c.rollback(r.Depth))
}

// begin starts a level. Every SQLite transaction is serializable, which meets any isolation level.
func (c *conn) begin(ctx context.Context, depth int, opts sql.TxOptions) error {
	c.keepUp()
	var err error
	switch {
	case c.lost:
		return errRolledBack
	case depth > 0:
		err = c.run(fmt.Sprint("SAVEPOINT dblease_", depth))
	case opts.ReadOnly:
		err = c.run("BEGIN")
	default:
		err = c.beginImmediate(ctx)
	}
	if err != nil {
		return err
	}
	c.inTx = true
	if opts.ReadOnly && c.readOnly == 0 {
		c.readOnly = depth + 1
	}
	return nil
}

// beginImmediate takes the write lock first, because a transaction that asks for it after reading can fail at once.
func (c *conn) beginImmediate(ctx context.Context) error {
	if err := c.lock(ctx, true); err != nil {
		return err
	}
	var err error
	c.writing.Contend(func() { _, err = c.native.ExecContext(ctx, "BEGIN IMMEDIATE", nil) })
	c.restoreBusyTimeout()
	if err != nil {
		_ = c.run("ROLLBACK") // a cancelled BEGIN may have begun
		c.unlock()
		return c.translate(err)
	}
	c.owe()
	return nil
}

// commitLevel watches no context, so that its outcome is always known.
func (c *conn) commitLevel(depth int) error {
	if c.lost {
		_ = c.rollback(depth)
		return errRolledBack
	}
	c.leave(depth)
	if depth > 0 {
		return c.run(fmt.Sprint("RELEASE dblease_", depth))
	}
	c.committed = false
	c.listener = nil
	err := c.run("COMMIT")
	if err != nil {
		_ = c.run("ROLLBACK") // a deferred foreign key leaves the transaction open
	}
	c.inTx = err != nil && c.probeTx()
	return c.finish(&classify.Verdict{Class: pool.Write, Commits: true}, err)
}

func (c *conn) rollback(depth int) error {
	c.leave(depth)
	if depth > 0 {
		if c.lost {
			return nil
		}
		return c.run(fmt.Sprintf("ROLLBACK TO dblease_%d; RELEASE dblease_%[1]d", depth))
	}
	if err := c.run("ROLLBACK"); err != nil && c.probeTx() {
		c.close()
		return err
	}
	c.inTx = false
	c.lost = false
	c.debt = owesNothing
	c.changes.Settle(c.pool.schema, false)
	c.changes.Forget()
	if c.writing == nil {
		return nil
	}
	c.unlock()
	return c.awaitTables(context.Background(), pool.AllTables()) // its reads have not waited
}

// undoScript follows a script or a Raw that has failed. It rolls back a transaction that the call began and would have ended, in
// which the caller's later writes would otherwise be lost. Raw has no text, and is taken to have meant to end it.
func (c *conn) undoScript(s *statement) {
	inRaw := s.query == "" && !c.inTx && c.probeTx()
	if inRaw || classify.FateOfTx(sqltext.SQLite, s.query, c.inTx, c.boundaries) == classify.Ends {
		_ = c.run("ROLLBACK") // fails if the engine has already done it
		c.undone = true
	}
}

func (c *conn) leave(depth int) {
	if c.readOnly > depth {
		c.readOnly = 0
	}
}

// endLost fails the rest of a transaction that the engine has rolled back, which would otherwise commit statement by
// statement. Only the caller's own COMMIT or ROLLBACK ends that.
func (c *conn) endLost(v *classify.Verdict) error {
	if v.Script || !v.Commits && !v.RollsBack {
		return errRolledBack
	}
	c.lost = false
	if v.Commits {
		c.inTx = false
		return errRolledBack
	}
	return c.run("BEGIN") // for the ROLLBACK to end
}

// probeTx reports whether a transaction is open, which modernc has no call to tell. A bare BEGIN takes no lock.
func (c *conn) probeTx() bool {
	return c.run("BEGIN") != nil || c.run("COMMIT") != nil
}
