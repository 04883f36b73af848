// Package fakepool is a pool with no database, for tests that put a race in order by hand under testing/synctest.
// Whatever concerns SQL belongs on a real engine.
package fakepool

import (
	"context"
	"database/sql/driver"
	"strings"
	"time"

	"github.com/dblease/dblease/internal/lender"
	"github.com/dblease/dblease/internal/writelock"
	"github.com/dblease/dblease/pool"
)

// Pool implements [pool.Pool]. Set its hooks before it is used.
type Pool struct {
	OnExec    func(ctx context.Context, query string) error // stands for the statement, and may block
	OnRelease func()                                        // runs before the slot is free, and may block

	cfg   pool.Config
	slots *lender.Lender
	conns []conn
}

// New returns a pool with the size and the timeouts in cfg.
func New(cfg pool.Config) *Pool {
	cfg.URL = "fake"
	cfg, _ = cfg.Resolve() // a test's own settings
	return &Pool{
		OnExec:    func(context.Context, string) error { return nil },
		OnRelease: func() {},
		cfg:       cfg,
		slots:     lender.New(lender.Config{Size: cfg.Size, Timeout: cfg.Timeout, ReclaimIdle: cfg.ReclaimIdle, Epoch: time.Now()}),
		conns:     make([]conn, cfg.Size),
	}
}

// Slots implements [pool.Pool].
func (p *Pool) Slots() *lender.Lender { return p.slots }

// WriteLock implements [pool.Pool].
func (p *Pool) WriteLock() *writelock.Lock { return nil }

// Connect implements [pool.Pool].
func (p *Pool) Connect(_ context.Context, slot int, _ time.Duration) (pool.Conn, error) {
	p.conns[slot] = conn{pool: p}
	return &p.conns[slot], nil
}

// OnRefusal implements [pool.Pool].
func (p *Pool) OnRefusal(func(string)) {}

// WatchReplicas implements [pool.Pool].
func (p *Pool) WatchReplicas(func() uint64, func(string, string)) []pool.Replica { return nil }

// SlowAfter implements [pool.Pool].
func (p *Pool) SlowAfter() time.Duration { return pool.MinSlowAfter }

// Info implements [pool.Pool].
func (p *Pool) Info() pool.Info {
	mayBeRead := func(query string) bool { return strings.HasPrefix(query, "SELECT") }
	return pool.Info{Config: p.cfg, Mask: func(query string) string { return query }, MayBeRead: mayBeRead}
}

// Stats implements [pool.Pool].
func (p *Pool) Stats() pool.Stats { return pool.StatsOf(p.slots) }

// Close implements [pool.Pool].
func (p *Pool) Close(ctx context.Context) error { return p.slots.Close(ctx, func() {}) }

// conn takes the text "SET" for connection state, and any other for a read. It has no rows.
type conn struct {
	pool *Pool
	inTx bool
}

func (c *conn) outcome(err error) pool.Outcome {
	return pool.Outcome{Err: err, InTx: c.inTx, Result: driver.ResultNoRows}
}

func (c *conn) Prepare(_ context.Context, r *pool.Request) (pool.Statement, pool.Outcome) {
	if r.SQL == "SET" {
		return pool.Statement{Class: pool.State}, c.outcome(nil)
	}
	return pool.Statement{Class: pool.Volatile, Portable: true}, c.outcome(nil)
}

func (c *conn) Run(ctx context.Context, _ pool.Statement, r *pool.Request) (pool.Rows, pool.Outcome) {
	return nil, c.outcome(c.pool.OnExec(ctx, r.SQL))
}

func (c *conn) Tx(_ context.Context, r pool.TxRequest) pool.Outcome {
	c.inTx = r.Op == pool.Begin || r.Depth > 0
	return c.outcome(nil)
}

func (c *conn) Reset(ctx context.Context) pool.Outcome { return c.outcome(c.pool.OnExec(ctx, "RESET")) }
func (c *conn) Skip() pool.Outcome                     { return c.outcome(nil) }
func (c *conn) Abandon() pool.Outcome                  { return c.outcome(nil) }
func (c *conn) Release(bool)                           { c.pool.OnRelease() }
