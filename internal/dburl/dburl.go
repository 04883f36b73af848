// Package dburl tells which backend a database URL is for, and hides the passwords in one.
package dburl

import (
	"fmt"
	"regexp"
	"strings"
)

// The backends.
const (
	SQLite   = "sqlite"
	Postgres = "postgres"
)

var (
	scheme   = regexp.MustCompile(`^([A-Za-z][A-Za-z0-9+.-]+):`) // one letter is a Windows drive
	keywords = regexp.MustCompile(`^[A-Za-z_]+\s*=`)
	// An env file's quotes would name a new SQLite file, and its NAME= would leave PostgreSQL's default host.
	envSyntax = regexp.MustCompile(`^(["']|(?i:\w*URL)\s*=)`)
	urlStart  = regexp.MustCompile(`^\s*[A-Za-z0-9+.-]+://`)
	// Both patterns take too much rather than too little, because a mistyped URL has no reliable structure.
	userinfo = regexp.MustCompile(`(?s):.*@`)
	password = regexp.MustCompile(`(?is)((?:pass|pwd|key|secret)\w*\s*(?:[=(]|%3D|%28)).*`)
)

// URL is a database URL taken apart at its scheme.
type URL struct {
	Backend string
	Scheme  string // in lower case; "" for a bare path or a keyword string
	Rest    string // what follows the scheme's colon, or else the whole
}

// Parse finds the backend of a URL.
func Parse(text string) (URL, error) {
	text = strings.TrimSpace(text)
	if start := envSyntax.FindString(text); start != "" {
		return URL{}, fmt.Errorf("dblease: DATABASE_URL starts with %s; want the URL alone, with no quotes or name", start)
	}
	if keywords.MatchString(text) {
		return URL{Backend: Postgres, Rest: text}, nil
	}
	match := scheme.FindStringSubmatch(text)
	if match == nil {
		return URL{Backend: SQLite, Rest: text}, nil
	}
	u := URL{Scheme: strings.ToLower(match[1]), Rest: text[len(match[0]):]}
	switch u.Scheme {
	case "sqlite", "sqlite3", "file":
		u.Backend = SQLite
	case "postgres", "postgresql":
		u.Backend = Postgres
	default:
		if err := firstOf(text, serverName()); err != nil && !strings.Contains(text, "://") {
			return u, err
		}
		return u, fmt.Errorf("dblease: DATABASE_URL has the unknown scheme %q; want sqlite:, sqlite3:, file:, "+
			"postgres://, postgresql://, a file's path or a PostgreSQL keyword string", u.Scheme)
	}
	return u, nil
}

// ParseFor is Parse for a caller that serves one backend.
func ParseFor(backend, text string) (URL, error) {
	u, err := Parse(text)
	switch {
	case err != nil || u.Backend == backend:
		return u, err
	case u.Scheme == "" && backend == Postgres:
		return u, firstOf(u.Rest, variable(), placeholder(), serverName(), mistake{`://`, hasInnerURL},
			mistake{``, "has no scheme; want postgres://user@host/name, or use dblease.Open for a SQLite file"})
	}
	return u, fmt.Errorf("dblease: DATABASE_URL is for %s; want a %s URL, or use dblease.Open", u.Backend, backend)
}

// Redact hides anything in text that may be a password.
func Redact(text string) string {
	hidden := password.ReplaceAllString(text, "${1}xxxxx")
	if strings.Contains(text[len(strings.TrimSuffix(hidden, "xxxxx")):], "@") {
		hidden += "@" // the keyword may lie inside user:password@, whose start must go too
	}
	start := urlStart.FindString(hidden)
	return start + userinfo.ReplaceAllString(hidden[len(start):], ":xxxxx@")
}
