package lease

import (
	"context"
	"database/sql"
	"database/sql/driver"
	"slices"

	"github.com/jmoiron/sqlx"
	"github.com/jmoiron/sqlx/reflectx"

	"github.com/dblease/dblease/internal/scan"
	"github.com/dblease/dblease/lease/internal/bridge"
	"github.com/dblease/dblease/lease/internal/holder"
)

// These three methods go round database/sql, for speed. Wherever that could show, they hand over to sqlx.

// ExecContext is [sql.DB.ExecContext], on the lease in ctx.
func (db *DB) ExecContext(ctx context.Context, query string, args ...any) (sql.Result, error) {
	if c := db.direct(ctx, holder.Exec, query, args); c != nil {
		return c.exec()
	}
	return db.DB.ExecContext(ctx, query, args...)
}

// GetContext is [sqlx.DB.GetContext], on the lease in ctx.
func (db *DB) GetContext(ctx context.Context, dest any, query string, args ...any) error {
	if c := db.direct(ctx, holder.First, query, args); c != nil {
		return c.readInto(dest, (*scan.Plans).Get, (*sqlx.DB).GetContext)
	}
	return db.DB.GetContext(ctx, dest, query, args...)
}

// SelectContext is [sqlx.DB.SelectContext], on the lease in ctx.
func (db *DB) SelectContext(ctx context.Context, dest any, query string, args ...any) error {
	if c := db.direct(ctx, holder.All, query, args); c != nil {
		return c.readInto(dest, (*scan.Plans).Select, (*sqlx.DB).SelectContext)
	}
	return db.DB.SelectContext(ctx, dest, query, args...)
}

// direct returns a call, or nil if database/sql has something to say about the arguments.
func (db *DB) direct(ctx context.Context, op holder.Op, query string, args []any) *call {
	if db.DB.DB != db.sql {
		return nil
	}
	c := db.newCall(ctx, db.route(ctx), op, query)
	var err error
	c.argBuf, err = db.args.Append(c.argBuf, args)
	if err != nil || slices.ContainsFunc(c.argBuf, func(arg driver.NamedValue) bool { return arg.Name != "" }) {
		c.recycle()
		return nil
	}
	c.Args = c.argBuf
	return c
}

// readInto runs the query and scans outside the lease's turn, since a Scanner may run statements of its own.
func (c *call) readInto(dest any,
	fast func(*scan.Plans, *reflectx.Mapper, any, scan.Rows) (bool, error),
	exact func(*sqlx.DB, context.Context, any, string, ...any) error,
) error {
	defer c.recycle()
	r, err := c.run()
	if err != nil {
		return err
	}
	if r.Failure() == nil {
		if done, err := fast(&c.db.plans, c.db.Mapper, dest, scan.Rows{Columns: r.Columns.Names, Values: r.Values}); done {
			return err
		}
	}
	return exact(c.db.DB, bridge.Replay(&cursor{first: *r, chunk: r}), dest, c.Query)
}

// Raw calls fn with the driver's own connection: a *pgx.Conn, or modernc's driver.Conn. It is for what SQL cannot do,
// such as COPY, LISTEN or a backup. It counts as a write that sets connection state, and joins the InTx in ctx.
//
// fn has the lease's turn, so it must not run statements on that lease, and it must not keep the connection.
func (db *DB) Raw(ctx context.Context, fn func(native any) error) error {
	c := db.newCall(ctx, db.route(ctx), holder.Raw, "")
	c.Fn = fn
	return c.do()
}
