package postgres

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
)

var (
	settingName = regexp.MustCompile(`^[a-z_\x{80}-\x{10ffff}][\w$\x{80}-\x{10ffff}]*(\.[a-z_\x{80}-\x{10ffff}][\w$\x{80}-\x{10ffff}]*)*$`)
	// listItem matches the next name of a list such as search_path, as the server splits it.
	listItem = regexp.MustCompile(`^\s*("(?:[^"]|"")*"|[^\s,"][^\s,]*)\s*(,|$)`)

	errOutlasts = errors.New("dblease: this call goes on after ending a transaction, and its tenant's settings would end " +
		"there. Send each transaction by itself, or use a context with no tenant")
)

// settings is a checked [pool.Settings], in the forms in which it is sent. It never changes.
type settings struct {
	key     pool.Settings
	alone   rider   // for a statement outside a transaction
	local   []rider // for a transaction, whose snapshot a call of set_config would take
	path    string  // those that decide the search path
	builtin string  // those that may change how the server reads a statement
	custom  string  // those that only functions read
}

// UseSettings implements [pool.Settler].
func (c *conn) UseSettings(key pool.Settings) error {
	if c.settings.key == key {
		return nil
	}
	next := settings{}
	if key != "" {
		if key != c.session.parsed.key {
			parsed, err := parseSettings(key)
			if err != nil {
				return err
			}
			c.pool.noteHaste(string(key))
			c.session.parsed = parsed
		}
		next = c.session.parsed
	}
	if next.path != c.settings.path {
		c.settingsPath, c.ownPath.version = searchPath{}, nil
	}
	c.settings, c.last = next, nil
	return nil
}

func parseSettings(key pool.Settings) (settings, error) {
	next := settings{key: key}
	var calls []string
	for name, value := range key.All() {
		local, err := setLocal(name, value)
		if err != nil {
			return next, fmt.Errorf("dblease: the setting %q cannot be used: %w", name, err)
		}
		next.local, next.alone.params = append(next.local, rider{sql: local}), append(next.alone.params, []byte(name), []byte(value))
		calls = append(calls, fmt.Sprintf("pg_catalog.set_config($%d, $%d, true)", 2*len(calls)+1, 2*len(calls)+2))
		pair := name + "\x00" + value + "\x00"
		if name == "search_path" || name == "role" {
			next.path += pair
		}
		switch classify.KindOfSetting(name) {
		case classify.BuiltinSettings:
			next.builtin += pair
		case classify.CustomSettings:
			next.custom += pair
		}
	}
	next.alone.sql = "SELECT " + strings.Join(calls, ", ")
	return next, nil
}

// setLocal returns the SET LOCAL that does what set_config would.
func setLocal(name, value string) (string, error) {
	const longestName = 63
	parts := strings.Split(name, ".")
	switch {
	case !settingName.MatchString(name), slices.ContainsFunc(parts, func(part string) bool { return len(part) > longestName }):
		return "", errors.New("a name is words of up to 63 letters, digits and underscores, joined by dots")
	case len(parts) == 1 && (strings.HasPrefix(name, "default_transaction_") || name == "idle_session_timeout" || name == "seed"):
		return "", errors.New("it would have no effect on a transaction that has begun, or would outlast it")
	case name == "transaction_isolation", name == "transaction_read_only", name == "transaction_deferrable":
		return "", errors.New("give that in the transaction's options")
	case name == "client_encoding", name == "standard_conforming_strings", name == "backslash_quote":
		return "", errors.New("it would change how statements and their text are read")
	case name == "session_authorization":
		return "", errors.New("it would undo the role; set role instead")
	}
	values := []string{value}
	if (name == "search_path" || name == "temp_tablespaces" || strings.HasSuffix(name, "_preload_libraries")) && strings.TrimSpace(value) != "" {
		for values = nil; value != ""; {
			m := listItem.FindStringSubmatch(value)
			if m == nil || m[2] == "," && len(m[0]) == len(value) {
				return "", errors.New("its value is not a list of names")
			}
			item := sqltext.Token{Kind: sqltext.Word, Text: m[1]}
			if m[1][0] == '"' {
				item.Kind = sqltext.Quoted
			}
			values, value = append(values, sqltext.Postgres.Spell(item)), value[len(m[0]):]
		}
	}
	for i, v := range values {
		values[i] = "E'" + strings.ReplaceAll(strings.ReplaceAll(v, `\`, `\\`), "'", "''") + "'"
	}
	return "SET LOCAL " + pgx.Identifier(parts).Sanitize() + " = " + strings.Join(values, ", "), nil
}
