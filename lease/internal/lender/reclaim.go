package lender

import (
	"cmp"
	"time"
)

// longestGap is the most time between two sweeps. It bounds how late a timeout comes, and how long an urgent waiter
// goes unnoticed by a holder that went idle just as the waiter arrived.
const longestGap = 5 * time.Millisecond

func (l *Lender) sweepGap() time.Duration {
	return min(longestGap, cmp.Or(l.cfg.ReclaimIdle/4, longestGap))
}

// sweep refuses the waiters whose time is up, and takes idle connections back for the others.
func (l *Lender) sweep() {
	l.mu.Lock()
	l.expireLocked()
	waiting := l.totals.Waiting
	if l.armed = waiting > 0; l.armed {
		l.timer.Reset(l.sweepGap()) // first, since giving a connection back may take a round trip
	}
	l.mu.Unlock()
	for ; waiting > 0 && (l.Wanted() && l.reclaimIdlest(0) || l.cfg.ReclaimIdle > 0 && l.reclaimIdlest(l.cfg.ReclaimIdle)); waiting-- {
		if l.waiting.Load() == 0 {
			return
		}
	}
	for slot := 0; waiting > 0 && slot < len(l.slots); slot++ {
		if h := l.HolderOf(slot); h != nil {
			h.Loosen()
		}
	}
}

// reclaimIdlest takes back the connection that has been idle longest, if that is at least minIdle.
func (l *Lender) reclaimIdlest(minIdle time.Duration) bool {
	// A hook of the user's may panic as the connection is reset. Its slot is free even so, and it was not this caller's.
	defer func() { _ = recover() }()
	var idlest Holder
	var idlestSince time.Duration
	for slot := range l.slots {
		if h := l.HolderOf(slot); h != nil {
			if since, free := h.Idle(); free && (idlest == nil || since < idlestSince) {
				idlest, idlestSince = h, since
			}
		}
	}
	return idlest != nil && l.Now()-idlestSince >= minIdle && idlest.Reclaim(idlestSince)
}
