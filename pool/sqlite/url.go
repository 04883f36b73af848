package sqlite

import (
	"fmt"
	"net/url"
	"path/filepath"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/dblease/dblease/internal/dburl"
)

// target is what a URL asks for.
type target struct {
	path     string     // absolute; "" for a private temporary database
	params   url.Values // for modernc and SQLite themselves
	pragmas  []pragma   // in the URL's order
	location *time.Location
	ownTimes bool // it asks for dblease's form of times, whatever the file holds
}

type pragma struct{ name, value string }

var (
	pragmaText = regexp.MustCompile(`^(\w+)\s*(?:\(\s*(.*?)\s*\)|=\s*(.*))?$`)
	plainValue = regexp.MustCompile(`^[-+]?\w*$`)
)

func parseURL(text string) (*target, error) {
	u, err := dburl.ParseFor(dburl.SQLite, text)
	if err != nil {
		return nil, err
	}
	if err := u.CheckNewFile(); err != nil {
		return nil, err
	}
	_, query, _ := strings.Cut(u.Rest, "?")
	t := &target{params: url.Values{}}
	for part := range strings.SplitSeq(query, "&") {
		if err := t.addParam(part); err != nil {
			return nil, fmt.Errorf("dblease: DATABASE_URL: %w", err)
		}
	}
	t.path, err = u.File()
	if t.path == "" {
		t.params.Del("mode")
	}
	return t, err
}

func (t *target) addParam(part string) error {
	part, err := url.QueryUnescape(part)
	if err != nil {
		return fmt.Errorf("a parameter has a %% that starts no escape; write %%25")
	}
	name, value, _ := strings.Cut(part, "=")
	name, value = strings.TrimSpace(name), strings.TrimSpace(value)
	switch name {
	case "":
	case "_pragma":
		m := pragmaText.FindStringSubmatch(value)
		if m == nil {
			return fmt.Errorf("a _pragma is malformed; want name(value) or name=value")
		}
		return t.addPragma(strings.ToLower(m[1]), m[2]+m[3])
	case "_txlock": // write transactions always begin IMMEDIATE
		return oneOf(name, value, "deferred", "immediate", "exclusive")
	case "cache": // a shared cache would make readers wait for the writer
		return oneOf(name, value, "shared", "private")
	case "_mutex": // a connection has one user at a time
		return oneOf(name, value, "no", "full")
	case "_loc":
		if strings.EqualFold(value, "auto") {
			value = "Local"
		}
		t.location, err = time.LoadLocation(value)
		if err != nil {
			return fmt.Errorf("_loc is %q; want auto or a time zone's name", dburl.Redact(value))
		}
	case "mode":
		t.params.Set(name, strings.ToLower(value))
		return oneOf(name, value, "ro", "rw", "rwc", "memory")
	case "_time_format":
		t.ownTimes = value == ownForm.parameter()
		if !t.ownTimes {
			t.params.Set(name, value)
		}
	case "immutable", "vfs", "_time_integer_format", "_timezone", "_inttotime", "_texttotime", "_dqs",
		"_defensive", "_error_rc":
		t.params.Set(name, value)
	default:
		if long := mattnPragma(name); long != "" {
			return t.addPragma(long, value)
		}
		return fmt.Errorf("unknown SQLite parameter %q; want _pragma=name(value), a short form such as "+
			"_synchronous=FULL, _busy_timeout or _foreign_keys, or mode", dburl.Redact(name))
	}
	return nil
}

// mattnPragma returns the pragma that a parameter in mattn/go-sqlite3's spelling sets, or "".
func mattnPragma(param string) string {
	for _, names := range [][]string{
		{"_busy_timeout", "_timeout"}, {"_foreign_keys", "_fk"}, {"_journal_mode", "_journal"},
		{"_synchronous", "_sync"}, {"_auto_vacuum", "_vacuum"}, {"_case_sensitive_like", "_cslike"},
		{"_defer_foreign_keys", "_defer_fk"}, {"_locking_mode", "_locking"}, {"_recursive_triggers", "_rt"},
		{"_cache_size"}, {"_ignore_check_constraints"}, {"_query_only"}, {"_secure_delete"}, {"_writable_schema"},
	} {
		if slices.Contains(names, param) {
			return names[0][1:]
		}
	}
	return ""
}

// addPragma checks the values that matter most, since SQLite takes one that it does not know for "off".
func (t *target) addPragma(name, value string) error {
	value = strings.Trim(value, `'"`)
	t.pragmas = append(t.pragmas, pragma{name, value})
	switch name {
	case "busy_timeout":
		if _, err := strconv.ParseUint(value, 10, 31); err != nil {
			return fmt.Errorf("%s is %q; want a whole number of milliseconds", name, dburl.Redact(value))
		}
	case "foreign_keys", "query_only", "recursive_triggers":
		return oneOf(name, value, "on", "off", "true", "false", "yes", "no", "1", "0")
	case "synchronous":
		return oneOf(name, value, "off", "normal", "full", "extra", "0", "1", "2", "3")
	case "journal_mode":
		return oneOf(name, value, "wal", "delete", "truncate", "persist", "memory", "off")
	}
	if !plainValue.MatchString(value) {
		return fmt.Errorf("the value of pragma %s must be one word or number; use Config.OnConnect for others", name)
	}
	return nil
}

func oneOf(name, value string, accepted ...string) error {
	if slices.Contains(accepted, strings.ToLower(value)) {
		return nil
	}
	return fmt.Errorf("%s is %q; want one of %s", name, dburl.Redact(value), strings.Join(accepted, ", "))
}

// pragma returns the last value that the URL gives to a pragma, or "".
func (t *target) pragma(name string) string {
	for _, p := range slices.Backward(t.pragmas) {
		if p.name == name {
			return p.value
		}
	}
	return ""
}

func (t *target) readOnly() bool { return t.params.Get("mode") == "ro" || t.params.Has("immutable") }

// formatsTimes reports whether the URL leaves the format of times to modernc.
func (t *target) formatsTimes() bool {
	return t.params.Has("_time_format") || t.params.Has("_time_integer_format") || t.params.Has("_timezone")
}

// dsn returns the name to give modernc, which honours mode only after "file:".
func (t *target) dsn() string {
	if t.params.Has("_timezone") && !t.params.Has("_time_format") {
		t.params.Set("_time_format", "sqlite") // modernc's default is a text that SQLite cannot read
	}
	path := "/" + strings.TrimPrefix(filepath.ToSlash(t.path), "/")
	return (&url.URL{Scheme: "file", Path: path, RawQuery: t.params.Encode()}).String()
}
