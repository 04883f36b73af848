package core

import (
	"context"
	"database/sql"
	"database/sql/driver"
	"errors"
	"fmt"
	"time"

	dberrors "github.com/dblease/dblease/errors"
	"github.com/dblease/dblease/lease/internal/values"
	"github.com/dblease/dblease/pool"
)

var errPanicked = errors.New("dblease: panicked")

// Op says what a call does.
type Op uint8

// The operations.
const (
	Exec     Op = iota
	First       // a query whose first row is wanted
	All         // a query whose whole result is wanted
	Rows        // a query whose rows are read as they are needed
	Raw         // the user's function, on the driver's own connection
	Check       // compile a statement
	Begin       // a transaction, or a savepoint in the call's Tx
	Commit      // the call's Tx
	Rollback    // the call's Tx
)

// IsStatement reports whether the operation counts as one of the user's statements.
func (op Op) IsStatement() bool { return op <= Raw }

// IsQuery reports whether the operation returns rows.
func (op Op) IsQuery() bool { return op >= First && op <= Rows }

// EndsTx reports whether the operation ends a level of a transaction.
func (op Op) EndsTx() bool { return op >= Commit }

func (op Op) form() pool.Form {
	switch op {
	case Exec:
		return pool.Exec
	case Raw:
		return pool.Raw
	case Check:
		return pool.Check
	}
	return pool.Query
}

// Call is one use of a connection. It belongs to one goroutine.
type Call struct {
	pool.Request
	Op    Op
	Ctx   context.Context
	Tx    *Tx           // that it runs in
	Opts  sql.TxOptions // for Begin
	Key   string        // its tenant's key, from WithSetup
	Start time.Duration // a recent reading of the lender's clock
	Room  int           // the size of the largest result that the caller could cache

	Yield    bool // give the connection back afterwards
	Outlives bool // the transaction that it begins does not end with its context
	Parallel bool // it would rather run on a free connection than wait at all

	// For a read that a replica may answer, on the lender's clock.
	Asked     time.Duration // when it was asked for
	NotBefore time.Duration // its answer must include all that the primary had then

	// For a call from database/sql.
	OfConn  func() bool // says whether a sql.Conn makes the call; it may be slow
	OneConn bool        // a spare will not do
	Pinning bool        // it has just added an SQLConn pin itself, so no earlier call relies on that pin

	Vet func(pool.Statement) error // if set, it sees the statement before it runs, and may refuse it

	route
	flight

	// Run fills in the rest.
	Effect
	Affected driver.Result // of an Exec
	Result   values.Result // of a query; its slice of values is reused
	Stream   *Stream       // the rest of the result, if there is more
	Began    *Tx
}

// Failure returns err, or else what went wrong after the rows that the call has read.
func (c *Call) Failure(err error) error {
	if err != nil {
		return err
	}
	return c.Result.Failure()
}

// Effect is what a call has done, whether or not it succeeded.
type Effect struct {
	Class    pool.Class
	Sent     bool        // it reached the database, and has ended there
	WasReset bool        // the connection has been reset for another tenant
	Changed  pool.Tables // that other connections may now find changed
	Read     pool.Reach  // of a plain read that the caller may cache
	Took     time.Duration
	LockWait time.Duration // for SQLite's write lock
}

// Run runs a call. The caller has the turn.
func (h *Holder) Run(c *Call) error {
	returned := false
	defer func() {
		if !returned {
			h.afterPanic(c)
		}
		h.stopWork(c)
	}()
	err := h.runOnLiveConn(c)
	returned = true
	if err != nil {
		h.noteFailure(c.Ctx)
	}
	return err
}

// runOnLiveConn moves to another connection if this one proves dead before anything was sent, and nothing was lost with it.
func (h *Holder) runOnLiveConn(c *Call) error {
	if c.Op.EndsTx() {
		return c.Tx.end(c)
	}
	began := c.Start
	// Every idle connection may be dead, but a new one that is dead as well means that the server is.
	for tries := h.source.info.Config.Size + 1; ; tries-- {
		if err := h.connect(c, began); err != nil {
			return err
		}
		err := h.attempt(c)
		mayMove := h.unsent && h.source == h.source.env.Primary // another connection might lead to a server that is further behind
		if err == nil || !mayMove || c.Ctx.Err() != nil {
			return err
		}
		if tries == 0 {
			return fmt.Errorf("%w: %w", dberrors.ErrUnavailable, err)
		}
	}
}

func (h *Holder) attempt(c *Call) error {
	c.Place = nil
	h.startWork(c)
	if err := h.useTenant(c); err != nil {
		return err
	}
	if c.Op == Begin {
		return h.begin(c)
	}
	return h.statement(c)
}

// absorb notes how a call of the backend has left the connection and the data, and returns that call's error.
func (h *Holder) absorb(c *Call, out pool.Outcome) error {
	h.inTx = out.InTx
	h.broken = out.Broken
	h.unsent = out.Unsent
	h.unclean = out.Unclean
	h.next = out.Next
	c.Changed = append(c.Changed, out.Changed...)
	if out.Stalled {
		h.source.env.Listener.Stalled(h)
	}
	return out.Err
}

// afterPanic assumes the worst of whatever the user's code has interrupted.
func (h *Holder) afterPanic(c *Call) {
	if h.conn == nil {
		return
	}
	marks := h.marks
	h.marks |= inDoubt // in case Abandon meets the same panic
	out := h.conn.Abandon()
	h.marks = marks
	if c.Op.IsStatement() && c.Class != 0 {
		_ = h.conclude(c, out, errPanicked)
	} else {
		_ = h.absorb(c, out) // the panic goes on
	}
	if !h.broken {
		h.markDoubt(out.Suspect)
	}
}
