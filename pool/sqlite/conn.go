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
	"github.com/dblease/dblease/internal/writelock"
	"github.com/dblease/dblease/pool"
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

	native   nativeConn
	kept     *simplelru.LRU[string, *statement]
	listener *statement // to which the authorizer reports, if any
	schemaView
	rows        rows
	busyTimeout time.Duration
	others      bool // it has a temporary or attached database
	durability
	inherited inheritance

	offered  *writelock.Place // that the current call has brought, for lock to use
	inTx     bool
	lost     bool             // the engine rolled back, and the caller has not yet ended the transaction
	readOnly int              // 1 + the depth of the outermost read-only level, or 0
	writing  *writelock.Place // nil unless it has the write lock

	// About the current or last statement.
	class                 pool.Class // as running it has shown
	undone, stalled       bool       // for its [pool.Outcome]
	inEngine              bool       // still set afterwards only if a user's function panicked
	committed, rolledBack bool       // set by SQLite's hooks
	recompiled            bool       // set by the authorizer
	boundaries            int        // how many of its boundaries the authorizer has heard
	ignoredMode           string     // the database whose journal mode the authorizer has kept from changing
	frozen                bool       // the authorizer must refuse
	queued                time.Time
	shortened, queryOnly  bool // settings to take back afterwards
}

// Run implements [pool.Conn].
func (c *conn) Run(ctx context.Context, prepared pool.Statement, r *pool.Request) (pool.Rows, pool.Outcome) {
	c.startCall(r.Place)
	s := prepared.Own.(*statement)
	switch r.Form {
	case pool.Check:
		return nil, c.outcome(c.check(ctx, s))
	case pool.Raw:
		return nil, c.outcome(c.raw(ctx, s, r.Fn))
	case pool.Exec:
		result, err := c.execText(ctx, s, r.Args)
		out := c.outcome(err)
		out.Result = result
		return nil, out
	}
	if err := c.query(ctx, s, r); err != nil {
		return nil, c.outcome(err)
	}
	return &c.rows, pool.Outcome{InTx: c.inTx, Class: s.Class, Suspect: s.suspect}
}

func (c *conn) startCall(place *writelock.Place) {
	c.offered = place
	c.class = 0
	c.undone = false
	c.stalled = false
}

// outcome describes the call that has just ended.
func (c *conn) outcome(err error) pool.Outcome {
	out := pool.Outcome{
		Err: err, InTx: c.inTx, Broken: c.native == nil || c.inEngine,
		Class: c.class, Undone: c.undone, Stalled: c.stalled,
	}
	if c.listener != nil {
		out.Suspect = c.listener.suspect
	}
	if !c.inTx || c.class.Has(pool.Boundary) {
		out.Changed = c.changes.Take(c.pool.schema, c.inTx)
	}
	return out
}

func (c *conn) execText(ctx context.Context, s *statement, args []driver.NamedValue) (driver.Result, error) {
	last, args, err := c.start(ctx, s, args)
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
	err = c.finish(&s.Verdict, err)
	if err != nil {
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

// query opens the connection's rows.
func (c *conn) query(ctx context.Context, s *statement, r *pool.Request) error {
	last, args, err := c.start(ctx, s, r.Args)
	if err != nil {
		return err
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
	c.noteRun(last)
	if err != nil {
		return c.finish(&s.Verdict, err)
	}
	c.rows = rows{conn: c, ctx: ctx, statement: s, args: args, native: native.(nativeRows), keep: r.Keep}
	c.rows.describe()
	c.inherited.noteChange(&s.Verdict)
	if err := c.awaitSeen(ctx, s); err != nil {
		err = c.rows.end(err)
		c.rows = rows{}
		return err
	}
	return nil
}

// raw passes modernc's driver.Conn to fn.
func (c *conn) raw(ctx context.Context, anything *statement, fn func(native any) error) error {
	c.listener = nil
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
	if err := c.clearWay(ctx, anything, nil, false); err != nil {
		return err
	}
	if c.pool.sharesSync && c.writing != nil { // a restore commits without SQLite's hook
		c.commit = c.pool.sync.announce(c.commit, pool.AllTables())
	}
	c.listener = anything
	return nil
}

// Abandon implements [pool.Conn]. A panic inside the engine has left the connection broken, and a script may have committed a part.
// Any other panic has left nothing.
func (c *conn) Abandon() pool.Outcome {
	out := c.outcome(nil)
	if c.inEngine && (c.writing != nil || c.others) {
		out.Changed = pool.AllTables()
	}
	return out
}

// start gets the connection ready for a text, and runs any leading statements of a script that must go one at a time.
// It returns the part that is left to run, with its arguments. If it succeeds, finish must follow.
func (c *conn) start(ctx context.Context, s *statement, args []driver.NamedValue,
) (last *statement, lastArgs []driver.NamedValue, err error) {
	c.listener = s
	if err := c.guard(&s.Verdict); err != nil {
		return nil, nil, err
	}
	if err := c.hideCounts(s); err != nil {
		return nil, nil, err
	}
	c.bind(s, args)
	if s.Schema {
		c.changes.Altering(c.pool.schema)
	}
	s.noteParameters(args)
	if !s.Script {
		err = c.clearWay(ctx, s, args, true)
		if err == nil {
			c.watchInsert(s)
		}
		return s, args, err
	}
	last, args, err = c.lead(ctx, s, args)
	if err != nil {
		err = c.finish(&s.Verdict, err)
	}
	return last, args, err
}

// guard refuses a text that cannot mean here what its author meant.
func (c *conn) guard(v *classify.Verdict) error {
	c.committed = false
	c.rolledBack = false
	c.recompiled = false
	c.queued = time.Time{}
	c.boundaries = 0
	c.ignoredMode = ""
	if c.lost {
		if err := c.endLost(v); err != nil {
			return err
		}
	}
	return c.guardKeys(v)
}

// clearWay does what must come just before the engine runs s. alone says that s is one statement, and all that its call runs.
func (c *conn) clearWay(ctx context.Context, s *statement, args []driver.NamedValue, alone bool) (err error) {
	switch {
	case !s.Class.Has(pool.Write):
	case c.readOnly > 0:
		// Let the engine refuse. The setting expires every kept statement, so it is not made for the whole transaction.
		c.queryOnly = c.queryOnly || c.value("PRAGMA query_only") == int64(0)
		err = c.run("PRAGMA query_only = on")
	case c.writing != nil || c.writesMain(s, args):
		// Anything else may hold this lock for long without SQLite's, as a script, Raw and a write that fails in a transaction do.
		err = c.lock(ctx, alone && !c.inTx && (s.Data || s.Begins))
		if err == nil {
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
	if !c.recompiled {
		return
	}
	s.plan = plan{}
	if s.Class.Has(pool.Write) {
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
	c.class = v.Class
	if v.Class.Has(pool.Write | pool.Doubt | pool.State) {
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
		c.inTx = c.probeTx()
		if !c.inTx {
			c.readOnly = 0
		}
	}
	c.changes.Settle(c.pool.schema, c.inTx)
	err = c.translate(err)
	if unknown {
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
	c.pool.busy.Add(1)
	return &dberrors.Busy{Waited: waited, Err: err}
}

func primaryCode(err error) int {
	if e, ok := errors.AsType[*sqlite.Error](err); ok {
		return e.Code() & 0xff
	}
	return 0
}

// Release implements [pool.Conn].
func (c *conn) Release(dirty bool) {
	if c.inEngine || c.inTx && c.rollback(0) != nil || dirty {
		c.close() // the slot's next holder opens another
	}
	c.changes.Settle(c.pool.schema, false)
	c.changes.Forget()
	c.inherited.stale = c.inherited.left
	c.offered = nil
	c.listener = nil // it may be a long script
}
