package core

import (
	"context"

	"github.com/dblease/dblease/pool"
)

// A query that gets the turn offers the backend the queries that wait behind it. Those that the backend sends along move to the head of
// the queue. Each then takes its turn as any call does, and finds that its answer has already been asked for. So a read's rows, error,
// totals and cache entry are always the work of its own goroutine.

// Sending says how things stood when a call was sent ahead of its turn. Its answer is no older than that.
type Sending struct {
	Stamp Stamp
	AsOf  *pool.Progress // on a replica
}

// SentAhead returns nil unless another call has sent this one while it waited for the turn.
func (c *Call) SentAhead() *Sending { return c.sent }

func (c *Call) mayTravel() bool { return c.Op.IsQuery() && c.Tx == nil && !c.alone }

// runWithOthers has the backend run a call, along with any waiters that may travel with it.
func (h *Holder) runWithOthers(c *Call, s pool.Statement) (pool.Rows, pool.Outcome) {
	var waiters []*waiter
	if c.mayTravel() && h.next == nil && !h.inTx && h.lease != nil {
		waiters = h.turn.Notes(mostWaiters)
	}
	if len(waiters) == 0 {
		return h.conn.Run(c.Ctx, s, &c.Request)
	}
	c.Others = make([]*pool.Waiter, 0, len(waiters))
	for _, w := range waiters {
		w.Sent = false
		if w.key == c.Key && !w.Withdrawn() {
			c.Others = append(c.Others, &w.Waiter)
		}
	}
	c.Spread = h.roomToMove() > 0
	sending := &Sending{Stamp: h.lease.Stamp(h.now()), AsOf: c.AsOf}
	rows, out := h.conn.Run(c.Ctx, s, &c.Request)
	c.Others = nil
	for _, w := range waiters {
		if w.Sent {
			w.sending = sending
		}
	}
	h.turn.Favour(mostWaiters, func(w *waiter) bool { return w.Sent })
	return rows, out
}

// sendAgain follows a read whose answer has been lost to one that it travelled with.
func (h *Holder) sendAgain(c *Call, out pool.Outcome) error {
	_ = h.absorb(c, out) // the next try will have an error of its own
	h.unsent = false     // that try must wait for a turn like any other
	c.alone = true
	return ErrAgain
}

// hasUnwantedAnswer reports whether the connection is held up by a read whose caller has gone. The caller has the turn.
func (h *Holder) hasUnwantedAnswer() bool {
	switch s := h.stream; {
	case h.next == nil:
		return false
	case s == nil:
		return h.next.Withdrawn() || h.turn.Closed()
	default: // behind a slow stream, or a huge one, that read has not begun
		return h.next.Withdrawn() && !h.turn.Closed() && !s.slow() && !s.full()
	}
}

// skipAnswer stops that read, and ends the turn that it was given for this. It has a goroutine of its own, so that no caller who has
// given up waits for it.
func (h *Holder) skipAnswer() {
	var c Call
	defer h.Leave()
	defer func() {
		if recover() != nil { // in a notice handler of the user's, with no caller to pass it to
			h.cutStream(errPanicked, true)
			h.afterPanic(&c)
		}
	}()
	if h.stream != nil { // its rows are in the way
		h.stream.buffer(context.Background())
		return
	}
	c.Start = h.now()
	c.Yield = h.isYielding()
	h.startWork(&c)
	defer h.stopWork(&c)
	_ = h.absorb(&c, h.conn.Skip()) // a failure shows as a broken connection
}
