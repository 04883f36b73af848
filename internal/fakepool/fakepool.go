// Package fakepool is a pool with no database, for tests that put a race in order by hand under testing/synctest.
// Whatever concerns SQL belongs on a real engine.
package fakepool

import (
	"context"
	"database/sql"
	"database/sql/driver"

	"github.com/dblease/dblease/internal/gate"
	"github.com/dblease/dblease/pool"
	"github.com/dblease/dblease/shard"
)

// Pool implements [pool.Pool]. Set its hooks before it is used.
type Pool struct {
	OnExec    func(ctx context.Context, query string) error // stands for the statement, and may block
	OnRelease func()                                        // runs before the slot is free, and may block

	cfg  pool.Config
	gate *gate.Gate[*conn]
}

// New returns a pool with the size and the timeouts in cfg.
func New(cfg pool.Config) *Pool {
	cfg.URL = "fake"
	p := &Pool{OnExec: func(context.Context, string) error { return nil }, OnRelease: func() {}}
	p.cfg, _ = cfg.Resolve() // a test's own settings
	conns := make([]*conn, p.cfg.Size)
	for slot := range conns {
		conns[slot] = &conn{pool: p, slot: slot}
	}
	p.gate = gate.New(conns, p.cfg)
	return p
}

// Acquire implements [pool.Pool].
func (p *Pool) Acquire(ctx context.Context) (pool.Conn, error) {
	item, err := p.gate.Wait(ctx)
	return use(item), err
}

// TryAcquire implements [pool.Pool].
func (p *Pool) TryAcquire(context.Context) (pool.Conn, error) { return use(p.gate.TryGet()), nil }

func use(item *shard.Item[*conn]) pool.Conn {
	if item == nil {
		return nil
	}
	item.Value.item = item
	return item.Value
}

// Info implements [pool.Pool].
func (p *Pool) Info() pool.Info {
	return pool.Info{Config: p.cfg, Mask: func(query string) string { return query }}
}

// Stats implements [pool.Pool].
func (p *Pool) Stats() pool.Stats { return p.gate.Stats(p.cfg.Size) }

// Close implements [pool.Pool].
func (p *Pool) Close(ctx context.Context) error { return p.gate.Close(ctx, func() {}) }

// conn takes the text "SET" for connection state, and any other for a read. It has no rows.
type conn struct {
	pool.Conn // nil: the methods that are not below are never called
	pool      *Pool
	slot      int
	item      *shard.Item[*conn]
	inTx      bool
}

func (c *conn) Rewrite(context.Context, string, []driver.NamedValue) (*pool.Rewritten, error) {
	return nil, nil
}
func (c *conn) Abandon() {}

func (c *conn) Classify(_ context.Context, query string) (pool.Class, error) {
	if query == "SET" {
		return pool.State, nil
	}
	return pool.Volatile, nil
}

func (c *conn) Exec(ctx context.Context, query string, _ []driver.NamedValue) (driver.Result, error) {
	return driver.ResultNoRows, c.pool.OnExec(ctx, query)
}

func (c *conn) Begin(context.Context, int, sql.TxOptions) error { c.inTx = true; return nil }
func (c *conn) Commit(_ context.Context, depth int) error       { return c.Rollback(depth) }
func (c *conn) Rollback(depth int) error                        { c.inTx = depth > 0; return nil }
func (c *conn) Reset(ctx context.Context) error                 { return c.pool.OnExec(ctx, "RESET") }
func (c *conn) Status() pool.Status                             { return pool.Status{Slot: c.slot, InTx: c.inTx, Blocker: -1} }

func (c *conn) Release(bool) {
	c.inTx = false
	c.pool.OnRelease()
	c.pool.gate.Put(c.item)
}
