package core

import (
	"net/http"
	"net/url"
	"strings"
)

// name holds the parts of a lease's name, which is put together only when someone asks.
type name struct {
	given string
	request
}

// request is the part of a name that comes from a request.
type request struct {
	method, pattern, path string
	// http is where a router will put the pattern. Only the request's own code reads it, since any other goroutine
	// would race with the router.
	http *http.Request
}

func (r *request) refresh() {
	if r.http != nil {
		r.pattern = r.http.Pattern
	}
}

// end lets go of any request.
func (r *request) end() {
	if r != nil {
		r.refresh()
		r.http = nil
	}
}

func (n name) String() string {
	const longestPath = 100
	switch {
	case n.given != "":
		return n.given
	case strings.ContainsAny(n.pattern, " \t"): // it starts with a method
		return n.pattern
	case n.pattern != "":
		return n.method + " " + n.pattern
	case n.method != "":
		return n.method + " " + (&url.URL{Path: n.path[:min(len(n.path), longestPath)]}).EscapedPath()
	}
	return noLease
}

// label is the name, if that comes from a set which no client can grow.
func (n name) label() string {
	if n.given == "" && n.pattern == "" {
		return ""
	}
	switch n.method {
	case "GET", "HEAD", "POST", "PUT", "PATCH", "DELETE", "CONNECT", "OPTIONS", "TRACE":
	default:
		n.method = "OTHER"
	}
	return n.String()
}

// Name returns the lease's name, for errors and logs.
func (l *Lease) Name() string { return l.copyName().String() }

// Label returns the lease's name if that is fit for a metric, and otherwise "".
func (l *Lease) Label() string { return l.copyName().label() }

func (l *Lease) copyName() name {
	l.mu.Lock()
	defer l.mu.Unlock()
	n := name{given: l.given}
	if r := l.request.Load(); r != nil {
		n.request = *r
	}
	return n
}

// SetName gives the lease a name of the user's choosing.
func (l *Lease) SetName(text string) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.given = text
}

// Follow names the lease after a request.
func (l *Lease) Follow(r *http.Request) {
	l.request.Store(&request{method: r.Method, pattern: r.Pattern, path: r.URL.Path, http: r})
}

// Refresh reads the request's pattern again. Only the request's own code may call it.
func (l *Lease) Refresh() {
	if r := l.request.Load(); r != nil {
		l.mu.Lock()
		defer l.mu.Unlock()
		r.refresh()
	}
}
