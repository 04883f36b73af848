// Package sqltext cuts SQL into tokens and statements, and masks its literals. It does not parse.
package sqltext

import (
	"iter"
	"strings"
)

// Dialect selects the rules for quotes and comments.
type Dialect uint8

// The dialects.
const (
	SQLite Dialect = iota
	Postgres
)

// Kind is the sort of a token.
type Kind uint8

// The kinds. Comments and white space yield no token.
const (
	Punct  Kind = iota // one byte
	Word               // a keyword or a bare name
	Quoted             // a quoted name
	String
	Number
	Param
)

// Token is a piece of the source.
type Token struct {
	Kind Kind
	Text string
	Pos  int
}

// Value returns the token's text without its quotes, in lower case.
func (t Token) Value() string {
	if t.Kind == Quoted || t.Kind == String {
		start := strings.IndexAny(t.Text, "'\"`[$")
		return strings.ToLower(strings.Trim(t.Text[start:], "'\"`[]$"))
	}
	return strings.ToLower(t.Text)
}

// Is reports whether the token is one of the given keywords or punctuation marks.
func (t Token) Is(texts ...string) bool {
	if t.Kind == Word || t.Kind == Punct {
		for _, text := range texts {
			if len(text) == len(t.Text) && strings.EqualFold(t.Text, text) {
				return true
			}
		}
	}
	return false
}

// Tokens yields the tokens of src. A quote or comment that is never closed runs to the end.
func (d Dialect) Tokens(src string) iter.Seq[Token] {
	return func(yield func(Token) bool) {
		for pos := 0; pos < len(src); {
			if n := d.blank(src[pos:]); n > 0 {
				pos += n
				continue
			}
			kind, n := d.token(src[pos:])
			if !yield(Token{kind, src[pos : pos+n], pos}) {
				return
			}
			pos += n
		}
	}
}

// blank returns the length of the white space or comment at the start of s.
func (d Dialect) blank(s string) int {
	switch {
	case s[0] == ' ' || s[0] >= '\t' && s[0] <= '\r':
		return 1
	case d == SQLite && strings.HasPrefix(s, "\uFEFF"):
		return len("\uFEFF")
	case strings.HasPrefix(s, "--"):
		return span(s, 2, func(c byte) bool { return c != '\n' && (c != '\r' || d == SQLite) })
	case strings.HasPrefix(s, "/*"):
		depth, i := 1, 2
		for depth > 0 && i < len(s) {
			switch {
			case strings.HasPrefix(s[i:], "*/"):
				depth, i = depth-1, i+2
			case d == Postgres && strings.HasPrefix(s[i:], "/*"):
				depth, i = depth+1, i+2
			default:
				i++
			}
		}
		return i
	}
	return 0
}

// token returns the kind and length of the token at the start of s.
func (d Dialect) token(s string) (Kind, int) {
	c := s[0]
	switch {
	case c == '\'':
		return String, quoted(s, 0, false)
	case c == '"', c == '`' && d == SQLite:
		return Quoted, quoted(s, 0, false)
	case c == '[' && d == SQLite:
		return Quoted, through(s, 1, "]")
	case d == Postgres && (c == 'e' || c == 'E') && strings.HasPrefix(s[1:], "'"):
		return String, d.escaped(s)
	case d == Postgres && (c == 'u' || c == 'U') && strings.HasPrefix(s[1:], `&"`):
		return Quoted, quoted(s, 2, false)
	case isDigit(c), c == '.' && len(s) > 1 && isDigit(s[1]):
		return Number, d.number(s)
	case isLetter(c):
		return Word, span(s, 1, isWord)
	case d == SQLite && c == '?':
		return Param, span(s, 1, isDigit)
	case d == SQLite && strings.IndexByte(":@$#", c) >= 0:
		n := span(s, 1, func(c byte) bool { return isWord(c) || c == ':' })
		if strings.HasPrefix(s[n:], "(") { // Tcl's $array(index), in which a quote is no quote
			n = through(s, n, ")")
		}
		return Param, n
	case c == '$' && len(s) > 1 && isDigit(s[1]):
		return Param, span(s, 1, isDigit)
	case c == '$':
		if n := span(s, 1, func(c byte) bool { return isLetter(c) || isDigit(c) }); strings.HasPrefix(s[n:], "$") {
			return String, through(s, n+1, s[:n+1])
		}
	}
	return Punct, 1
}

// number returns the length of the number at the start of s. On PostgreSQL a name may follow it with no space, as in the range
// 1..f() of PL/pgSQL, and before version 15 in 1from.
func (d Dialect) number(s string) int {
	if d == SQLite {
		return span(s, 1, func(c byte) bool { return isLetter(c) || isDigit(c) || c == '.' })
	}
	digits := func(c byte) bool { return isDigit(c) || c == '_' }
	if len(s) > 2 && s[0] == '0' && strings.IndexByte("xob", s[1]|0x20) >= 0 && isHex(s[2]) {
		return span(s, 2, func(c byte) bool { return isHex(c) || c == '_' })
	}
	end := span(s, 0, digits)
	if strings.HasPrefix(s[end:], ".") && !strings.HasPrefix(s[end:], "..") {
		end = span(s, end+1, digits)
	}
	if end+1 < len(s) && s[end]|0x20 == 'e' && (isDigit(s[end+1]) || s[end+1] == '+' || s[end+1] == '-') {
		end = span(s, end+2, digits)
	}
	return end
}

// escaped returns the length of an E'…' string. A string that follows it continues it, under the same rules.
func (d Dialect) escaped(s string) int {
	end := quoted(s, 1, true)
	for i := end; i < len(s); {
		if s[i] == '\'' {
			end = quoted(s, i, true)
			i = end
		} else if n := d.blank(s[i:]); n > 0 {
			i += n
		} else {
			break
		}
	}
	return end
}

// quoted returns the end of the text whose opening quote is s[open]. A doubled quote does not close it.
func quoted(s string, open int, backslashes bool) int {
	for i := open + 1; i < len(s); i++ {
		switch {
		case s[i] == '\\' && backslashes, s[i] == s[open] && i+1 < len(s) && s[i+1] == s[open]:
			i++
		case s[i] == s[open]:
			return i + 1
		}
	}
	return len(s)
}

func through(s string, from int, end string) int {
	if i := strings.Index(s[from:], end); i >= 0 {
		return from + i + len(end)
	}
	return len(s)
}

func span(s string, i int, in func(byte) bool) int {
	for i < len(s) && in(s[i]) {
		i++
	}
	return i
}

func isDigit(c byte) bool  { return c >= '0' && c <= '9' }
func isHex(c byte) bool    { return isDigit(c) || c|0x20 >= 'a' && c|0x20 <= 'f' }
func isLetter(c byte) bool { return c|0x20 >= 'a' && c|0x20 <= 'z' || c == '_' || c >= 0x80 }
func isWord(c byte) bool   { return isLetter(c) || isDigit(c) || c == '$' }
