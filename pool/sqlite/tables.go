package sqlite

import (
	"database/sql/driver"
	"fmt"
	"hash/crc32"
	"regexp"
	"slices"
	"strings"
	"sync/atomic"

	"modernc.org/sqlite"

	"github.com/dblease/dblease/internal/classify"
	"github.com/dblease/dblease/internal/schema"
	"github.com/dblease/dblease/internal/sqltext"
	"github.com/dblease/dblease/pool"
)

// This file finds out which functions and tables a statement uses.

// cookie is SQLite's count of schema changes, plus one, as it was first seen under a version.
type cookie struct{ atomic.Int64 }

// schemaView is what a connection knows of the schema.
type schemaView struct {
	version    *schema.Version[cookie]
	tables     map[tableName]table // nil until it is needed
	joins      bool                // a view may join by USING or NATURAL
	schemaAsks counts              // that a view or a trigger may ask for
	changes    schema.Changes[cookie]
}

type tableName struct{ database, name string }

// table is what reading or writing one name involves.
type table struct {
	reach   pool.Tables
	virtual bool
	unsure  bool // it is not in the schema, so it may be a common table expression or a virtual table
	live    bool // it changes with no write, as one written in Go may
}

// heard is what the authorizer has reported of a statement, through views and triggers too.
type heard struct {
	reads, writes []tableName
	timed         []string // the tables that it writes, or whose times it reads, if their forms differ
	asks          counts
	asksTotal     bool // it calls total_changes
	suspect       string
	depends       *pool.Reach         // worked out from reads, once it is needed
	parameters    []driver.NamedValue // with no values, for EXPLAIN
}

// authorize hears from SQLite what the statement being compiled uses. That also happens in the middle of a run, after a
// schema change.
func (c *conn) authorize(action sqlite.AuthorizerActionCode, name, function, database, _ string) sqlite.AuthorizerReturnCode {
	s := c.listener
	if s == nil {
		return sqlite.AuthorizerOK
	}
	c.recompiled = true
	if c.frozen {
		return sqlite.AuthorizerDeny
	}
	used := tableName{database, sqltext.FoldASCII(name)}
	switch action {
	case sqlite.AuthFunction:
		class, known := c.pool.functions[sqltext.FoldASCII(function)]
		if !known {
			class = pool.Doubt
		}
		s.Class |= class
		if class.Has(pool.Doubt) {
			s.suspect = function
		}
		s.asks |= countOf(sqltext.FoldASCII(function))
		s.asksTotal = s.asksTotal || sqltext.FoldASCII(function) == "total_changes"
	case sqlite.AuthTransaction, sqlite.AuthSavepoint:
		c.boundaries++
	case sqlite.AuthPragma:
		if value := function; c.endangersOthers(name, value, database) {
			return sqlite.AuthorizerIgnore
		}
	case sqlite.AuthRead:
		s.noteTimes(c.pool.times, used.name, function)
		if !s.Script && !slices.Contains(s.reads, used) {
			s.reads = append(s.reads, used)
			s.depends = nil
		}
	case sqlite.AuthInsert, sqlite.AuthUpdate, sqlite.AuthDelete:
		s.noteTimes(c.pool.times, used.name, "")
		if !s.Opaque && !slices.Contains(s.writes, used) {
			s.writes = append(s.writes, used)
		}
	}
	return sqlite.AuthorizerOK
}

// hush keeps this package's own statements from being taken for the user's, until the returned function is called.
func (c *conn) hush() func() {
	listener := c.listener
	c.listener = nil
	return func() { c.listener = listener }
}

func (s *statement) noteParameters(args []driver.NamedValue) {
	if s.isRead() && len(s.parameters) != len(args) {
		s.parameters = slices.Clone(args)
		for i := range args {
			s.parameters[i].Value = nil
		}
	}
}

// keepUp looks for another process's schema changes if that is due, and forgets what any change has outdated.
func (c *conn) keepUp() {
	watch := c.pool.schema
	if began, due := watch.Due(); due && !c.inTx {
		if !c.confirm(watch.Current()) {
			watch.Advance()
		}
		watch.Looked(began)
	}
	if current := watch.Current(); c.version != current {
		c.kept.Purge()
		c.version = current
		c.tables = nil
		if !c.inTx && c.confirm(current) {
			c.value("SELECT 1 FROM sqlite_schema LIMIT 1") // SQLite reads the new schema only when a statement runs
		} else if !c.inTx {
			watch.Doubt()
		}
	}
}

// confirm reports whether the schema is as it was when the version was first used.
func (c *conn) confirm(v *schema.Version[cookie]) bool {
	count, ok := c.value("PRAGMA main.schema_version").(int64)
	return ok && (v.Known.CompareAndSwap(0, count+1) || v.Known.Load() == count+1)
}

// follow notes the tables that a statement may have written.
func (c *conn) follow(v *classify.Verdict) {
	if v.Opaque || v.Class.Has(pool.Doubt) {
		c.changes.Add(c.version, pool.AllTables())
	} else if s := c.listener; s != nil && v.Class.Has(pool.Write) {
		for _, name := range s.writes {
			c.changes.Add(c.version, c.table(name).reach)
		}
	}
}

// reachOf says what the answer to a read depends on.
func (c *conn) reachOf(s *statement) pool.Reach {
	if s.depends == nil {
		reach, virtual, unsure := pool.Reach{Repeatable: true, Outdated: &c.version.Outdated}, 0, false
		for _, name := range s.reads {
			t := c.table(name)
			reach.Tables = schema.Union(reach.Tables, t.reach...)
			reach.Repeatable = reach.Repeatable && !t.live
			unsure = unsure || t.unsure
			if t.virtual {
				virtual++
			}
		}
		c.learn()
		if unsure {
			c.addFromProgram(s, &reach, 0)
		} else if c.joins || joinsByName(s.query) {
			c.addFromProgram(s, &reach, virtual)
		}
		s.depends = &reach
	}
	return *s.depends
}

func joinsByName(query string) bool {
	query = sqltext.FoldASCII(query)
	return strings.Contains(query, "using") || strings.Contains(query, "natural")
}

// addFromProgram adds the tables that the statement's program opens. The authorizer leaves out one that is used only
// through USING or NATURAL JOIN. virtual is how many virtual tables it has reported.
func (c *conn) addFromProgram(s *statement, reach *pool.Reach, virtual int) {
	program := c.explain(s, s.parameters)
	for _, i := range program {
		switch i.op {
		case "VOpen":
			virtual--
		case "OpenRead", "ReopenIdx":
			table := pool.AnyTable
			if name, ok := c.value(fmt.Sprint("SELECT tbl_name FROM main.sqlite_schema WHERE rootpage = ", i.p2)).(string); ok && i.p3 == 0 {
				table = identifyTable(name)
			}
			reach.Tables = schema.Union(reach.Tables, table)
		}
	}
	reach.Repeatable = reach.Repeatable && program != nil && virtual >= 0
}

// identifyTable goes by the name alone, since two attached databases may be one file.
func identifyTable(name string) pool.Table {
	name = sqltext.FoldASCII(name)
	if strings.HasPrefix(name, "sqlite_") {
		return pool.AnyTable // SQLite writes to these without saying so
	}
	return max(pool.Table(crc32.ChecksumIEEE([]byte(name))), 1)
}

func (c *conn) learn() {
	const mostTables = 4096
	if c.tables == nil || len(c.tables) > mostTables {
		c.tables = map[tableName]table{}
		c.joins = c.others || c.value("SELECT count(*) FROM main.sqlite_schema WHERE type = 'view' AND "+
			"(lower(sql) GLOB '*using*' OR lower(sql) GLOB '*natural*')") != int64(0)
		definitions, _ := c.value("SELECT group_concat(sql) FROM main.sqlite_schema WHERE type IN ('view', 'trigger')").(string)
		c.schemaAsks = countsIn(definitions)
	}
}

var otherContent = regexp.MustCompile(`(?i)\bcontent\s*=`)

var ownStorage = regexp.MustCompile(`(?is)^CREATE VIRTUAL TABLE .*?\sUSING\s+(fts5|fts5vocab|rtree|rtree_i32|geopoly)\s*\((.*)`)

// table looks a name up.
func (c *conn) table(name tableName) table {
	c.learn()
	t, known := c.tables[name]
	if known {
		return t
	}
	t.reach = pool.Tables{identifyTable(name.name)}
	definition, found := c.definition(name)
	switch m := ownStorage.FindStringSubmatch(definition); {
	case strings.HasPrefix(name.name, "sqlite_") && name.name != "sqlite_dbpage" && name.name != "sqlite_stmt":
	case !found && slices.Contains([]string{"json_each", "json_tree", "jsonb_each", "jsonb_tree"}, name.name):
		t = table{virtual: true}
	case !found:
		t.unsure = true
	case !strings.HasPrefix(definition, "CREATE VIRTUAL"):
	case m == nil:
		t = table{reach: pool.AllTables(), virtual: true, live: true}
	case strings.EqualFold(m[1], "fts5vocab") || otherContent.MatchString(m[2]):
		t = table{reach: pool.AllTables(), virtual: true} // it may read other tables
	default:
		t.virtual = true
		for _, shadow := range []string{"data", "idx", "content", "docsize", "config", "node", "parent", "rowid"} {
			t.reach = append(t.reach, identifyTable(name.name+"_"+shadow))
		}
	}
	c.tables[name] = t
	return t
}

// definition returns the statement that made a table or view. The authorizer does not always say in which database.
func (c *conn) definition(name tableName) (text string, found bool) {
	databases := []string{name.database}
	if name.database == "" {
		databases = []string{"temp", "main"}
	}
	for _, database := range databases {
		if database == "temp" && !c.others {
			continue
		}
		rows, _ := c.ask("SELECT sql FROM "+quoteName(database)+".sqlite_schema "+
			"WHERE type IN ('table', 'view') AND name = ? COLLATE NOCASE", driver.NamedValue{Ordinal: 1, Value: name.name})
		if len(rows) > 0 {
			text, found = rows[0][0].(string)
			break
		}
	}
	return text, found
}
