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
	"slices"
	"strings"
	"sync"
	"time"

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
	return &Handler{page: template.Must(template.New("").Parse(page)), routes: map[string]*route{}}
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

// The JSON form. Times are in milliseconds.
type (
	view struct {
		Backend    string    `json:"backend"`
		Size       int       `json:"size"`
		Open       int       `json:"open"`
		InUse      int       `json:"in_use"`
		Waiting    int       `json:"waiting"`
		Checkouts  uint64    `json:"checkouts"`
		Timeouts   uint64    `json:"timeouts"`
		Shed       uint64    `json:"shed"`
		Busy       uint64    `json:"busy"`
		Statements uint64    `json:"statements"`
		CacheHits  uint64    `json:"cache_hits"`
		HitRate    float64   `json:"percent_from_cache"` // of the statements that were asked for
		Replicas   []replica `json:"replicas,omitempty"`
		Holders    []holder  `json:"holders"`
		Waiters    []waiter  `json:"waiters"`
		Routes     []route   `json:"routes"`
	}
	holder struct {
		Name    string  `json:"name"`
		Held    float64 `json:"held_ms"`
		Idle    float64 `json:"idle_ms"`
		InTx    bool    `json:"in_tx"`
		LastSQL string  `json:"last_sql"`
		Pinned  string  `json:"pinned"`
	}
	replica struct {
		Name    string  `json:"name"`
		Problem string  `json:"problem"`
		Lag     float64 `json:"lag_ms"`
		InUse   int     `json:"in_use"`
		Reads   uint64  `json:"reads"`
		Share   float64 `json:"percent_of_statements"`
	}
	waiter struct {
		Name   string  `json:"name"`
		Waited float64 `json:"waited_ms"`
	}
	route struct {
		Name       string  `json:"name"`
		Leases     int64   `json:"leases"`
		Checkouts  int64   `json:"checkouts"`
		Statements int64   `json:"statements"`
		CacheHits  int64   `json:"cache_hits"`
		Errors     int64   `json:"errors"`
		Wait       float64 `json:"wait_ms"`
		InDatabase float64 `json:"database_ms"`
		Held       float64 `json:"held_ms"`
	}
)

func millis(d time.Duration) float64 { return float64(d) / float64(time.Millisecond) }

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
		if r.Wait += millis(e.Duration); e.Err == nil {
			r.Checkouts++
		}
	case lease.EventStatement:
		r.Statements++
		r.InDatabase += millis(e.Duration)
	case lease.EventBoundary:
		r.InDatabase += millis(e.Duration)
	}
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
	slices.SortFunc(routes, func(a, b route) int { return cmp.Or(cmp.Compare(b.Held, a.Held), cmp.Compare(a.Name, b.Name)) })
	s := db.LeaseStats()
	v := &view{
		Backend: db.Info().Backend, Size: s.Size, Open: s.Open, InUse: s.InUse, Waiting: s.Waiting, Checkouts: s.Checkouts,
		Timeouts: s.Timeouts, Shed: s.Shed, Busy: s.Busy, Statements: s.Statements, CacheHits: s.CacheHits,
		HitRate: 100 * float64(s.CacheHits) / float64(max(s.CacheHits+s.Statements, 1)),
		Holders: []holder{}, Waiters: []waiter{}, Routes: routes,
	}
	for _, x := range db.Holders() {
		v.Holders = append(v.Holders, holder{x.Name, millis(x.Held), millis(x.Idle), x.InTx, x.LastSQL, x.Pinned})
	}
	for _, x := range db.Replicas() {
		v.Replicas = append(v.Replicas, replica{x.Name, x.Problem, millis(x.Lag), x.InUse, x.Reads, 100 * float64(x.Reads) / float64(max(s.Statements, 1))})
	}
	for _, x := range db.Waiters() {
		v.Waiters = append(v.Waiters, waiter{x.Name, millis(x.Waited)})
	}
	return v
}
