package sqlite

import (
	"context"
	"database/sql/driver"
	"errors"
	"fmt"
	"time"

	"github.com/hashicorp/golang-lru/v2/simplelru"
	"modernc.org/sqlite"

	dberrors "github.com/dblease/dblease/errors"
	"github.com/dblease/dblease/internal/classify"
	"github.com/dblease/dblease/pool"
	"github.com/dblease/dblease/shard"
)

// SQLite's primary result codes.
const (
	codeBusy = 5
	codeIO   = 10
)

// conn is one slot of the pool and the connection in it, if that is open. It belongs to the slot's holder.
type conn struct {
	pool *Pool
	slot int
	item *shard.Item[*conn]

	native      nativeConn
	kept        *simplelru.LRU[string, *statement]
	last        *statement
	rows        rows
	busyTimeout time.Duration
	shared      bool // commits rely on the pool's sync

	inTx     bool
	lost     bool                  // the engine rolled back, and the caller has not yet ended the transaction
	readOnly int                   // 1 + the depth of the outermost read-only level, or 0
	writing  *shard.Item[struct{}] // the right to write

	// About the current or last statement.
	status                pool.Status
	inEngine              bool // still set afterwards only if a user's function panicked
	committed, rolledBack bool // set by SQLite's hooks
	recompiled            bool // set by the authorizer
	frozen                bool // the authorizer must refuse
	queued                time.Time
	shortened, queryOnly  bool // settings to take back afterwards
}

// Exec implements [pool.Conn].
func (c *conn) Exec(ctx context.Context, query string, args []driver.NamedValue) (driver.Result, error) {
	s, err := c.start(ctx, query, args)
	if err != nil {
		return nil, err
	}
	var result driver.Result
	c.inEngine = true
	if s.compiled != nil {
		result, err = s.compiled.ExecContext(ctx, args)
	} else {
		result, err = c.native.ExecContext(ctx, query, args)
	}
	c.inEngine = false
	if err = c.finish(&s.Verdict, err); err != nil {
		return nil, err
	}
	if result == nil { // the text held only comments
		result = driver.RowsAffected(0)
	}
	return result, nil
}

// Query implements [pool.Conn].
func (c *conn) Query(ctx context.Context, query string, args []driver.NamedValue) (pool.Rows, error) {
	s, err := c.start(ctx, query, args)
	if err != nil {
		return nil, err
	}
	var native driver.Rows
	c.inEngine = true
	if s.compiled != nil {
		native, err = c.queryCompiled(ctx, s, args)
	} else {
		native, err = c.native.QueryContext(ctx, query, args)
	}
	c.inEngine = false
	if err != nil {
		return nil, c.finish(&s.Verdict, err)
	}
	c.rows = rows{conn: c, ctx: ctx, statement: s, native: native.(nativeRows)}
	c.rows.describe()
	return &c.rows, nil
}

// Raw implements [pool.Conn]. The native connection is modernc's driver.Conn.
func (c *conn) Raw(ctx context.Context, fn func(native any) error) error {
	c.status = pool.Status{Blocker: -1}
	anything := &classify.Verdict{Class: pool.Write | pool.State | pool.Boundary}
	if err := c.admit(ctx, anything); err != nil {
		return err
	}
	c.inEngine = true
	err := fn(c.native)
	c.inEngine = false
	return c.finish(anything, err)
}

func (c *conn) start(ctx context.Context, query string, args []driver.NamedValue) (*statement, error) {
	s, err := c.statement(ctx, query)
	if err != nil {
		return nil, err
	}
	c.bind(args)
	return s, c.admit(ctx, &s.Verdict)
}

// admit gets the connection ready for a statement. If it succeeds, finish must follow.
func (c *conn) admit(ctx context.Context, v *classify.Verdict) error {
	c.committed, c.rolledBack, c.recompiled, c.queued = false, false, false, time.Time{}
	if c.lost {
		if err := c.endLost(v); err != nil {
			return err
		}
	}
	if err := c.guardKeys(v); err != nil {
		return err
	}
	if v.Class.Has(pool.State) {
		if err := c.syncAlone(); err != nil {
			return err
		}
	}
	switch {
	case !v.Class.Has(pool.Write):
		return nil
	case c.readOnly == 0:
		return c.lock(ctx)
	}
	// Let the engine refuse. The setting expires every kept statement, so it is not made for the whole transaction.
	c.queryOnly = c.value("PRAGMA query_only") == int64(0)
	return c.run("PRAGMA query_only = on")
}

// finish works out what became of a statement and of its transaction, and returns the error for the caller.
func (c *conn) finish(v *classify.Verdict, err error) error {
	v.Class |= c.status.Seen
	if v.Class&^pool.Volatile == 0 && err == nil {
		return nil
	}
	if c.queryOnly {
		c.queryOnly = false
		_ = c.run("PRAGMA query_only = off")
	}
	c.restoreBusyTimeout()
	if v.Class.Has(pool.State) {
		c.readBusyTimeout()
	}
	cancelled := errors.Is(err, context.Canceled) || errors.Is(err, context.DeadlineExceeded)
	// modernc returns the context's error even if the statement ran to its end. The hook says whether it got as far
	// as a commit. A busy script may have committed its first part, so it must not look safe to repeat.
	unknown := c.committed && (cancelled || primaryCode(err) == codeIO || v.Script && primaryCode(err) == codeBusy)
	switch {
	case c.inTx && err != nil && !v.Commits && !v.RollsBack && (c.rolledBack || cancelled && v.Class.Has(pool.Write)):
		_ = c.run("ROLLBACK") // fails if the engine has already done it
		c.lost = true
	case v.Class.Has(pool.Boundary):
		if c.inTx = c.probeTx(); !c.inTx {
			c.readOnly = 0
		}
	}
	if err = c.translate(err); unknown {
		err = fmt.Errorf("%w: %w", dberrors.ErrOutcomeUnknown, err)
	}
	if c.lost || !c.inTx {
		return c.settle(err)
	}
	if c.committed { // a script has committed one transaction and begun another
		return c.awaitSync(err)
	}
	return err
}

func (c *conn) translate(err error) error {
	if primaryCode(err) != codeBusy {
		return err
	}
	waited := c.busyTimeout
	if !c.queued.IsZero() {
		waited = time.Since(c.queued)
	}
	return c.pool.gate.Busy(waited, err)
}

func primaryCode(err error) int {
	if e, ok := errors.AsType[*sqlite.Error](err); ok {
		return e.Code() & 0xff
	}
	return 0
}

// Status implements [pool.Conn].
func (c *conn) Status() pool.Status {
	status := c.status
	status.Slot, status.InTx, status.Broken = c.slot, c.inTx, c.native == nil || c.inEngine
	return status
}

// Release implements [pool.Conn].
func (c *conn) Release(dirty bool) {
	if c.inEngine || c.inTx && c.Rollback(0) != nil || dirty {
		c.close() // the slot's next holder opens another
	}
	if c.last != nil && c.last.compiled == nil {
		c.last = nil // it may be a long script
	}
	c.pool.gate.Put(c.item)
}
