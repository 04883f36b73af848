package lender

import (
	"cmp"
	"context"
	"math"
	"slices"
	"time"

	dberrors "github.com/dblease/dblease/errors"
	"github.com/dblease/dblease/pool"
)

// queue holds the waiters, in the order in which they will be served.
type queue struct {
	head, tail *waiter
	timer      *time.Timer // runs sweep for as long as anyone waits
	armed      bool
	closed     bool
	totals     pool.Stats
	grouped    []*waiter // those that belong to a job runner
	shedder    shedder
}

// waiter is a caller in the queue. It belongs to the lender until it has been answered.
type waiter struct {
	prev, next  *waiter
	ticket      *Ticket       // nil once it has left the queue
	since, rank time.Duration // when it began to wait, and the time by which it is placed
	answer      chan error    // nil grants a slot
}

// wait returns nil once the caller has been granted a slot.
func (l *Lender) wait(ctx context.Context, t *Ticket, ask Ask) error {
	w := l.waiters.Get().(*waiter)
	defer l.waiters.Put(w)
	w.ticket, w.since, w.rank = t, ask.Since, l.rank(t, ask)
	if l.enqueue(w) && t.Urgent {
		l.reclaimIdlest(0)
	}
	if l.cfg.Timeout <= 0 {
		l.withdraw(w, func() error { return l.refuseLocked(false) })
	}
	select {
	case err := <-w.answer:
		if err == nil && !t.begun {
			t.waited = l.Now() - ask.Since
		}
		return err
	case <-ctx.Done():
	}
	l.withdraw(w, ctx.Err)
	err := <-w.answer
	if err == nil {
		l.freeSlot(t, false) // granted just as the caller gave up
	}
	return cmp.Or(err, ctx.Err())
}

// enqueue reports whether w has to wait.
func (l *Lender) enqueue(w *waiter) bool {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.closed {
		w.ticket = nil
		w.answer <- dberrors.ErrClosed
		return false
	}
	l.insertLocked(w)
	if next := l.grantLocked(); next != nil {
		next.answer <- nil
	}
	if w.ticket == nil {
		return false
	}
	l.totals.Waits++
	if !l.armed {
		l.armed, l.timer = true, time.AfterFunc(l.sweepGap(), l.sweep)
	}
	return true
}

// rank places a request in the queue: the earlier the time, the sooner it is served.
func (l *Lender) rank(t *Ticket, ask Ask) time.Duration {
	switch ask.Rank {
	case ByStatement:
		return ask.Since
	case First:
		return math.MinInt64
	}
	return max(t.first, ask.Since-max(l.cfg.Timeout, 0))
}

// nextLocked decides who gets the next connection.
func (l *Lender) nextLocked() *waiter {
	for _, w := range l.grouped {
		if int(w.ticket.group.held.Load()) < l.cfg.Size/4 {
			return w
		}
	}
	return l.head
}

func (l *Lender) insertLocked(w *waiter) {
	if w.rank < w.since { // its place is most likely near the head
		for w.prev, w.next = nil, l.head; w.next != nil && w.next.rank <= w.rank; {
			w.prev, w.next = w.next, w.next.next
		}
	} else {
		for w.prev, w.next = l.tail, nil; w.prev != nil && w.prev.rank > w.rank; {
			w.prev, w.next = w.prev.prev, w.prev
		}
	}
	if w.ticket.group != nil {
		l.grouped = append(l.grouped, w)
	}
	*l.link(w.prev, &l.head, true), *l.link(w.next, &l.tail, false) = w, w
	l.countLocked(w, 1)
}

// link returns the pointer that leads on from a neighbour, or the end of the queue if there is no neighbour.
func (l *Lender) link(neighbour *waiter, end **waiter, forward bool) **waiter {
	switch {
	case neighbour == nil:
		return end
	case forward:
		return &neighbour.next
	}
	return &neighbour.prev
}

func (l *Lender) countLocked(w *waiter, delta int32) {
	l.totals.Waiting += int(delta)
	if l.waiting.Add(delta); w.ticket.Urgent {
		l.urgent.Add(delta)
	}
}

// answerLocked takes w out of the queue and wakes it. The send cannot block, since a waiter is answered once.
func (l *Lender) answerLocked(w *waiter, err error) {
	l.removeLocked(w, err == nil)
	w.answer <- err
}

// removeLocked takes w out of the queue. The caller must answer it.
func (l *Lender) removeLocked(w *waiter, granted bool) {
	*l.link(w.prev, &l.head, true), *l.link(w.next, &l.tail, false) = w.next, w.prev
	l.countLocked(w, -1)
	l.totals.WaitTime += l.Now() - w.since
	if w.ticket.group != nil {
		l.grouped = slices.DeleteFunc(l.grouped, func(other *waiter) bool { return other == w })
	}
	if granted {
		w.ticket.count(1)
	}
	if l.head == nil {
		l.shedder = shedder{}
	}
	w.ticket = nil
}

func (l *Lender) withdraw(w *waiter, reason func() error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if w.ticket != nil {
		l.answerLocked(w, reason())
	}
}

// grantLocked gives a free slot to the next waiter, if there are both. The caller must answer that waiter. One grant is
// enough, since everyone who frees a slot or joins the queue makes one.
func (l *Lender) grantLocked() *waiter {
	if l.head == nil || !l.takeSlot() {
		return nil
	}
	w := l.nextLocked()
	l.removeLocked(w, true)
	return w
}

// grantUrgent gives the caller's slot to the first urgent waiter, and reports whether there was one.
func (l *Lender) grantUrgent() bool {
	l.mu.Lock()
	defer l.mu.Unlock()
	for w := l.head; w != nil && l.Wanted(); w = w.next {
		if w.ticket.Urgent {
			l.answerLocked(w, nil)
			return true
		}
	}
	return false
}

// refuseLocked counts and returns the error for a waiter whose time is up.
func (l *Lender) refuseLocked(shed bool) error {
	if l.totals.Timeouts++; shed {
		l.totals.Shed++
	}
	return &dberrors.ConnectionTimeout{Size: l.cfg.Size, Waiting: l.totals.Waiting - 1, Shed: shed}
}

// expireLocked refuses the waiters whose time is up.
func (l *Lender) expireLocked() {
	now, limit := l.Now(), min(cmp.Or(l.shedder.limit, l.cfg.Timeout), l.cfg.Timeout)
	var next *waiter
	for w := l.head; w != nil && w.rank <= now-limit; w = next { // a rank is never later than its wait began
		switch next = w.next; {
		case now-w.since >= l.cfg.Timeout:
			l.answerLocked(w, l.refuseLocked(false))
		case now-w.since >= limit && !w.ticket.begun && w.ticket.group == nil:
			l.answerLocked(w, l.refuseLocked(true))
		}
	}
}

// Waiter is a holder that waits for a connection.
type Waiter struct {
	Holder Holder
	Waited time.Duration
}

// Waiters lists the queue.
func (l *Lender) Waiters() (waiters []Waiter) {
	l.mu.Lock()
	defer l.mu.Unlock()
	for w, now := l.head, l.Now(); w != nil; w = w.next {
		waiters = append(waiters, Waiter{w.ticket.Holder, now - w.since})
	}
	return waiters
}

// Close fails all waiters and later callers. It is safe to repeat.
func (l *Lender) Close() {
	l.mu.Lock()
	defer l.mu.Unlock()
	if !l.closed {
		l.closed = true
		l.waiting.Add(1)
	}
	for l.head != nil {
		l.answerLocked(l.head, dberrors.ErrClosed)
	}
	if l.timer != nil {
		l.timer.Stop()
	}
}
