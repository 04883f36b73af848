package sqlite

import (
	"context"
	"sync"
	"time"

	"github.com/dblease/dblease/pool"
)

// waitingWriters lists those who wait for the write lock, so that an operator can see them. It decides nothing.
type waitingWriters struct {
	mu    sync.Mutex // guards since
	since map[*pool.WriteWaiter]time.Time
}

func (w *waitingWriters) add(ctx context.Context, slot int, since time.Time) *pool.WriteWaiter {
	waiter := &pool.WriteWaiter{Ctx: ctx, Slot: slot}
	w.mu.Lock()
	defer w.mu.Unlock()
	if w.since == nil {
		w.since = map[*pool.WriteWaiter]time.Time{}
	}
	w.since[waiter] = since
	return waiter
}

func (w *waitingWriters) remove(waiter *pool.WriteWaiter) {
	w.mu.Lock()
	defer w.mu.Unlock()
	delete(w.since, waiter)
}

// WriteLock implements [pool.WriteLocker].
func (p *Pool) WriteLock() (slot int, waiters []pool.WriteWaiter) {
	p.waiting.mu.Lock()
	defer p.waiting.mu.Unlock()
	for w, since := range p.waiting.since {
		waiters = append(waiters, pool.WriteWaiter{Ctx: w.Ctx, Slot: w.Slot, Waited: time.Since(since)})
	}
	return int(p.writer.Load()), waiters
}
