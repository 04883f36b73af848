package sqlite

import (
	"context"
	"errors"
	"time"

	"github.com/dblease/dblease/shard"
)

// negligibleWait is the time in the writer queue that is not worth taking off the engine's own wait.
const negligibleWait = 10 * time.Millisecond

// lock queues for the right to write, which the connection keeps until its transaction ends. SQLite's own lock has no
// queue: its waiters poll, and an unlucky one starves. With this in front, it only keeps other processes out.
func (c *conn) lock(ctx context.Context) error {
	c.queued = time.Now()
	if c.writing != nil {
		return nil
	}
	p := c.pool
	item, err := p.writers.Get(ctx)
	waited := time.Since(c.queued)
	if errors.Is(err, shard.ErrTimeout) {
		c.status.Blocker = int(p.writer.Load())
		return p.gate.Busy(waited, nil)
	} else if err != nil {
		return err
	}
	if err := p.sync.failure(); err != nil {
		p.writers.Put(item)
		return err
	}
	c.writing = item
	p.writer.Store(int32(c.slot))
	if waited > negligibleWait { // the two waits share one BusyTimeout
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
		c.pool.writer.Store(-1)
		c.pool.writers.Put(c.writing)
		c.writing = nil
	}
}

// settle ends a statement that has left no transaction open, and returns the error for the caller.
func (c *conn) settle(err error) error {
	if c.writing != nil {
		c.trimWAL()
		c.unlock()
	}
	return c.awaitSync(err)
}
