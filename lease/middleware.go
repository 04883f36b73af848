package lease

import (
	"net/http"

	dberrors "github.com/dblease/dblease/errors"
)

// Middleware gives each request a lease and a cache. A request that runs no statement never touches the pool.
//
// A statement reads the request's Pattern, which a router writes with no lock. So middleware that starts a goroutine
// before the router has run must give it a context from [Detach].
func (db *DB) Middleware(next http.Handler) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		s := db.join(r.Context(), "", cached)
		defer s.lease.Unref()
		if db.replicas != nil {
			db.allowReplicas(w, r, s)
		}
		inner := r.WithContext(s)
		s.lease.Follow(inner)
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
