package sqlite

import (
	"context"
	"database/sql/driver"
	"slices"

	"github.com/dblease/dblease/pool"
)

// To watch a context, modernc starts a goroutine for each statement, which costs as much as a lookup by key. A program
// that has no loop ends in microseconds whatever the data, so it need not be watched.

// explainAfter is how many runs show that a statement is worth examining.
const explainAfter = 8

// queryCompiled runs a kept statement.
func (c *conn) queryCompiled(ctx context.Context, s *statement, args []driver.NamedValue) (driver.Rows, error) {
	if s.bounded {
		// After a schema change the new program may loop, so the authorizer stops SQLite from compiling one.
		c.frozen = true
		rows, err := s.compiled.QueryContext(context.Background(), args)
		if c.frozen = false; !c.recompiled {
			return rows, err
		}
		s.bounded = false
	}
	if s.runs++; s.runs == explainAfter && s.Class&^pool.Volatile == 0 && c.pool.walPath != "" {
		s.bounded = c.loopFree(s, args) // in WAL mode only, since elsewhere a reader can wait for a lock
		c.recompiled = false
	}
	rows, err := s.compiled.QueryContext(ctx, args)
	if c.recompiled {
		s.runs, s.bounded = 0, false
	}
	return rows, err
}

// loopFree reports whether the statement's program uses only instructions that cannot repeat.
func (c *conn) loopFree(s *statement, args []driver.NamedValue) bool {
	program, err := c.ask("EXPLAIN "+s.First, args...)
	return err == nil && !slices.ContainsFunc(program, func(row []driver.Value) bool {
		switch row[1] {
		case "Goto": // the last one leads back from the prologue, which runs once
			return row[3].(int64) <= row[0].(int64) && row[0] != int64(len(program)-1)
		case "Init", "Halt", "Transaction", "TableLock", "OpenRead", "Variable", "Integer", "Int64", "Real", "String8",
			"Null", "Copy", "SCopy", "Affinity", "RealAffinity", "Cast", "MustBeInt", "SeekRowid", "NotExists", "SeekGE",
			"IdxGT", "DeferredSeek", "IdxRowid", "Rowid", "Column", "ResultRow", "DecrJumpZero", "IsNull", "NotNull",
			"If", "IfNot", "IfPos", "NullRow", "Eq", "Ne", "Lt", "Le", "Gt", "Ge", "Add", "Subtract", "Concat", "Noop":
			return false
		}
		return true
	})
}
