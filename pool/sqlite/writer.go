package sqlite

import (
	"context"
	"errors"
	"time"

	"github.com/dblease/dblease/pool"
	"github.com/dblease/dblease/shard"
)

// negligibleWait is the time in the writer queue that is not worth taking off the engine's own wait.
const negligibleWait = 10 * time.Millisecond

// place is one writer's place in the queue for the right to write. It implements [pool.Place].
type place struct {
	pool  *Pool
	since time.Time
	right *shard.Item[struct{}] // once its turn has come, and until a connection takes it over
	again bool                  // it has had its turn once, and has let it pass
}

// Place implements [pool.WriteQueue].
func (c *conn) Place(begin bool) pool.Place {
	if !begin && (!c.last.Data || c.others) { // only its program can tell, and that is rare
		return nil
	}
	c.place = &place{pool: c.pool, since: time.Now(), right: c.pool.writers.TryGet()}
	return c.place
}

// Assume implements [pool.WriteQueue].
func (c *conn) Assume(p pool.Place) { c.place = p.(*place) }

func (p *place) Ready() bool { return p.right != nil }

func (p *place) Wait(ctx context.Context) (blocker int, err error) { return p.wait(ctx, -1) }

func (p *place) wait(ctx context.Context, slot int) (blocker int, err error) {
	defer p.pool.waiting.remove(p.pool.waiting.add(ctx, slot, p.since))
	limited := ctx
	if p.again { // both waits share one BusyTimeout
		var cancel func()
		limited, cancel = context.WithDeadline(ctx, p.since.Add(p.pool.cfg.BusyTimeout))
		defer cancel()
	}
	p.right, err = p.pool.writers.Get(limited)
	if err != nil && ctx.Err() == nil && !errors.Is(err, shard.ErrClosed) {
		return int(p.pool.writer.Load()), p.pool.gate.Busy(time.Since(p.since), nil)
	}
	return -1, err
}

func (p *place) Pass() {
	if p.again = true; p.right != nil {
		p.pool.writers.Put(p.right)
		p.right = nil
	}
}

func (p *place) Leave() {
	p.Pass()
	p.pool = nil
}

// lock queues for the right to write, which the connection keeps until its transaction ends. SQLite's own lock has no
// queue: its waiters poll, and an unlucky one starves. With this in front, it only keeps other processes out.
func (c *conn) lock(ctx context.Context) (err error) {
	p, turn := c.pool, c.place
	if c.place = nil; turn == nil || turn.pool == nil {
		turn = &place{pool: p, since: time.Now()}
	}
	if c.queued = turn.since; c.writing != nil {
		return nil
	}
	if !turn.Ready() {
		if c.status.Blocker, err = turn.wait(ctx, c.slot); err != nil {
			return err
		}
	}
	if err := p.sync.failure(); err != nil {
		turn.Pass()
		return err
	}
	c.writing, turn.right = turn.right, nil
	p.writer.Store(int32(c.slot))
	waited := time.Since(c.queued)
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
