package classify

import (
	"strings"

	"github.com/dblease/dblease/internal/sqltext"
)

// Settings is a set of kinds of PostgreSQL settings. It leaves out those that cannot change what a statement means.
type Settings uint8

// The kinds.
const (
	CustomSettings  Settings = 1 << iota // those with a dot in their name, which matter only to functions that read them
	BuiltinSettings                      // the role, the search path, the time zone and the rest
)

// Has reports whether s includes any of the kinds in other.
func (s Settings) Has(other Settings) bool { return s&other != 0 }

// KindOfSetting returns the kind of a setting whose name is in lower case, or 0 if it is known to be harmless.
func KindOfSetting(name string) Settings {
	switch name {
	case "application_name", "client_min_messages", "synchronous_commit", "work_mem", "transaction", "constraints", "characteristics":
		return 0
	}
	switch {
	case strings.Contains(name, "."):
		return CustomSettings
	case strings.HasSuffix(name, "_timeout"), strings.Contains(name, "transaction_"):
		return 0
	}
	return BuiltinSettings
}

// setStatement notes what a SET, RESET or DISCARD changes.
func (c *classifier) setStatement(ts sqltext.Tokens) {
	at := 1
	if ts.At(at).Is("local", "session") && !ts.At(at+1).Is(".") {
		at++
	}
	if ts.At(at).Is("session") && ts.At(at+1).Is("authorization") {
		at++
	}
	name, _ := c.dialect.NameAt(ts, at)
	switch {
	case name.Name == "all":
		c.setUnknown()
	case name.Schema != "":
		c.Sets |= CustomSettings
	default:
		c.set(sqltext.FoldASCII(name.Name))
	}
}

func (c *classifier) set(name string) {
	c.Sets |= KindOfSetting(name)
	if name == "authorization" || name == "session_authorization" {
		c.Reauthorizes = true
	}
}

func (c *classifier) setUnknown() { c.Sets = CustomSettings | BuiltinSettings }
