package lender

import (
	"cmp"
	"errors"
	"slices"
	"sync"
	"time"

	dberrors "github.com/dblease/dblease/errors"
)

// Stats is a snapshot of a lender.
type Stats struct {
	InUse, Waiting               int           // levels
	Loans, Waits, Timeouts, Shed uint64        // totals
	WaitTime                     time.Duration // total
}

// Stats returns a snapshot.
func (l *Lender) Stats() Stats {
	l.mu.Lock()
	defer l.mu.Unlock()
	stats := l.totals
	stats.InUse = l.cfg.Size - l.retired - l.ownSlots - l.Free()
	stats.WaitTime = time.Duration(l.waitedInVain.Load())
	for i := range l.slots {
		stats.Loans += l.slots[i].loans.Load()
		stats.WaitTime += time.Duration(l.slots[i].waitedFor.Load())
	}
	return stats
}

// Free returns how many slots are free.
func (l *Lender) Free() int { return l.free.Len() }

// TicketOf returns the ticket that holds a slot, or nil.
func (l *Lender) TicketOf(slot int) *Ticket { return l.slots[slot].ticket.Load() }

// Wait is something that a borrower waits for, which its own state does not show.
type Wait int32

// The waits.
const (
	ForNothing     Wait = iota
	ForWriteLock        // SQLite's
	ForSlotToWrite      // its turn to write has come, and it needs a connection
	ForOwnSync          // its transaction is over, and must reach the disk
	ForOthersSync       // it has read a commit that must reach the disk
)

// Await records what the borrower waits for from now on.
func (t *Ticket) Await(w Wait) { t.wait.Store(int32(w)) }

// Waits returns what Await has recorded.
func (t *Ticket) Waits() Wait { return Wait(t.wait.Load()) }

// Holders describes all who hold a slot but the given one, longest held first.
func (l *Lender) Holders(except Borrower) (holders []dberrors.Holder) {
	for slot := range l.slots {
		if t := l.TicketOf(slot); t != nil && t.Borrower != except {
			holders = append(holders, t.Borrower.Describe())
		}
	}
	slices.SortFunc(holders, func(a, b dberrors.Holder) int { return cmp.Compare(b.Held, a.Held) })
	return holders
}

// Waiter is a borrower that waits for a slot.
type Waiter struct {
	Borrower  Borrower
	Waited    time.Duration
	Writer    bool // its turn to write has come
	Elsewhere bool // another process has what it waits for
}

// Waiters lists the queue.
func (l *Lender) Waiters() (waiters []Waiter) {
	l.mu.Lock()
	defer l.mu.Unlock()
	now := l.Now()
	for w := l.head; w != nil; w = w.next {
		waiters = append(waiters, Waiter{Borrower: w.ticket.Borrower, Waited: now - w.since, Writer: w.ticket.Waits() == ForSlotToWrite})
	}
	return waiters
}

// Explain adds the length of the wait and the holders to a ConnectionTimeout, and returns any error that it is given.
func (l *Lender) Explain(err error, since time.Duration) error {
	if timeout, ok := errors.AsType[*dberrors.ConnectionTimeout](err); ok {
		timeout.Waited = l.Now() - since
		timeout.Holders = l.recentHolders()
	}
	return err
}

// listing is a list of the holders that several errors share.
type listing struct {
	mu      sync.Mutex // guards the other two
	holders []dberrors.Holder
	expiry  time.Duration
}

// recentHolders lists the holders for an error. Under overload a large pool refuses thousands of callers a second, and
// they share a list, which is made again only after a time that grows with its length.
func (l *Lender) recentHolders() []dberrors.Holder {
	const smallPool, agePerSlot = 32, 200 * time.Microsecond
	if l.cfg.Size <= smallPool {
		return l.Holders(nil)
	}
	l.listing.mu.Lock()
	defer l.listing.mu.Unlock()
	if l.Now() >= l.listing.expiry {
		l.listing.holders = slices.Clip(l.Holders(nil))
		l.listing.expiry = l.Now() + time.Duration(l.cfg.Size)*agePerSlot
	}
	return l.listing.holders
}
