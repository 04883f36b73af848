package core

import (
	"context"
	"time"

	"github.com/dblease/dblease/internal/lender"
	"github.com/dblease/dblease/internal/writelock"
)

// Where writers queue for one lock, those that wait would soon hold every connection, and keep readers from them. So a writer
// that can do without its connection joins that queue here, before it goes to the backend.

const (
	keepWhileQueued = time.Millisecond      // a shorter wait is not worth another checkout
	slotPatience    = 20 * time.Millisecond // for which the writer that has the lock keeps the others waiting
)

// mayQueue reports whether writers queue, and the call could wait there without its connection.
func (h *Holder) mayQueue(c *Call) bool {
	hasWritten := h.history == written || len(c.Changed) > 0 // the tenant's setup may have, and would do so again
	if h.source.writeLock == nil || hasWritten || h.findPins() != 0 {
		return false
	}
	h.mu.Lock()
	defer h.mu.Unlock()
	onlyOwnPin := h.sqlConns == 0 || h.sqlConns == 1 && c.Pinning
	return h.acquires == 0 && onlyOwnPin
}

// joinWriters gives the call a place, which the caller must leave.
func (h *Holder) joinWriters(c *Call) *writelock.Place {
	c.Place = h.source.writeLock.Join(&h.ticket)
	return c.Place
}

// awaitWriters waits for the call's place to get the lock, and gives the connection up if that takes a while. On success the
// holder has a connection that serves the call's tenant, and moved says whether that is a new checkout.
func (h *Holder) awaitWriters(c *Call) (moved bool, err error) {
	if c.Place.Ready() {
		return false, nil
	}
	released := make(chan struct{})
	timer := time.AfterFunc(keepWhileQueued, func() { // it acts under the turn of this call, which touches nothing meanwhile
		defer close(released)
		h.rest(c)
		h.release(false)
	})
	err = c.Place.Wait(c.Ctx)
	moved = !timer.Stop()
	if moved {
		<-released
	}
	if err != nil {
		c.Sent = true // as it would have been with its connection
		return moved, err
	}
	if moved {
		err = h.reconnectWriter(c)
	}
	return moved, err
}

// reconnectWriter takes a connection for a writer that has the lock. Every slot may be held by a pinned writer that waits for
// this one. Then that one goes first, and this one queues again when it runs.
func (h *Holder) reconnectWriter(c *Call) error {
	bounded, cancel := context.WithTimeout(c.Ctx, slotPatience)
	defer cancel()
	since := h.now()
	h.ticket.Await(lender.ForSlotToWrite)
	err := h.source.Slots.Take(bounded, &h.ticket, lender.Ask{Since: since, Rank: lender.First})
	if err != nil {
		c.Place.Pass()
		err = h.checkOut(c.Ctx, lender.Ask{Since: since})
	} else {
		err = h.attach(c.Ctx, since)
	}
	h.ticket.Await(lender.ForNothing)
	if err != nil {
		return err
	}
	h.startWork(c)
	return h.useTenant(c)
}
