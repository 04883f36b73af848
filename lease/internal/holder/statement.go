package holder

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
	errStateOnSpare = fmt.Errorf("%w by a transaction or an unread result, and connection state set on a second "+
		"connection would be lost", dberrors.ErrLeaseOccupied)
	errLastWrite = fmt.Errorf("%w that still holds the connection on which it last wrote, since it asks about that "+
		"write. Use RETURNING or the write's Result, or run both in InTx", dberrors.ErrNoLease)
)

// statement finds out what the call's statement is, and runs it.
func (h *Holder) statement(c *Call) (err error) {
	if err := h.rewrite(c); err != nil {
		return err
	}
	if err := h.classify(c); err != nil {
		return err
	}
	if place := h.place(c, c.Op != Raw && c.Class.Has(pool.Write)); place != nil {
		defer place.Leave()
		if err := h.queue(c, place); err != nil {
			return err
		}
	}
	// Where only a transaction can carry the tenant's setup, a lone statement gets one. A BEGIN statement makes its own,
	// and its options must come before the setup's queries.
	needsTx := !h.status.InTx && h.env.Scoping.NeedsTx(&h.Session)
	begins := c.Class == pool.Boundary|pool.NeedsLease
	switch {
	case needsTx && !begins:
		err = h.wrap(c)
	case h.undone && c.Class.Has(pool.Rollback) && !h.status.InTx:
		err = h.Conn.Begin(c.Ctx, 0, sql.TxOptions{ReadOnly: true}) // for the ROLLBACK to end
	}
	if err != nil {
		return err
	}
	switch c.Op {
	case Exec:
		c.Affected, err = h.Conn.Exec(c.Ctx, c.Query, c.Args)
	case Raw:
		err = h.Conn.Raw(c.Ctx, c.Fn)
	default:
		if err = h.query(c); c.Stream != nil {
			h.note(c, nil)
			return nil
		}
	}
	failure := c.Failure(err)
	if needsTx && begins && failure == nil {
		err = h.env.Scoping.Begun(c.Ctx, &h.Session, false)
		failure = err
	}
	if final := h.conclude(c, failure); err != nil || final != failure || c.Result.Rows == 0 || c.Class.Has(pool.Write) {
		return final
	}
	return nil // the rows before any failure come first
}

// rewrite lets the call's arguments replace its statement. The cache has been asked for the old one, so it must not keep the answer.
func (h *Holder) rewrite(c *Call) error {
	if len(c.Args) == 0 {
		return nil
	}
	rewritten, err := h.Conn.Rewrite(c.Ctx, c.Query, c.Args)
	if rewritten != nil {
		c.Query, c.Args, c.Keep = rewritten.Query, rewritten.Args, false
	}
	return err
}

// classify refuses a statement that would not mean here what its author meant.
func (h *Holder) classify(c *Call) (err error) {
	fleeting := h.role != Leased && c.Tx == nil // nothing that follows will run on this connection
	if c.Op == Raw {
		if fleeting && h.role == Spare {
			return errStateOnSpare
		}
		c.Class = pool.Write | pool.State | pool.Boundary
		return nil
	}
	if c.Class, err = h.Conn.Classify(c.Ctx, c.Query); err == nil && c.Vet != nil {
		err = c.Vet(h.Conn)
	}
	if err == nil {
		err = h.env.Scoping.Allow(c.Class)
	}
	switch {
	case err != nil:
		return err
	case c.Parallel && c.Class.Has(pool.State|pool.NeedsLease|pool.LastWrite|pool.Boundary):
		return ErrOccupied
	case c.Class.Has(pool.State|pool.NeedsLease) && fleeting && h.role == Spare:
		return errStateOnSpare
	case c.Class.Has(pool.NeedsLease) && fleeting && !h.keeps(c):
		return errStateVanishes
	case c.Class.Has(pool.LastWrite) && (h.history != written || c.WroteElsewhere && c.Tx == nil):
		return errLastWrite
	}
	return nil
}

// keeps reports whether a call with no lease will be followed by others on this connection.
func (h *Holder) keeps(c *Call) bool {
	h.ofConn = h.ofConn || h.role == Unleased && c.OfConn != nil && c.OfConn()
	return h.ofConn
}

// wrap begins a transaction that carries the tenant's setup, and ends with the call.
func (h *Holder) wrap(c *Call) error {
	if err := h.Conn.Begin(c.Ctx, 0, sql.TxOptions{}); err != nil {
		return err
	}
	return h.env.Scoping.Begun(c.Ctx, &h.Session, true)
}

// query reads as much of the result as the call wants now.
func (h *Holder) query(c *Call) error {
	r := &c.Result
	clear(r.Values) // of an attempt on a connection that died
	*r = values.Result{Values: r.Values[:0]}
	src, err := h.Conn.Query(c.Ctx, c.Query, c.Args)
	if err != nil {
		return err
	}
	if r.Columns = src.Columns(); c.Class.Has(pool.Write) {
		r.Fill(src, math.MaxInt)
	} else if c.Op == All {
		r.Fill(src, max(values.ReadAhead, c.Room))
	}
	switch r.FillAhead(src, c.Keep); {
	case r.Done:
	case c.Op != First:
		h.startStream(c, src)
	default:
		r.SkipRest(src, func() bool { return true })
	}
	return nil
}

// note records what the statement may have done to the connection and the data, and reports whether it was sent. For a
// stream it runs twice: when the first rows are handed out, and after the last.
func (h *Holder) note(c *Call, err error) bool {
	if h.status = h.Conn.Status(); h.status.Unsent {
		return false
	}
	c.Class |= h.status.Seen
	if c.Class.Has(pool.State) && err == nil {
		h.marks |= State
	} else if c.Class.Has(pool.State | pool.Doubt) {
		h.noteDoubt()
		h.marks |= Doubt
	}
	if h.history = max(h.history, used); c.Class.Has(pool.Write | pool.Doubt) {
		h.history = written
	}
	if c.Class.Has(pool.Write | pool.Doubt | pool.Boundary) {
		h.undone = h.status.Undone
	}
	c.InTx = h.status.InTx
	c.Published = c.Published || c.Class.Has(pool.Boundary) || c.Class.Has(pool.Write|pool.Doubt) && !c.InTx
	return true
}

// conclude ends a statement that is done with the connection, and returns the error for the caller.
func (h *Holder) conclude(c *Call, err error) error {
	c.Sent = h.note(c, err)
	if h.role != Leased && h.tx == nil && h.status.InTx && !h.status.Broken && !h.keeps(c) {
		err = cmp.Or(err, h.Conn.Rollback(0), errLeftOpen)
		h.status = h.Conn.Status()
	}
	return err
}
