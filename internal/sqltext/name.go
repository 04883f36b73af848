package sqltext

import (
	"regexp"
	"slices"
	"strconv"
	"strings"
	"unicode/utf8"
)

// longestName is the length in bytes to which PostgreSQL cuts a name.
const longestName = 63

// Name is the name of a table, function or other object, as the engine's catalog spells it.
type Name struct{ Schema, Name string }

// IsName reports whether the token could be a name.
func (t Token) IsName() bool { return t.Kind == Word || t.Kind == Quoted }

// Spell returns a name's token as the engine reads it. Both engines fold only ASCII letters, and PostgreSQL leaves a
// quoted name alone.
func (d Dialect) Spell(t Token) string {
	text := t.Text
	if t.Kind == Quoted || t.Kind == String {
		text = Unquote(t)
	}
	if d == SQLite || t.Kind == Word {
		text = FoldASCII(text)
	}
	if d == Postgres && len(text) > longestName {
		end := longestName
		for end > 0 && !utf8.RuneStart(text[end]) {
			end--
		}
		text = text[:end]
	}
	return text
}

// FoldASCII returns text with its ASCII letters in lower case.
func FoldASCII(text string) string {
	var folded []byte
	for i := range len(text) {
		if c := text[i]; c >= 'A' && c <= 'Z' {
			if folded == nil {
				folded = []byte(text)
			}
			folded[i] = c | 0x20
		}
	}
	if folded == nil {
		return text
	}
	return string(folded)
}

// Unquote returns what a quoted name or a string holds. The backslashes of an E'…' string stay as they are.
func Unquote(t Token) string {
	start := strings.IndexAny(t.Text, "'\"`[$")
	text, quote := t.Text[start+1:], t.Text[start:start+1]
	switch quote {
	case "[":
		return strings.TrimSuffix(text, "]")
	case "$":
		tag := t.Text[:strings.IndexByte(text, '$')+2]
		return strings.TrimSuffix(t.Text[len(tag):], tag)
	}
	text = strings.ReplaceAll(strings.TrimSuffix(text, quote), quote+quote, quote)
	if start == len("U&") {
		return unescape(text)
	}
	return text
}

// unescape replaces the \XXXX and \+XXXXXX of a U&"…" name.
func unescape(text string) string {
	var out strings.Builder
	for {
		before, rest, found := strings.Cut(text, `\`)
		out.WriteString(before)
		if !found {
			return out.String()
		}
		digits := rest[:min(len(rest), 4)]
		if strings.HasPrefix(rest, "+") {
			digits = rest[:min(len(rest), 7)]
		}
		if code, err := strconv.ParseInt(digits, 16, 32); err == nil {
			out.WriteRune(rune(code))
			text = rest[len(digits):]
		} else {
			out.WriteByte('\\')
			text = strings.TrimPrefix(rest, `\`)
		}
	}
}

// NameAt reads the name, with any schema, that starts at token i. It also returns the position after it. The name is
// empty if there is none.
func (d Dialect) NameAt(ts Tokens, i int) (name Name, end int) {
	for ts.At(i).IsName() || d == SQLite && ts.At(i).Kind == String {
		name = Name{name.Name, d.Spell(ts[i])}
		i++
		if !ts.At(i).Is(".") {
			return name, i
		}
		i++
	}
	return Name{}, i
}

// ParseName reads a text that must be exactly a name, or a schema and a name.
func (d Dialect) ParseName(text string) (Name, bool) {
	ts := Tokens(slices.Collect(d.Tokens(text)))
	name, end := d.NameAt(ts, 0)
	unclosed := func(t Token) bool { return t.Kind == Quoted && (strings.Count(t.Text, `"`)%2 == 1 || Unquote(t) == "") }
	return name, name.Name != "" && end == len(ts) && end <= 3 && !slices.ContainsFunc(ts, unclosed)
}

// listItem matches the next name of a list such as search_path.
var listItem = regexp.MustCompile(`^\s*("(?:[^"]|"")*"|[^\s,"][^\s,]*)\s*(,|$)`)

// SplitList returns the names in the value of a setting such as search_path, as PostgreSQL reads them, or nil if it is malformed.
func SplitList(list string) (names []string) {
	for list != "" {
		m := listItem.FindStringSubmatch(list)
		if m == nil || m[2] == "," && len(m[0]) == len(list) {
			return nil
		}
		item := Token{Kind: Word, Text: m[1]}
		if m[1][0] == '"' {
			item.Kind = Quoted
		}
		names = append(names, Postgres.Spell(item))
		list = list[len(m[0]):]
	}
	return names
}
