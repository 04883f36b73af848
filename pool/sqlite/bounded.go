package sqlite

import (
	"context"
	"database/sql/driver"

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
		c.frozen = false
		if !c.recompiled {
			return rows, err
		}
		s.bounded = false
	}
	s.runs++
	if s.runs == explainAfter && s.Class&^pool.Volatile == 0 {
		s.bounded = loopFree(c.explain(s, args)) && c.pool.walPath != "" // in other modes a reader can wait for a lock
	}
	return s.compiled.QueryContext(ctx, args)
}
