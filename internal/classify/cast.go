package classify

import (
	"slices"

	"github.com/dblease/dblease/internal/sqltext"
)

// castTo notes the columns among the tokens from start up to end, if those are cast to a time by the type at token i.
func (c *classifier) castTo(ts sqltext.Tokens, i, start, end int) {
	to, _ := c.dialect.NameAt(ts, i)
	if !slices.Contains([]string{"date", "time", "timetz", "timestamp", "timestamptz", "daterange", "tsrange", "tstzrange"}, to.Name) {
		return
	}
	for at := start; at < end; at++ {
		t, next := ts[at], ts.At(at+1)
		syntax := isKeyword(ts, at) || t.Is("null", "at", "time", "zone", "end") || ts.At(at-1).Is(":")
		if t.IsName() && !syntax && !next.Is("(", ".") && next.Kind != sqltext.String {
			c.use(Use{Kind: TimeSource, Name: sqltext.Name{Name: c.dialect.Spell(t)}})
		}
	}
}

// operandBefore returns where the operand of the :: at token i starts.
func operandBefore(ts sqltext.Tokens, i int) int {
	depth := 0
	for i--; i > 0; i-- {
		switch {
		case ts[i].Is(")", "]"):
			depth++
		case ts[i].Is("(", "["):
			depth--
		}
		chained := ts[i].Is(":", "[") || ts[i-1].Is(":")
		if depth <= 0 && !chained {
			return i
		}
	}
	return 0
}
