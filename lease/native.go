package lease

import (
	"context"
	"database/sql"
	"database/sql/driver"

	"github.com/dblease/dblease/lease/internal/bridge"
	"github.com/dblease/dblease/lease/internal/core"
	"github.com/dblease/dblease/pool"
)

// This file implements [bridge.Direct].

// heldTx is a transaction whose caller ends it.
type heldTx struct {
	db *DB
	target
}

func (t *heldTx) End(ctx context.Context, commit bool) error { return t.db.end(ctx, t.target, commit) }

func (t *heldTx) RunHooks() { t.tx.RunHooks() }

func (t *heldTx) CountAsCommitted() { t.tx.CountAsCommitted() }

func (t *heldTx) Join(ctx context.Context) context.Context {
	s := t.db.inside(ctx, t.target)
	s.innermost = true
	return s
}

func (b bridged) newCall(ctx context.Context, tx bridge.Tx, op core.Op, query string) *call {
	if held, ok := tx.(*heldTx); ok {
		to := held.target
		to.tx = to.tx.Innermost()
		return b.DB.newCall(ctx, to, op, query)
	}
	return b.DB.newCall(ctx, b.targetOf(ctx), op, query)
}

func (b bridged) Send(ctx context.Context, tx bridge.Tx, r bridge.Request) (bridge.Cursor, error) {
	op := [...]core.Op{pool.Exec: core.Exec, pool.Query: core.Rows, pool.Raw: core.Raw, pool.Check: core.Check}[r.Form]
	c := b.newCall(ctx, tx, op, r.SQL)
	defer c.recycle()
	for i, arg := range r.Args {
		c.argBuf = append(c.argBuf, driver.NamedValue{Ordinal: i + 1, Value: arg})
	}
	c.Args = c.argBuf
	c.Fn = r.Fn
	c.Native = r.Native
	c.Prepared = r.Prepared
	result, err := c.run()
	if err != nil || op != core.Rows {
		return nil, err
	}
	return c.newCursor(result), nil
}

func (b bridged) InTx(ctx context.Context) bool { return b.targetOf(ctx).tx != nil }

func (b bridged) Begin(ctx context.Context, tx bridge.Tx, opts sql.TxOptions, begin string) (bridge.Tx, error) {
	c := b.newCall(ctx, tx, core.Begin, begin)
	c.Outlives = true
	begun, err := c.begin(opts)
	return &heldTx{b.DB, begun}, err
}
