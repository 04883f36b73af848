package leasedebug

import (
	"cmp"
	"fmt"
	"slices"
	"time"

	dberrors "github.com/dblease/dblease/errors"
	"github.com/dblease/dblease/internal/dburl"
	"github.com/dblease/dblease/lease"
)

// What the page shows, which is also its JSON form. Times are in milliseconds.
type (
	view struct {
		Backend    string     `json:"backend"`
		Size       int        `json:"size"`
		Open       int        `json:"open"`
		InUse      int        `json:"in_use"`
		Waiting    int        `json:"waiting"`
		Checkouts  uint64     `json:"checkouts"`
		Timeouts   uint64     `json:"timeouts"`
		Shed       uint64     `json:"shed"`
		Busy       uint64     `json:"busy"`
		Statements uint64     `json:"statements"`
		CacheHits  uint64     `json:"cache_hits"`
		HitRate    float64    `json:"percent_from_cache"` // of the statements that were asked for
		Replicas   []replica  `json:"replicas,omitempty"`
		Holders    []holder   `json:"holders"`
		Waiters    []waiter   `json:"waiters"`
		WriteLock  *writeLock `json:"write_lock,omitempty"` // on SQLite
		Routes     []route    `json:"routes"`
	}
	holder struct {
		Name    string  `json:"name"`
		Held    float64 `json:"held_ms"`
		Idle    float64 `json:"idle_ms"`
		InTx    bool    `json:"in_tx"`
		LastSQL string  `json:"last_sql"`
		Pinned  string  `json:"pinned"`
		Blocked bool    `json:"waits_for_write_lock"`
	}
	writeLock struct {
		Owner   *holder  `json:"owner"`
		Waiters []waiter `json:"waiters"`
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

// span writes milliseconds for a person to read.
func span(ms float64) string {
	switch {
	case ms < 1000:
		return fmt.Sprintf("%.1f\u00a0ms", ms)
	case ms < 60_000:
		return fmt.Sprintf("%.1f\u00a0s", ms/1000)
	}
	return (time.Duration(ms/1000) * time.Second).String()
}

func percent(part, whole uint64) float64 { return 100 * float64(part) / float64(max(whole, 1)) }

func newView(db *lease.DB, routes []route) *view {
	s := db.LeaseStats()
	v := &view{
		Backend: db.Info().Backend, Size: s.Size, Open: s.Open, InUse: s.InUse, Waiting: s.Waiting, Checkouts: s.Checkouts,
		Timeouts: s.Timeouts, Shed: s.Shed, Busy: s.Busy, Statements: s.Statements, CacheHits: s.CacheHits,
		HitRate: percent(s.CacheHits, s.CacheHits+s.Statements),
		Holders: []holder{}, Waiters: newWaiters(db.Waiters()), Routes: routes,
	}
	for _, x := range db.Holders() {
		v.Holders = append(v.Holders, newHolder(x))
		// A route's total counts the holds that have not ended, or one that is stuck would seem to cost nothing.
		if i := slices.IndexFunc(routes, func(r route) bool { return r.Name == x.Name }); i >= 0 {
			routes[i].Held += millis(x.Held)
		}
	}
	slices.SortFunc(routes, func(a, b route) int { return cmp.Or(cmp.Compare(b.Held, a.Held), cmp.Compare(a.Name, b.Name)) })
	for _, x := range db.Replicas() {
		v.Replicas = append(v.Replicas, replica{x.Name, x.Problem, millis(x.Lag), x.InUse, x.Reads, percent(x.Reads, s.Statements)})
	}
	if v.Backend == dburl.SQLite {
		owner, waiters := db.WriteLock()
		v.WriteLock = (&writeLock{Waiters: newWaiters(waiters)})
		if owner != nil {
			v.WriteLock.Owner = new(newHolder(*owner))
		}
	}
	return v
}

func newHolder(x dberrors.Holder) holder {
	return holder{x.Name, millis(x.Held), millis(x.Idle), x.InTx, x.LastSQL, x.Pinned, x.Blocked}
}

func newWaiters(list []lease.Waiter) []waiter {
	waiters := make([]waiter, len(list))
	for i, x := range list {
		waiters[i] = waiter{x.Name, millis(x.Waited)}
	}
	return waiters
}
