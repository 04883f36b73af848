package postgres

import (
	"cmp"
	"context"
	"database/sql/driver"
	"slices"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"

	dberrors "github.com/dblease/dblease/errors"
	"github.com/dblease/dblease/internal/schema"
	"github.com/dblease/dblease/pool"
	"github.com/dblease/dblease/shard"
)

// conn is one slot of the pool. It belongs to the slot's holder.
type conn struct {
	pool *Pool
	slot int
	item *shard.Item[*conn]
	warm bool // its last checkout gave back a live connection
	// These are reused from one statement to the next.
	args    []any
	builder pgx.ExtendedQueryBuilder
	answer  answer
	checkout
}

// checkout is the part of a conn that starts afresh with each holder.
type checkout struct {
	held    *pgxpool.Conn
	pgx     *pgx.Conn
	session *session
	last    *statement // the one that was classified or run last
	rows    rows

	ran         pool.Class // of the last statement
	started     time.Time  // of the current statement
	wasInTx     bool       // when it started
	boundaries  int        // how many of a script's boundaries have run
	unsent      bool
	retire      bool // close the connection rather than reuse it
	prepares    bool // the holder may have prepared statements of its own
	deallocated bool // or dropped those of pgx and of this package
	murky       bool // a statement in doubt has run, and may have changed what names mean
	// The session's read-only setting: as it was before a statement that could change it, and whether one has.
	wasReadOnly, askedReadOnly bool
	changes                    schema.Changes[knowledge]
	sight
	drift drift
	ids   lastIDs
	leftovers
	settings settings
	pending  []rider // what has yet to be sent of the open transaction
	guard    []rider // on a standby, what the next statement must be preceded by
	guarded  shown   // and what that shows
	wrapped  bool    // the open transaction ends with the current call, as one that only carries its tenant does
	confined bool    // the open transaction carries a tenant that statements have set up
	// abandoned means that a transaction has ended by closing the connection, which then reports it open for ever.
	abandoned bool
}

// Check implements [pool.Conn].
func (c *conn) Check(ctx context.Context, query string) error {
	err := c.begin(ctx)
	if err == nil {
		_, err = c.describe(ctx, "", query)
		c.unsent = true // describing has no effect
	}
	return c.translate(ctx, err, commitsNothing)
}

// Exec implements [pool.Conn].
func (c *conn) Exec(ctx context.Context, query string, args []driver.NamedValue) (driver.Result, error) {
	s, err := c.start(ctx, query, args)
	if err != nil {
		return nil, c.unwrap(ctx, err)
	}
	tag, err := c.perform(ctx, s, args)
	if c.outdated(s, err) && len(args) > 0 {
		tag, err = c.perform(ctx, s, args)
	}
	if err = c.finish(ctx, s, err); err != nil {
		return nil, err
	}
	return driver.RowsAffected(tag.RowsAffected()), nil
}

// Query implements [pool.Conn].
func (c *conn) Query(ctx context.Context, query string, args []driver.NamedValue) (pool.Rows, error) {
	s, err := c.start(ctx, query, args)
	if err != nil {
		return nil, c.unwrap(ctx, err)
	}
	if err = c.open(ctx, s, args); c.outdated(s, err) {
		err = c.open(ctx, s, args)
	}
	if err != nil {
		return nil, c.finish(ctx, s, err)
	}
	return &c.rows, nil
}

// Raw implements [pool.Conn]. The native connection is a *pgx.Conn.
func (c *conn) Raw(ctx context.Context, fn func(native any) error) error {
	anything := &statement{version: c.pool.schema.Current(), private: true}
	anything.Class, anything.Script = pool.Doubt, true
	err := c.begin(ctx)
	if err == nil {
		err = c.discardLeftovers(ctx, anything)
	}
	if err == nil {
		err = c.lend(ctx, c.keyOf(anything, "").scope)
	}
	if err == nil {
		err = c.goAhead(ctx)
	}
	if err != nil {
		return c.unwrap(ctx, c.translate(ctx, err, commitsNothing))
	}
	c.noteDiscards(nil)
	wrapped, wasInTx := c.wrapped, c.wasInTx && !c.wrapped
	c.session.loan.terms = terms{confined: c.carriesTenant(), wrapped: wrapped}
	c.wrapped = !wasInTx // a transaction that fn begins ends with it if it fails or panics, and is otherwise the caller's
	err = c.callRaw(anything, fn)
	if err == nil {
		c.wrapped = wrapped && !c.session.loan.began
	}
	if c.pgx.PgConn().IsBusy() { // fn left rows open
		_ = c.pgx.Close(ctx)
	}
	switch {
	case c.session.unacked:
		err = outcomeUnknown(cmp.Or(err, ctx.Err(), errUnacknowledged))
	case c.pgx.IsClosed() && !c.wasInTx && err != nil:
		err = outcomeUnknown(err)
	case c.session.loan.refusal != nil:
		err = c.session.loan.refusal
	}
	return c.unwrap(ctx, err)
}

// callRaw calls the user's function, and notes what it may have done, also if it panics.
func (c *conn) callRaw(anything *statement, fn func(native any) error) error {
	wire, loan := c.session.cancels.wire, &c.session.loan
	c.prepares, c.wasReadOnly = true, readOnly(c.pgx.PgConn())
	wire.watch(true)
	defer func() {
		wire.watch(false)
		loan.confined = false
		c.noteReadOnly()
		c.follow(anything)
		c.ran = 0
		if wire.altered.Swap(false) {
			c.changes.MayHaveAltered(c.pool.schema, c.inTx())
		}
	}()
	return fn(c.pgx)
}

// begin opens any call that talks to the server.
func (c *conn) begin(ctx context.Context) error {
	c.ran, c.unsent, c.wasInTx, c.started = 0, false, c.inTx(), time.Now()
	c.boundaries, c.confined = 0, c.confined && c.wasInTx
	c.queried = c.queried && c.wasInTx
	c.session.unacked, c.session.cancels.sent = false, false
	return c.ensureAlive(ctx)
}

func (c *conn) start(ctx context.Context, query string, args []driver.NamedValue) (*statement, error) {
	s, err := c.statement(ctx, query)
	if err != nil {
		return nil, err
	}
	if s.SetsPath || s.Class.Has(pool.Locks|pool.State|pool.Doubt) {
		c.pool.noteHaste(query)
		for _, arg := range args {
			text, _ := arg.Value.(string)
			c.pool.noteHaste(text)
		}
	}
	if err := c.checkLocal(s, args); err != nil {
		return nil, err
	}
	if c.carriesTenant() && (s.Restarts || s.Chains) {
		return nil, errOutlasts
	}
	if c.prepares = c.prepares || s.Prepares; s.Schema {
		c.changes.Altering(c.pool.schema)
	}
	if s.Class.Has(pool.State | pool.Doubt) {
		c.wasReadOnly = readOnly(c.pgx.PgConn())
	}
	err = c.begin(ctx)
	if err == nil {
		err = c.discardLeftovers(ctx, s)
	}
	return s, c.translate(ctx, err, commitsNothing)
}

// outdated reports whether the server refused a kept statement because another process changed the schema. Nothing
// has run, and the statement has been dropped, so outside a transaction one more try is safe.
func (c *conn) outdated(s *statement, err error) bool {
	return err != nil && !c.wasInTx && !s.Script && !s.Steps && isOutdatedPlan(err)
}

// finish notes what a statement has changed, and returns the error for the caller.
func (c *conn) finish(ctx context.Context, s *statement, err error) error {
	clear(c.args)
	if c.answer = (answer{}); c.guard != nil && err == nil {
		c.session.shown = c.guarded
	}
	c.guard = nil
	c.follow(s)
	c.noteDiscards(err)
	if err == nil {
		c.session.lastUsed = time.Now()
		if s.Class.Has(pool.State | pool.Doubt) {
			c.noteReadOnly()
		}
	}
	if code := dberrors.Code(err); code == codeNoFunction || code == codeNoTable {
		c.pool.schema.Doubt() // so that it is known as soon as it is made
	}
	if !c.wasInTx && c.pgx.PgConn().TxStatus() == 'T' { // a BEGIN statement
		c.pending = slices.Clone(c.settings.local)
	}
	c.settleScript(s, err)
	return c.unwrap(ctx, c.translate(ctx, err, c.stake(s)))
}

// stake says what a statement that has just run may have committed.
func (c *conn) stake(s *statement) stake {
	switch alone := !c.wasInTx || s.Restarts; {
	case s.Midway, s.Steps && alone:
		return commitsMidway
	case s.Commits, alone && s.Class.Has(pool.Write|pool.Doubt):
		return commitsAtEnd
	}
	return commitsNothing
}

func (c *conn) inTx() bool {
	return (c.pgx.PgConn().TxStatus() != 'I' || len(c.pending) > 0) && !c.abandoned
}

// Status implements [pool.Conn].
func (c *conn) Status() pool.Status {
	inTx := c.inTx() && !c.wrapped
	broken := c.pgx.IsClosed() || c.retire && !inTx
	return pool.Status{
		Seen: c.ran, Slot: c.slot, InTx: inTx, Broken: broken, Unsent: c.unsent && broken, Blocker: -1,
	}
}

// Release implements [pool.Conn].
func (c *conn) Release(dirty bool) {
	defer c.pool.gate.Put(c.item)
	defer c.detach()
	if c.inTx() {
		_ = c.Rollback(0) // a failure closes the connection
	}
	c.changes.Settle(c.pool.schema, false)
	if (c.unshared != nil || c.prepares) && !c.pgx.IsClosed() {
		ctx, cancel := context.WithTimeout(context.Background(), c.pool.patience())
		defer cancel()
		c.ownPath.temporary = false
		_ = c.keepUp(ctx) // so that the next holder does not pay for it; after a failure, that one tries again
	}
	dirty = dirty || c.pool.alwaysReset || c.drift.needsReset
	if dirty || c.retire {
		ctx, cancel := context.WithTimeout(context.Background(), c.pool.patience())
		defer cancel()
		if c.retire {
			_ = c.pgx.Close(ctx)
		} else {
			_ = c.Reset(ctx) // likewise
		}
	}
}
