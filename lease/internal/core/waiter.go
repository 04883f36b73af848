package core

import (
	"sync/atomic"
	"time"

	"github.com/dblease/dblease/pool"
)

// A read that has to wait for its holder's turn may be spared some of that wait in two ways. The call that has the turn may send it
// along (together.go). And if that call is slow, the read moves to a free connection, which this file sees to.

// mostWaiters is how many of the first waiters are considered for either.
const mostWaiters = 128

// noDetours are the pins under which a statement could mean something else on another connection.
const noDetours = hasState | inDoubt | transaction

// waiter is what others may know of a call that waits for the turn.
type waiter struct {
	pool.Waiter // it has withdrawn from the start, unless the call may travel with others

	// These never change.
	sql, key string
	since    time.Duration

	moves   atomic.Bool // it may take a detour
	checked atomic.Bool // its text has been seen to be that of a read

	sending *Sending // belongs to whoever has the turn
}

// waiting is what a holder knows of its waiters. The holder's mu guards it.
type waiting struct {
	callSince    time.Duration // when the present call began
	movers       int32         // how many waiters might take a detour
	inCall       bool
	watching     bool // a timer is set to look at them
	mayHaveState bool // as of the end of the last turn, though nothing pins the connection for it
}

// await takes the turn for a call. It fails with turn.ErrDismissed if the call should try a detour.
func (h *Holder) await(c *Call) error {
	c.forgetWait()
	if h.turn.Try() {
		return nil
	}
	w := &waiter{sql: c.SQL, key: c.Key, since: h.now()}
	if c.mayTravel() {
		c.Form = pool.Query
		w.Offer(&c.Request)
	}
	if !h.role.fleeting() && c.mayDetour() {
		w.moves.Store(true)
		h.countMover(1)
		defer h.countMover(-1)
	}
	err := h.takeAs(c.Ctx, w)
	w.Withdraw()
	if err != nil {
		h.turn.Poke(h.settle) // it may have been sent
		return err
	}
	c.Waiter = &w.Waiter
	c.sent = w.sending
	return nil
}

// forgetWait is for a call that will not collect any answer that was asked for while it waited.
func (c *Call) forgetWait() {
	c.Waiter = nil
	c.sent = nil
}

func (h *Holder) countMover(delta int32) {
	h.mu.Lock()
	defer h.mu.Unlock()
	h.movers += delta
	h.watchLocked()
}

func (h *Holder) startCallLocked(now time.Duration) {
	h.inCall = true
	h.callSince = now
	h.watchLocked()
}

// watchLocked sees to it that the waiters are looked at for as long as they are behind a running call. One timer serves them all, and
// a lease that waits for the pool has none.
func (h *Holder) watchLocked() {
	if h.movers == 0 || !h.inCall || h.watching {
		return
	}
	h.watching = true
	time.AfterFunc(h.source.pool.SlowAfter()/4, func() {
		h.moveWaiters()
		h.mu.Lock()
		defer h.mu.Unlock()
		h.watching = false
		h.watchLocked()
	})
}

// moveWaiters sends the reads that have waited long behind one slow call to the pool's free connections.
func (h *Holder) moveWaiters() {
	longAgo := h.now() - h.source.pool.SlowAfter()
	h.mu.Lock()
	slow := h.movers > 0 && h.inCall && h.callSince <= longAgo
	h.mu.Unlock()
	if !slow {
		return
	}
	free := h.roomToMove()
	if free == 0 {
		return
	}
	for _, w := range h.turn.Notes(mostWaiters) {
		if free > 0 && w.since <= longAgo && w.mayMove(h.source.info.MayBeRead) && h.turn.Dismiss(w) {
			free--
		}
	}
}

// roomToMove returns how many of the holder's waiters could move to another connection now.
func (h *Holder) roomToMove() int {
	h.mu.Lock()
	bound := h.pins.Has(noDetours) || h.mayHaveState
	h.mu.Unlock()
	if bound || h.role.fleeting() {
		return 0
	}
	return h.source.Slots.Free()
}

// mayPassStream reports whether a call had better move than wait for the rest of a slow stream. The caller has the turn.
func (h *Holder) mayPassStream(c *Call) bool {
	if h.stream == nil || !h.stream.slow() || h.role.fleeting() || !c.mayDetour() {
		return false
	}
	return h.roomToMove() > 0 && h.source.info.MayBeRead(c.SQL)
}

// mayMove keeps a plain write in its place in the queue, and from a checkout that would only show it to be one.
func (w *waiter) mayMove(mayBeRead func(string) bool) bool {
	if w.moves.Load() && !w.checked.Load() {
		w.moves.Store(mayBeRead(w.sql))
		w.checked.Store(true)
	}
	return w.moves.Load()
}
