package pool

import (
	"fmt"
	"iter"
	"slices"
	"strings"

	"github.com/dblease/dblease/internal/sqltext"
)

// Settings is a set of server settings, in a form that can be compared and used as a key. The zero value is none.
type Settings string

// NewSettings puts settings in that form. Names are not case-sensitive.
func NewSettings(values map[string]string) (Settings, error) {
	pairs := make([]string, 0, len(values))
	for name, value := range values {
		if name == "" || strings.ContainsRune(name+value, 0) {
			return "", fmt.Errorf("dblease: the setting %q has an empty name, or a NUL byte in its name or value", name)
		}
		pairs = append(pairs, sqltext.FoldASCII(name)+"\x00"+value+"\x00")
	}
	slices.Sort(pairs)
	for i := 1; i < len(pairs); i++ {
		if name, _, _ := strings.Cut(pairs[i], "\x00"); strings.HasPrefix(pairs[i-1], name+"\x00") {
			return "", fmt.Errorf("dblease: the setting %q is given twice", name)
		}
	}
	return Settings(strings.Join(pairs, "")), nil
}

// All yields the names, in lower case and in order, with their values.
func (s Settings) All() iter.Seq2[string, string] {
	return func(yield func(name, value string) bool) {
		for rest := string(s); rest != ""; {
			var name, value string
			name, rest, _ = strings.Cut(rest, "\x00")
			value, rest, _ = strings.Cut(rest, "\x00")
			if !yield(name, value) {
				return
			}
		}
	}
}
