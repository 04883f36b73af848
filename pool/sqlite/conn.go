package sqlite

import (
	"cmp"
	"context"
	"database/sql/driver"
	"errors"
	"fmt"
	"slices"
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
	codeError       = 1
	codeBusy        = 5
	codeReadOnly    = 8
	codeIO          = 10
	codeCorrupt     = 11
	codeConstraint  = 19
	codeNotDatabase = 26
)

// conn is one slot of the pool and the connection in it, if that is open. It belongs to the slot's holder.
type conn struct {
	pool *Pool
	slot int
	item *shard.Item[*conn]

	native   nativeConn
	kept     *simplelru.LRU[string, *statement]
	last     *statement
	listener *statement // to which the authorizer reports, if any
	sight
	rows        rows
	busyTimeout time.Duration
	others      bool // it has a temporary or attached database
	durability
	inherited inheritance

	place    *place // that the next lock uses, unless it has been left
	inTx     bool
	lost     bool                  // the engine rolled back, and the caller has not yet ended the transaction
	readOnly int                   // 1 + the depth of the outermost read-only level, or 0
	writing  *shard.Item[struct{}] // the right to write

	// About the current or last statement.
	status                pool.Status
	inEngine              bool   // still set afterwards only if a user's function panicked
	committed, rolledBack bool   // set by SQLite's hooks
	recompiled            bool   // set by the authorizer
	boundaries            int    // how many of its boundaries the authorizer has heard
	ignoredMode           string // the database whose journal mode the authorizer has kept from changing
	frozen                bool   // the authorizer must refuse
	queued                time.Time
	shortened, queryOnly  bool // settings to take back afterwards
}

// Exec implements [pool.Conn].
func (c *conn) Exec(ctx context.Context, query string, args []driver.NamedValue) (driver.Result, error) {
	s, last, args, err := c.start(ctx, query, args)
	if err != nil {
		return nil, err
	}
	result, err := c.exec(ctx, last, args)
	if err == nil {
		c.inherited.noteChange(&s.Verdict)
		result = c.noteCounts(result)
	}
	if err == nil && (s.Class.Has(pool.Write) || s.Replans) {
		err = c.awaitSeen(ctx, s) // it may have copied rows into a temporary table
	}
	if err = c.finish(&s.Verdict, err); err != nil {
		return nil, err
	}
	if result == nil { // the text held only comments
		result = driver.RowsAffected(0)
	}
	return result, nil
}

func (c *conn) exec(ctx context.Context, s *statement, args []driver.NamedValue) (result driver.Result, err error) {
	c.inEngine = true
	if s.compiled != nil {
		result, err = s.compiled.ExecContext(ctx, args)
	} else {
		result, err = c.native.ExecContext(ctx, s.query, args)
	}
	c.inEngine = false
	c.noteRun(s)
	return result, err
}

// Query implements [pool.Conn].
func (c *conn) Query(ctx context.Context, query string, args []driver.NamedValue) (pool.Rows, error) {
	s, last, args, err := c.start(ctx, query, args)
	if err != nil {
		return nil, err
	}
	var native driver.Rows
	c.inEngine = true
	if last.compiled != nil {
		native, err = c.queryCompiled(ctx, last, args)
	} else {
		native, err = c.native.QueryContext(ctx, last.query, args)
	}
	c.inEngine = false
	if err == nil && c.ignoredMode != "" && last.Pragma { // SQLite answers such a PRAGMA with the mode that is in force
		_ = native.Close()
		native, err = c.native.QueryContext(ctx, "PRAGMA "+c.ignoredMode+".journal_mode", nil)
	}
	if c.noteRun(last); err != nil {
		return nil, c.finish(&s.Verdict, err)
	}
	c.rows = rows{conn: c, ctx: ctx, statement: s, args: args, native: native.(nativeRows)}
	c.rows.describe()
	c.inherited.noteChange(&s.Verdict)
	if err := c.awaitSeen(ctx, s); err != nil {
		return nil, c.rows.end(err)
	}
	return &c.rows, nil
}

// Raw implements [pool.Conn]. The native connection is modernc's driver.Conn.
func (c *conn) Raw(ctx context.Context, fn func(native any) error) error {
	c.keepUp()
	c.status, c.listener = pool.Status{Blocker: -1}, nil
	anything := &statement{Verdict: classify.Verdict{
		Class: pool.Write | pool.State | pool.Boundary, Script: true, Opaque: true, Pragmas: []string{"journal_mode"},
	}}
	if err := c.guard(&anything.Verdict); err != nil {
		return err
	}
	if err := c.prepareRaw(ctx, anything); err != nil {
		return err
	}
	c.inEngine = true
	err := fn(c.native)
	c.inEngine = false
	defer func() { c.changes.MayHaveAltered(c.pool.schema, c.inTx) }()
	return c.finish(&anything.Verdict, err)
}

func (c *conn) prepareRaw(ctx context.Context, anything *statement) error {
	if c.inherited.stale != 0 {
		if err := c.resetCounts(); err != nil {
			return err
		}
	}
	if c.writing == nil { // the function may act on what it reads before it returns
		if err := c.awaitTables(ctx, pool.AllTables()); err != nil {
			return err
		}
	}
	if err := c.clearWay(ctx, anything, nil); err != nil {
		return err
	}
	if c.pool.sharesSync && c.writing != nil { // a restore commits without SQLite's hook
		c.commit = c.pool.sync.announce(c.commit, pool.AllTables())
	}
	c.listener = anything
	return nil
}

// Rewrite implements [pool.Conn]. No argument replaces a statement here.
func (c *conn) Rewrite(context.Context, string, []driver.NamedValue) (*pool.Rewritten, error) {
	return nil, nil
}

// Abandon implements [pool.Conn]. A panic inside the engine has left the connection broken, and any other has left nothing.
func (c *conn) Abandon() {}

// start gets the connection ready for a text, and runs any leading statements of a script that must go one at a time.
// It returns the whole, and the part that is left to run with its arguments. If it succeeds, finish must follow.
func (c *conn) start(ctx context.Context, query string, args []driver.NamedValue,
) (s, last *statement, lastArgs []driver.NamedValue, err error) {
	if s, err = c.statement(ctx, query); err == nil {
		err = c.guard(&s.Verdict)
	}
	if err == nil {
		err = c.hideCounts(s)
	}
	if err != nil {
		return nil, nil, nil, err
	}
	c.bind(s, args)
	if s.Schema {
		c.changes.Altering(c.pool.schema)
	}
	s.noteParameters(args)
	if !s.Script {
		if err = c.clearWay(ctx, s, args); err == nil {
			c.watchInsert(s)
		}
		return s, s, args, err
	}
	if last, args, err = c.lead(ctx, s, args); err != nil {
		err = c.finish(&s.Verdict, err)
	}
	return s, last, args, err
}

// guard refuses a text that cannot mean here what its author meant.
func (c *conn) guard(v *classify.Verdict) error {
	c.committed, c.rolledBack, c.recompiled, c.queued = false, false, false, time.Time{}
	c.boundaries, c.ignoredMode = 0, ""
	if c.lost {
		if err := c.endLost(v); err != nil {
			return err
		}
	}
	return c.guardKeys(v)
}

// clearWay does what must come just before the engine runs s.
func (c *conn) clearWay(ctx context.Context, s *statement, args []driver.NamedValue) (err error) {
	switch {
	case !s.Class.Has(pool.Write):
	case c.readOnly > 0:
		// Let the engine refuse. The setting expires every kept statement, so it is not made for the whole transaction.
		c.queryOnly = c.queryOnly || c.value("PRAGMA query_only") == int64(0)
		err = c.run("PRAGMA query_only = on")
	case c.writing != nil || c.writesMain(s, args):
		if err = c.lock(ctx); err == nil {
			c.owe()
		}
	}
	if err == nil && slices.Contains(s.Pragmas, "journal_mode") {
		c.leaveWAL()
	}
	return err
}

// noteRun follows the engine's run of s. A statement that ran without the write lock was judged by an earlier program,
// and if SQLite has compiled another, that one may have written to the main file.
func (c *conn) noteRun(s *statement) {
	if c.recompiled && s.Class.Has(pool.Write) {
		s.reach = reachUnknown
		c.owe()
	}
}

// noteState follows a statement that may have changed the connection's settings.
func (c *conn) noteState() error {
	c.findOthers()
	c.tables = nil
	return c.reviewSync()
}

// finish works out what became of a statement and of its transaction, and returns the error for the caller.
func (c *conn) finish(v *classify.Verdict, err error) error {
	if c.status.Seen = v.Class; v.Class.Has(pool.Write | pool.Doubt | pool.State) {
		c.follow(v)
	}
	if v.Class&^pool.Volatile == 0 && err == nil {
		return nil
	}
	c.endCommit()
	c.noteCounts(nil)
	if v.Class.Has(pool.Write) {
		c.inherited.left = lastID | changedRows
	}
	if c.queryOnly {
		c.queryOnly = false
		_ = c.run("PRAGMA query_only = off")
	}
	c.restoreBusyTimeout()
	if v.Class.Has(pool.State) {
		c.readBusyTimeout()
		err = cmp.Or(err, c.noteState())
	}
	cancelled := errors.Is(err, context.Canceled) || errors.Is(err, context.DeadlineExceeded)
	// modernc returns the context's error even if the statement ran to its end. The hook says whether it got as far
	// as a commit. A busy script may have committed its first part, so it must not look safe to repeat.
	unknown := c.committed && (cancelled || primaryCode(err) == codeIO ||
		v.Script && (primaryCode(err) == codeBusy || dberrors.Retryable(err)))
	switch {
	case c.inTx && err != nil && !v.Commits && !v.RollsBack && (c.rolledBack || cancelled && v.Class.Has(pool.Write)):
		_ = c.run("ROLLBACK") // fails if the engine has already done it
		c.lost = true
	case v.Class.Has(pool.Boundary):
		if err != nil && v.Script {
			c.undoScript(c.listener)
		}
		if c.inTx = c.probeTx(); !c.inTx {
			c.readOnly = 0
		}
	}
	c.changes.Settle(c.pool.schema, c.inTx)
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
	if primaryCode(err) != codeBusy || errors.Is(err, dberrors.ErrBusy) {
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
	c.changes.Settle(c.pool.schema, false)
	c.place = nil
	c.inherited.stale = c.inherited.left
	c.changes.Take(c.pool.schema, false)
	if c.last != nil && c.last.compiled == nil {
		c.last, c.listener = nil, nil // it may be a long script
	}
	c.pool.gate.Put(c.item)
}
