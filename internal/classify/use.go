package classify

import "github.com/dblease/dblease/internal/sqltext"

// Use is a name in a statement.
type Use struct {
	Kind Kind
	Name sqltext.Name
	// Sure says that the statement fails unless the name is that of a relation or function. Otherwise it may prove to be an alias, a
	// variable or a word of syntax.
	Sure   bool
	Args   int    // of a function
	Change Change // of a target
}

// AnyCount stands for a number of arguments that the text does not show.
const AnyCount = -1

// Kind says what a name stands for.
type Kind uint8

// The kinds.
const (
	Relation Kind = iota // that is read
	Target               // a relation that is written
	Function
	Attribute // a column, or a function of the row
	Type
	Operator
	TimeSource // a column that is cast to a time, which reads the clock if it holds a text such as 'now'
	Template   // a relation from whose columns a variable takes its type
)

func (c *classifier) use(u Use) {
	if c.dialect != sqltext.Postgres || u.Name.Name == "" || c.used[u] {
		return
	}
	if c.used == nil {
		c.used = map[Use]bool{}
	}
	c.used[u] = true
	c.Uses = append(c.Uses, u)
}

// declare notes a name that the text gives to a query or a cursor of its own.
func (c *classifier) declare(name sqltext.Token) {
	if c.dialect != sqltext.Postgres {
		return
	}
	if c.locals == nil {
		c.locals = map[string]bool{}
	}
	c.locals[c.dialect.Spell(name)] = true
}

// verdict returns the verdict once the whole text has been read, since a recursive query may use a name before it is declared.
func (c *classifier) verdict() Verdict {
	for i, u := range c.Uses {
		if u.Kind != Target && u.Name.Schema == "" && c.locals[u.Name.Name] {
			c.Uses[i].Sure = false
		}
	}
	return c.Verdict
}
