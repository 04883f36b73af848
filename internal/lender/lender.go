// Package lender shares out a fixed number of slots: it knows who holds them, who waits, and who is next. Each pool has a
// lender for its connections, and SQLite has a second one, with a single slot, for its write lock.
//
// It guarantees that a slot has one borrower at a time, that no slot stays free while anyone waits, and that every wait ends:
// with a slot, with its context, at the Timeout, or at Close. It serves out of order, or refuses a waiter sooner, only while work
// that has waited is being given up; see shed.go. It knows nothing of connections or SQL.
package lender

import (
	"context"
	"runtime"
	"sync"
	"sync/atomic"
	"time"

	dberrors "github.com/dblease/dblease/errors"
	"github.com/dblease/dblease/shard"
)

// Borrower is what the lender needs of those that it lends to. None of these methods may wait for a statement.
type Borrower interface {
	Name() string
	Describe() dberrors.Holder
	// Idle reports since when the slot has been unused, and whether it is free to leave.
	Idle() (since time.Duration, free bool)
	// Reclaim gives the slot back if it is still free and idle since then, and reports whether it did.
	Reclaim(since time.Duration) bool
	// Loosen starts to remove any hold on the slot that exists only to save the borrower time.
	Loosen()
}

// Ticket is one borrower's record with the lender. It holds at most one slot at a time.
type Ticket struct {
	// The borrower fills these two in once.
	Borrower Borrower
	// Urgent marks a caller whose own code may hold another slot, which it will not give up until this one is served.
	Urgent bool

	// These are only for reports.
	wait     atomic.Int32 // a Wait
	LockWait atomic.Int64 // for how long it has waited for the write lock, since the borrower last took this figure

	// These belong to whoever calls Take and Return, and to the lender while that caller waits.
	slot  int
	group *group
	own   work
	main  *Ticket // for which this one stands in a second queue, or nil
	other *work   // what the tickets that stand for this one have done; nil until there is one
}

// Slot returns the slot that the ticket holds, or held last.
func (t *Ticket) Slot() int { return t.slot }

// Ask is one request for a slot.
type Ask struct {
	Since time.Duration // when the wait began, on the lender's clock
	Rank  Rank
}

// Rank says where a request joins the queue.
type Rank uint8

// The ranks.
const (
	ByWork    Rank = iota // by the ticket's first request, so that work which has begun comes before work which has not
	ByRequest             // by this request, for a borrower that lasts too long for its age to mean anything
	First                 // at the head, for a borrower that everyone else may be waiting for
)

// Leaving says how a slot comes back.
type Leaving struct {
	Early bool // it leaves a borrower that is not done, for the sake of an urgent waiter
	Held  time.Duration
}

// Config describes a lender.
type Config struct {
	Size, Shards int
	Timeout      time.Duration // of a wait; with 0 or less nobody waits
	ReclaimIdle  time.Duration // after which a waiter may take an idle borrower's slot, unless it is 0
	Epoch        time.Time     // at which its clock starts

	// Yield makes whoever hands a slot over give up its core too. The slot is then used at once, and does not lie idle while its last
	// borrower goes on. But that borrower goes behind all other goroutines, which lengthens the tail if they keep every core busy.
	Yield bool
}

// Lender lends slots. Goroutines may share it.
type Lender struct {
	// Fixed once New returns.
	cfg     Config
	slots   []slot
	free    *shard.List
	drained chan struct{} // closed when every slot has come back after Shut
	closed  chan struct{} // closed when Close has finished

	closing sync.Once
	waiters sync.Pool    // of *waiter
	urgent  atomic.Int32 // counts the waiters with an urgent ticket
	// suspicious says that the shedder is not calm, and so must also hear of work that has not waited long.
	suspicious atomic.Bool
	_          [128]byte // keeps what a busy queue writes away from what every statement reads

	// waiting counts the waiters, plus one after Shut. A waiter raises it and then looks for a free slot; whoever frees a slot
	// then looks at it. So one of the two always sees the other.
	waiting atomic.Int32

	mu sync.Mutex // guards queue, and the waiters in it; taken before a mutex of free
	queue

	waitedInVain atomic.Int64 // the total time of the waits that have failed
	listing      listing
}

type slot struct {
	ticket    atomic.Pointer[Ticket]
	loans     atomic.Uint64
	waitedFor atomic.Int64 // the total time for which its borrowers have waited
	_         [104]byte    // keeps neighbours on their own cache lines
}

// New returns a lender whose slots are all free.
func New(cfg Config) *Lender {
	l := &Lender{
		cfg:     cfg,
		slots:   make([]slot, cfg.Size),
		free:    shard.New(cfg.Size, cfg.Shards),
		drained: make(chan struct{}),
		closed:  make(chan struct{}),
	}
	l.waiters.New = func() any { return &waiter{answer: make(chan error, 1)} }
	return l
}

// Now reads the lender's monotonic clock, at half the cost of time.Now.
func (l *Lender) Now() time.Duration { return time.Since(l.cfg.Epoch) }

// Config returns the lender's configuration.
func (l *Lender) Config() *Config { return &l.cfg }

// TryTake gives the ticket a slot if one is free and nobody waits for it, and reports whether it did.
func (l *Lender) TryTake(ctx context.Context, t *Ticket, now time.Duration) bool {
	t.group, _ = ctx.Value(groupKey{}).(*group)
	w := t.work()
	if !w.begun() {
		w.first = now
	}
	if l.waiting.Load() != 0 {
		return false
	}
	slot, ok := l.free.Get()
	if ok {
		l.lend(slot, t)
		w.begin(l, now, 0)
	}
	return ok
}

// Take waits for a slot. It fails with a ConnectionTimeout, ErrClosed or the context's error.
func (l *Lender) Take(ctx context.Context, t *Ticket, ask Ask) error {
	if l.TryTake(ctx, t, ask.Since) {
		return nil
	}
	err := l.wait(ctx, t, ask)
	waited := l.Now() - ask.Since
	t.work().waited += waited
	if err != nil {
		l.waitedInVain.Add(int64(waited))
		return l.Explain(err, ask.Since)
	}
	l.slots[t.slot].waitedFor.Add(int64(waited))
	t.work().begin(l, ask.Since+waited, waited)
	return nil
}

func (l *Lender) lend(slot int, t *Ticket) {
	t.slot = slot
	t.group.add(1)
	l.slots[slot].loans.Add(1)
	l.slots[slot].ticket.Store(t)
}

// Return gives the ticket's slot straight to the next waiter, or else frees it.
func (l *Lender) Return(t *Ticket, how Leaving) {
	l.slots[t.slot].ticket.Store(nil)
	t.group.add(-1)
	t.work().held += how.Held
	inHand := l.waiting.Load() != 0
	if !inHand {
		l.free.Put(t.slot)
		if l.waiting.Load() == 0 {
			return
		}
	}

	l.mu.Lock()
	var next *waiter
	if inHand {
		next = l.passLocked(t.slot, how.Early)
	} else {
		next = l.passFreeLocked()
	}
	l.mu.Unlock()

	if next != nil {
		next.answer <- nil // outside the mutex, since waking a goroutine can take a system call
		if l.cfg.Yield {
			runtime.Gosched()
		}
	}
}

// Wanted reports whether an urgent caller waits, so that a slot which is free to leave must come back between statements.
func (l *Lender) Wanted() bool { return l.urgent.Load() > 0 }

// Shut fails all waiters and later callers. It is safe to repeat.
func (l *Lender) Shut() {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.shut {
		return
	}
	l.shut = true
	l.waiting.Add(1)
	for len(l.own) > 0 {
		l.refuseOwnLocked(l.own[0], dberrors.ErrClosed)
	}
	for l.head != nil {
		l.refuseLocked(l.head, dberrors.ErrClosed)
	}
	if l.timer != nil {
		l.timer.Stop()
	}
	for slot, ok := l.free.Get(); ok; slot, ok = l.free.Get() {
		l.passLocked(slot, false)
	}
}

// Close shuts the lender, and runs finish once when the last slot is back, even if ctx has ended by then.
func (l *Lender) Close(ctx context.Context, finish func()) error {
	l.Shut()
	l.closing.Do(func() {
		go func() {
			<-l.drained
			finish()
			close(l.closed)
		}()
	})
	select {
	case <-l.drained:
	case <-ctx.Done():
		if l.Stats().InUse > 0 {
			return ctx.Err()
		}
	}
	<-l.closed // finish bounds itself
	return nil
}
