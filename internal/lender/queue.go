package lender

import (
	"cmp"
	"context"
	"math"
	"slices"
	"time"

	dberrors "github.com/dblease/dblease/errors"
)

// queue holds the waiters, in the order in which they will be served.
type queue struct {
	head, tail *waiter
	grouped    []*waiter   // those that belong to a job runner
	own        []*waiter   // the pool's own, which come before all others and are not in the list
	ownSlots   int         // counts the slots that those have been given
	timer      *time.Timer // runs sweep for as long as anyone waits
	armed      bool
	shedder    shedder

	totals  Stats // the fields that concern waiting
	shut    bool
	retired int // counts the slots that have come back since it was shut
}

// waiter is a caller in the queue. It belongs to the lender until it has been answered, which happens once.
type waiter struct {
	prev, next *waiter
	ticket     *Ticket       // nil once it has left the queue
	since      time.Duration // when it began to wait
	rank       time.Duration // the time by which it is placed
	answer     chan error    // nil means that its ticket has a slot
}

// wait returns nil once the ticket has a slot.
func (l *Lender) wait(ctx context.Context, t *Ticket, ask Ask) error {
	w := l.waiters.Get().(*waiter)
	defer l.waiters.Put(w)
	w.ticket = t
	w.since = ask.Since
	w.rank = l.rank(t, ask)
	queued := l.enqueue(w)
	if queued && t.Urgent {
		l.reclaimIdlest(0)
	}
	if l.cfg.Timeout <= 0 {
		l.withdraw(w, func() error { return l.timeoutLocked(false) })
	}
	select {
	case err := <-w.answer:
		return err
	case <-ctx.Done():
	}
	l.withdraw(w, ctx.Err)
	err := <-w.answer
	if err == nil {
		l.Return(t, Leaving{}) // it was granted just as the caller gave up
	}
	return cmp.Or(err, ctx.Err())
}

// rank places a request in the queue: the earlier the time, the sooner it is served.
func (l *Lender) rank(t *Ticket, ask Ask) time.Duration {
	switch ask.Rank {
	case ByRequest:
		return ask.Since
	case First:
		return math.MinInt64
	}
	return max(t.work().first, ask.Since-max(l.cfg.Timeout, 0))
}

// enqueue reports whether w has to wait.
func (l *Lender) enqueue(w *waiter) bool {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.shut {
		w.ticket = nil
		w.answer <- dberrors.ErrClosed
		return false
	}
	first := l.head == nil // otherwise whoever frees a slot sees that someone waits
	if first {
		l.shedder = newShedder(l.cfg.Size, w.since)
	} else if l.shedder.phase == trial && l.onTrialLocked(w) {
		w.rank = min(w.rank, max(l.head.rank, math.MinInt64+1)-1)
	}
	if !w.ticket.work().begun() {
		l.shedder.sample.arrived++
	}
	l.insertLocked(w)
	if first && l.offerFreeLocked() == w {
		return false
	}
	l.totals.Waits++
	if !l.armed {
		l.armed = true
		l.timer = time.AfterFunc(l.sweepGap(), l.sweep)
	}
	return true
}

// onTrialLocked reports whether w goes on with work that has begun in the trial. That must come first, since the trial is to show what
// becomes of work that does not wait.
func (l *Lender) onTrialLocked(w *waiter) bool {
	work := w.ticket.work()
	return work.begun() && work.started >= l.shedder.since && w.since-work.started < l.cfg.Timeout
}

// mayShed reports whether a waiter asks for work that has not begun, and is not a job runner's.
func (w *waiter) mayShed() bool { return !w.ticket.work().begun() && w.ticket.group == nil }

// offerFreeLocked gives a free slot, if there is one, to the next waiter. It answers that waiter, and returns it.
func (l *Lender) offerFreeLocked() *waiter {
	next := l.passFreeLocked()
	if next != nil {
		next.answer <- nil
	}
	return next
}

// passFreeLocked is passLocked for a free slot, if there is one. One is enough, since everyone who frees a slot or starts the
// queue comes here.
func (l *Lender) passFreeLocked() *waiter {
	slot, ok := l.free.Get()
	if !ok {
		return nil
	}
	return l.passLocked(slot, false)
}

// passLocked gives a slot to the next waiter, whom the caller must answer. If there is none, it puts the slot away.
func (l *Lender) passLocked(slot int, early bool) *waiter {
	switch {
	case l.shut:
		l.retired++
		if l.retired == l.cfg.Size {
			close(l.drained)
		}
		return nil
	case len(l.own) > 0:
		return l.passOwnLocked(slot)
	case l.head == nil:
		l.free.Put(slot)
		return nil
	}
	w := l.nextLocked(early)
	l.lend(slot, w.ticket)
	l.removeLocked(w)
	return w
}

// nextLocked decides who gets the next slot. If it was taken from a borrower that is not done, an urgent waiter comes first.
// Then comes a job runner's waiter whose group has less than a quarter of the slots, and then the head of the queue. In the
// shedder's trial, the tail takes the place of a head that could be shed.
func (l *Lender) nextLocked(early bool) *waiter {
	if early && l.Wanted() {
		for w := l.head; w != nil; w = w.next {
			if w.ticket.Urgent {
				return w
			}
		}
	}
	for _, w := range l.grouped {
		if int(w.ticket.group.held.Load()) < l.cfg.Size/4 {
			return w
		}
	}
	if l.shedder.phase == trial && l.head.mayShed() {
		return l.tail
	}
	return l.head
}

func (l *Lender) insertLocked(w *waiter) {
	prev := l.placeLocked(w)
	next := l.head
	if prev != nil {
		next = prev.next
	}
	l.linkLocked(prev, w)
	l.linkLocked(w, next)
	l.countLocked(w, 1)
	if w.ticket.group != nil {
		l.grouped = append(l.grouped, w)
	}
}

// placeLocked returns the waiter that w comes after, or nil if it comes first.
func (l *Lender) placeLocked(w *waiter) (prev *waiter) {
	if w.rank < w.since { // its place is most likely near the head
		for next := l.head; next != nil && next.rank <= w.rank; next = next.next {
			prev = next
		}
		return prev
	}
	prev = l.tail
	for prev != nil && prev.rank > w.rank {
		prev = prev.prev
	}
	return prev
}

// linkLocked makes two waiters neighbours. nil stands for an end of the queue.
func (l *Lender) linkLocked(prev, next *waiter) {
	if prev == nil {
		l.head = next
	} else {
		prev.next = next
	}
	if next == nil {
		l.tail = prev
	} else {
		next.prev = prev
	}
}

func (l *Lender) countLocked(w *waiter, delta int32) {
	l.totals.Waiting += int(delta)
	l.waiting.Add(delta)
	if w.ticket.Urgent {
		l.urgent.Add(delta)
	}
}

// removeLocked takes w out of the queue. The caller must answer it.
func (l *Lender) removeLocked(w *waiter) {
	l.linkLocked(w.prev, w.next)
	l.countLocked(w, -1)
	if w.ticket.group != nil {
		l.grouped = slices.DeleteFunc(l.grouped, func(other *waiter) bool { return other == w })
	}
	if l.head == nil && l.shedder.phase != calm {
		l.shedder.phase = calm
		l.suspicious.Store(false)
	}
	w.ticket = nil
}

// refuseLocked takes w out of the queue and wakes it. The send cannot block, since a waiter is answered once.
func (l *Lender) refuseLocked(w *waiter, err error) {
	l.removeLocked(w)
	w.answer <- err
}

// withdraw refuses w, unless it has been answered.
func (l *Lender) withdraw(w *waiter, reason func() error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if w.ticket != nil {
		l.refuseLocked(w, reason())
	}
}

// timeoutLocked counts and returns the error for a waiter whose time is up.
func (l *Lender) timeoutLocked(shed bool) error {
	l.totals.Timeouts++
	if shed {
		l.totals.Shed++
	}
	return &dberrors.ConnectionTimeout{Size: l.cfg.Size, Waiting: l.totals.Waiting - 1, Shed: shed}
}

// expireLocked refuses the waiters whose time is up.
func (l *Lender) expireLocked() {
	now := l.Now()
	for _, w := range l.olderLocked(now - l.cfg.Timeout) {
		l.refuseLocked(w, l.timeoutLocked(false))
	}
	if l.shedder.phase != shedding {
		return
	}
	old := l.olderLocked(now - l.shedder.limit)
	if !l.shedder.refuses(l.totals.Waiting - len(old)) {
		return
	}
	for _, w := range old {
		if w.mayShed() {
			l.refuseLocked(w, l.timeoutLocked(true))
		}
	}
}

// olderLocked returns those who have waited since a given time or longer.
func (l *Lender) olderLocked(since time.Duration) (older []*waiter) {
	for w := l.head; w != nil && w.rank <= since; w = w.next { // a rank is never later than its wait began
		if w.since <= since {
			older = append(older, w)
		}
	}
	return older
}
