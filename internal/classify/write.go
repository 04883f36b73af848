package classify

import (
	"strings"

	"github.com/dblease/dblease/internal/sqltext"
	"github.com/dblease/dblease/pool"
)

// Change says what a write may do to the rows of a table, and so which triggers and foreign keys it can set off.
type Change struct {
	Events  Events
	Columns Columns // that an update assigns
}

// Events is a set of kinds of write.
type Events uint8

// The kinds, with the values that they have in PostgreSQL's pg_trigger.tgtype.
const (
	Insert Events = 4 << iota
	Delete
	Update
	Truncate
)

// Has reports whether e includes any of the kinds in other.
func (e Events) Has(other Events) bool { return e&other != 0 }

// Columns is a set of names, each followed by a zero byte.
type Columns string

// AnyColumn is the set that has every name.
const AnyColumn Columns = "\x00"

// Has reports whether a name is in the set.
func (c Columns) Has(name string) bool {
	return c == AnyColumn || strings.Contains("\x00"+string(c), "\x00"+name+"\x00")
}

// With returns the set with more names.
func (c Columns) With(names ...string) Columns {
	for _, name := range names {
		if name != "" && !c.Has(name) {
			c += Columns(name + "\x00")
		}
	}
	return c
}

// Union returns the names that are in either set.
func (c Columns) Union(other Columns) Columns {
	if other == AnyColumn {
		return AnyColumn
	}
	return c.With(strings.Split(string(other), "\x00")...)
}

// targetOf returns where the write that starts at token i names its table, or 0 if none starts there.
func targetOf(ts sqltext.Tokens, i int) int {
	verb := ts[i]
	if !verb.Is("insert", "update", "delete", "merge", "replace") ||
		ts.At(i-1).Is(".", "as", "do", "then", "or", ",", "select", "for", "key") {
		return 0
	}
	i++
	if ts.At(i).Is("or") && verb.Is("insert", "update") { // SQLite's conflict clause
		i += 2
	}
	switch {
	case verb.Is("update"):
	case verb.Is("delete") && ts.At(i).Is("from"), !verb.Is("delete") && ts.At(i).Is("into"):
		i++
	default:
		return 0
	}
	if ts.At(i).Is("only") {
		i++
		if ts.At(i).Is("(") {
			i++
		}
	}
	if t := ts.At(i); !t.IsName() && t.Kind != sqltext.String || t.Is("from", "as") {
		return 0
	}
	return i
}

// write classifies a write to the table named at token i.
func (c *classifier) write(ts sqltext.Tokens, i int, change Change) pool.Class {
	name := c.target(ts, i)
	if c.dialect == sqltext.Postgres && name.Name == "pg_settings" && builtIn(name) {
		c.SetsPath = true
		c.lasting = false
		c.setUnknown()
		return pool.State
	}
	c.CountsRows = true
	c.use(Use{Kind: Target, Name: name, Sure: true, Change: change})
	return pool.Write
}

// changeOf reads the write that starts with the first token, up to the end of the statement or of the parentheses around it.
func (c *classifier) changeOf(ts sqltext.Tokens) (change Change) {
	depth, assigning := 0, false
	for i := 0; i < len(ts) && depth >= 0; i++ {
		t, prev := ts[i], ts.At(i-1)
		switch {
		case t.Is("(", "["):
			depth++
		case t.Is(")", "]"):
			depth--
		case depth > 0:
		case t.Is("set"), t.Is(",") && assigning:
			assigning = true
			change.Columns = change.Columns.With(c.assigned(ts[i+1:])...)
		case t.Is("where", "returning") && !prev.Is("."):
			assigning = false
		case i == 0, prev.Is("do", "then"): // as in an upsert and a MERGE
			change.Events |= eventOf(t)
		}
	}
	if change.Events.Has(Update) && change.Columns == "" {
		change.Columns = AnyColumn
	}
	return change
}

func eventOf(verb sqltext.Token) Events {
	switch {
	case verb.Is("insert"):
		return Insert
	case verb.Is("update"):
		return Update
	case verb.Is("delete"):
		return Delete
	}
	return 0
}

// assigned returns the column, or the list of columns in parentheses, with which an item of a SET list starts.
func (c *classifier) assigned(item sqltext.Tokens) (names []string) {
	end := min(len(item), 1)
	if item.At(0).Is("(") {
		end = closing(item)
	}
	for _, t := range item[:end] {
		if t.IsName() {
			names = append(names, c.dialect.Spell(t))
		}
	}
	return names
}

// closing returns the position after the bracket that closes the one with which ts starts.
func closing(ts sqltext.Tokens) int {
	depth := 0
	for i, t := range ts {
		if t.Is("(", "[") {
			depth++
		} else if t.Is(")", "]") {
			depth--
		}
		if depth == 0 {
			return i + 1
		}
	}
	return len(ts)
}

// truncate classifies a TRUNCATE that empties only the tables which it names.
func (c *classifier) truncate(ts sqltext.Tokens) pool.Class {
	c.lasting = true
	for i, t := range ts {
		if t.Is("table", ",") || i == 0 && !ts.At(1).Is("table") {
			name := c.target(ts, i+1)
			c.Opaque = c.Opaque || name.Name == ""
			c.use(Use{Kind: Target, Name: name, Sure: true, Change: Change{Events: Truncate}})
		}
	}
	return pool.Write
}
