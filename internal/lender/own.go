package lender

import (
	"context"
	"slices"

	dberrors "github.com/dblease/dblease/errors"
)

// TakeOwn waits for a slot for a short piece of the pool's own work. It comes before every borrower, waits for as long as ctx lasts,
// and shows in no report.
func (l *Lender) TakeOwn(ctx context.Context) (slot int, err error) {
	w := &waiter{ticket: new(Ticket), answer: make(chan error, 1)}
	l.enqueueOwn(w)
	defer context.AfterFunc(ctx, func() {
		l.mu.Lock()
		defer l.mu.Unlock()
		l.refuseOwnLocked(w, ctx.Err())
	})()
	err = <-w.answer
	return w.ticket.slot, err
}

// ReturnOwn gives back a slot from TakeOwn.
func (l *Lender) ReturnOwn(slot int) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.ownSlots--
	if next := l.passLocked(slot, false); next != nil {
		next.answer <- nil
	}
}

func (l *Lender) enqueueOwn(w *waiter) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.shut {
		w.answer <- dberrors.ErrClosed
		return
	}
	l.own = append(l.own, w)
	l.waiting.Add(1)
	l.offerFreeLocked()
}

func (l *Lender) passOwnLocked(slot int) *waiter {
	w := l.own[0]
	l.own = l.own[1:]
	l.waiting.Add(-1)
	l.ownSlots++
	w.ticket.slot = slot
	return w
}

// refuseOwnLocked refuses w, unless it has been answered.
func (l *Lender) refuseOwnLocked(w *waiter, err error) {
	if at := slices.Index(l.own, w); at >= 0 {
		l.own = slices.Delete(l.own, at, at+1)
		l.waiting.Add(-1)
		w.answer <- err
	}
}
