package core

import (
	"context"
	"time"
)

// Pins is the set of reasons for which a connection must stay with its holder.
type Pins uint8

// The reasons.
const (
	transaction Pins = 1 << iota
	longStream       // a result is still being read
	shortStream      // the same, but only because reading it ahead could have taken long
	answers          // reads have been sent ahead of their turn
	hasState         // a statement has set connection state, or has begun a transaction that no Tx stands for
	inDoubt          // a statement may have set state
	Acquire          // counted
	SQLConn          // counted
)

// Has reports whether p includes any of the reasons in other.
func (p Pins) Has(other Pins) bool { return p&other != 0 }

// explain says in plain words why a connection cannot leave. cause is the function behind any doubt.
func (p Pins) explain(cause string) string {
	switch {
	case p.Has(inDoubt) && cause != "":
		return "it called " + cause + "(), which may have set connection state; if that function changes nothing, name it " +
			"in Config.ReadOnlyFunctions"
	case p.Has(transaction):
		return "a transaction is open"
	case p.Has(hasState):
		return "it has set connection state"
	case p.Has(inDoubt):
		return "it ran a statement that may have set connection state"
	case p.Has(longStream | answers):
		return "a result is still being read"
	case p.Has(Acquire):
		return "it came from Acquire or Conn, and has not been released"
	case p.Has(SQLConn):
		return "a sql.Conn is open"
	}
	return "" // a short stream is finished when anyone needs its connection
}

// findPins decides why the connection is pinned, apart from the counted reasons. The caller has the turn.
func (h *Holder) findPins() Pins {
	pins := h.marks
	if h.pooled() { // the next statement may get another of the pooler's connections anyway
		pins &^= inDoubt
	}
	if h.inTx || h.tx != nil {
		pins |= transaction
	}
	if h.inTx && h.tx == nil {
		pins |= hasState
	}
	if h.stream != nil && h.stream.short() {
		pins |= shortStream
	} else if h.stream != nil {
		pins |= longStream
	}
	if h.next != nil {
		pins |= answers
	}
	return pins
}

// Pins returns why the connection was pinned at the end of the last turn.
func (h *Holder) Pins() Pins {
	h.mu.Lock()
	defer h.mu.Unlock()
	return h.pinsLocked()
}

func (h *Holder) pinsLocked() Pins {
	pins := h.pins
	if h.acquires > 0 {
		pins |= Acquire
	}
	if h.sqlConns > 0 {
		pins |= SQLConn
	}
	return pins
}

// reliesOnConn reports whether later calls would miss something on another connection. A broken connection that they
// rely on stays, so that they fail.
func (h *Holder) reliesOnConn(pins Pins) bool {
	return pins&^(Acquire|SQLConn|answers) != 0 || pins.Has(Acquire) && h.history != unused
}

// Pin adds one of the counted reasons.
func (h *Holder) Pin(reason Pins) { h.count(reason, 1) }

// Unpin takes a Pin back.
func (h *Holder) Unpin(reason Pins) {
	if h.count(reason, -1) {
		h.turn.Poke(h.settle)
	}
}

// count reports whether the connection may now have to go.
func (h *Holder) count(reason Pins, delta int32) bool {
	h.mu.Lock()
	defer h.mu.Unlock()
	if reason == Acquire {
		h.acquires += delta
	} else {
		h.sqlConns += delta
	}
	return reason == Acquire || h.yielding || h.source.Slots.Wanted()
}

func (h *Holder) isYielding() bool {
	h.mu.Lock()
	defer h.mu.Unlock()
	return h.yielding
}

func (h *Holder) keepYielding() {
	h.mu.Lock()
	h.yielding = true
	h.mu.Unlock()
	h.turn.Poke(h.settle)
}

// yield gives the connection back unless it is pinned, and reports whether it did.
func (h *Holder) yield(ctx context.Context) bool {
	if h.take(ctx) != nil {
		return false
	}
	defer h.Leave()
	if h.Pins() == shortStream {
		h.finishShort(ctx)
	}
	return h.releaseUnpinned(false)
}

func (h *Holder) releaseUnpinned(early bool) bool {
	free := h.conn != nil && h.findPins()|h.Pins()&(Acquire|SQLConn) == 0
	if free {
		h.release(early)
	}
	return free
}

// Idle implements [lender.Borrower].
func (h *Holder) Idle() (since time.Duration, free bool) {
	h.mu.Lock()
	defer h.mu.Unlock()
	return h.idleSince, h.doing == resting && h.pinsLocked() == 0
}

// Reclaim implements [lender.Borrower].
func (h *Holder) Reclaim(since time.Duration) bool {
	if !h.turn.Try() {
		return false
	}
	defer h.Leave()
	still, _ := h.Idle()
	return still == since && h.releaseUnpinned(!h.role.fleeting())
}

// Loosen implements [lender.Borrower]. It finishes a short stream that has been left alone, if the connection could then go.
func (h *Holder) Loosen() {
	const leftAlone = 4 * time.Millisecond // far longer than QueryRow takes to close its rows
	l := h.source.Slots
	h.mu.Lock()
	wanted := h.role.fleeting() || h.yielding || l.Wanted() || l.Config().ReclaimIdle > 0
	wanted = wanted && h.pinsLocked() == shortStream && l.Now()-h.idleSince >= leftAlone
	h.mu.Unlock()
	if wanted && h.turn.Try() {
		go func() {
			defer h.Leave()
			defer func() {
				if recover() != nil { // in a SQL function of the user's, with no caller to pass it to
					h.cutStream(errPanicked, true)
				}
			}()
			h.finishShort(context.Background())
		}()
	}
}
