package lender

import (
	"cmp"
	"time"
)

// longestGap is the most time between two sweeps. It bounds how late a timeout comes, and how long an urgent waiter
// goes unnoticed by a borrower that went idle just as the waiter arrived.
const longestGap = 5 * time.Millisecond

func (l *Lender) sweepGap() time.Duration {
	return min(longestGap, cmp.Or(l.cfg.ReclaimIdle/4, longestGap))
}

// sweep refuses the waiters whose time is up, and takes idle slots back for the others.
func (l *Lender) sweep() {
	l.mu.Lock()
	l.expireLocked()
	waiting := l.totals.Waiting
	l.armed = waiting > 0
	if l.armed {
		l.timer.Reset(l.sweepGap()) // first, since giving a connection back may take a round trip
	}
	l.mu.Unlock()

	for waiting > 0 && l.reclaimOne() {
		waiting--
		if l.waiting.Load() == 0 {
			return
		}
	}
	if waiting == 0 {
		return
	}
	for slot := range l.slots {
		if t := l.TicketOf(slot); t != nil {
			t.Borrower.Loosen()
		}
	}
}

// reclaimOne takes back an idle slot if some waiter has a right to it, and reports whether it did.
func (l *Lender) reclaimOne() bool {
	if l.Wanted() {
		return l.reclaimIdlest(0)
	}
	return l.cfg.ReclaimIdle > 0 && l.reclaimIdlest(l.cfg.ReclaimIdle)
}

// reclaimIdlest takes back the slot that has been idle longest, if that is at least minIdle.
func (l *Lender) reclaimIdlest(minIdle time.Duration) bool {
	// A hook of the user's may panic as the connection is reset. Its slot is free even so, and it was not this caller's.
	defer func() { _ = recover() }()
	var idlest Borrower
	var idlestSince time.Duration
	for slot := range l.slots {
		t := l.TicketOf(slot)
		if t == nil {
			continue
		}
		since, free := t.Borrower.Idle()
		if free && (idlest == nil || since < idlestSince) {
			idlest, idlestSince = t.Borrower, since
		}
	}
	if idlest == nil || l.Now()-idlestSince < minIdle {
		return false
	}
	return idlest.Reclaim(idlestSince)
}
