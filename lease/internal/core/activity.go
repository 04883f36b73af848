package core

import (
	"cmp"
	"context"
	"time"

	dberrors "github.com/dblease/dblease/errors"
	"github.com/dblease/dblease/internal/lender"
)

// noLease is the name of a holder that has no lease.
const noLease = "(no lease)"

// Totals is what a holder has done so far.
type Totals struct {
	Statements, Checkouts int
	Wait, InDatabase      time.Duration
}

func (t *Totals) add(other Totals) {
	t.Statements += other.Statements
	t.Checkouts += other.Checkouts
	t.Wait += other.Wait
	t.InDatabase += other.InDatabase
}

// activity is what others may know of a holder's connection. Its times are readings of the lender's clock. Only
// whoever has the turn changes it, and so may read it without the mutex.
type activity struct {
	doing            doing
	since, idleSince time.Duration
	worked           time.Duration // how long the connection has run calls since the checkout
	pinnedIdle       time.Duration // how long it has rested while it was pinned
	op               Op            // of the last call
	lastSQL          string
	suspect          string // the function that first put the connection in doubt, if it is, and if one did
	totals           Totals
}

type doing uint8

const (
	absent doing = iota // there is no connection
	resting
	running
)

// noteCheckout follows a request for a connection that was made at since.
func (h *Holder) noteCheckout(ctx context.Context, since time.Duration, err error) {
	now := h.now()
	h.mu.Lock()
	h.totals.Wait += now - since
	if err == nil {
		h.doing = resting
		h.since = now
		h.idleSince = now
		h.worked = 0
		h.pinnedIdle = 0
		h.totals.Checkouts++
	}
	h.mu.Unlock()
	h.source.env.Listener.CheckedOut(ctx, h, now-since, err)
}

// Use says how a checkout was spent. Each time is a part of the one before.
type Use struct{ Held, Idle, Pinned time.Duration }

// wakeLocked ends a rest.
func (h *Holder) wakeLocked(now time.Duration, next doing) {
	if h.doing == resting && (h.pins&^(shortStream|answers) != 0 || h.acquires > 0) {
		h.pinnedIdle += now - h.idleSince
	}
	h.doing = next
}

func (h *Holder) noteRelease() Use {
	now := h.now()
	h.mu.Lock()
	defer h.mu.Unlock()
	h.wakeLocked(now, absent)
	if h.ended {
		h.lastSQL = "" // it may be long, and pgx keeps a statement's context, and so its lease, until the next one
	}
	return Use{now - h.since, now - h.since - h.worked, h.pinnedIdle}
}

// startWork notes that the connection begins to work for c. It moves c.Start past any wait for the turn or the pool.
func (h *Holder) startWork(c *Call) {
	h.mu.Lock()
	defer h.mu.Unlock()
	h.op = c.Op
	h.lastSQL = cmp.Or(c.SQL, h.lastSQL)
	c.Start = max(c.Start, h.idleSince)
	h.wakeLocked(c.Start, running)
	h.startCallLocked(c.Start)
	if c.Tx == nil {
		h.yielding = c.Yield
	}
}

// stopWork adds the call, and the time since startWork, to the totals.
func (h *Holder) stopWork(c *Call) {
	now := h.now()
	h.mu.Lock()
	defer h.mu.Unlock()
	h.restLocked(c, now)
	h.inCall = false
	if h.ticket.LockWait.Load() != 0 {
		c.LockWait += time.Duration(h.ticket.LockWait.Swap(0))
	}
	if c.Sent && c.Op.IsStatement() {
		h.totals.Statements++
	}
}

// rest is stopWork for a call that will go on.
func (h *Holder) rest(c *Call) {
	now := h.now()
	h.mu.Lock()
	defer h.mu.Unlock()
	h.restLocked(c, now)
}

func (h *Holder) restLocked(c *Call, now time.Duration) {
	if h.doing == running {
		took := now - c.Start
		h.doing = resting
		h.idleSince = now
		h.worked += took
		h.totals.InDatabase += took
		c.Took += took
	}
}

// markDoubt puts the connection in doubt. suspect is the function that has caused that, if one has.
func (h *Holder) markDoubt(suspect string) {
	if !h.marks.Has(inDoubt) || h.suspect == "" {
		h.mu.Lock()
		h.suspect = suspect
		h.mu.Unlock()
	}
	h.marks |= inDoubt
}

// connected reports whether the holder has a connection.
func (h *Holder) connected() bool {
	h.mu.Lock()
	defer h.mu.Unlock()
	return h.doing != absent
}

// Totals returns what the holder has done so far.
func (h *Holder) Totals() Totals {
	h.mu.Lock()
	defer h.mu.Unlock()
	return h.totals
}

// Name returns the name of the holder's lease.
func (h *Holder) Name() string {
	if h.lease == nil {
		return noLease
	}
	return h.lease.Name()
}

// Describe implements [lender.Borrower].
func (h *Holder) Describe() dberrors.Holder {
	now := h.now()
	h.mu.Lock()
	a, pins, wait := h.activity, h.pinsLocked(), h.ticket.Waits()
	h.mu.Unlock()
	if wait == lender.ForOwnSync {
		pins &^= transaction
	}
	d := dberrors.Holder{Name: h.Name(), InTx: pins.Has(transaction), LastSQL: h.source.info.Mask(a.lastSQL), Pinned: pins.explain(a.suspect)}
	d.Blocked = wait == lender.ForWriteLock
	if a.doing == running && !d.Blocked {
		d.WaitsFor = describeWait(wait, a.op)
	}
	if a.doing != absent {
		d.Held = max(now-a.since, 0)
	}
	if a.doing == resting {
		d.Idle = max(now-a.idleSince, 0)
	}
	return d
}

// describeWait says what a connection that is at work waits for, unless it is running a statement.
func describeWait(wait lender.Wait, op Op) string {
	switch {
	case wait == lender.ForOwnSync:
		return "the disk to sync its commit"
	case wait == lender.ForOthersSync:
		return "the disk to sync a commit that it has read"
	case op == Begin:
		return "its transaction to begin"
	case op == Commit:
		return "its transaction to commit"
	case op == Rollback:
		return "its transaction to roll back"
	}
	return ""
}
