package lease

import (
	"context"
	"database/sql"
	"database/sql/driver"

	"github.com/dblease/dblease/lease/internal/bridge"
	"github.com/dblease/dblease/lease/internal/holder"
)

// This file implements [bridge.Direct].

// heldTx is a transaction whose caller ends it.
type heldTx struct {
	db *DB
	route
}

func (t heldTx) End(ctx context.Context, commit bool) error { return t.db.end(ctx, t.route, commit) }

func (c core) newCall(ctx context.Context, tx bridge.Tx, op holder.Op, query string, args []any) *call {
	held, inTx := tx.(heldTx)
	if !inTx {
		held.route = c.route(ctx)
	}
	call := c.DB.newCall(ctx, held.route, op, query)
	for i, arg := range args {
		call.argBuf = append(call.argBuf, driver.NamedValue{Ordinal: i + 1, Value: arg})
	}
	call.Args = call.argBuf
	return call
}

func (c core) Exec(ctx context.Context, tx bridge.Tx, query string, args []any) error {
	return c.newCall(ctx, tx, holder.Exec, query, args).do()
}

func (c core) Query(ctx context.Context, tx bridge.Tx, query string, args []any) (bridge.Cursor, error) {
	call := c.newCall(ctx, tx, holder.Rows, query, args)
	defer call.recycle()
	r, err := call.run()
	if err != nil {
		return nil, err
	}
	return call.newCursor(r), nil
}

func (c core) Raw(ctx context.Context, tx bridge.Tx, fn func(native any) error) error {
	call := c.newCall(ctx, tx, holder.Raw, "", nil)
	call.Fn = fn
	return call.do()
}

func (c core) Begin(ctx context.Context, tx bridge.Tx, opts sql.TxOptions) (bridge.Tx, error) {
	call := c.newCall(ctx, tx, holder.Begin, "", nil)
	call.Outlives = true
	r, err := call.begin(opts)
	return heldTx{c.DB, r}, err
}
