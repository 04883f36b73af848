package sqlite

import (
	"context"
	"time"
)

// negligibleWait is the time in the writer queue that is not worth taking off the engine's own wait.
const negligibleWait = 10 * time.Millisecond

// lock queues for the pool's write lock, which the connection keeps until its transaction ends. If it is sure to have SQLite's
// lock for all that time, it also waits for its turn among other processes.
func (c *conn) lock(ctx context.Context, sure bool) error {
	place := c.offered
	c.offered = nil
	c.queued = time.Now()
	if c.writing != nil {
		return nil
	}
	if place == nil {
		place = c.pool.writeLock.Join(c.pool.slots.TicketOf(c.slot))
	}
	if err := place.Wait(ctx); err != nil {
		return err
	}
	err := c.pool.sync.failure()
	if err == nil && sure && c.pool.watchesWAL && c.pool.walPath != "" {
		place.Contend(func() { err = c.pool.turnstile.enter(ctx, c.pool.walPath, c.busyTimeout-place.Age()) })
	}
	if err != nil {
		place.Pass()
		return err
	}
	place.Keep()
	c.writing = place
	if waited := place.Age(); waited > negligibleWait { // this wait and the engine's share one BusyTimeout
		c.queued = time.Now().Add(-waited)
		c.shortened = true
		c.setBusyTimeout(c.busyTimeout - waited)
	}
	return nil
}

func (c *conn) restoreBusyTimeout() {
	if c.shortened {
		c.shortened = false
		c.setBusyTimeout(c.busyTimeout)
	}
}

func (c *conn) unlock() {
	if c.writing != nil {
		c.pool.turnstile.leave()
		c.writing.Pass()
		c.writing = nil
	}
}

// settle ends a statement that has left no transaction open, and returns the error for the caller.
func (c *conn) settle(err error) error {
	// A write that failed acknowledges nothing. It waits only if what it has read may not be durable yet.
	if err != nil && !c.committed && !c.pool.sync.owing.Load() {
		c.debt = owesNothing
	}
	if c.writing != nil {
		c.trimWAL()
		c.unlock()
	}
	return c.awaitSync(err)
}
