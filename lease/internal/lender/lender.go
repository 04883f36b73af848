// Package lender shares out the slots of one pool: it knows who holds them, who waits, and who is next.
//
// It guarantees that at most Size holders have a connection, that no slot stays free while anyone waits, and that every
// wait ends: with a connection, with its context, at the pool's Timeout, or at Close. It refuses a waiter sooner only
// while callers are seen to hang up. It knows no SQL.
package lender

import (
	"cmp"
	"context"
	"errors"
	"runtime"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	dberrors "github.com/dblease/dblease/errors"
	"github.com/dblease/dblease/pool"
)

// Holder is what the lender needs of those that it lends to. None of these methods may wait for a statement.
type Holder interface {
	Name() string
	Describe() dberrors.Holder
	// Idle reports since when the connection has been unused, if nothing keeps it from leaving.
	Idle() (since time.Duration, free bool)
	// Reclaim gives the connection back if it is still free and idle since then, and reports whether it did.
	Reclaim(since time.Duration) bool
	// Loosen starts to remove any hold on the connection that exists only to save its caller time.
	Loosen()
}

// Ticket is one holder's place with the lender.
type Ticket struct {
	// The holder fills these in once.
	Holder Holder
	// Urgent marks a caller that may be the code of some holder, which will not let go until the caller is served.
	Urgent bool

	// These belong to whoever calls Checkout and Return.
	begun  bool          // it has had a connection
	first  time.Duration // when it asked for that one
	waited time.Duration // for the one that it has, if that is its first
	group  *Group
}

// Ask is one request for a connection.
type Ask struct {
	Since time.Duration // a reading of the lender's clock
	Rank  Rank
}

// Rank says where a request joins the queue.
type Rank uint8

// The ranks.
const (
	ByWork      Rank = iota // work that has begun comes before work that has not
	ByStatement             // for a lease that lasts too long for its age to mean anything
	First                   // for a holder that everyone else may be waiting for
	Never                   // it gets a free connection, or else nil with no error
)

// Leaving says how a connection comes back.
type Leaving struct {
	Slot   int
	Dirty  bool
	Early  bool // it leaves a lease that is not done, for the sake of an urgent waiter
	HungUp bool // its caller gave up while it was held
	Held   time.Duration
}

// Lender lends the connections of a pool. Goroutines may share it.
type Lender struct {
	// Fixed once New returns.
	pool  pool.Pool
	cfg   pool.Config
	epoch time.Time
	slots []slot

	// A waiter raises waiting and then looks at free; a holder raises free and then looks at waiting. So one of the two
	// always sees the other.
	waiters sync.Pool    // of *waiter
	urgent  atomic.Int32 // waiters with an urgent ticket
	_       [128]byte    // keeps what every checkout writes away from what every statement reads
	free    atomic.Int32 // slots that nobody has been granted
	waiting atomic.Int32 // waiters, plus one once the lender is closed

	mu sync.Mutex // guards queue, and the waiters in it
	queue

	listing struct {
		sync.Mutex // guards the other two
		holders    []dberrors.Holder
		expiry     time.Duration
	}
}

type slot struct {
	ticket atomic.Pointer[Ticket]
	_      [120]byte // keeps neighbours on their own cache lines
}

// New returns a lender whose clock starts at epoch.
func New(p pool.Pool, epoch time.Time) *Lender {
	cfg := p.Info().Config
	l := &Lender{pool: p, cfg: cfg, epoch: epoch, slots: make([]slot, cfg.Size)}
	l.free.Store(int32(cfg.Size))
	l.waiters.New = func() any { return &waiter{answer: make(chan error, 1)} }
	return l
}

// Now reads the monotonic clock, at half the cost of time.Now.
func (l *Lender) Now() time.Duration { return time.Since(l.epoch) }

// Config returns the pool's configuration.
func (l *Lender) Config() *pool.Config { return &l.cfg }

// Checkout waits for a connection.
func (l *Lender) Checkout(ctx context.Context, t *Ticket, ask Ask) (conn pool.Conn, err error) {
	since := ask.Since
	t.group, _ = ctx.Value(groupKey{}).(*Group)
	if t.waited = 0; !t.begun {
		t.first = since
	}
	if l.waiting.Load() == 0 && l.takeSlot() {
		t.count(1)
	} else if ask.Rank == Never {
		return nil, nil
	} else if err := l.wait(ctx, t, ask); err != nil {
		return nil, l.explain(err, since)
	}
	defer func() { // also when a hook panics
		if t.begun = t.begun || conn != nil; conn == nil {
			l.freeSlot(t, false)
		}
	}()
	if conn, err = l.pool.TryAcquire(ctx); conn == nil && err == nil && ask.Rank != Never {
		conn, err = l.pool.Acquire(ctx) // someone uses the pool directly
	}
	if conn == nil {
		return nil, l.explain(err, since)
	}
	l.slots[conn.Status().Slot].ticket.Store(t)
	return conn, nil
}

func (l *Lender) takeSlot() bool {
	for free := l.free.Load(); free > 0; free = l.free.Load() {
		if l.free.CompareAndSwap(free, free-1) {
			return true
		}
	}
	return false
}

func (t *Ticket) count(delta int32) {
	if t.group != nil {
		t.group.held.Add(delta)
	}
}

// WaitedLong reports whether the lender wants to know if the ticket's caller hangs up.
func (t *Ticket) WaitedLong() bool { return t.waited >= longWait }

// Return gives a connection back.
func (l *Lender) Return(t *Ticket, conn pool.Conn, how Leaving) {
	l.slots[how.Slot].ticket.Store(nil)
	if t.WaitedLong() {
		l.mu.Lock()
		if l.head != nil {
			l.shedder.note(t.waited, how.Held, how.HungUp)
		}
		l.mu.Unlock()
	}
	defer l.freeSlot(t, how.Early) // also when a hook panics
	conn.Release(how.Dirty)
}

func (l *Lender) freeSlot(t *Ticket, early bool) {
	t.count(-1)
	if early && l.grantUrgent() {
		return
	}
	if l.free.Add(1); l.waiting.Load() == 0 {
		return
	}
	l.mu.Lock()
	w := l.grantLocked()
	l.mu.Unlock()
	if w != nil {
		// Waking a goroutine can take a system call, and whoever met the mutex meanwhile would go to sleep.
		w.answer <- nil
		// Let the waiter use the slot now. Otherwise it lies idle until this goroutine blocks, most likely in this very
		// queue, and a queue once formed never drains.
		runtime.Gosched()
	}
}

// Free returns how many slots are free.
func (l *Lender) Free() int { return int(l.free.Load()) }

// Wanted reports whether an urgent caller waits, so that an unpinned connection must come back between statements.
func (l *Lender) Wanted() bool { return l.urgent.Load() > 0 }

func (l *Lender) explain(err error, since time.Duration) error {
	if timeout, ok := errors.AsType[*dberrors.ConnectionTimeout](err); ok {
		timeout.Waited, timeout.Holders = l.Now()-since, l.recentHolders()
	}
	return err
}

// recentHolders lists the holders for an error. Under overload a large pool refuses thousands of callers a second, and
// they share a list, which is made again only after a time that grows with its length.
func (l *Lender) recentHolders() []dberrors.Holder {
	const smallPool, agePerSlot = 32, 200 * time.Microsecond
	if l.cfg.Size <= smallPool {
		return l.Holders(nil)
	}
	l.listing.Lock()
	defer l.listing.Unlock()
	if l.Now() >= l.listing.expiry {
		l.listing.holders = slices.Clip(l.Holders(nil))
		l.listing.expiry = l.Now() + time.Duration(l.cfg.Size)*agePerSlot
	}
	return l.listing.holders
}

// HolderOf returns the holder of a slot, or nil. The slot may be -1.
func (l *Lender) HolderOf(slot int) Holder {
	if slot < 0 {
		return nil
	}
	if t := l.slots[slot].ticket.Load(); t != nil {
		return t.Holder
	}
	return nil
}

// Holders describes all holders but the given one, longest held first.
func (l *Lender) Holders(except Holder) (holders []dberrors.Holder) {
	blocked := map[int]bool{}
	_, writers := l.WriteLock()
	for _, w := range writers {
		blocked[w.Slot] = true
	}
	for slot := range l.slots {
		if h := l.HolderOf(slot); h != nil && h != except {
			described := h.Describe()
			described.Blocked = blocked[slot]
			holders = append(holders, described)
		}
	}
	slices.SortFunc(holders, func(a, b dberrors.Holder) int { return cmp.Compare(b.Held, a.Held) })
	return holders
}

// WriteLock is the pool's, if it is a [pool.WriteLocker].
func (l *Lender) WriteLock() (slot int, waiters []pool.WriteWaiter) {
	if locker, ok := l.pool.(pool.WriteLocker); ok {
		return locker.WriteLock()
	}
	return -1, nil
}

// Stats returns the pool's figures, with the lender's own queue added.
func (l *Lender) Stats() pool.Stats {
	s := l.pool.Stats()
	l.mu.Lock()
	defer l.mu.Unlock()
	s.Waiting, s.Waits = s.Waiting+l.totals.Waiting, s.Waits+l.totals.Waits
	s.Shed = l.totals.Shed
	s.Timeouts, s.WaitTime = s.Timeouts+l.totals.Timeouts, s.WaitTime+l.totals.WaitTime
	return s
}
