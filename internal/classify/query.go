package classify

import (
	"slices"
	"strings"

	"github.com/dblease/dblease/internal/sqltext"
	"github.com/dblease/dblease/pool"
)

// group is the inside of a pair of parentheses or brackets, or a whole statement.
type group struct {
	open   int  // the position of its "("
	call   int  // the position of the name before that, or -1 if it cannot be a call
	commas int  // at its own level
	odd    bool // its commas do not count a function's arguments
	from   bool // a FROM list may be being read, so a comma leads to a relation
	sure   bool // that list is certain to be one of relations
	query  bool // it is a query, or a part of a FROM list
}

// query classifies a statement that reads or writes rows, with all its subqueries, and notes the names that it uses.
func (c *classifier) query(ts sqltext.Tokens) (class pool.Class) {
	c.Queries = c.Queries || c.First == ""
	stack := append(make([]group, 0, 8), group{call: -1, query: true})
	relation, target, call := false, 0, -1 // whether a relation may start here; where the last target and call start
	for i := 0; i < len(ts); i++ {
		t, g, atRelation := ts[i], &stack[len(stack)-1], relation
		relation = false
		c.impliedOperators(t)
		switch {
		case t.Is("(", "["):
			relation = atRelation && t.Is("(") && call < 0
			joins := relation && g.sure && !ts.At(i-1).Is("using") // USING may have a list of columns
			stack = append(stack, group{open: i, call: call, from: relation, sure: joins, query: joins})
			call = -1
		case t.Is(")", "]") && len(stack) > 1:
			stack = stack[:len(stack)-1]
			inFrom := stack[len(stack)-1].from
			if g.call >= 0 && namesCTE(ts, g.call, i, inFrom) {
				c.declare(ts[g.call])
			} else if g.call >= 0 {
				class |= c.call(ts, *g, i, inFrom)
			}
		case t.Is(","):
			g.commas = g.commas + 1
			relation = g.from
		case t.Kind == sqltext.Punct:
			i = c.punctuation(ts, i)
		case t.Kind == sqltext.String:
			if c.dialect == sqltext.Postgres && namesClock(t.Text[strings.IndexAny(t.Text, "'$")+1:]) {
				class |= pool.Volatile
				c.Perishable = true
			}
		case !t.IsName():
		case i == target && target > 0:
			_, i = c.dialect.NameAt(ts, i)
			i--
		case targetOf(ts, i) > 0:
			target = targetOf(ts, i)
			change := c.changeOf(ts[i:])
			g.query = true
			class |= c.write(ts, target, change)
			if t.Is("insert", "replace", "merge") {
				c.Inserts, _ = c.dialect.NameAt(ts, target)
				c.Upserts = c.Upserts || t.Is("insert") && change.Events.Has(Update)
			}
		case i < target: // the words between a write's verb and its table
		case isKeyword(ts, i):
			class |= c.keyword(ts, i, g)
			relation = t.Is("from", "join", "table", "using") || t.Is("only", "lateral") && atRelation
		default:
			name, end := c.dialect.NameAt(ts, i)
			if ts.At(end).Is("(") && !ts.At(i-1).Is("as") {
				call = i
			} else {
				c.name(ts, name, i, end, atRelation, g.sure)
			}
			if t.Is("set", "of") && !atRelation { // columns or aliases may follow
				g.sure = false
			}
			i = max(i, end-1)
		}
	}
	if class.Has(pool.State) && !class.Has(pool.Write) {
		class |= pool.NeedsLease
	}
	return class
}

// isKeyword reports whether token i is a keyword that matters here. Each is reserved, or known by its neighbours, so
// none can be the bare name of a function or a table.
func isKeyword(ts sqltext.Tokens, i int) bool {
	t, prev := ts[i], ts.At(i-1)
	switch {
	case t.Kind != sqltext.Word || prev.Is(".") || prev.Is("as") && !t.Is("select", "with", "table", "values"):
		return false
	case t.Is("update", "share"):
		return prev.Is("for", "key")
	case t.Is("over", "filter"):
		return prev.Is(")")
	case t.Is("by"):
		return prev.Is("order", "group", "partition")
	case t.Is("conflict"):
		return prev.Is("on")
	case t.Is("values", "exists", "row", "coalesce", "nullif", "greatest", "least", "between"):
		return ts.At(i + 1).Is("(")
	}
	return t.Is("select", "from", "join", "where", "group", "order", "having", "limit", "offset", "window", "union",
		"intersect", "except", "fetch", "for", "returning", "with", "into", "table", "using", "only", "lateral", "and",
		"or", "not", "in", "any", "all", "some", "as", "on", "case", "when", "then", "else", "distinct", "array", "cast",
		"placing", "current_timestamp", "current_date", "current_time", "localtime", "localtimestamp") ||
		t.Is("tablesample") && ts.At(i+1).IsName()
}

// keyword follows the clauses of a query. Leaving a FROM list too late only adds names, but too early would lose one.
func (c *classifier) keyword(ts sqltext.Tokens, i int, g *group) pool.Class {
	t, prev := ts[i], ts.At(i-1)
	g.odd = g.odd || t.Is("from", "for", "in", "order", "placing")
	switch {
	case t.Is("select", "table"):
		g.query = true
		g.sure = true
	case t.Is("from", "join", "using"):
		g.sure = g.query && !prev.Is("distinct", "rows") && !ts.At(i+1).Is("<", ">", "~") // as in ORDER BY x USING <
	case t.Is("values"):
		g.sure = false
	}
	switch {
	case t.Is("from") && !prev.Is("distinct"), t.Is("using"):
		g.from = true
	case t.Is("select", "where", "order", "having", "limit", "offset", "window", "union", "intersect", "except", "fetch",
		"returning"), t.Is("group") && !prev.Is("within"), t.Is("with") && prev.Is("("):
		g.from = false
	case t.Is("update", "share"):
		return pool.Locks
	case t.Is("current_timestamp", "current_date", "current_time", "localtime", "localtimestamp", "tablesample"):
		return pool.Volatile
	case t.Is("as") && ts.At(g.open-1).Is("cast"):
		c.typeAt(ts, i+1)
		c.castTo(ts, i+1, g.open+1, i)
	case t.Is("into"):
		if c.temporary(ts[i+1:]) {
			c.Replans = true
			return pool.State
		}
		c.Schema = true
		c.Opaque = true
		c.lasting = true
		return pool.Write
	}
	return 0
}

// name notes a name, from token i up to end, that no "(" follows.
func (c *classifier) name(ts sqltext.Tokens, name sqltext.Name, i, end int, atRelation, sure bool) {
	if c.dialect != sqltext.Postgres || name.Name == "" {
		return
	}
	if namesCTE(ts, i, end-1, false) {
		c.declare(ts[i])
	}
	switch {
	case atRelation:
		c.use(Use{Kind: Relation, Name: name, Sure: sure && !ts.At(end).Is("from")}) // as in ROWS FROM
	case ts.At(i - 1).Is("."): // (x).f can mean f(x)
		c.use(Use{Kind: Function, Name: sqltext.Name{Name: name.Name}, Args: 1})
	case ts.At(end).Kind == sqltext.String:
		c.use(Use{Kind: Type, Name: name})
	case name.Schema != "": // and so can x.f
		c.use(Use{Kind: Attribute, Name: sqltext.Name{Name: name.Name}, Args: 1})
	}
}

// punctuation notes a cast or an operator that starts at token i, and returns the position of its last token.
func (c *classifier) punctuation(ts sqltext.Tokens, i int) int {
	if c.dialect != sqltext.Postgres {
		return i
	}
	if ts[i].Is(":") && ts.At(i+1).Is(":") {
		c.castTo(ts, i+2, operandBefore(ts, i), i)
		return max(c.typeAt(ts, i+2)-1, i+1)
	}
	operator, end := sqltext.Name{}, i
	for ; end < len(ts) && ts[end].Pos == ts[i].Pos+end-i && strings.Contains("+-*/<>=~!@#%^&|`?", ts[end].Text); end++ {
		operator.Name += ts[end].Text
	}
	if ts.At(i-1).Is(".") && ts.At(i-3).Is("(") && ts.At(i-4).Is("operator") {
		operator.Schema = c.dialect.Spell(ts[i-2])
	}
	c.use(Use{Kind: Operator, Name: operator})
	operator.Name = strings.TrimRight(operator.Name, "+-") // a=-1 has the operator =
	c.use(Use{Kind: Operator, Name: operator})
	return max(i, end-1)
}

// impliedOperators notes the operators that a token may stand for.
func (c *classifier) impliedOperators(t sqltext.Token) {
	if c.dialect != sqltext.Postgres {
		return
	}
	for _, operator := range operatorsOf(t) {
		c.use(Use{Kind: Operator, Name: sqltext.Name{Name: operator}})
	}
}

// operatorsOf returns the operators that a token may stand for, under names other than its own.
func operatorsOf(t sqltext.Token) []string {
	switch {
	case t.Is("like"):
		return []string{"~~", "!~~"}
	case t.Is("ilike"):
		return []string{"~~*", "!~~*"}
	case t.Is("similar"):
		return []string{"~", "!~"}
	case t.Is("between"):
		return []string{"<", "<=", ">", ">="}
	case t.Is("in", "!", "distinct", "nullif", "case", "using", "natural"):
		return []string{"=", "<>"}
	}
	return nil
}

func (c *classifier) typeAt(ts sqltext.Tokens, i int) (end int) {
	name, end := c.dialect.NameAt(ts, i)
	if name.Schema == "" && ts.At(i).Kind == sqltext.Word {
		name.Name = catalogType(name.Name)
	}
	c.use(Use{Kind: Type, Name: name})
	return end
}

// catalogType returns the catalog's name for one of the SQL standard's types.
func catalogType(name string) string {
	for _, names := range [][]string{
		{"int4", "int", "integer"}, {"int8", "bigint"}, {"int2", "smallint"}, {"bool", "boolean"}, {"float4", "real"},
		{"float8", "float", "double"}, {"numeric", "decimal"},
	} {
		if slices.Contains(names, name) {
			return names[0]
		}
	}
	return name
}

// namesCTE reports whether the name at start, with any list that closes at end, heads a common table expression.
func namesCTE(ts sqltext.Tokens, start, end int, inFrom bool) bool {
	return ts.At(end+1).Is("as") && ts.At(end+2).Is("(", "not", "materialized") &&
		(ts.At(start-1).Is("with", "recursive") || ts.At(start-1).Is(",") && !inFrom)
}
