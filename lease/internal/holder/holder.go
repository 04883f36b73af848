// Package holder is one connection in use: its transaction, its stream, and why it is pinned.
//
// A holder takes a connection when a call first needs one. It guarantees that calls run one at a time, that a pinned
// connection stays, that no call carries on without what a lost connection took with it, and that the connection goes
// back once the holder has ended. It knows nothing of caches, HTTP or other holders.
package holder

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"sync/atomic"
	"time"

	dberrors "github.com/dblease/dblease/errors"
	"github.com/dblease/dblease/lease/internal/lender"
	"github.com/dblease/dblease/lease/internal/scoping"
	"github.com/dblease/dblease/lease/internal/turn"
)

var (
	// ErrEnded means that the call may run on another holder. It never reaches a user.
	ErrEnded = errors.New("holder: ended")
	// ErrOccupied means the same of a holder that is still in use.
	ErrOccupied = errors.New("holder: occupied")

	errStateEnded = fmt.Errorf("%w, and the connection state that it had set is gone; use Detach for work that "+
		"outlives it", dberrors.ErrLeaseEnded)
	errNoSpare = fmt.Errorf("%w by a transaction or an unread result, and a second connection would lack its "+
		"connection state; finish that first", dberrors.ErrLeaseOccupied)
)

// Role says whom a holder serves.
type Role uint8

// The roles. The first two end when they are told to, and the others with their statement, stream or transaction.
const (
	Leased   Role = iota // a lease
	Unleased             // several calls that have no lease
	Spare                // a lease whose own holder is occupied
	Single               // one call that has no lease
)

// Env is what all holders of a pool share. It never changes.
type Env struct {
	Lender   *lender.Lender
	Scoping  scoping.Scoping
	Listener Listener
	Mask     func(query string) string
	LongHold time.Duration // after which the listener hears of a checkout, unless it is 0
}

// Listener hears what holders do. It is called with no mutex held.
type Listener interface {
	CheckedOut(ctx context.Context, h *Holder, wait time.Duration, err error)
	Released(h *Holder, use Use)
	HeldLong(h *Holder)
	Stalled(h *Holder) // some reader keeps the engine from trimming its log
}

// Owner is the lease in whose name a holder works.
type Owner interface {
	Name() string
	Label() string
	Cancelled() bool // its caller has given up
	// HolderEnded is called once, after the connection has gone back. leaked says that a transaction was still open.
	HolderEnded(h *Holder, leaked bool)
}

// Holder is the right to one connection. Goroutines share it by taking turns: Enter, Run, Leave.
type Holder struct {
	// Fixed by Init.
	env    *Env
	owner  Owner // nil for a Single
	ticket lender.Ticket
	role   Role

	slot atomic.Int32 // of the last checkout
	turn turn.Turn

	// These belong to whoever has the turn.
	checkout
	tx     *Tx // the innermost open level
	stream *Stream
	ofConn bool // it has no lease, and has proved to serve a sql.Conn
	undone bool // a script has failed, and its caller may yet send the ROLLBACK that has been done for it
	ended  bool // it has cleaned up

	mu       sync.Mutex // guards the fields below, and the state and hooks of each Tx
	pins     Pins       // as of the end of the last turn, apart from the counted ones
	yielding bool       // give the connection back whenever nothing pins it
	acquires int32
	sqlConns int32
	activity
}

// Init prepares a zero Holder.
func (h *Holder) Init(env *Env, owner Owner, role Role) {
	h.env, h.owner, h.role = env, owner, role
	h.ticket = lender.Ticket{Holder: h, Urgent: role != Leased}
}

// Hurry lets the holder take an idle lease's connection at once, as one with no lease may. Call it before any other use.
func (h *Holder) Hurry() { h.ticket.Urgent = true }

// Owner returns the holder's lease, or nil.
func (h *Holder) Owner() Owner { return h.owner }

// Role returns whom the holder serves.
func (h *Holder) Role() Role { return h.role }

// Slot returns the slot that it holds, or held last.
func (h *Holder) Slot() int { return int(h.slot.Load()) }

// Enter takes the turn for a call outside any Tx. If it succeeds, Leave must follow.
func (h *Holder) Enter(ctx context.Context) error {
	if err := h.take(ctx); err == ErrEnded && h.Pins().Has(State) {
		return errStateEnded
	} else if err != nil {
		return err
	}
	if h.tx == nil && h.stream == nil {
		return nil
	}
	return h.orLeave(func() error {
		if h.tx == nil {
			if err := h.bufferStream(ctx); err != nil || h.stream == nil {
				return err
			}
		}
		if h.findPins().Has(State) {
			return errNoSpare
		}
		return ErrOccupied
	})
}

// TryEnter is Enter, if that need not wait for anything.
func (h *Holder) TryEnter() bool {
	if !h.turn.Try() {
		return false
	}
	free := h.tx == nil && h.stream == nil
	if !free {
		h.Leave()
	}
	return free
}

// Replaceable reports whether a statement would mean the same on another connection.
func (h *Holder) Replaceable() bool { return !h.Pins().Has(State | Doubt | Transaction) }

func (h *Holder) take(ctx context.Context) error {
	if err := h.turn.Take(ctx); err != turn.ErrClosed {
		return err
	}
	return ErrEnded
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

// End takes back all that the holder has. If a call is running, that happens when it leaves, and End does not wait.
func (h *Holder) End() { h.turn.PokeAndClose(h.settle) }

// settle runs at the end of every turn. It is the one place where a holder acts on having ended, or lets its connection
// go unasked.
func (h *Holder) settle() {
	if h.ended {
		return
	}
	found := h.findPins()
	h.mu.Lock()
	h.pins = found
	pins, yielding := h.pinsLocked(), h.yielding
	h.mu.Unlock()
	if h.role >= Spare && h.tx == nil && h.stream == nil {
		h.turn.Close()
	}
	switch h.ended = h.turn.Closed(); {
	case h.ended:
		h.cleanUp()
	case h.Conn == nil:
	case h.status.Broken && !h.reliesOnConn(pins), pins == 0 && yielding:
		h.release(false)
	case pins == 0 && h.env.Lender.Wanted():
		h.release(h.role == Leased)
	}
}

func (h *Holder) cleanUp() {
	// A transaction whose context has ended is being rolled back by database/sql, so it is no leak.
	leaked := h.status.InTx && (h.tx == nil && h.stream == nil && h.role == Leased || h.tx != nil && h.tx.ctx.Err() == nil)
	if h.owner != nil {
		defer h.owner.HolderEnded(h, leaked)
	}
	defer h.release(false) // also when the user's code panics
	h.tx = nil
	h.cutStream(ErrRowsEnded, true)
}
