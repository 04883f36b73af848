package holder

import (
	"cmp"
	"time"

	dberrors "github.com/dblease/dblease/errors"
)

// NoLease is the name of a holder that has no lease.
const NoLease = "(no lease)"

// Totals is what a holder has done so far.
type Totals struct {
	Statements, Checkouts int
	Wait, InDatabase      time.Duration
}

// Add adds another holder's totals.
func (t *Totals) Add(other Totals) {
	t.Statements, t.Checkouts = t.Statements+other.Statements, t.Checkouts+other.Checkouts
	t.Wait, t.InDatabase = t.Wait+other.Wait, t.InDatabase+other.InDatabase
}

// activity is what others may know of a holder's connection. Its times are readings of the lender's clock.
type activity struct {
	doing            doing
	since, idleSince time.Duration
	worked           time.Duration // since the checkout
	lastSQL          string
	totals           Totals
}

type doing uint8

const (
	absent doing = iota // there is no connection
	resting
	running
)

func (h *Holder) noteCheckout(wait, now time.Duration, got bool) {
	h.mu.Lock()
	defer h.mu.Unlock()
	if h.totals.Wait += wait; got {
		h.doing, h.since, h.idleSince, h.worked = resting, now, now, 0
		h.totals.Checkouts++
	}
}

func (h *Holder) noteRelease() (held, idle time.Duration) {
	now := h.now()
	h.mu.Lock()
	defer h.mu.Unlock()
	h.doing = absent
	return now - h.since, now - h.since - h.worked
}

// startWork notes that the connection begins to work for c. It moves c.Start past any wait for the turn or the pool.
func (h *Holder) startWork(c *Call) {
	h.mu.Lock()
	defer h.mu.Unlock()
	h.doing, h.lastSQL, c.Start = running, cmp.Or(c.Query, h.lastSQL), max(c.Start, h.idleSince)
	if c.Tx == nil {
		h.yielding = c.Yield
	}
}

// stopWork adds the time since startWork to the call and to the totals.
func (h *Holder) stopWork(c *Call) {
	now := h.now()
	h.mu.Lock()
	defer h.mu.Unlock()
	if h.doing == running {
		h.doing, h.idleSince, h.worked = resting, now, h.worked+now-c.Start
		h.totals.InDatabase, c.Took = h.totals.InDatabase+now-c.Start, c.Took+now-c.Start
	}
	if c.Sent && c.Op.IsStatement() {
		h.totals.Statements++
	}
}

// Totals returns what the holder has done so far.
func (h *Holder) Totals() Totals {
	h.mu.Lock()
	defer h.mu.Unlock()
	return h.totals
}

// Name returns the name of the holder's lease.
func (h *Holder) Name() string {
	if h.owner == nil {
		return NoLease
	}
	return h.owner.Name()
}

// Describe implements [lender.Holder].
func (h *Holder) Describe() dberrors.Holder {
	now := h.now()
	h.mu.Lock()
	a, pins := h.activity, h.pinsLocked()
	h.mu.Unlock()
	d := dberrors.Holder{Name: h.Name(), InTx: pins.Has(Transaction), LastSQL: h.env.Mask(a.lastSQL)}
	if a.doing != absent {
		d.Held = max(now-a.since, 0)
	}
	if a.doing == resting {
		d.Idle = max(now-a.idleSince, 0)
	}
	return d
}
