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
	Class    pool.Class
	Uses     []Use  // on PostgreSQL, the names that the engine must explain
	First    string // the first statement, without its semicolon
	Script   bool   // there is more than one statement
	Data     bool   // the first statement reads or writes rows, so it is worth keeping compiled
	Queries  bool   // the first statement is or holds a query, so it takes a transaction's snapshot
	Opaque   bool   // it writes, and not only to the tables that it names as targets
	OfServer bool   // it asks about the server or the session, so a standby would answer differently
	Listens  bool   // has a LISTEN
	Pragma   bool   // the first statement is a PRAGMA, which may act as soon as it is compiled

	Schema bool // changes the schema for every connection
	// Alters lists the tables of a statement that changes the schema of those alone. They may prove to be temporary.
	Alters   []sqltext.Name
	Replans  bool // outdates this connection's prepared statements
	Prepares bool // makes or drops prepared statements of its own
	SetsPath bool // may change the schemas in which names are looked up; a role does, through "$user"

	Sets          Settings     // that it may change
	Reauthorizes  bool         // sets the session's authorization, which on older servers drops the role, even after a rollback
	ReadsSettings bool         // calls current_setting
	Perishable    bool         // what the server makes of its text holds for one run only, as with the literal 'now'
	AsksLastWrite bool         // calls last_insert_rowid, lastval or one of their kin
	CountsRows    bool         // has an INSERT, UPDATE or DELETE
	Upserts       bool         // has an INSERT that may update instead
	Inserts       sqltext.Name // the table of its last INSERT or MERGE

	// LocalIf has, for each set_config that may or may not end with the transaction, the number of the parameter that
	// decides it, or else 0.
	LocalIf []int
	Pragmas []string // the names of those that it sets

	Begins             bool // begins a transaction
	Commits, RollsBack bool // ends a whole transaction
	Midway             bool // may commit and then go on, so a failure can leave part of it applied
	OwnTxs             bool // runs transactions of its own, as a CALL may; it is Midway unless it runs inside one
	Chains             bool // ends one transaction and begins the next
	Restarts           bool // goes on after ending a transaction, so what follows may commit by itself
	KeysOn, KeysOff    bool // sets PRAGMA foreign_keys before any transaction boundary of its own
	KeysOffInTx        bool // turns it off inside a transaction of its own

	Drops []string // the last table that each DROP TABLE names; SQLite allows only one
}

// IsRead reports whether the text is one query, and its class shows no effect.
func (v *Verdict) IsRead() bool { return v.Data && !v.Script && v.Class&^pool.Volatile == 0 }

// ReadTest returns a function that reports IsRead for a text.
func ReadTest(dialect sqltext.Dialect) func(string) bool {
	return func(src string) bool {
		verdict := Text(dialect, src)
		return verdict.IsRead()
	}
}

// classifier carries a verdict from one statement of a script to the next.
type classifier struct {
	Verdict
	dialect sqltext.Dialect
	inTx    bool
	wrote   bool // something earlier gives last_insert_rowid and its kin a meaning

	used    map[Use]bool
	locals  map[string]bool // the names that the text itself has given to queries and cursors
	temps   map[string]bool // the temporary tables that earlier statements have made
	lasting bool            // the current statement writes to something other than those
}

// Text classifies a statement or script.
func Text(dialect sqltext.Dialect, src string) Verdict {
	c := classifier{dialect: dialect}
	count, needsLease, lasting := 0, false, false
	for s := range dialect.StatementsKeeping(src, valueMatters) {
		c.Midway = c.Midway || c.Commits
		c.Restarts = c.Commits || c.RollsBack
		c.lasting = false
		class := c.statement(s.Tokens)
		count++
		if count == 1 {
			c.First = s.Text
			c.Data = s.Tokens[0].Is("select", "with", "values", "table", "(", "insert", "update", "delete", "replace")
			c.Pragma = s.Tokens[:min(len(s.Tokens), 4)].Index("pragma") >= 0
		}
		needsLease = needsLease || class.Has(pool.NeedsLease)
		lasting = lasting || c.lasting || class.Has(pool.Doubt) || !class.Has(pool.State|pool.Boundary|pool.Write|pool.Locks)
		c.wrote = c.wrote || class.Has(pool.Write)
		c.Class |= class &^ pool.NeedsLease
	}
	wholeTx := c.Begins && !c.inTx && !c.Class.Has(pool.State) // it needs nothing to follow it
	if needsLease && !lasting && !wholeTx {
		c.Class |= pool.NeedsLease
	}
	c.Script = count > 1
	if count != 1 {
		c.Class |= pool.Volatile
	}
	if c.RollsBack && !c.Script {
		c.Class |= pool.Rollback
	}
	return c.verdict()
}

const onlyState = pool.State | pool.NeedsLease

func (c *classifier) statement(ts sqltext.Tokens) pool.Class {
	verb := ts.At(0)
	if verb.Is("set", "reset", "discard") {
		c.SetsPath = c.SetsPath || !ts.At(1).Is("constraints") && slices.ContainsFunc(ts[:min(len(ts), 4)], namesPath)
		c.setStatement(ts)
	}
	if verb.Is("fetch", "execute") { // their columns are those of a cursor or a statement that may be replaced
		c.Perishable = true
	}
	switch {
	case verb.Is("select", "with", "values", "table", "(", "insert", "update", "delete", "replace", "merge"):
		return c.query(ts)
	case isBoundary(ts):
		return c.boundary(ts)
	case verb.Is("create", "alter", "drop"):
		return c.definition(ts)
	case verb.Is("explain"):
		return c.explain(ts)
	case verb.Is("pragma"):
		return c.pragma(ts)
	case verb.Is("show"):
		c.OfServer = true
		c.ReadsSettings = true
		return pool.Volatile
	case verb.Is("set") && ts.At(1).Is("local", "transaction", "constraints") && !ts.At(2).Is(".", "=", "to"),
		verb.Is("lock", "fetch", "move", "close"):
		return pool.Locks
	case verb.Is("declare"):
		class := c.query(ts[max(ts.Index("for"), 0):])
		if ts.Has("with", "hold") {
			return class | onlyState
		}
		return class | pool.Locks
	case verb.Is("prepare", "deallocate", "discard"):
		c.Prepares = true
		c.Replans = c.Replans || !verb.Is("prepare")
		return onlyState
	case verb.Is("set", "reset", "listen", "unlisten", "load", "attach", "detach"):
		c.Listens = c.Listens || verb.Is("listen")
		return onlyState
	case verb.Is("vacuum", "analyze", "analyse", "reindex", "cluster"):
		c.OwnTxs = true
		c.Opaque = true // each table may have a transaction of its own
		c.target(ts, 1)
		return pool.Write
	case verb.Is("notify", "checkpoint"):
		c.lasting = true
		return pool.Write
	case verb.Is("copy") && ts.At(1).Is("("):
		c.lasting = true
		return c.query(ts[1:])&^pool.NeedsLease | pool.Write
	case verb.Is("copy") && ts.Has("from", "stdin"):
		c.Inserts, _ = c.dialect.NameAt(ts, 1)
		return c.write(ts, 1, Change{Events: Insert})
	case verb.Is("truncate") && ts.Index("cascade") < 0:
		return c.truncate(ts)
	case verb.Is("truncate", "refresh", "grant", "revoke", "comment", "copy"):
		c.Schema = c.Schema || verb.Is("grant", "revoke") // the search path has only the schemas that a role may use
		c.lasting = true
		c.Opaque = true
		return pool.Write
	case verb.Is("call"):
		c.OwnTxs = true
		c.lasting = true
		name, _ := c.dialect.NameAt(ts, 1)
		c.use(Use{Kind: Function, Name: name, Args: AnyCount, Sure: true}) // the count would include its OUT arguments
		return c.query(ts[1:])&^pool.NeedsLease | pool.Write
	case verb.Is("do"):
		c.Schema = true
		c.OwnTxs = c.OwnTxs || slices.ContainsFunc(ts, mayCommit)
		return pool.Write | pool.Doubt
	}
	return pool.Doubt
}

// mayCommit reports whether t is the body of a DO block that might commit.
func mayCommit(t sqltext.Token) bool {
	text := strings.ToLower(t.Text)
	return strings.Contains(text, "commit") || strings.Contains(text, "call")
}

// target notes that the statement writes to the table named at token i.
func (c *classifier) target(ts sqltext.Tokens, i int) sqltext.Name {
	if ts.At(i).Is("only") {
		i++
	}
	name, _ := c.dialect.NameAt(ts, i)
	c.lasting = c.lasting || !c.tempSchema(name.Schema) && (name.Schema != "" || !c.temps[name.Name])
	return name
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
		c.Begins = c.Begins || !verb.Is("savepoint")
		if ts.At(1).Is("immediate", "exclusive") {
			return pool.Boundary | pool.NeedsLease | pool.Write
		}
		return pool.Boundary | pool.NeedsLease
	case verb.Is("release"), ts.Index("to") > 0:
	case ts.Has("and", "chain"):
		c.Commits = c.Commits || verb.Is("commit", "end")
		c.Chains = true
	case ts.At(1).Is("prepared"):
		c.lasting = true
		c.Opaque = true
		return pool.Write
	case verb.Is("rollback", "abort"):
		c.inTx = false
		c.RollsBack = true
	default:
		c.inTx = false
		c.Commits = true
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
	c.OwnTxs = c.OwnTxs || ts.Index("concurrently") > 0
	if !ts[0].Is("create") || !c.temporary(head[1:]) {
		at := 0
		switch {
		case ts[0].Is("create") && head.Index("index") > 0:
			at = ts.Index("on") + 1
		case ts.At(1).Is("table") && !ts[0].Is("create") && (ts[0].Is("alter") || ts.Index(",") < 0):
			at = 2
			if ts.At(2).Is("if") {
				at = 4
			}
		}
		if at == 0 {
			c.lasting = true
		} else if name := c.target(ts, at); c.First == "" {
			c.Alters = []sqltext.Name{name}
		}
		c.Replans = c.Replans || !c.lasting
		if c.lasting || c.dialect == sqltext.SQLite {
			c.Schema = true
			c.Opaque = true
		}
		c.lasting = c.lasting || ts[0].Is("drop") // a script that tidies up loses nothing
		return class&^pool.NeedsLease | pool.Write
	}
	c.Replans = true
	c.lasting = c.lasting || head.Index("trigger") > 0 // later writes may reach any table through it
	if ts.Has("commit", "drop") {
		return class | pool.Locks
	}
	return class | onlyState
}

// temporary reports whether the words after CREATE or INTO make a temporary object, and if so notes its name.
func (c *classifier) temporary(ts sqltext.Tokens) bool {
	i := 0
	for ts.At(i).Is("or", "replace", "global", "local") {
		i++
	}
	declared := ts.At(i).Is("temp", "temporary") && !ts.At(i+1).Is(".")
	if declared {
		i++
	}
	for ts.At(i).Is("table", "view", "sequence", "index", "unique", "trigger", "virtual", "function", "procedure", "type",
		"domain", "recursive", "unlogged", "if", "not", "exists") {
		i++
	}
	name, _ := c.dialect.NameAt(ts, i)
	if !declared && !c.tempSchema(name.Schema) {
		return false
	}
	if c.temps == nil {
		c.temps = map[string]bool{}
	}
	c.temps[name.Name] = true
	return true
}

func (c *classifier) tempSchema(schema string) bool {
	return c.dialect == sqltext.SQLite && schema == "temp" || c.dialect == sqltext.Postgres && schema == "pg_temp"
}

func (c *classifier) explain(ts sqltext.Tokens) pool.Class {
	start := ts[1:].Index("select", "with", "values", "table", "insert", "update", "delete", "merge", "create",
		"execute", "declare", "refresh", "pragma") + 1
	if start > 0 && (ts[:start].Index("analyze", "analyse") > 0 || ts[start].Is("pragma")) {
		return pool.Volatile | c.statement(ts[start:])
	}
	return pool.Volatile
}
