// Package writelock is the queue for a database that allows one writer at a time. SQLite's own lock has no queue: its waiters
// poll, and an unlucky one starves. With this in front, that lock only keeps other processes out.
//
// It guarantees that one place has the lock at a time, that places get it in the order in which they were made, and that all the
// waits of one place share one timeout. Under overload it sheds as any lender does.
package writelock

import (
	"context"
	"errors"
	"sync/atomic"
	"time"

	dberrors "github.com/dblease/dblease/errors"
	"github.com/dblease/dblease/internal/lender"
)

// surelyContested is longer than it takes to get the engine's lock when that is free, even on a busy machine.
const surelyContested = 20 * time.Millisecond

// Lock is the right to write. Goroutines may share it.
type Lock struct {
	queue      *lender.Lender
	contending atomic.Pointer[Place] // it has this lock, and waits for another process to give up the engine's
	contested  atomic.Int64          // since when
}

// New returns a free lock.
func New(timeout time.Duration) *Lock {
	// A writer goes on to sync, and the next one must not wait for its core meanwhile.
	return &Lock{queue: lender.New(lender.Config{Size: 1, Timeout: timeout, Epoch: time.Now(), Yield: true})}
}

// Place is one writer's place in the queue. It belongs to one goroutine at a time, and is not tied to a connection.
type Place struct {
	lock   *Lock
	writer *lender.Ticket // with which the writer holds, or will hold, a connection
	ticket lender.Ticket
	since  time.Duration
	got    time.Duration // when it got the lock
	ready  bool          // it has the lock
	kept   bool          // a connection has taken it over
}

// Join makes a place, which has the lock at once if that is free.
func (l *Lock) Join(writer *lender.Ticket) *Place {
	p := &Place{lock: l, writer: writer, since: l.queue.Now()}
	p.got = p.since
	p.ticket.StandFor(writer)
	p.ready = l.queue.TryTake(context.Background(), &p.ticket, p.since)
	return p
}

// Ready reports whether the place has the lock.
func (p *Place) Ready() bool { return p.ready }

// Age returns the time since the place was made.
func (p *Place) Age() time.Duration { return p.lock.queue.Now() - p.since }

// Wait returns once the place has the lock. It fails with a Busy error that names the owner, or with the context's error.
func (p *Place) Wait(ctx context.Context) error {
	if p.ready {
		return nil
	}
	var err error
	p.blocked(func() { err = p.lock.queue.Take(ctx, &p.ticket, lender.Ask{Since: p.since, Rank: lender.ByRequest}) })
	p.ready = err == nil
	p.got = p.lock.queue.Now()
	if timeout, ok := errors.AsType[*dberrors.ConnectionTimeout](err); ok {
		return &dberrors.Busy{Waited: p.Age(), Holder: p.lock.Owner(), Shed: timeout.Shed}
	}
	return err
}

// Pass gives the lock to the next writer, if the place has it. The place may then wait again.
func (p *Place) Pass() {
	if p.ready {
		p.ready = false
		p.lock.queue.Return(&p.ticket, lender.Leaving{Held: p.lock.queue.Now() - p.got})
	}
}

// Keep says that a connection has taken the place over, and will Pass when its transaction ends.
func (p *Place) Keep() { p.kept = true }

// Leave is Pass, unless the place has been kept.
func (p *Place) Leave() {
	if !p.kept {
		p.Pass()
	}
}

// Contend runs take, which waits for the engine's own lock. Meanwhile the place is listed as a waiter, and not as the owner.
func (p *Place) Contend(take func()) {
	p.lock.contested.Store(int64(p.lock.queue.Now()))
	p.lock.contending.Store(p)
	defer p.lock.contending.Store(nil)
	p.blocked(take)
}

// blocked runs wait, and puts that on the writer's record.
func (p *Place) blocked(wait func()) {
	began := p.lock.queue.Now()
	p.writer.Await(lender.ForWriteLock)
	defer p.writer.Await(lender.ForNothing)
	wait()
	p.writer.LockWait.Add(int64(p.lock.queue.Now() - began))
}

// Owner describes the writer that has the lock. It returns nil if the lock is free, or another process may have it.
func (l *Lock) Owner() *dberrors.Holder {
	t := l.queue.TicketOf(0)
	if t == nil || l.contending.Load() != nil {
		return nil
	}
	return new(t.Borrower.Describe())
}

// Waiters lists the writers that wait.
func (l *Lock) Waiters() []lender.Waiter {
	waiters := l.queue.Waiters()
	if p := l.contending.Load(); p != nil {
		elsewhere := l.queue.Now()-time.Duration(l.contested.Load()) > surelyContested
		waiters = append(waiters, lender.Waiter{Borrower: p.ticket.Borrower, Waited: p.Age(), Elsewhere: elsewhere})
	}
	return waiters
}

// Stats returns a snapshot of the queue.
func (l *Lock) Stats() lender.Stats { return l.queue.Stats() }
