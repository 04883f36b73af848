package holder

import (
	"context"
	"time"

	"github.com/dblease/dblease/lease/internal/lender"
	"github.com/dblease/dblease/pool"
)

// Where writers queue for one lock, those that wait would soon hold every connection, and keep readers from them.

const (
	keepWhileQueued = time.Millisecond      // a shorter wait is not worth another checkout
	slotPatience    = 20 * time.Millisecond // for which the writer whose turn it is keeps the others waiting
)

// place joins the backend's queue of writers, if the call writes and could wait there without its connection.
func (h *Holder) place(c *Call, writes bool) pool.Place {
	if !writes || h.Wrote || h.history == written || h.findPins() != 0 {
		return nil
	}
	q, ok := h.Conn.(pool.WriteQueue)
	if !ok || !h.onlyOwnPin(c) {
		return nil
	}
	return q.Place(c.Op == Begin)
}

func (h *Holder) onlyOwnPin(c *Call) bool {
	h.mu.Lock()
	defer h.mu.Unlock()
	return h.acquires == 0 && (h.sqlConns == 0 || h.sqlConns == 1 && c.Pinning)
}

// queue waits for the place's turn, and gives the connection up if that takes a while. On success the holder has a
// connection that is ready for the call.
func (h *Holder) queue(c *Call, place pool.Place) error {
	if place.Ready() {
		return nil
	}
	left := make(chan struct{})
	timer := time.AfterFunc(keepWhileQueued, func() { // it acts under the turn of this call, which touches nothing meanwhile
		defer close(left)
		h.rest(c)
		h.release(false)
	})
	blocker, err := place.Wait(c.Ctx)
	kept := timer.Stop()
	if !kept {
		<-left
	}
	if err != nil {
		h.blame(err, blocker)
		c.Sent = true // as it would have been with its connection
	}
	if err != nil || kept {
		return err
	}
	// Every slot may be held by a pinned writer that waits for this one. Then it goes first, and this one queues again.
	bounded, cancel := context.WithTimeout(c.Ctx, slotPatience)
	defer cancel()
	ask := lender.Ask{Since: h.now(), Rank: lender.First}
	if conn, err := h.env.Lender.Checkout(bounded, &h.ticket, ask); err == nil {
		h.attach(c.Ctx, conn, ask.Since, nil)
	} else {
		place.Pass()
		if err := h.checkOut(c.Ctx, lender.Ask{Since: ask.Since}); err != nil {
			return err
		}
	}
	h.Conn.(pool.WriteQueue).Assume(place)
	h.startWork(c)
	if err := h.switchTenant(c); err != nil || c.Op == Begin {
		return err
	}
	return h.classify(c)
}
