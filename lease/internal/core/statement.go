package core

import (
	"cmp"
	"database/sql"
	"fmt"
	"math"

	dberrors "github.com/dblease/dblease/errors"
	"github.com/dblease/dblease/lease/internal/values"
	"github.com/dblease/dblease/pool"
)

var (
	errStateVanishes = fmt.Errorf("%w: it only sets connection state, which would be gone before the next "+
		"statement. Send it inside Run, or put it in Config.OnConnect", dberrors.ErrNoLease)
	errLeftOpen = fmt.Errorf("%w: it left a transaction open, which has been rolled back. Send it inside Run, or "+
		"use InTx", dberrors.ErrNoLease)
	errStateOnSpare = fmt.Errorf("%w: this statement is outside an open transaction or beside an unread result, and the connection state "+
		"that it sets on a second connection would be lost. Use the transaction's context, or close the rows first", dberrors.ErrLeaseOccupied)
	errLastWrite = fmt.Errorf("%w that still holds the connection on which it last wrote, since it asks about that "+
		"write. Use RETURNING or the write's Result, or run both in InTx", dberrors.ErrNoLease)
)

// statement finds out what the call's statement is, and runs it.
func (h *Holder) statement(c *Call) error {
	s, err := h.prepare(c)
	if err != nil {
		return err
	}
	if s.Queues && h.mayQueue(c) {
		defer h.joinWriters(c).Leave()
		moved, err := h.awaitWriters(c)
		if err == nil && moved {
			s, err = h.prepare(c)
		}
		if err != nil {
			return err
		}
	}
	// A failed script's transaction has been rolled back for it. SQLite would refuse the caller's own ROLLBACK unless it had one to end.
	if h.undone && c.Class.Has(pool.Rollback) && !h.inTx {
		forItToEnd := pool.TxRequest{Op: pool.Begin, Options: sql.TxOptions{ReadOnly: true}}
		if err := h.absorb(c, h.conn.Tx(c.Ctx, forItToEnd)); err != nil {
			return err
		}
	}
	rows, out := h.runWithOthers(c, s)
	switch {
	case out.Lost:
		return h.sendAgain(c, out)
	case c.Op == Check:
		return h.absorb(c, out)
	case rows == nil:
		c.Affected = out.Result
		return h.conclude(c, out, out.Err)
	}
	return h.read(c, rows, out)
}

// prepare asks the backend what the statement is.
func (h *Holder) prepare(c *Call) (pool.Statement, error) {
	c.Form = c.Op.form()
	s, out := h.conn.Prepare(c.Ctx, &c.Request)
	if c.Op == Check {
		return s, h.absorb(c, out)
	}
	c.Class = s.Class
	if err := h.absorb(c, out); err != nil {
		return s, err
	}
	if s.Class != 0 {
		c.land(true)
	}
	if c.Vet != nil {
		if err := c.Vet(s); err != nil {
			return s, err
		}
	}
	return s, h.refusal(c, s)
}

// refusal returns an error for a statement that would not mean here what its author meant.
func (h *Holder) refusal(c *Call, s pool.Statement) error {
	fleeting := h.role.fleeting() && c.Tx == nil // nothing that follows will run on this connection
	if c.Op != Raw {
		if err := h.allow(c.Class); err != nil {
			return err
		}
	}
	switch {
	case !c.detour.suits(s):
		c.stays = true
		return ErrAgain
	case c.Class.Has(pool.State|pool.NeedsLease) && fleeting && h.role == asSpare:
		return errStateOnSpare
	case c.Class.Has(pool.NeedsLease) && fleeting && !h.keeps(c):
		return errStateVanishes
	case c.Class.Has(pool.LastWrite) && !h.wroteLast(c):
		return errLastWrite
	}
	return nil
}

// wroteLast reports whether the write that the call's author has in mind ran on this connection.
func (h *Holder) wroteLast(c *Call) bool {
	if h.history != written {
		return false
	}
	return c.Tx != nil || h.lease == nil || !h.lease.spareWrote.Load()
}

// keeps reports whether a call with no lease will be followed by others on this connection.
func (h *Holder) keeps(c *Call) bool {
	if !h.ofConn && h.role == forNoLease && c.OfConn != nil {
		h.ofConn = c.OfConn()
	}
	return h.ofConn
}

// read reads as much of a result as the call wants now. started is the outcome so far.
func (h *Holder) read(c *Call, rows pool.Rows, started pool.Outcome) error {
	r := &c.Result
	clear(r.Values) // of an attempt on a connection that died
	*r = values.Result{Columns: rows.Columns(), Values: r.Values[:0]}
	if c.Class.Has(pool.Write) {
		r.Fill(rows, math.MaxInt)
	} else if c.Op == All {
		r.Fill(rows, max(values.ReadAhead, c.Room))
	}
	r.FillAhead(rows)
	if !r.Done && c.Op != First && started.Tentative {
		return h.sendAgain(c, rows.Close(true))
	}
	if !r.Done && c.Op != First {
		h.startStream(c, rows)
		h.note(c, started, nil)
		return nil
	}
	if !r.Done {
		r.SkipRest(rows, func() bool { return true })
	}
	out := r.Close(rows, false)
	if out.Lost {
		return h.sendAgain(c, out)
	}
	failure := r.Failure()
	err := h.conclude(c, out, failure)
	rowsComeFirst := err == failure && r.Rows > 0 && !c.Class.Has(pool.Write)
	if rowsComeFirst {
		return nil // the reader meets any failure after them
	}
	return err
}

// note records what a statement may have done to the connection and the data. For a stream it runs twice: when the first rows
// are handed out, and after the last.
func (h *Holder) note(c *Call, out pool.Outcome, failure error) {
	_ = h.absorb(c, out) // failure stands for its error
	if out.Unsent {
		return
	}
	c.Class |= out.Class
	if c.Class.Has(pool.State) && failure == nil {
		h.marks |= hasState
	} else if c.Class.Has(pool.State | pool.Doubt) {
		h.markDoubt(out.Suspect)
	}
	h.history = max(h.history, used)
	if c.Class.Has(pool.Write | pool.Doubt) {
		h.history = written
	}
	if c.Class.Has(pool.Write|pool.Doubt) && h.lease != nil {
		h.lease.spareWrote.Store(h != &h.lease.main)
	}
	if c.Class.Has(pool.Write | pool.Doubt | pool.Boundary) {
		h.undone = out.Undone
	}
	if c.Class == 0 && !out.InTx {
		c.Read = out.Reach
	}
}

// conclude ends a statement that is done with the connection, and returns the error for the caller.
func (h *Holder) conclude(c *Call, out pool.Outcome, failure error) error {
	h.note(c, out, failure)
	c.Sent = !out.Unsent
	leftOpen := h.inTx && h.tx == nil && !h.broken
	if leftOpen && h.role.fleeting() && !h.keeps(c) {
		return cmp.Or(failure, h.undo(c, 0), errLeftOpen)
	}
	return failure
}
