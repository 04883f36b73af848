// Package tenant turns a tenant's settings into the statements that apply them.
//
// It guarantees that those statements last no longer than their transaction, that both of their forms set the same values, and that
// no name or value is read as SQL.
package tenant

import (
	"errors"
	"fmt"
	"regexp"
	"slices"
	"strings"

	"github.com/jackc/pgx/v5"

	"github.com/dblease/dblease/internal/classify"
	"github.com/dblease/dblease/internal/sqltext"
	"github.com/dblease/dblease/pool"
	"github.com/dblease/dblease/pool/postgres/internal/link"
)

var (
	settingName = regexp.MustCompile(`^[a-z_\x{80}-\x{10ffff}][\w$\x{80}-\x{10ffff}]*(\.[a-z_\x{80}-\x{10ffff}][\w$\x{80}-\x{10ffff}]*)*$`)

	// ErrOutlasts refuses a call that would go on without its tenant.
	ErrOutlasts = errors.New("dblease: this call goes on after ending a transaction, and its tenant's settings would end " +
		"there. Send each transaction by itself, or use a context with no tenant")
)

// Settings is a checked [pool.Settings], in the forms in which it is sent. It never changes, and the zero value is none.
type Settings struct {
	Key   pool.Settings
	Alone link.Step   // applies them to a statement outside a transaction
	Local []link.Step // apply them to a transaction; Alone is a query, and would fix its snapshot too early

	Path    string // those that decide the search path
	Builtin string // those that may change how the server reads a statement
	Custom  string // those that only functions read
}

// Parse checks settings. It refuses those that could not end with a transaction, or would change how dblease must read a text.
func Parse(key pool.Settings) (*Settings, error) {
	s := &Settings{Key: key}
	var calls []string
	for name, value := range key.All() {
		local, err := setLocal(name, value)
		if err != nil {
			return nil, fmt.Errorf("dblease: the setting %q cannot be used: %w", name, err)
		}
		s.Local = append(s.Local, link.Step{SQL: local})
		s.Alone.Params = append(s.Alone.Params, []byte(name), []byte(value))
		calls = append(calls, fmt.Sprintf("pg_catalog.set_config($%d, $%d, true)", 2*len(calls)+1, 2*len(calls)+2))
		pair := name + "\x00" + value + "\x00"
		if name == "search_path" || name == "role" {
			s.Path += pair
		}
		switch classify.KindOfSetting(name) {
		case classify.BuiltinSettings:
			s.Builtin += pair
		case classify.CustomSettings:
			s.Custom += pair
		}
	}
	s.Alone.SQL = "SELECT " + strings.Join(calls, ", ")
	return s, nil
}

// setLocal returns the SET LOCAL that does what set_config would.
func setLocal(name, value string) (string, error) {
	if err := checkName(name); err != nil {
		return "", err
	}
	values := []string{value}
	isList := name == "search_path" || name == "temp_tablespaces" || strings.HasSuffix(name, "_preload_libraries")
	if isList && strings.TrimSpace(value) != "" {
		values = sqltext.SplitList(value)
	}
	if values == nil {
		return "", errors.New("its value is not a list of names")
	}
	for i, v := range values {
		values[i] = "E'" + strings.ReplaceAll(strings.ReplaceAll(v, `\`, `\\`), "'", "''") + "'"
	}
	return "SET LOCAL " + pgx.Identifier(strings.Split(name, ".")).Sanitize() + " = " + strings.Join(values, ", "), nil
}

func checkName(name string) error {
	const longestPart = 63
	parts := strings.Split(name, ".")
	switch {
	case !settingName.MatchString(name), slices.ContainsFunc(parts, func(part string) bool { return len(part) > longestPart }):
		return errors.New("a name is words of up to 63 letters, digits and underscores, joined by dots")
	case len(parts) > 1:
	case strings.HasPrefix(name, "default_transaction_"), name == "idle_session_timeout", name == "seed":
		return errors.New("it would have no effect on a transaction that has begun, or would outlast it")
	case name == "transaction_isolation", name == "transaction_read_only", name == "transaction_deferrable":
		return errors.New("give that in the transaction's options")
	case name == "client_encoding", name == "standard_conforming_strings", name == "backslash_quote":
		return errors.New("it would change how statements and their text are read")
	case name == "session_authorization":
		return errors.New("it would undo the role; set role instead")
	}
	return nil
}
