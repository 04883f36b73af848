package holder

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
	Rollback    // likewise
)

// IsStatement reports whether the operation counts as one of the user's statements.
func (op Op) IsStatement() bool { return op <= Raw }

// Call is one use of a connection. It belongs to one goroutine.
type Call struct {
	Op       Op
	Ctx      context.Context
	Tx       *Tx // that it runs in
	Query    string
	Args     []driver.NamedValue
	Fn       func(native any) error // for Raw
	Opts     sql.TxOptions          // for Begin
	Key      string                 // its tenant
	Settings pool.Settings          // likewise
	Start    time.Duration          // a recent reading of the lender's clock

	Yield          bool        // give the connection back afterwards
	Keep           bool        // the caller would like the whole result, to answer a repeat from it
	Outlives       bool        // the transaction that it begins does not end with its context
	Once           bool        // it must not move to another connection
	OfConn         func() bool // if set, says whether a sql.Conn makes the call; it may be slow
	Pinning        bool        // one SQLConn pin is this call's own, and nothing relies on it yet
	WroteElsewhere bool        // the lease's last write ran on another holder

	Parallel bool // it runs on a spare only for speed, and fails with ErrOccupied if that would change its meaning
	Room     int  // the largest result that the caller could keep

	Vet func(pool.Conn) error // if set, it is called once Class is known, and may refuse the statement

	// Run fills in the rest.
	Outcome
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

// Outcome is what a call has done, whether or not it succeeded.
type Outcome struct {
	Class     pool.Class
	Sent      bool        // it reached the database, and has ended there
	Published bool        // it may have changed what other connections read
	Changed   pool.Tables // if so, which; valid until the turn ends
	Read      pool.Reach  // of a plain read that the caller would like to keep
	Rescoped  bool        // the connection has been reset for another tenant
	InTx      bool        // a transaction is open after it
	Took      time.Duration
}

// Run runs a call. The caller has the turn. Run moves to another connection only if this one proves dead before
// anything was sent, and nothing was lost with it.
func (h *Holder) Run(c *Call) (err error) {
	began, returned := c.Start, false
	defer func() {
		if !returned {
			h.afterPanic(c)
		}
		if h.Conn != nil {
			h.status = h.Conn.Status()
			c.Published, h.Wrote = c.Published || h.Wrote, false
		}
		h.inspect(c)
		h.stopWork(c)
	}()
	// Every idle connection may be dead, but a new one that is dead as well means that the server is.
	for tries := h.env.Lender.Config().Size + 1; ; tries-- {
		if err = h.attempt(c, began); err == nil || h.Conn == nil {
			break
		}
		if h.status = h.Conn.Status(); !h.status.Unsent || c.Ctx.Err() != nil || errors.Is(err, errConnectionLost) || c.Once ||
			c.Op >= Commit {
			break
		}
		if tries == 0 {
			err = fmt.Errorf("%w: %w", dberrors.ErrUnavailable, err)
			break
		}
	}
	returned, h.cancelled = true, h.Conn != nil && (h.cancelled || err != nil && c.Ctx.Err() != nil)
	return h.explain(err)
}

func (h *Holder) attempt(c *Call, began time.Duration) error {
	if c.Op >= Commit {
		return c.Tx.end(c)
	}
	if err := h.connect(c, began); err != nil {
		return err
	}
	h.startWork(c)
	if err := h.switchTenant(c); err != nil {
		return err
	}
	switch c.Op {
	case Check:
		return h.Conn.Check(c.Ctx, c.Query)
	case Begin:
		return h.begin(c)
	}
	return h.statement(c)
}

// inspect asks the backend which tables the call has touched. If it cannot tell, that means all.
func (h *Holder) inspect(c *Call) {
	inspector, ok := h.Conn.(pool.Inspector)
	switch {
	case c.Published && ok:
		c.Changed = inspector.Changed()
	case c.Published:
		c.Changed = pool.AllTables()
	case !c.Keep || !c.Sent || c.Class != 0 || c.InTx:
	case ok:
		c.Read = inspector.Reach()
	default:
		c.Read = pool.Reach{Tables: pool.AllTables(), Repeatable: true}
	}
}

// afterPanic assumes the worst of whatever the user's code has interrupted.
func (h *Holder) afterPanic(c *Call) {
	if h.Conn == nil {
		return
	}
	h.Conn.Abandon()
	if c.Op.IsStatement() && c.Class != 0 {
		_ = h.conclude(c, errPanicked)
	}
	if !h.Conn.Status().Broken {
		h.noteDoubt()
		h.marks |= Doubt
	}
	c.Published = c.Published || c.Op == Commit
}

// explain adds to an outcome what only the lender knows: who the other holders are.
func (h *Holder) explain(err error) error {
	if h.status.Stalled {
		h.env.Listener.Stalled(h)
	}
	if err != nil && h.Conn != nil {
		h.blame(err, h.status.Blocker)
	}
	return err
}

// blame names the holder of a slot in a Busy error.
func (h *Holder) blame(err error, slot int) {
	if busy, ok := errors.AsType[*dberrors.Busy](err); ok {
		if blocker := h.env.Lender.HolderOf(slot); blocker != nil {
			busy.Holder = new(blocker.Describe())
		}
	}
}
