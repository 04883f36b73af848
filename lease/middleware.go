package lease

import (
	"net/http"
	"net/url"
	"strings"

	dberrors "github.com/dblease/dblease/errors"
)

// Middleware gives each request a lease and a cache. A request that runs no statement never touches the pool.
//
// A statement reads the request's Pattern, which a router writes with no lock. So middleware that starts a goroutine
// before the router has run must give it a context from [Detach].
func (db *DB) Middleware(next http.Handler) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		s := db.join(r.Context(), name{}, true)
		defer s.lease.unref()
		inner := r.WithContext(s)
		s.lease.follow(inner)
		defer func() {
			// Routers and the server write these to one request and expect others to read them there.
			if inner.Pattern != r.Pattern {
				r.Pattern = inner.Pattern
			}
			if inner.MultipartForm != r.MultipartForm {
				r.MultipartForm = inner.MultipartForm
			}
		}()
		next.ServeHTTP(w, inner)
	})
}

// ServeError answers 503 with Retry-After if err is retryable, and 500 if not. The reply holds no details.
func ServeError(w http.ResponseWriter, err error) {
	status := http.StatusInternalServerError
	if dberrors.Retryable(err) {
		status = http.StatusServiceUnavailable
		w.Header().Set("Retry-After", "1")
	}
	http.Error(w, http.StatusText(status), status)
}

func (l *lease) follow(r *http.Request) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.name.request, l.name.method, l.name.path = r, r.Method, r.URL.Path
}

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
