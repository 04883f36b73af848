package unit

import (
	"net/http"
	"net/url"
	"strings"

	"github.com/dblease/dblease/lease/internal/holder"
)

// name holds the parts of a lease's name, which is put together only when someone asks.
type name struct {
	set                   string // by Run, Acquire or SetName
	method, pattern, path string
	// request is where a router will put the pattern. Only the request's own code reads it, since any other goroutine
	// would race with the router.
	request *http.Request
}

func (n *name) refresh() {
	if n.request != nil {
		n.pattern = n.request.Pattern
	}
}

func (n name) String() string {
	const longestPath = 100
	switch {
	case n.set != "":
		return n.set
	case strings.ContainsAny(n.pattern, " \t"): // it starts with a method
		return n.pattern
	case n.pattern != "":
		return n.method + " " + n.pattern
	case n.method != "":
		return n.method + " " + (&url.URL{Path: n.path[:min(len(n.path), longestPath)]}).EscapedPath()
	}
	return holder.NoLease
}

// label is the name, if that comes from a set which no client can grow.
func (n name) label() string {
	if n.set == "" && n.pattern == "" {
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
	return l.name
}

// SetName gives the lease a name of the user's choosing.
func (l *Lease) SetName(text string) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.name.set = text
}

// Follow names the lease after a request.
func (l *Lease) Follow(r *http.Request) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.name.request, l.name.method, l.name.path = r, r.Method, r.URL.Path
}

// Refresh reads the request's pattern again. Only the request's own code may call it.
func (l *Lease) Refresh() {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.name.refresh()
}
