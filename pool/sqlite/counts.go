package sqlite

import (
	"context"
	"database/sql/driver"
	"errors"
	"fmt"
	"regexp"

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

	question compiledStmt // asks for them; nil until it is needed

	// While an INSERT runs and the ID is stale: the statement, the ID, and whether it may update a row of that ID.
	insert    *statement
	id        int64
	mayUpdate bool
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
		if s.Script && s.Inserts.Name != "" { // too much happens in it for watchInsert
			asked |= lastID
		}
	}
	if asked&c.inherited.stale == 0 {
		return nil
	}
	return c.resetCounts()
}

// resetCounts sets the stale counts to 0, and keeps the other. It expires the connection's compiled statements.
func (c *conn) resetCounts() error {
	old := c.counts()
	if want := old.without(c.inherited.stale); want != old {
		c.setCounts(want)
		if c.counts() != want {
			return errors.New("dblease: cannot reset the last inserted ID that an earlier lease has left")
		}
	}
	c.inherited.stale = 0
	return nil
}

// counts asks for both numbers. That touches no file, so it cannot fail.
func (c *conn) counts() result {
	defer c.hush()()
	ctx, row := context.Background(), []driver.Value{int64(0), int64(0)}
	if c.inherited.question == nil {
		compiled, err := c.native.PrepareContext(ctx, "SELECT last_insert_rowid(), changes()")
		if err != nil {
			return result{}
		}
		c.inherited.question = compiled.(compiledStmt)
	}
	if rows, err := c.inherited.question.QueryContext(ctx, nil); err == nil {
		_ = rows.Next(row)
		_ = rows.Close()
	}
	return result{row[0].(int64), row[1].(int64)}
}

// setCounts leaves it to its caller to check the outcome.
func (c *conn) setCounts(want result) {
	if c.value("PRAGMA query_only") == int64(1) {
		_ = c.run("PRAGMA query_only = off")
		defer func() { _ = c.run("PRAGMA query_only = on") }()
	}
	_ = c.run("CREATE TEMP TABLE dblease_counts (n)")
	// This fails at its second row, and so sets the ID with no change for total_changes to count.
	_ = c.run(fmt.Sprintf("INSERT INTO temp.dblease_counts (rowid) VALUES (%d), (%[1]d)", want.id))
	_ = c.run(fmt.Sprintf(`WITH RECURSIVE n AS (SELECT 1 UNION ALL SELECT 1 FROM n LIMIT %d)
		REPLACE INTO temp.dblease_counts (rowid) SELECT %d FROM n`, want.rows, want.id))
	_ = c.run("DROP TABLE temp.dblease_counts")
	c.committed = false
	c.rolledBack = false
}

// watchInsert comes before a single statement runs.
func (c *conn) watchInsert(s *statement) {
	in := &c.inherited
	if in.stale&lastID != 0 && s.Inserts.Name != "" {
		in.insert = s
		in.id = c.counts().id
		in.mayUpdate = s.Upserts && c.hasRow(s.Inserts, in.id)
	}
}

// hasRow is false for a view, and for a table without row IDs.
func (c *conn) hasRow(table sqltext.Name, id int64) bool {
	from := quoteName(table.Name)
	if table.Schema != "" {
		from = quoteName(table.Schema) + "." + from
	}
	return c.value(fmt.Sprintf("SELECT 1 FROM %s WHERE _rowid_ = %d", from, id)) != nil
}

// noteCounts follows a statement, and returns its result as the holder may see it. ran is nil if it failed or had rows.
func (c *conn) noteCounts(ran driver.Result) driver.Result {
	in := &c.inherited
	if in.stale == 0 || ran == nil && in.insert == nil {
		return ran
	}
	var now result
	if ran != nil {
		now.id, _ = ran.LastInsertId() // modernc's never fail
		now.rows, _ = ran.RowsAffected()
	} else {
		now = c.counts()
	}
	// An ID that has not changed may still be the statement's own, since tables share their numbers.
	if s := in.insert; s != nil && (now.id != in.id || now.rows > 0 && !in.mayUpdate && c.hasRow(s.Inserts, in.id)) {
		in.stale &^= lastID
	}
	in.insert = nil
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
