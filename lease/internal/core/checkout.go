package core

import (
	"context"
	"database/sql"
	"errors"
	"fmt"
	"time"

	dberrors "github.com/dblease/dblease/errors"
	"github.com/dblease/dblease/internal/lender"
	"github.com/dblease/dblease/pool"
)

var (
	errConnectionLost = fmt.Errorf("%w: its connection was lost, and with it a transaction or connection state",
		dberrors.ErrLeaseEnded)
	errNoneFree = errors.New("core: no connection is free") // it never reaches a user
)

// checkout is a connection and what has happened on it. It starts afresh with each connection.
type checkout struct {
	conn    pool.Conn
	tenant  tenant
	marks   Pins // hasState and inDoubt, which last until a reset
	history history

	// From the last [pool.Outcome].
	inTx, broken, unsent, unclean bool
	next                          *pool.Waiter

	watch *time.Timer // for LongHold
}

// history says how far a connection has been used since its checkout or its last reset.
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
	err := h.take(ctx)
	if err == errEnded {
		return sql.ErrTxDone // only a transaction's holder can have ended under a reference to its lease
	}
	if err != nil {
		return err
	}
	defer h.Leave()
	if h.conn != nil {
		return nil
	}
	return h.checkOut(ctx, lender.Ask{Since: h.now()})
}

// tryConnect takes a connection if one is free and nobody waits for it. After a failure the caller must use another holder. The caller
// has the turn.
func (h *Holder) tryConnect(ctx context.Context) error {
	since := h.now()
	if !h.source.Slots.TryTake(ctx, &h.ticket, since) {
		return errNoneFree
	}
	if err := h.open(ctx, since); err != nil {
		return err
	}
	h.noteCheckout(ctx, since, nil)
	return nil
}

// Await does the wait for a connection that Run would do, and returns a reading of the clock from after it. The caller
// has the turn.
func (h *Holder) Await(c *Call) (now time.Duration, err error) {
	if h.conn == nil {
		err = h.connect(c, c.Start)
	}
	if err != nil {
		h.noteFailure(c.Ctx)
	}
	return max(c.Start, h.idleSince), err
}

// connect makes sure that the holder has a live connection. A dead one is replaced, in what is left of the pool's
// Timeout since began.
func (h *Holder) connect(c *Call, began time.Duration) error {
	const leastWait = 500 * time.Millisecond
	rank := lender.ByWork
	if c.Yield {
		rank = lender.ByRequest
	}
	switch {
	case h.conn == nil && h.shed != nil && began < h.shed.at: // it was waiting for the turn of a call that has been shed
		return h.shed.err
	case h.conn == nil:
		return h.checkOut(c.Ctx, lender.Ask{Since: max(began, h.idleSince), Rank: rank}) // the wait for the turn is not the pool's
	case !h.broken:
		return nil
	case h.reliesOnConn(h.findPins() | h.Pins()&Acquire):
		return errConnectionLost
	}
	h.release(false)
	now := h.now()
	bounded, cancel := context.WithTimeout(c.Ctx, max(began+h.source.info.Config.Timeout-now, leastWait))
	defer cancel()
	err := h.checkOut(bounded, lender.Ask{Since: now, Rank: rank})
	if errors.Is(err, context.DeadlineExceeded) && c.Ctx.Err() == nil {
		return fmt.Errorf("%w: a connection was lost, and no other came in time", dberrors.ErrUnavailable)
	}
	return err
}

// checkOut waits for a slot, and takes its connection.
func (h *Holder) checkOut(ctx context.Context, ask lender.Ask) error {
	if h.firstCtx == nil {
		h.firstCtx = ctx
	}
	if err := h.source.Slots.Take(ctx, &h.ticket, ask); err != nil {
		h.noteShed(err)
		h.noteCheckout(ctx, ask.Since, err)
		return err
	}
	return h.attach(ctx, ask.Since)
}

// attach ends a checkout that began at since, and has got a slot.
func (h *Holder) attach(ctx context.Context, since time.Duration) error {
	err := h.open(ctx, since)
	h.noteCheckout(ctx, since, err)
	return err
}

// open takes the connection of the holder's slot, or else gives the slot back.
func (h *Holder) open(ctx context.Context, since time.Duration) error {
	slots := h.source.Slots
	defer func() { // also when a hook panics
		if h.conn == nil {
			slots.Return(&h.ticket, lender.Leaving{})
		}
	}()
	conn, err := h.source.pool.Connect(ctx, h.ticket.Slot(), since)
	if err != nil {
		return slots.Explain(err, since)
	}
	h.conn = conn
	h.slot.Store(int32(h.ticket.Slot()))
	if env := h.source.env; env.LongHold > 0 {
		h.watch = time.AfterFunc(env.LongHold, func() { env.Listener.HeldLong(h) })
	}
	return nil
}

// release gives any connection back. early is for [lender.Leaving].
func (h *Holder) release(early bool) {
	conn := h.conn
	if conn == nil {
		return
	}
	if h.watch != nil {
		h.watch.Stop()
	}
	use := h.noteRelease()
	how := lender.Leaving{Early: early, Held: use.Held}
	dirty := h.dirty()
	h.checkout = checkout{}
	defer h.source.Slots.Return(&h.ticket, how) // also when a hook panics
	defer conn.Release(dirty)
	h.source.env.Listener.Released(h, use)
}

func (h *Holder) now() time.Duration { return h.source.Slots.Now() }
