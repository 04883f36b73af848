package classify

import (
	"strings"

	"github.com/dblease/dblease/internal/sqltext"
	"github.com/dblease/dblease/pool"
)

// query classifies a statement that reads or writes rows, with all its subqueries.
func (c *classifier) query(ts sqltext.Tokens) pool.Class {
	var class pool.Class
	into := 0 // where the last write names its table
	for i, t := range ts {
		prev, next := ts.At(i-1), ts.At(i+1)
		switch {
		case t.Kind == sqltext.String:
			if c.dialect == sqltext.Postgres && NamesClock(t.Value()) {
				class |= pool.Volatile
			}
		case t.Kind != sqltext.Word && t.Kind != sqltext.Quoted:
		case t.Is("update", "share") && prev.Is("for", "key"):
			class |= pool.Locks
		case targetOf(ts, i) > 0:
			class |= pool.Write
			into = targetOf(ts, i)
			c.target(ts, into)
		case t.Is("into") && i+1 != into && !prev.Is(".", "as"):
			if c.temporary(ts[i+1:]) {
				class, c.Replans = class|pool.State, true
			} else {
				class, c.Schema, c.lasting = class|pool.Write, true, true
			}
		case t.Is("current_timestamp", "current_date", "current_time", "localtime", "localtimestamp", "tablesample"):
			class |= pool.Volatile
		case next.Is("("):
			if !prev.Is("into", "as") && !isSyntax(t) {
				class |= c.call(ts[i:])
			}
		case !next.Is(".") && LiveRelation(t.Value()):
			class |= pool.Volatile
		}
	}
	if class.Has(pool.State) && !class.Has(pool.Write) {
		class |= pool.NeedsLease
	}
	return class
}

// targetOf returns where the write that starts at token i names its table, or 0 if none starts there.
func targetOf(ts sqltext.Tokens, i int) int {
	verb := ts[i]
	if !verb.Is("insert", "update", "delete", "merge", "replace") || ts.At(i-1).Is(".", "as", "do", "then", "or") {
		return 0
	}
	if i++; ts.At(i).Is("or") && verb.Is("insert", "update") { // SQLite's conflict clause
		i += 2
	}
	switch {
	case verb.Is("update"):
		return i
	case verb.Is("delete") && ts.At(i).Is("from"), !verb.Is("delete") && ts.At(i).Is("into"):
		return i + 1
	}
	return 0
}

// call classifies the function call that starts ts, or notes its name for the engine to judge.
func (c *classifier) call(ts sqltext.Tokens) pool.Class {
	name := ts[0].Value()
	switch name {
	case "last_insert_rowid", "changes", "lastval", "currval":
		if c.wrote {
			return pool.Volatile
		}
		return pool.Volatile | pool.LastWrite
	}
	if c.dialect == sqltext.Postgres {
		switch {
		case name == "nextval", name == "setval", name == "pg_notify":
			c.wrote, c.lasting = true, true
			return pool.Write
		case name == "set_config":
			known := ts.At(2).Kind == sqltext.String && ts.At(3).Is(",")
			c.SetsPath = c.SetsPath || !known || namesPath(ts[2])
			return setConfig(ts)
		case name == "setseed":
			return pool.State
		case strings.HasPrefix(name, "pg_advisory_"), strings.HasPrefix(name, "pg_try_advisory_"):
			if strings.Contains(name, "_xact_") {
				return pool.Locks
			}
			return pool.State
		}
	}
	c.Calls = append(c.Calls, name)
	return 0
}

// setConfig classifies set_config by its last argument, which says whether the setting ends with the transaction.
func setConfig(ts sqltext.Tokens) pool.Class {
	depth := 0
	for i, t := range ts {
		if t.Is("(") {
			depth++
		} else if t.Is(")") {
			if depth--; depth == 0 {
				switch local := ts[i-1]; {
				case ts[i-2].Is(",") && local.Is("true"):
					return pool.Locks
				case ts[i-2].Is(",") && local.Is("false"):
					return pool.State
				}
				break
			}
		}
	}
	return pool.Doubt
}

// isSyntax reports whether t is a keyword that "(" often follows, and that cannot be the bare name of a function.
// Leaving one out only costs a question to the engine.
func isSyntax(t sqltext.Token) bool {
	return t.Is("select", "from", "where", "and", "or", "not", "in", "exists", "any", "all", "some", "values", "as",
		"on", "using", "case", "when", "then", "else", "union", "intersect", "except", "having", "limit", "offset",
		"returning", "distinct", "lateral", "array", "row", "cast", "coalesce", "nullif", "greatest", "least",
		"between", "numeric", "decimal", "varchar", "char")
}

// NamesClock reports whether PostgreSQL, reading text as a date or time, would consult the clock.
func NamesClock(text string) bool {
	const longest = len("yesterday 00:00:00.000000 +00:00")
	if len(text) > longest {
		return false
	}
	word, _, _ := strings.Cut(strings.TrimSpace(text), " ")
	return sqltext.Token{Kind: sqltext.Word, Text: word}.Is("now", "today", "tomorrow", "yesterday")
}

// LiveRelation reports whether a table's name, in lower case, is one of those that show an engine's inner state, and
// so change with no write.
func LiveRelation(name string) bool {
	return strings.HasPrefix(name, "pg_") || strings.HasPrefix(name, "pragma_") || name == "dbstat"
}
