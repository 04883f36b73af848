package lease

import (
	"context"
	"errors"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/dblease/dblease/reqcache"
)

// errGone is take's answer for a lease that has ended. It never reaches a caller.
var errGone = errors.New("dblease: lease gone")

// lease is the right to one connection, taken when needed. Goroutines share it by taking turns.
//
// Spares and statements with no lease run on anonymous leases, which last for one statement, stream or transaction.
type lease struct {
	db        *DB
	scope     scope // the outermost, kept here to save an allocation
	anonymous bool
	owner     *lease // for a spare, the lease that borrowed it

	writes atomic.Uint64 // raised by whatever must clear this lease's cache
	ended  atomic.Bool   // set under mu
	// spareWrote means that the lease's last write ran on a spare.
	spareWrote atomic.Bool

	mu       sync.Mutex // guards the fields from here to the next gap
	name     name
	refs     int // the lease ends when this returns to 0
	pins     int // by Acquire and Conn
	holds    int // by database/sql calls, any of which may be a sql.Conn
	openRows int
	spares   []*lease
	busy     bool            // someone has the turn
	waiters  []chan struct{} // for the turn
	cleaned  bool
	yielding bool // give the connection back as soon as it is free
	stateful bool // had connection state at the end of the last turn
	leaked   bool // ended with rows or a transaction open
	cache    reqcache.Cache[*result]
	repeats  map[string]int // how often each statement was sent, if WithWarnings asks
	activity activity

	// These belong to whoever has the turn, or to whoever holds mu while nobody has it.
	session
	tx     *txn // the innermost open level
	stream *stream
}

func (db *DB) newLease(n name) *lease {
	return &lease{db: db, name: n, refs: 1, cache: reqcache.New[*result](&db.cache)}
}

// join returns a scope on the lease in ctx, or on a new one if that has none. The caller must unref the lease.
func (db *DB) join(ctx context.Context, n name, request bool) *scope {
	s := within(ctx)
	outer := s.outer.route(db)
	s.tx, s.request = outer.tx, request
	if outer.home != nil && outer.home.ref() {
		s.lease = outer.home
		shared := s
		return &shared
	}
	s.lease = db.newLease(n)
	s.lease.scope = s
	return &s.lease.scope
}

// borrow returns an anonymous lease whose turn the caller has. If owner is still alive, the new lease ends with it.
func (db *DB) borrow(owner *lease) *lease {
	l := db.newLease(name{})
	l.anonymous, l.busy = true, true
	if owner != nil {
		owner.mu.Lock()
		defer owner.mu.Unlock()
		if !owner.ended.Load() {
			l.owner, l.name = owner, owner.name.resolved()
			owner.spares = append(owner.spares, l)
		}
	}
	return l
}

func (l *lease) ref() bool {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.ended.Load() {
		return false
	}
	l.refs++
	return true
}

func (l *lease) unref() { l.update(l.unrefLocked) }

func (l *lease) unrefLocked() {
	if l.refs--; l.refs == 0 {
		l.name = l.name.resolved()
		l.ended.Store(true)
	}
}

// update makes a change under mu and acts on it. If someone has the turn, they act on it when they give it up, so this
// never waits for a statement.
func (l *lease) update(change func()) {
	l.mu.Lock()
	change()
	if l.busy {
		l.mu.Unlock()
		return
	}
	l.busy = true
	l.giveAndUnlock()
}

// take waits for the turn. It fails with the context's error or errGone.
func (l *lease) take(ctx context.Context) error {
	l.mu.Lock()
	switch {
	case l.ended.Load():
		l.mu.Unlock()
		return errGone
	case !l.busy:
		l.busy = true
		l.mu.Unlock()
		return nil
	}
	granted := make(chan struct{})
	l.waiters = append(l.waiters, granted)
	l.mu.Unlock()

	err := errGone
	select {
	case <-granted:
		if !l.ended.Load() {
			return nil
		}
		l.mu.Lock()
	case <-ctx.Done():
		err = ctx.Err()
		l.mu.Lock()
		if i := slices.Index(l.waiters, granted); i >= 0 {
			l.waiters = slices.Delete(l.waiters, i, i+1)
			l.mu.Unlock()
			return err
		}
	}
	l.giveAndUnlock() // the turn came, but too late
	return err
}

func (l *lease) give() {
	l.mu.Lock()
	l.giveAndUnlock()
}

// giveAndUnlock ends a turn. This is the one place where a lease acts on having ended, or lets its connection go early.
// The last check and the end of the turn share one hold of mu, so no change made meanwhile is missed.
func (l *lease) giveAndUnlock() {
	defer l.mu.Unlock()
	defer l.passTurnLocked()
	if !l.cleaned {
		l.stateful = l.state || l.status.InTx && l.tx == nil && l.stream == nil
	}
	for {
		switch {
		case l.ended.Load() && !l.cleaned:
			l.cleaned = true
			l.cache.Clear()
			l.unlocked(l.cleanUp)
		case l.conn != nil && l.leavesLocked():
			l.unlocked(l.release)
		default:
			l.activity.inTx = l.status.InTx
			return
		}
	}
}

func (l *lease) passTurnLocked() {
	if l.busy = len(l.waiters) > 0; l.busy {
		close(l.waiters[0])
		l.waiters = l.waiters[1:]
	}
}

// unlocked runs fn with mu released, and takes it again even if the user's logger, observer or hook panics.
func (l *lease) unlocked(fn func()) {
	l.mu.Unlock()
	defer l.mu.Lock()
	fn()
}

// cleanUp takes back all that an ended lease still has.
func (l *lease) cleanUp() {
	// A transaction whose context has ended is being rolled back by database/sql, so it is no leak.
	leakedTx := l.status.InTx && (l.tx == nil && l.stream == nil && !l.anonymous || l.tx != nil && l.tx.ctx.Err() == nil)
	l.mu.Lock()
	leakedRows, spares := l.openRows > 0, l.spares
	l.spares = nil
	l.mu.Unlock()

	l.cutStream(errRowsEnded, true)
	if l.tx != nil {
		l.tx = nil
		l.writes.Add(1)
	}
	if l.conn != nil {
		l.release()
	}
	for _, spare := range spares {
		spare.update(func() { spare.ended.Store(true) })
	}
	if leakedTx || leakedRows {
		l.reportLeak(leakedTx, leakedRows)
	}
	if o := l.owner; o != nil {
		used := l.totals()
		o.mu.Lock()
		o.spares = slices.DeleteFunc(o.spares, func(spare *lease) bool { return spare == l })
		t := &o.activity.totals
		t.Checkouts, t.Wait, t.InDatabase = t.Checkouts+used.Checkouts, t.Wait+used.Wait, t.InDatabase+used.InDatabase
		o.mu.Unlock()
	}
	if !l.anonymous {
		l.db.observe(context.Background(), l, Event{Kind: EventEnd})
	}
}

// activity is what others may know of a lease's connection. The lease's mu guards it.
type activity struct {
	since, idleSince time.Duration // on the DB's clock
	working          time.Duration // spent in statements since the checkout
	running, inTx    bool
	slot             int
	lastSQL          string
	totals           Totals
}
