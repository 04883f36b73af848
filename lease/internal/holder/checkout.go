package holder

import (
	"cmp"
	"context"
	"database/sql"
	"errors"
	"fmt"
	"time"

	dberrors "github.com/dblease/dblease/errors"
	"github.com/dblease/dblease/lease/internal/lender"
	"github.com/dblease/dblease/lease/internal/scoping"
	"github.com/dblease/dblease/pool"
)

var errConnectionLost = fmt.Errorf("%w: its connection was lost, and with it a transaction or connection state",
	dberrors.ErrLeaseEnded)

// checkout is a connection and what has happened on it. It starts afresh with each connection.
type checkout struct {
	scoping.Session
	status    pool.Status // as of the last call on the connection
	marks     Pins        // State and Doubt, which last until a reset
	history   history
	cancelled bool        // a call has failed because its context ended
	watch     *time.Timer // for LongHold
}

type history uint8

const (
	unused history = iota
	used
	written
)

// Connect takes a connection now, unless the holder has one.
func (h *Holder) Connect(ctx context.Context) error {
	if err := ctx.Err(); err != nil {
		return err
	}
	if err := h.take(ctx); err == ErrEnded {
		return sql.ErrTxDone // only a transaction's holder can have ended under a reference to its lease
	} else if err != nil {
		return err
	}
	defer h.Leave()
	if h.Conn != nil {
		return nil
	}
	return h.checkOut(ctx, lender.Ask{Since: h.now()})
}

// Connected reports whether the holder has a live connection. The caller has the turn.
func (h *Holder) Connected() bool { return h.Conn != nil && !h.status.Broken }

// TryConnect takes a connection if one is free and nobody waits for it, and reports whether it did. The caller has the turn.
func (h *Holder) TryConnect(ctx context.Context) bool {
	ask := lender.Ask{Since: h.now(), Rank: lender.Never}
	conn, _ := h.env.Lender.Checkout(ctx, &h.ticket, ask) // after a failure, the caller waits for a connection that works
	if conn != nil {
		h.attach(ctx, conn, ask.Since, nil)
	}
	return conn != nil
}

// Await does the wait for a connection that Run would do, and returns a reading of the clock from after it. The caller
// has the turn.
func (h *Holder) Await(c *Call) (now time.Duration, err error) {
	if h.Conn == nil {
		err = h.connect(c, c.Start)
	}
	return max(c.Start, h.idleSince), err
}

// connect makes sure that the holder has a live connection. A dead one is replaced, in what is left of the pool's
// Timeout since began.
func (h *Holder) connect(c *Call, began time.Duration) error {
	const leastWait = 500 * time.Millisecond
	ctx, rank := c.Ctx, lender.ByWork
	if c.Yield {
		rank = lender.ByStatement
	}
	switch {
	case h.Conn == nil:
		return h.checkOut(ctx, lender.Ask{Since: max(began, h.idleSince), Rank: rank}) // the wait for the turn is not the pool's
	case !h.status.Broken:
		return nil
	case h.reliesOnConn(h.findPins() | h.Pins()&Acquire):
		return errConnectionLost
	}
	h.release(false)
	now := h.now()
	bounded, cancel := context.WithTimeout(ctx, max(began+h.env.Lender.Config().Timeout-now, leastWait))
	defer cancel()
	err := h.checkOut(bounded, lender.Ask{Since: now, Rank: rank})
	if errors.Is(err, context.DeadlineExceeded) && ctx.Err() == nil {
		return fmt.Errorf("%w: a connection was lost, and no other came in time", dberrors.ErrUnavailable)
	}
	return err
}

func (h *Holder) checkOut(ctx context.Context, ask lender.Ask) error {
	conn, err := h.env.Lender.Checkout(ctx, &h.ticket, ask)
	h.attach(ctx, conn, ask.Since, err)
	return err
}

// attach takes the outcome of a request for a connection.
func (h *Holder) attach(ctx context.Context, conn pool.Conn, since time.Duration, err error) {
	now := h.now()
	if err == nil {
		h.Conn, h.status = conn, conn.Status()
		h.slot.Store(int32(h.status.Slot))
		if h.env.LongHold > 0 {
			h.watch = time.AfterFunc(h.env.LongHold, func() { h.env.Listener.HeldLong(h) })
		}
	}
	h.noteCheckout(now-since, now, err == nil)
	h.env.Listener.CheckedOut(ctx, h, now-since, err)
}

// release gives any connection back. early is for [lender.Leaving].
func (h *Holder) release(early bool) {
	conn := h.Conn
	if conn == nil {
		return
	}
	if h.watch != nil {
		h.watch.Stop()
	}
	use := h.noteRelease()
	how := lender.Leaving{Slot: h.status.Slot, Dirty: h.marks != 0 || !h.Serves(""), Early: early, Held: use.Held}
	how.HungUp = h.ticket.WaitedLong() && (h.cancelled || h.owner != nil && h.owner.Cancelled())
	h.checkout = checkout{}
	defer h.env.Lender.Return(&h.ticket, conn, how)
	h.env.Listener.Released(h, use)
}

// switchTenant brings the connection to the call's key and settings. A transaction keeps those that it began with.
func (h *Holder) switchTenant(c *Call) error {
	switch {
	case c.Tx != nil:
		return nil
	case h.status.InTx && c.Settings != "" && c.Settings != h.Settings():
		return scoping.ErrSettingsInTx
	case h.status.InTx:
		return h.switchKey(c)
	case !h.Serves(c.Key): // a setup runs with no settings
		if err := cmp.Or(h.Use(""), h.switchKey(c)); err != nil {
			return err
		}
	}
	return h.Use(c.Settings)
}

func (h *Holder) switchKey(c *Call) error {
	switch {
	case h.Serves(c.Key), c.Key == "" && h.status.InTx:
		return nil
	case h.status.InTx:
		return scoping.ErrKeyInTx
	}
	dirty := h.marks != 0 || !h.Serves("")
	err := h.env.Scoping.Switch(c.Ctx, &h.Session, c.Key, h.marks.Has(State), h.marks != 0)
	if err == nil && dirty {
		h.marks, h.history, c.Rescoped = 0, unused, true
	}
	return err
}

func (h *Holder) now() time.Duration { return h.env.Lender.Now() }
