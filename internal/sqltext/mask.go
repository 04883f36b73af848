package sqltext

import (
	"strings"
	"unicode"
)

const maskLength = 200

// Mask returns the start of src on one line, without comments and with ? for each literal.
func (d Dialect) Mask(src string) string {
	var out strings.Builder
	var prev Token
	for t := range d.Tokens(src) {
		if out.Len() > 0 && t.Pos > prev.Pos+len(prev.Text) {
			out.WriteByte(' ')
		}
		text := t.Text
		if t.Kind == String || t.Kind == Number || d.mayBeString(prev, t, src[t.Pos+len(t.Text):]) {
			text = "?"
		}
		if out.Len()+len(text) > maskLength {
			out.WriteString("…")
			break
		}
		out.WriteString(text)
		if t.Kind == String && strings.Contains(t.Text, `\'`) && d == Postgres && t.Text[0] == '\'' {
			out.WriteString("…") // where this string ends depends on a server setting
			break
		}
		prev = t
	}
	return strings.Map(func(r rune) rune {
		if unicode.IsPrint(r) {
			return r
		}
		return ' '
	}, out.String())
}

// mayBeString reports whether SQLite could take t for a string, as it does with a double-quoted name that names nothing.
func (d Dialect) mayBeString(prev, t Token, rest string) bool {
	return d == SQLite && t.Text[0] == '"' &&
		!prev.Is("from", "join", "into", "update", "table", ".") && !strings.HasPrefix(rest, ".")
}
