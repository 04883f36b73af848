package core

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"sync/atomic"

	dberrors "github.com/dblease/dblease/errors"
	"github.com/dblease/dblease/internal/lender"
	"github.com/dblease/dblease/lease/internal/turn"
)

var (
	// errEnded means that the holder has ended, and the call may run on another. It never reaches a user.
	errEnded = errors.New("core: the holder has ended")
	// errOccupied means that the holder is in use, and the call may run on another. It never reaches a user.
	errOccupied = errors.New("core: the holder is occupied")
	// ErrAgain means that the call has had no effect, and must start again. What has stopped it will not do so for ever.
	ErrAgain = errors.New("core: the call must start again")

	errStateEnded = fmt.Errorf("%w, and the connection state that it had set is gone; use Detach for work that "+
		"outlives it", dberrors.ErrLeaseEnded)
	errOutsideTx = fmt.Errorf("%w: this statement is outside the lease's open transaction, and a second connection would lack the lease's "+
		"connection state. Use the Tx or the context that InTx passes, or wait until the transaction ends", dberrors.ErrLeaseOccupied)
	errUnreadRows = fmt.Errorf("%w: a result has more than 16 MiB unread, and a second connection would lack the lease's "+
		"connection state. Read or close those rows first", dberrors.ErrLeaseOccupied)
)

// role says whom a holder serves.
type role uint8

// The roles.
const (
	forLease   role = iota // a lease
	forReplica             // a lease's reads from a replica
	forNoLease             // several calls that have no lease
	asSpare                // a lease whose own holder is occupied
	forOneCall             // one call that has no lease
)

// fleeting reports whether the holder is not a lease's own, so that its caller cannot count on meeting its connection again.
func (r role) fleeting() bool { return r >= forNoLease }

// endsByItself reports whether the holder ends with its statement, stream or transaction, and not when it is told to.
func (r role) endsByItself() bool { return r >= asSpare }

// Holder is the right to one connection, which it takes when a call first needs it. Goroutines share it by taking turns: they
// enter, Run a call, and Leave.
type Holder struct {
	// Fixed by init.
	source *Source
	lease  *Lease // nil for one call that has no lease
	role   role

	slot atomic.Int32 // of the last checkout
	turn turn.Turn[waiter]

	// These belong to whoever has the turn.
	ticket lender.Ticket
	checkout
	tx     *Tx // the innermost open level
	stream *Stream
	ofConn bool // it has no lease, and has proved to serve a sql.Conn
	undone bool // a script has failed, and its caller may yet send the ROLLBACK that has been done for it
	ended  bool // it has cleaned up
	caller

	mu       sync.Mutex // guards the fields below, and the state and hooks of each Tx
	pins     Pins       // as of the end of the last turn, apart from the counted ones
	yielding bool       // give the connection back whenever nothing pins it
	acquires int32
	sqlConns int32
	activity
	waiting
}

func (h *Holder) init(source *Source, l *Lease, role role) {
	h.source = source
	h.lease = l
	h.role = role
	h.ticket.Borrower = h
	h.ticket.Urgent = role.fleeting()
}

// newHolder returns a holder whose turn the caller has.
func newHolder(source *Source, l *Lease, role role) *Holder {
	h := new(Holder)
	h.init(source, l, role)
	h.turn.Try() // nobody else knows of it yet
	return h
}

// Lease returns the holder's lease, or nil.
func (h *Holder) Lease() *Lease { return h.lease }

// Source returns the pool from which it takes connections.
func (h *Holder) Source() *Source { return h.source }

// Slot returns the slot that it holds, or held last.
func (h *Holder) Slot() int { return int(h.slot.Load()) }

// enter takes the turn for a call outside any Tx. If it succeeds, Leave must follow.
func (h *Holder) enter(c *Call) error {
	err := h.await(c)
	if err == errEnded && h.Pins().Has(hasState) {
		return errStateEnded
	}
	if err != nil || !h.occupied() {
		return err
	}
	return h.orLeave(func() error {
		if h.mayPassStream(c) {
			return turn.ErrDismissed
		}
		if h.tx == nil {
			if err := h.bufferStream(c.Ctx); err != nil || h.stream == nil {
				return err
			}
		}
		switch {
		case !h.findPins().Has(hasState):
			return errOccupied
		case h.tx != nil:
			return errOutsideTx
		}
		return errUnreadRows
	})
}

// occupied reports whether the connection has a Tx or a stream. The caller has the turn.
func (h *Holder) occupied() bool { return h.tx != nil || h.stream != nil }

// tryEnter is enter, if that need not wait for anything.
func (h *Holder) tryEnter() bool {
	if !h.turn.Try() {
		return false
	}
	if h.occupied() {
		h.Leave()
		return false
	}
	return true
}

func (h *Holder) take(ctx context.Context) error { return h.takeAs(ctx, nil) }

func (h *Holder) takeAs(ctx context.Context, w *waiter) error {
	if err := h.turn.Take(ctx, w); err != turn.ErrClosed {
		return err
	}
	return errEnded
}

// orLeave keeps the turn only if fn succeeds.
func (h *Holder) orLeave(fn func() error) (err error) {
	err = errPanicked
	defer func() {
		if err != nil {
			h.Leave()
		}
	}()
	return fn()
}

// Leave ends the caller's turn.
func (h *Holder) Leave() { h.turn.Give(h.settle) }

// end takes back all that the holder has. If a call is running, that happens when it leaves, and end does not wait.
func (h *Holder) end() { h.turn.PokeAndClose(h.settle) }

// settle runs at the end of every turn. It is the one place where a holder acts on having ended, or lets its connection
// go unasked.
func (h *Holder) settle() {
	if h.ended {
		return
	}
	found := h.findPins()
	h.mu.Lock()
	h.pins = found
	h.mayHaveState = h.unclean
	pins, yielding := h.pinsLocked(), h.yielding
	h.mu.Unlock()
	if h.role.endsByItself() && !h.occupied() {
		h.turn.Close()
	}
	if h.hasUnwantedAnswer() {
		h.turn.GiveNextTo(h.skipAnswer)
		return
	}
	h.ended = h.turn.Closed()
	switch {
	case h.ended:
		h.cleanUp()
	case h.conn == nil:
	case h.broken && !h.reliesOnConn(pins), pins == 0 && yielding:
		h.release(false)
	case pins == 0 && h.source.Slots.Wanted():
		h.release(!h.role.fleeting())
	}
}

func (h *Holder) cleanUp() {
	leaked := h.leaksTx()
	if h.tx != nil {
		defer runHooks(h.abandonTx(), false)
	}
	if h.lease != nil {
		defer h.lease.holderEnded(h, leaked)
	}
	defer h.ticket.End(h.ending)
	defer h.release(false) // also when the user's code panics
	h.cutStream(ErrRowsEnded, true)
}

// leaksTx reports whether the holder's user has left a transaction open.
func (h *Holder) leaksTx() bool {
	switch {
	case !h.inTx:
		return false
	case h.tx != nil:
		return h.tx.ctx.Err() == nil // otherwise database/sql is rolling it back
	}
	return h.stream == nil && h.role == forLease
}
