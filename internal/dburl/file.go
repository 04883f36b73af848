package dburl

import (
	"errors"
	"net/url"
	"path/filepath"
	"regexp"
	"strings"
)

var (
	driveStart = regexp.MustCompile(`^/[A-Za-z]:/`)
	memoryMode = regexp.MustCompile(`(^|&)\s*mode\s*=\s*(?i:memory)\s*(&|$)`)
)

// File returns the absolute path that a SQLite URL names, so that a later chdir cannot move the database. It is "" for
// a database in memory.
func (u URL) File() (path string, err error) {
	path, query, _ := strings.Cut(u.Rest, "?")
	if u.Scheme != "" {
		path, err = url.PathUnescape(path)
		if err != nil {
			return "", errors.New("dblease: DATABASE_URL has a % that starts no escape; write %25")
		}
		if rest, ok := strings.CutPrefix(path, "//"); ok {
			path = rest
			if strings.HasPrefix(rest, "localhost/") {
				path = rest[len("localhost"):]
			}
		}
		if driveStart.MatchString(path) && filepath.VolumeName(path[1:]) != "" {
			path = path[1:]
		}
	}
	switch {
	case path == ":memory:", path == "/:memory:", memoryMode.MatchString(query):
		return "", nil
	case path == "", strings.ContainsRune(path, 0):
		return "", errors.New("dblease: DATABASE_URL names no file; want sqlite::memory: or sqlite:app.db")
	}
	return filepath.Abs(path)
}
