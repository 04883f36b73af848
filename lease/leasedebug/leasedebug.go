// Package leasedebug serves a view of a pool: its holders, its waiters, and totals by route.
//
//	debug := leasedebug.New()
//	db, err := dblease.OpenEnv(ctx, debug.Option())
//	mux.Handle("GET /debug/dblease", debug)
//
// It uses no connection, so it answers while the pool is exhausted. It shows routes, paths and masked SQL, so keep it
// from the public, as you would pprof.
package leasedebug

import (
	"cmp"
	"context"
	_ "embed"
	"encoding/json"
	"html/template"
	"net/http"
	"strings"
	"sync"

	"github.com/dblease/dblease/lease"
)

// maxRoutes bounds the table, in case a program makes its names from data.
const maxRoutes = 500

//go:embed page.html
var page string

// Handler shows one DB as a page, or as JSON for ?format=json or Accept: application/json. Goroutines may share it.
type Handler struct {
	page *template.Template

	mu     sync.Mutex // guards the fields below
	db     *lease.DB
	routes map[string]*route
}

// New returns a handler, which needs its Option passed to the DB.
func New() *Handler {
	funcs := template.FuncMap{"span": span, "grouped": grouped}
	return &Handler{page: template.Must(template.New("").Funcs(funcs).Parse(page)), routes: map[string]*route{}}
}

// Option connects the handler to a DB.
func (h *Handler) Option() lease.Option {
	return func(db *lease.DB) {
		h.mu.Lock()
		defer h.mu.Unlock()
		h.db = db
		lease.WithObserver(h.observe)(db)
	}
}

func (h *Handler) observe(_ context.Context, e lease.Event) {
	h.mu.Lock()
	defer h.mu.Unlock()
	name := cmp.Or(e.Label, "(unnamed)")
	if h.routes[name] == nil && len(h.routes) >= maxRoutes {
		name = "(others)"
	}
	r := h.routes[name]
	if r == nil {
		r = &route{Name: name}
		h.routes[name] = r
	}
	switch e.Kind {
	case lease.EventEnd:
		r.Leases++
	case lease.EventCacheHit:
		r.CacheHits++
	case lease.EventRelease:
		r.Held += millis(e.Duration)
	case lease.EventCheckout:
		r.Wait += millis(e.Duration)
		if e.Err == nil {
			r.Checkouts++
		}
	case lease.EventStatement:
		r.Statements++
		r.InDatabase += millis(e.Duration)
	case lease.EventBoundary:
		r.InDatabase += millis(e.Duration)
	}
	r.LockWait += millis(e.LockWait)
	r.Wait += millis(e.LockWait)
	if e.Err != nil {
		r.Errors++
	}
}

// ServeHTTP implements [http.Handler].
func (h *Handler) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	v := h.snapshot()
	w.Header().Set("Cache-Control", "no-store")
	switch {
	case v == nil:
		http.Error(w, "leasedebug: pass this handler's Option to Open", http.StatusInternalServerError)
	case r.URL.Query().Get("format") == "json", strings.HasPrefix(r.Header.Get("Accept"), "application/json"):
		w.Header().Set("Content-Type", "application/json")
		_ = json.NewEncoder(w).Encode(v) // fails only if the client has gone
	default:
		w.Header().Set("Content-Type", "text/html; charset=utf-8")
		_ = h.page.Execute(w, v) // likewise
	}
}

// snapshot returns nil if the handler has no DB.
func (h *Handler) snapshot() *view {
	h.mu.Lock()
	db, routes := h.db, make([]route, 0, len(h.routes))
	for _, r := range h.routes {
		routes = append(routes, *r)
	}
	h.mu.Unlock()
	if db == nil {
		return nil
	}
	return newView(db, routes)
}
