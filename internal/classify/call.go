package classify

import (
	"database/sql/driver"
	"reflect"
	"strconv"
	"strings"
	"time"

	"github.com/dblease/dblease/internal/sqltext"
	"github.com/dblease/dblease/pool"
)

// call classifies the call whose arguments g holds and which closes at token end, or notes it for the engine to judge.
func (c *classifier) call(ts sqltext.Tokens, g group, end int, inFrom bool) pool.Class {
	name, _ := c.dialect.NameAt(ts, g.call)
	args := ts[g.open+1 : end]
	if c.dialect == sqltext.SQLite {
		if len(args) == 0 && (name.Name == "last_insert_rowid" || name.Name == "changes") {
			return c.lastWrite()
		}
		return 0
	}
	if builtIn(name) {
		c.castTo(ts, g.call, g.open+1, end) // date(x) is a cast too
		switch class, special := specialFunction(name.Name); {
		case name.Name == "lastval" && len(args) == 0, name.Name == "currval" && g.commas == 0:
			return c.lastWrite()
		case name.Name == "set_config":
			return c.setConfig(args)
		case name.Name == "current_setting":
			c.ReadsSettings = true
			if args.At(0).Kind == sqltext.String && strings.Contains(args[0].Text, ".") {
				return 0 // a custom setting, which only the lease's own statements or its tenant can change
			}
			c.OfServer = true
			return pool.Volatile
		case special:
			c.wrote = c.wrote || class.Has(pool.Write)
			c.lasting = c.lasting || class.Has(pool.Write)
			return class
		}
	}
	count := min(len(args), g.commas+1)
	byName := args.Has("=", ">") || args.Has(":", "=")
	if g.odd || byName || ts.At(end+1).Is("within") {
		count = AnyCount
	}
	// In a FROM list, a name with a list may also be an alias with its columns.
	mayBeAlias := inFrom && !isKeyword(ts, g.call-1) && !ts.At(g.call-1).Is(",")
	sure := name.Schema != "" || !mayBeAlias && !isSyntax(ts[g.call])
	c.use(Use{Kind: Function, Name: name, Args: count, Sure: sure})
	return 0
}

// isSyntax reports whether t is a word that PostgreSQL's grammar allows before a "(" that starts no call of a function by that name.
func isSyntax(t sqltext.Token) bool {
	word := t.Value()
	return strings.HasPrefix(word, "xml") || t.Is("like", "ilike", "similar", "to", "escape", "zone", "set", "sets", "cube", "rollup",
		"grouping", "trim", "treat", "operator", "repeatable", "insert", "materialized", "passing", "columns", "path", "default",
		"leading", "trailing", "both", "symmetric", "asymmetric", "variadic", "first", "next", "rows", "range", "groups", "value", "by", "second",
		"coalesce", "nullif", "greatest", "least", "extract", "merge_action", "interval", "char", "character", "nchar", "varying", "decimal",
		"dec", "float", "json_array", "json_arrayagg", "json_objectagg", "json_exists", "json_query", "json_value", "json_table",
		"json_scalar", "json_serialize")
}

func builtIn(name sqltext.Name) bool { return name.Schema == "" || name.Schema == "pg_catalog" }

func (c *classifier) lastWrite() pool.Class {
	c.OfServer = true
	c.AsksLastWrite = true
	if c.wrote {
		return pool.Volatile
	}
	return pool.Volatile | pool.LastWrite
}

// setConfig classifies set_config by its last argument, which says whether the setting ends with the transaction.
func (c *classifier) setConfig(args sqltext.Tokens) pool.Class {
	known := args.At(0).Kind == sqltext.String && args.At(1).Is(",")
	custom := args.At(0).Kind == sqltext.String && strings.Contains(args[0].Text, ".") && args.At(1).Is("|") // as in 'app.' || name
	c.SetsPath = c.SetsPath || !known && !custom || namesPath(args.At(0))
	if (known || custom) && args[0].Text[0] == '\'' {
		c.set(args[0].Value())
	} else {
		c.setUnknown()
	}
	last := len(args) - 1
	if args.At(last).Is("bool", "boolean") && args.At(last-1).Is(":") {
		last -= 3
	}
	if local := args.At(last); args.At(last-1).Is(",") || args.At(last-3).Is("is_local") {
		switch local.Value() {
		case "true", "t", "on", "yes", "1":
			if local.Is("true") || local.Kind == sqltext.String {
				return pool.Locks
			}
		case "false", "f", "off", "no", "0":
			return pool.State
		}
		if n, err := strconv.Atoi(strings.TrimPrefix(local.Text, "$")); err == nil && local.Kind == sqltext.Param {
			c.LocalIf = append(c.LocalIf, n)
			return pool.Doubt
		}
	}
	c.LocalIf = append(c.LocalIf, 0)
	return pool.Doubt
}

// namesClock reports whether PostgreSQL, reading text as a date or time, might consult the clock. Only a range, an array
// or a row can be long and still be read so.
func namesClock(text string) bool {
	const longest = 64
	if start := strings.TrimLeft(text, " \t\r\n"); len(start) > longest && !strings.Contains("[({", start[:1]) ||
		strings.Contains(strings.TrimSuffix(text, "'"), "'") {
		return false
	}
	for word := range strings.FieldsFuncSeq(text, func(r rune) bool { return r|0x20 < 'a' || r|0x20 > 'z' }) {
		if (sqltext.Token{Kind: sqltext.Word, Text: word}).Is("now", "today", "tomorrow", "yesterday") {
			return true
		}
	}
	return false
}

// ArgumentNamesClock is namesClock for all the text in an argument.
func ArgumentNamesClock(arg any) bool {
	switch arg := arg.(type) {
	case nil, int, int64, []byte, time.Time:
		return false
	case string:
		return namesClock(arg)
	}
	valuer, _ := arg.(driver.Valuer)
	switch v := reflect.ValueOf(arg); {
	case v.Kind() == reflect.Pointer && v.IsNil():
	case valuer != nil:
		value, _ := valuer.Value() // the driver will report the error
		text, _ := value.(string)
		return namesClock(text)
	case v.Kind() == reflect.String:
		return namesClock(v.String())
	case v.Kind() == reflect.Pointer:
		return ArgumentNamesClock(v.Elem().Interface())
	case v.Kind() == reflect.Slice && v.Len() > 0 && !v.Index(0).CanInt() && !v.Index(0).CanUint():
		for i := range v.Len() {
			if ArgumentNamesClock(v.Index(i).Interface()) {
				return true
			}
		}
	}
	return false
}

// valueMatters reports whether a token is a value that changes a verdict, or a function whose arguments do.
func valueMatters(t sqltext.Token) bool {
	return t.Kind == sqltext.String && namesClock(t.Text[1:]) || t.Is("set_config", "current_setting")
}
