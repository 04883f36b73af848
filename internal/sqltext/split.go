package sqltext

import (
	"iter"
	"slices"
)

// Statement is one statement of a script.
type Statement struct {
	Text   string // from its first token up to its semicolon
	Tokens Tokens // never empty; without the items that repeat in a long list; valid until the next statement is yielded
}

// Tokens is a run of tokens.
type Tokens []Token

// At returns token i, or past either end a token that matches nothing.
func (ts Tokens) At(i int) Token {
	if i < 0 || i >= len(ts) {
		return Token{}
	}
	return ts[i]
}

// Index returns the position of the first of the given keywords or marks, or -1.
func (ts Tokens) Index(texts ...string) int {
	return slices.IndexFunc(ts, func(t Token) bool { return t.Is(texts...) })
}

// Has reports whether two keywords occur side by side.
func (ts Tokens) Has(first, second string) bool {
	for i, t := range ts {
		if t.Is(first) && ts.At(i+1).Is(second) {
			return true
		}
	}
	return false
}

// Statements yields the statements of src that are not empty.
func (d Dialect) Statements(src string) iter.Seq[Statement] { return d.StatementsKeeping(src, nil) }

// StatementsKeeping is Statements, for a caller to whom some values matter. In a list item, from a token for which
// matters reports true, values are part of the item's shape.
func (d Dialect) StatementsKeeping(src string, matters func(Token) bool) iter.Seq[Statement] {
	return func(yield func(Statement) bool) {
		var ts Tokens
		depth, thin := 0, thinner{matters: matters}
		for t := range d.Tokens(src) {
			switch {
			case t.Is("("):
				depth++
			case t.Is(")"):
				depth--
			case t.Is(";") && depth <= 0 && !d.inBody(ts):
				if len(ts) > 0 && !yield(Statement{src[ts[0].Pos:t.Pos], ts}) {
					return
				}
				ts, depth = ts[:0], 0
				continue
			}
			ts = thin.add(ts, t)
		}
		if len(ts) > 0 {
			yield(Statement{src[ts[0].Pos:], ts})
		}
	}
}

// inBody reports whether ts stops inside the body of a trigger or function, which runs on to "; END".
func (d Dialect) inBody(ts Tokens) bool {
	if !ts.At(0).Is("create") || ts.At(len(ts)-1).Is("end") && ts.At(len(ts)-2).Is(";", "atomic") {
		return false
	}
	if d == Postgres {
		return ts[:min(len(ts), 4)].Index("function", "procedure") > 0 && ts.Has("begin", "atomic")
	}
	return ts.At(1).Is("trigger") || ts.At(1).Is("temp", "temporary") && ts.At(2).Is("trigger")
}
