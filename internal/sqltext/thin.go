package sqltext

import (
	"cmp"
	"hash/maphash"
)

// A bulk INSERT can have millions of tokens, nearly all in list items that differ only in their values. Such an item says
// nothing about a statement that an earlier one has not, so a long list keeps one item of each shape.

// longList is more items than any function takes arguments, so that a call keeps them all.
const longList = 128

// list is the inside of a pair of parentheses or brackets, or a whole statement.
type list struct {
	items  int
	start  int // of the current item
	shapes map[uint64]bool
}

// thinner drops items from the end of a statement's tokens as they are read.
type thinner struct {
	lists   []list
	matters func(Token) bool
	seed    maphash.Seed
}

// add appends t to ts.
func (th *thinner) add(ts Tokens, t Token) Tokens {
	if len(ts) == 0 {
		th.lists = append(th.lists[:0], list{})
	}
	l := &th.lists[len(th.lists)-1]
	switch {
	case t.Kind != Punct:
	case t.Text == "(" || t.Text == "[":
		th.lists = append(th.lists, list{start: len(ts) + 1})
	case (t.Text == ")" || t.Text == "]") && len(th.lists) > 1:
		th.lists = th.lists[:len(th.lists)-1]
	case t.Text == ",":
		l.items++
		if l.items > longList && th.repeats(l, ts[l.start:]) {
			return ts[:l.start]
		}
		l.start = len(ts) + 1
	}
	return append(ts, t)
}

// repeats reports whether an earlier item of the list had the same shape. An item that starts with a name is never
// dropped, since its meaning depends on the clause that it is in.
func (th *thinner) repeats(l *list, item Tokens) bool {
	if len(item) == 0 || item[0].IsName() && !isValue(item[0]) {
		return false
	}
	if l.shapes == nil {
		l.shapes = map[uint64]bool{}
		th.seed = cmp.Or(th.seed, maphash.MakeSeed())
	}
	var shape maphash.Hash
	shape.SetSeed(th.seed)
	exact := false
	for _, t := range item {
		exact = exact || th.matters != nil && th.matters(t)
		if exact || !isValue(t) {
			_, _ = shape.WriteString(t.Text) // a hash never fails
			_ = shape.WriteByte(0)
		}
	}
	seen := l.shapes[shape.Sum64()]
	l.shapes[shape.Sum64()] = true
	return seen
}

func isValue(t Token) bool {
	return t.Kind >= String || t.Text == "-" || t.Kind == Word && t.Is("null", "true", "false", "default", "x")
}
