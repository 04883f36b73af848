// Package classify decides what a statement is: a plain read, a volatile read, a write or connection state.
//
// [Text] reads the statement's own words. What it cannot know, the nature of the functions called, a backend asks of
// its engine and judges with the rules in functions.go.
package classify

import (
	"slices"
	"strings"

	"github.com/dblease/dblease/internal/sqltext"
	"github.com/dblease/dblease/pool"
)

// Verdict is what the text of a statement or script shows.
type Verdict struct {
	Class  pool.Class
	Calls  []string // names followed by "(", in lower case, which the engine may know as functions
	First  string   // the first statement, without its semicolon
	Script bool     // there is more than one statement
	Data   bool     // the first statement reads or writes rows, so it is worth keeping compiled
	Pragma bool     // the first statement is a PRAGMA, which may act as soon as it is compiled

	Schema   bool // changes the schema for every connection
	Replans  bool // outdates this connection's prepared statements
	Prepares bool // makes or drops prepared statements of its own
	SetsPath bool // may change the schemas in which names are looked up; a role does, through "$user"
	ReadOnly bool // may ask for read-only transactions

	Commits, RollsBack bool // ends a whole transaction
	KeysOn, KeysOff    bool // sets PRAGMA foreign_keys before any transaction boundary of its own
	KeysOffInTx        bool // turns it off inside a transaction of its own

	Drops []string // the last table that each DROP TABLE names; SQLite allows only one
}

// classifier carries a verdict from one statement of a script to the next.
type classifier struct {
	Verdict
	dialect sqltext.Dialect
	inTx    bool
	wrote   bool // something earlier gives last_insert_rowid and its kin a meaning
}

// Text classifies a statement or script.
func Text(dialect sqltext.Dialect, src string) Verdict {
	c := classifier{dialect: dialect}
	count, needsLease, lasting := 0, false, false
	for s := range dialect.Statements(src) {
		class := c.statement(s.Tokens)
		if count++; count == 1 {
			c.First = s.Text
			c.Data = s.Tokens[0].Is("select", "with", "values", "insert", "update", "delete", "replace")
			c.Pragma = s.Tokens[:min(len(s.Tokens), 4)].Index("pragma") >= 0
		}
		needsLease = needsLease || class.Has(pool.NeedsLease)
		lasting = lasting || !class.Has(pool.State|pool.Boundary) || class.Has(pool.Write) && !class.Has(pool.Boundary)
		c.wrote = c.wrote || class.Has(pool.Write)
		c.Class |= class &^ pool.NeedsLease
	}
	if needsLease && !lasting {
		c.Class |= pool.NeedsLease
	}
	if c.Script = count > 1; count != 1 {
		c.Class |= pool.Volatile
	}
	slices.Sort(c.Calls)
	c.Calls = slices.Compact(c.Calls)
	return c.Verdict
}

const onlyState = pool.State | pool.NeedsLease

func (c *classifier) statement(ts sqltext.Tokens) pool.Class {
	verb := ts.At(0)
	if verb.Is("set", "begin", "start") {
		c.ReadOnly = c.ReadOnly || ts.Has("read", "only") ||
			slices.ContainsFunc(ts, func(t sqltext.Token) bool { return strings.HasSuffix(t.Value(), "read_only") })
	}
	if verb.Is("set", "reset", "discard") {
		c.SetsPath = c.SetsPath || slices.ContainsFunc(ts[:min(len(ts), 4)], namesPath)
	}
	switch {
	case verb.Is("select", "with", "values", "table", "(", "insert", "update", "delete", "replace", "merge"):
		return c.query(ts)
	case verb.Is("begin", "start", "savepoint", "commit", "end", "rollback", "abort", "release"),
		verb.Is("prepare") && ts.At(1).Is("transaction"):
		return c.boundary(ts)
	case verb.Is("create", "alter", "drop"):
		return c.definition(ts)
	case verb.Is("explain"):
		return c.explain(ts)
	case verb.Is("pragma"):
		return c.pragma(ts)
	case verb.Is("show"):
		return pool.Volatile
	case verb.Is("set") && ts.At(1).Is("local", "transaction", "constraints"), verb.Is("lock", "fetch", "move", "close"):
		return pool.Locks
	case verb.Is("declare"):
		if class := c.query(ts[1:]) | pool.Locks; !ts.Has("with", "hold") {
			return class
		}
		return onlyState
	case verb.Is("prepare", "deallocate", "discard"):
		c.Prepares, c.Replans = true, c.Replans || !verb.Is("prepare")
		return onlyState
	case verb.Is("set", "reset", "listen", "unlisten", "load", "attach", "detach"):
		return onlyState
	case verb.Is("truncate", "vacuum", "analyze", "reindex", "cluster", "refresh", "grant", "revoke", "comment",
		"notify", "checkpoint", "copy"):
		return pool.Write
	case verb.Is("do", "call"):
		c.Schema = c.Schema || verb.Is("do")
		return pool.Write | pool.Doubt
	}
	return pool.Doubt
}

// namesPath reports whether t names a setting on which the search path depends.
func namesPath(t sqltext.Token) bool {
	switch t.Value() {
	case "search_path", "schema", "role", "authorization", "session_authorization", "all":
		return true
	}
	return false
}

func (c *classifier) boundary(ts sqltext.Tokens) pool.Class {
	switch verb := ts[0]; {
	case verb.Is("begin", "start", "savepoint"):
		c.inTx = true
		if ts.At(1).Is("immediate", "exclusive") {
			return pool.Boundary | pool.NeedsLease | pool.Write
		}
		return pool.Boundary | pool.NeedsLease
	case verb.Is("release"), ts.Index("to") > 0:
	case ts.At(1).Is("prepared"):
		return pool.Write
	case verb.Is("rollback", "abort"):
		c.inTx, c.RollsBack = false, true
	default:
		c.inTx, c.Commits = false, true
	}
	return pool.Boundary
}

func (c *classifier) definition(ts sqltext.Tokens) pool.Class {
	head := ts
	if end := ts.Index("(", "as", "on"); end > 0 {
		head = ts[:end]
	}
	if ts[0].Is("drop") && ts.At(1).Is("table") {
		c.Drops = append(c.Drops, strings.Clone(ts[len(ts)-1].Value()))
	}
	var class pool.Class
	if as := ts.Index("as"); as > 0 && head.Index("table", "materialized") > 0 {
		class = c.query(ts[as+1:]) // its query runs now, unlike that of a view or function
	}
	if !ts[0].Is("create") || !temporary(head[1:]) {
		c.Schema = true
		return class&^pool.NeedsLease | pool.Write
	}
	c.Replans = true
	if ts.Has("commit", "drop") {
		return class | pool.Locks
	}
	return class | onlyState
}

// temporary reports whether the words after CREATE or INTO make a temporary object.
func temporary(ts sqltext.Tokens) bool {
	i := 0
	for ts.At(i).Is("or", "replace", "global", "local") {
		i++
	}
	schema := ts.At(ts.Index(".") - 1).Value()
	return ts.At(i).Is("temp", "temporary") || schema == "temp" || schema == "pg_temp"
}

func (c *classifier) explain(ts sqltext.Tokens) pool.Class {
	start := ts[1:].Index("select", "with", "values", "table", "insert", "update", "delete", "merge", "create",
		"execute", "declare", "refresh", "pragma") + 1
	if start > 0 && (ts[:start].Index("analyze", "analyse") > 0 || ts[start].Is("pragma")) {
		return pool.Volatile | c.statement(ts[start:])
	}
	return pool.Volatile
}
