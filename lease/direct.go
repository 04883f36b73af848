package lease

import (
	"context"
	"database/sql"

	"github.com/jmoiron/sqlx"
	"github.com/jmoiron/sqlx/reflectx"

	"github.com/dblease/dblease/internal/scan"
)

// These three methods go round database/sql, for speed. Wherever that could show, they hand over to sqlx.

// ExecContext is [sql.DB.ExecContext], on the lease in ctx.
func (db *DB) ExecContext(ctx context.Context, query string, args ...any) (sql.Result, error) {
	c := db.direct(ctx, query, args)
	if c == nil {
		return db.DB.ExecContext(ctx, query, args...)
	}
	defer c.recycle()
	return c.exec()
}

// GetContext is [sqlx.DB.GetContext], on the lease in ctx.
func (db *DB) GetContext(ctx context.Context, dest any, query string, args ...any) error {
	if c := db.direct(ctx, query, args); c != nil {
		return c.readInto(dest, wantFirst, (*scan.Plans).Get, (*sqlx.DB).GetContext)
	}
	return db.DB.GetContext(ctx, dest, query, args...)
}

// SelectContext is [sqlx.DB.SelectContext], on the lease in ctx.
func (db *DB) SelectContext(ctx context.Context, dest any, query string, args ...any) error {
	if c := db.direct(ctx, query, args); c != nil {
		return c.readInto(dest, wantAll, (*scan.Plans).Select, (*sqlx.DB).SelectContext)
	}
	return db.DB.SelectContext(ctx, dest, query, args...)
}

// direct returns a call, or nil if database/sql has something to say about the arguments.
func (db *DB) direct(ctx context.Context, query string, args []any) *call {
	if db.DB.DB != db.sql {
		return nil
	}
	c := db.newCall(ctx, db.route(ctx), query)
	for i, arg := range args {
		value, err := db.namedValue(i, arg)
		if err != nil || value.Name != "" {
			c.recycle()
			return nil
		}
		c.argBuf = append(c.argBuf, value)
	}
	c.args = c.argBuf
	return c
}

// readInto runs the query and scans outside the lease's turn, since a Scanner may run statements of its own.
func (c *call) readInto(dest any, want appetite,
	fast func(*scan.Plans, *reflectx.Mapper, any, scan.Rows) (bool, error),
	exact func(*sqlx.DB, context.Context, any, string, ...any) error,
) error {
	defer c.recycle()
	r, _, err := c.read(want)
	if err != nil {
		return err
	}
	if r.err == nil && r.closeErr == nil {
		if done, err := fast(&c.db.plans, c.db.Mapper, dest, scan.Rows{Columns: r.columns.Names, Values: r.values}); done {
			return err
		}
	}
	return exact(c.db.DB, replay{context.Background(), r}, dest, c.query)
}

// replay is a context that makes the bridge answer a query with rows that have already been read.
type replay struct {
	context.Context
	result *result
}
