package postgres

import (
	"context"
	"database/sql/driver"
	"errors"
	"math"
	"reflect"
	"strings"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"

	dberrors "github.com/dblease/dblease/errors"
	"github.com/dblease/dblease/internal/classify"
	"github.com/dblease/dblease/internal/native"
	"github.com/dblease/dblease/internal/sqltext"
	"github.com/dblease/dblease/pool"
	"github.com/dblease/dblease/pool/postgres/internal/kept"
	"github.com/dblease/dblease/pool/postgres/internal/link"
	"github.com/dblease/dblease/pool/postgres/internal/standby"
	"github.com/dblease/dblease/pool/postgres/internal/view"
)

// Every request goes the same way. admit refuses what cannot run, send sends it with all that must come before it, and finish
// notes what it has done and sends what must come after it. If the user's code panics on the way, Abandon stands in for finish.

var errLocalUnknown = errors.New("dblease: under TransactionPooling the last argument of set_config must be true, " +
	"since any other setting would reach other clients")

// call is the request that is running on a connection. It lasts until its rows have closed.
type call struct {
	ctx       context.Context
	statement *view.Statement // nil between calls
	class     pool.Class
	form      pool.Form
	way       way
	native    *native.Request // nil unless leasepgx has made it
	tenant    pool.Tenant
	keep      bool // the caller would like to cache the answer

	runsIn      txOwner
	endsTx      bool // the open transaction must not outlast the call
	boundaries  int  // how many of a script's boundaries have run
	wasReadOnly bool // the connection's read-only setting before a statement that could change it

	// These go in the prelude.
	guard    standby.Position // on a replica, how far its server must show that it has replayed; otherwise zero
	settings kept.Want        // the statement that applies the tenant's settings outside a transaction
	discards []string

	reply reply
	rows  rows
	buffers
}

// buffers is what one call hands on to the next, so that it need not be allocated again.
type buffers struct {
	args    []any
	items   []item
	builder pgx.ExtendedQueryBuilder
}

// txOwner says whose transaction a call runs in.
type txOwner uint8

const (
	noTx      txOwner = iota
	callersTx         // it was open before the call
	wrapperTx         // it was begun to carry the call's tenant or guard
)

// clear forgets the call, and lets go of all that is large.
func (cl *call) clear() {
	const keptLength = 256
	reused := cl.buffers
	clear(reused.args)
	clear(reused.items)
	clear(reused.builder.ParamValues[:cap(reused.builder.ParamValues)])
	_ = reused.builder.Build(nil, nil, nil) // it has no argument to fail on
	if cap(reused.args) > keptLength || cap(reused.items) > keptLength {
		reused = buffers{}
	}
	reused.args = reused.args[:0]
	reused.items = reused.items[:0]
	*cl = call{buffers: reused}
}

func (cl *call) guarded() bool { return cl.guard != standby.Position{} }

// batch returns the call's batch, or nil.
func (cl *call) batch() *native.Batch {
	if cl.native == nil {
		return nil
	}
	return cl.native.Batch
}

// Run implements [pool.Conn].
func (c *conn) Run(ctx context.Context, prepared pool.Statement, r *pool.Request) (pool.Rows, pool.Outcome) {
	if err := c.admit(ctx, prepared, r); err != nil {
		return nil, c.end(c.translate(ctx, err, commitsNothing), 0)
	}
	call := &c.call
	err := c.send(r)
	if err != nil && c.mayRepeat(err) {
		err = c.send(r)
	}
	if err != nil || r.Form != pool.Query {
		return nil, c.finish(err)
	}
	return &call.rows, pool.Outcome{
		Class: call.class, Suspect: call.statement.Found.Suspect, InTx: c.link.InTx() && !call.endsTx,
		Next: c.next(), Tentative: c.group != nil && c.group.Cancelled, Unclean: c.view.NeedsReset(),
	}
}

// admit starts a call. Nothing of the caller's has been sent if it fails.
func (c *conn) admit(ctx context.Context, prepared pool.Statement, r *pool.Request) (err error) {
	s := prepared.Own.(*view.Statement)
	runsIn := noTx
	switch {
	case c.isNext(r):
	case c.link.InTx():
		runsIn = callersTx
	case r.SetUp != nil && !needsNoTenant(s, r.Form):
		s, err = c.wrapInSetUp(ctx, s, r)
		if err != nil {
			return err
		}
		runsIn = wrapperTx
	}
	call := &c.call
	call.ctx = ctx
	call.statement = s
	call.class = prepared.Class
	if r.Form != pool.Raw {
		call.class |= s.Class
	}
	call.form = r.Form
	call.native = nativeOf(r)
	call.tenant = r.Tenant
	call.keep = r.Keep
	call.runsIn = runsIn
	call.endsTx = runsIn == wrapperTx
	call.args = appendValues(call.args, r.Args)
	if c.isNext(r) { // the rest was done before it was sent
		return c.link.StartCall(ctx)
	}
	if err := c.checkSettings(); err != nil {
		return err
	}
	c.requirePosition(r.AsOf)
	c.view.Starting(s)
	if err := c.link.StartCall(ctx); err != nil {
		return err
	}
	return c.discardLeftovers()
}

// needsNoTenant reports whether a text is empty, or only begins or ends a level of a transaction.
func needsNoTenant(s *view.Statement, form pool.Form) bool {
	return form <= pool.Query && (s.First == "" || !s.Script && s.Class.Has(pool.Boundary))
}

// checkSettings looks at a statement that may make settings of its own.
func (c *conn) checkSettings() error {
	call, s := &c.call, c.call.statement
	c.meddles = c.meddles || s.Prepares
	if s.Class.Has(pool.State | pool.Doubt) {
		call.wasReadOnly = c.link.ReadOnly()
		c.hasSettings = true
	}
	if watch := c.pool.watch; watch != nil && (s.SetsPath || s.Class.Has(pool.Locks|pool.State|pool.Doubt)) {
		watch.NoteText(s.SQL)
		for _, arg := range call.args {
			if value := reflect.Indirect(reflect.ValueOf(arg)); value.Kind() == reflect.String {
				watch.NoteText(value.String())
			}
		}
	}
	if !c.pool.cfg.TransactionPooling {
		return nil
	}
	for _, n := range s.LocalIf { // a set_config must not outlast its transaction behind a pooler
		if n < 1 || n > len(call.args) {
			return errLocalUnknown
		}
		if value, _ := driver.DefaultParameterConverter.ConvertValue(call.args[n-1]); value != true && value != "true" {
			return errLocalUnknown
		}
	}
	return nil
}

// requirePosition guards a read on a standby. A connection's server never goes back, so it is asked only for more than it has shown.
func (c *conn) requirePosition(asOf *pool.Progress) {
	if asOf == nil {
		return
	}
	needed := standby.PositionOf(*asOf)
	if c.pool.cfg.TransactionPooling || !c.replayed.Covers(needed) {
		c.call.guard = needed
	}
}

// mayRepeat reports whether the server has refused a prepared statement because another process changed the schema. Nothing
// has run, and the statement has been dropped, so outside a transaction one more try is safe.
func (c *conn) mayRepeat(err error) bool {
	call := &c.call
	alone := call.runsIn == noTx && !call.statement.Script && !call.statement.OwnTxs
	return alone && call.way == byPipeline && isOutdatedPlan(err)
}

// finish ends a call that has been sent, and notes what it has done.
func (c *conn) finish(err error) pool.Outcome {
	call, s := &c.call, c.call.statement
	c.follow(s)
	if err == nil && c.view.Surprises(s) {
		c.follow(c.view.Anything())
		call.class |= pool.Doubt
	}
	c.leftovers.After(err)
	c.notePace(c.link.EndCall(err == nil), err)
	if code := dberrors.Code(err); code == codeNoFunction || code == codeNoTable {
		c.view.NoteMissing()
	}
	if err == nil && call.guarded() {
		c.replayed = call.guard
	}
	if call.runsIn == noTx && c.link.Pg.TxStatus() == 'T' && call.way != inGroup { // it has begun a transaction
		c.link.Queue(c.view.Settings().Local...)
	}
	c.settleScript(err)
	lost := call.way == inGroup && c.lostToOthers(err)
	if call.way == byRaw {
		err = c.explainRaw(err)
	} else {
		err = c.translate(call.ctx, err, c.commitPoint())
	}
	if call.way == inGroup {
		c.settleGroup()
	}
	out := c.end(err, call.class)
	out.Lost = lost
	return out
}

// notePace follows how long a call has taken.
func (c *conn) notePace(took time.Duration, err error) {
	if err == nil && c.call.way == byPipeline {
		c.pool.roundTrip.note(took)
	}
	switch s := c.call.statement; {
	case took <= c.pool.roundTrip.slowAfter():
		s.NotePace(view.Fast)
	case c.link.Canceller.Sent:
		s.NotePace(view.Stopped)
	default:
		s.NotePace(view.Slow)
	}
}

// follow notes what a statement that has run, or may have, has done to the connection.
func (c *conn) follow(s *view.Statement) {
	c.view.Follow(s)
	if s.Replans && s.Prepares {
		c.kept.Clear(false)
		c.deallocated = true
	}
	if s.Class.Has(pool.State|pool.Doubt) && c.link.ReadOnly() != c.call.wasReadOnly {
		c.askedReadOnly = c.link.ReadOnly()
	}
}

// settleScript decides what becomes of a transaction that is open after a script or a batch. One that the script began and meant
// to end is rolled back if the script failed. One that it meant to leave open is the caller's.
func (c *conn) settleScript(err error) {
	call := &c.call
	if !call.statement.Class.Has(pool.Boundary) || !c.link.InTx() || err == nil && !call.endsTx {
		return
	}
	boundaries := call.boundaries
	if err == nil {
		boundaries = math.MaxInt
	} else if call.runsIn == noTx {
		boundaries = max(boundaries, 1) // pgx does not tell how far a script with arguments has got
	}
	switch classify.FateOfTx(sqltext.Postgres, call.statement.SQL, call.runsIn == callersTx, boundaries) {
	case classify.LeavesOpen:
		call.endsTx = false
	case classify.Ends:
		call.endsTx = true
	}
}

// countBoundary follows each result of a script or a batch.
func (cl *call) countBoundary(tag pgconn.CommandTag) {
	switch tag.String() {
	case "BEGIN", "START TRANSACTION", "SAVEPOINT", "RELEASE", "COMMIT", "ROLLBACK", "PREPARE TRANSACTION":
		cl.boundaries++
	}
}

// commitPoint says what the call that has just run may have committed.
func (c *conn) commitPoint() commitPoint {
	s := c.call.statement
	switch alone := c.call.runsIn == noTx || s.Restarts; {
	case c.call.form == pool.Raw: // it has failed before its function was called
		return commitsNothing
	case s.Midway, s.OwnTxs && alone:
		return commitsMidway
	case s.Commits, alone && s.Class.Has(pool.Write|pool.Doubt):
		return commitsAtEnd
	}
	return commitsNothing
}

// end sends what must come after a call, and forgets it. ran is what it has run.
func (c *conn) end(err error, ran pool.Class) pool.Outcome {
	call := &c.call
	ctx, s, keep, tag := call.ctx, call.statement, call.keep, call.reply.tag
	switch {
	case !c.link.InTx():
	case call.endsTx && err == nil:
		err = c.commit(ctx, 0)
	case call.endsTx:
		_ = c.rollback(0) // at this depth it cannot fail
	}
	if call.native != nil && err == nil {
		call.native.Tag = tag
		call.native.Tagged = true
	}
	counts := call.form == pool.Exec && call.native == nil
	setUp := call.tenant.SetUp
	hasBegun := call.runsIn == noTx && err == nil && c.link.InTx()
	call.clear()
	if hasBegun && setUp != nil {
		err = c.setUpTx(ctx, setUp)
	}

	out := c.outcome(err, ran)
	if s != nil {
		out.Suspect = s.Found.Suspect
	}
	if err == nil && counts {
		out.Result = driver.RowsAffected(tag.RowsAffected())
	}
	if err == nil && keep && ran == 0 {
		out.Reach = c.view.Reach(s)
	}
	return out
}

// Abandon implements [pool.Conn].
func (c *conn) Abandon() pool.Outcome {
	s, class, endsTx := c.call.statement, c.call.class, c.call.endsTx
	if s != nil {
		c.follow(s)
	}
	c.call.clear()
	switch {
	case c.group != nil:
		c.abandonAnswer()
	case endsTx:
		c.undoWrapper()
	case c.link.Pg.IsBusy():
		_ = c.pgx.Close(link.EndedContext())
	}
	return c.outcome(nil, class|pool.Boundary) // anything may have been committed
}

// undoWrapper ends the transaction of a call that has panicked.
func (c *conn) undoWrapper() {
	defer func() { // also when the user's tracer panics again
		if c.link.InTx() || c.link.Pg.IsBusy() {
			c.link.Drop()
		}
	}()
	if c.link.InTx() && !c.link.Pg.IsBusy() {
		_ = c.rollback(0) // at this depth it cannot fail
	}
}

// hasParameters reports whether a text has a $1 or the like.
func hasParameters(sql string) bool {
	if !strings.Contains(sql, "$") {
		return false
	}
	for token := range sqltext.Postgres.Tokens(sql) {
		if token.Kind == sqltext.Param {
			return true
		}
	}
	return false
}
