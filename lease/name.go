package lease

import (
	"net/http"
	"net/url"
	"strings"
)

// name holds the parts of a lease's name, which is put together only when someone asks.
type name struct {
	set                   string // by Run, Acquire or SetName
	method, pattern, path string
	// request is where a router will put the pattern. Only the request's own code reads it, since any other goroutine
	// would race with the router.
	request *http.Request
}

func named(text string) name { return name{set: text} }

// resolved returns the name with its request's pattern, and without the request.
func (n name) resolved() name {
	n.refresh()
	n.request = nil
	return n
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
	return "(no lease)"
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
