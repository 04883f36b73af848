package sqlite

import (
	"database/sql/driver"
	"fmt"
	"regexp"

	"modernc.org/sqlite"

	"github.com/dblease/dblease/internal/classify"
	"github.com/dblease/dblease/internal/sqltext"
	"github.com/dblease/dblease/pool"
)

// A connection remembers the last row ID that it inserted, and how many rows it last changed. Each holder must find both at 0,
// as on a new connection. modernc has no call that resets them, and doing so in SQL is slow. So they are only hidden from a
// Result, and are reset when a statement is about to ask for them.

// counts is a set of those two numbers.
type counts uint8

const (
	lastID counts = 1 << iota
	changedRows
)

// inheritance is what a connection knows of the counts that earlier holders have left.
type inheritance struct {
	left  counts // which the next holder will inherit
	stale counts // which are still an earlier holder's

	// While a statement that may insert is watched: the ID before it, and whether it has inserted that same ID.
	watching, repeated bool
	id                 int64
}

var countFunction = regexp.MustCompile(`(?i)\b(last_insert_rowid|changes)\W*\(`)

// countsIn returns the counts whose functions a text seems to call.
func countsIn(text string) (found counts) {
	for _, call := range countFunction.FindAllStringSubmatch(text, -1) {
		found |= countOf(sqltext.FoldASCII(call[1]))
	}
	return found
}

func countOf(function string) counts {
	switch function {
	case "last_insert_rowid":
		return lastID
	case "changes":
		return changedRows
	}
	return 0
}

// hideCounts resets the stale counts if a statement could see one of them.
func (c *conn) hideCounts(s *statement) error {
	if c.inherited.stale == 0 {
		return nil
	}
	asked := s.asks
	if s.compiled == nil && (s.Data || s.Script || s.Class.Has(pool.Write)) { // the authorizer has not heard it yet
		c.learn()
		asked |= c.schemaAsks
		if s.AsksLastWrite {
			asked |= countsIn(s.query)
		}
	}
	if asked&c.inherited.stale == 0 {
		return nil
	}
	return c.resetCounts()
}

// resetCounts sets the stale counts to 0, and keeps the other. It expires the connection's compiled statements.
func (c *conn) resetCounts() error {
	now, err := c.ask("SELECT last_insert_rowid(), changes()")
	if err != nil {
		return err
	}
	old := result{now[0][0].(int64), now[0][1].(int64)}
	if want := old.without(c.inherited.stale); want != old {
		err = c.run(fmt.Sprintf(`CREATE TEMP TABLE IF NOT EXISTS dblease_counts (n);
			REPLACE INTO temp.dblease_counts (rowid) VALUES (%d);
			WITH RECURSIVE n AS (SELECT 1 UNION ALL SELECT 1 FROM n LIMIT %d) REPLACE INTO temp.dblease_counts (rowid) SELECT %[1]d FROM n;
			DROP TABLE temp.dblease_counts`, want.id, want.rows))
		c.committed = false
	}
	if err != nil {
		return fmt.Errorf("dblease: cannot reset the last inserted ID that an earlier lease has left: %w", err)
	}
	c.inherited.stale = 0
	return nil
}

// watchInserts comes before a statement runs. An ID that has not changed afterwards may still be the statement's own, since
// tables share their numbers, and only SQLite's hook can tell.
func (c *conn) watchInserts(s *statement) {
	in := &c.inherited
	if in.stale&lastID == 0 || !s.CountsRows || s.compiled != nil && !s.inserts {
		return
	}
	in.id, _ = c.value("SELECT last_insert_rowid()").(int64)
	in.watching, in.repeated = true, false
	c.native.RegisterPreUpdateHook(func(row sqlite.SQLitePreUpdateData) {
		if row.NewRowID == in.id && row.Op == int32(sqlite.AuthInsert) && row.Depth() == 0 {
			in.repeated = true
		}
	})
}

// noteCounts follows a statement, and returns its result as the holder may see it. ran is nil if it failed or had rows.
func (c *conn) noteCounts(ran driver.Result) driver.Result {
	in := &c.inherited
	if in.stale == 0 {
		return ran
	}
	var now result
	if ran != nil {
		now.id, _ = ran.LastInsertId() // modernc's never fail
		now.rows, _ = ran.RowsAffected()
	} else if in.watching {
		now.id, _ = c.value("SELECT last_insert_rowid()").(int64)
	}
	if in.watching {
		c.native.RegisterPreUpdateHook(nil)
		if in.repeated || now.id != in.id {
			in.stale &^= lastID
		}
		in.watching = false
	}
	if ran == nil {
		return nil
	}
	return now.without(in.stale)
}

// noteChange follows a statement that has run to its end.
func (in *inheritance) noteChange(s *classify.Verdict) {
	if s.CountsRows {
		in.stale &^= changedRows
	}
}

// result implements [driver.Result].
type result struct{ id, rows int64 }

func (r result) LastInsertId() (int64, error) { return r.id, nil }
func (r result) RowsAffected() (int64, error) { return r.rows, nil }

func (r result) without(hidden counts) result {
	if hidden&lastID != 0 {
		r.id = 0
	}
	if hidden&changedRows != 0 {
		r.rows = 0
	}
	return r
}
