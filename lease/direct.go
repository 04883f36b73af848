package lease

import (
	"context"
	"database/sql"
	"database/sql/driver"
	"reflect"
	"slices"

	"github.com/jmoiron/sqlx"
	"github.com/jmoiron/sqlx/reflectx"

	"github.com/dblease/dblease/internal/scan"
	"github.com/dblease/dblease/lease/internal/bridge"
	"github.com/dblease/dblease/lease/internal/core"
	"github.com/dblease/dblease/lease/internal/values"
)

// These three methods go round database/sql, for speed. Wherever that could show, they hand over to sqlx.

// ExecContext is [sql.DB.ExecContext], on the lease in ctx.
func (db *DB) ExecContext(ctx context.Context, query string, args ...any) (sql.Result, error) {
	if c := db.direct(ctx, core.Exec, query, args); c != nil {
		return c.exec()
	}
	return db.DB.ExecContext(ctx, query, args...)
}

// GetContext is [sqlx.DB.GetContext], on the lease in ctx.
func (db *DB) GetContext(ctx context.Context, dest any, query string, args ...any) error {
	if c := db.direct(ctx, core.First, query, args); c != nil {
		defer c.recycle()
		r, err := c.run()
		if err != nil {
			return err
		}
		return db.scan(r, dest, (*scan.Plans).Get, (*sqlx.DB).GetContext)
	}
	return db.DB.GetContext(ctx, dest, query, args...)
}

// SelectContext is [sqlx.DB.SelectContext], on the lease in ctx.
func (db *DB) SelectContext(ctx context.Context, dest any, query string, args ...any) error {
	if c := db.direct(ctx, core.All, query, args); c != nil {
		again, err := c.selectInto(dest)
		if again {
			return db.SelectContext(Primary(ctx), dest, query, args...)
		}
		return err
	}
	return db.DB.SelectContext(ctx, dest, query, args...)
}

// direct returns a call, or nil if database/sql has something to say about the arguments.
func (db *DB) direct(ctx context.Context, op core.Op, query string, args []any) *call {
	if db.DB.DB != db.sql {
		return nil
	}
	c := db.newCall(ctx, db.targetOf(ctx), op, query)
	var err error
	c.argBuf, err = db.args.Append(c.argBuf, args)
	if err != nil || slices.ContainsFunc(c.argBuf, func(arg driver.NamedValue) bool { return arg.Name != "" }) {
		c.recycle()
		return nil
	}
	c.Args = c.argBuf
	return c
}

// selectInto runs the query, and scans a large result chunk by chunk, so that it is not in memory twice. It reports
// whether a replica failed midway, so that the primary must answer instead.
func (c *call) selectInto(dest any) (again bool, err error) {
	defer c.recycle()
	if home := c.home; home != nil && home.Ref() { // as with any running statement, the lease's end waits for this one
		defer home.Unref()
	}
	r, err := c.run()
	if err != nil {
		return false, err
	}
	if c.Stream != nil {
		defer c.Stream.Close(false) // only after a failure that matters more
	}
	err = c.db.scan(r, dest, (*scan.Plans).Select, (*sqlx.DB).SelectContext)
	if err != nil || r.Done {
		return false, err
	}
	all := reflect.ValueOf(dest).Elem()
	var parts []reflect.Value
	var more int
	for err == nil && !r.Done {
		r = c.Stream.Next(r)
		part := reflect.New(all.Type())
		err = c.db.scan(r, part.Interface(), (*scan.Plans).Select, (*sqlx.DB).SelectContext)
		parts, more = append(parts, part.Elem()), more+part.Elem().Len()
	}
	all.Grow(more) // once, since each regrowth would leave a copy for the collector
	for _, part := range parts {
		all.Set(reflect.AppendSlice(all, part))
	}
	return c.replica != nil && r.Failure() != nil, err
}

// scan puts rows into dest. That happens outside the lease's turn, since a Scanner may run statements of its own.
func (db *DB) scan(r *values.Result, dest any,
	fast func(*scan.Plans, *reflectx.Mapper, any, scan.Rows) (bool, error),
	exact func(*sqlx.DB, context.Context, any, string, ...any) error,
) error {
	if r.Columns == nil { // the stream was cut off
		return r.Failure()
	}
	if r.Failure() == nil {
		if done, err := fast(&db.plans, db.Mapper, dest, scan.Rows{Columns: r.Columns.Names, Values: r.Values}); done {
			return err
		}
	}
	rows := &cursor{first: *r}
	rows.chunk = &rows.first
	rows.first.Done = true
	return exact(db.DB, bridge.Replay(rows), dest, "")
}

// Raw calls fn with the driver's own connection: a *pgx.Conn, or modernc's driver.Conn. It is for what SQL cannot do,
// such as COPY, LISTEN or a backup. It counts as a write that sets connection state, and joins the InTx in ctx.
//
// fn has the lease's turn, so it must not run statements on that lease, and it must not keep the connection.
func (db *DB) Raw(ctx context.Context, fn func(native any) error) error {
	c := db.newCall(ctx, db.targetOf(ctx), core.Raw, "")
	c.Fn = fn
	return c.do()
}
