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
		Made       time.Time  `json:"made"`
		Backend    string     `json:"backend"`
		Size       int        `json:"size"`
		Open       int        `json:"open"`
		InUse      int        `json:"in_use"`
		Waiting    int        `json:"waiting"` // for a connection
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
		Name     string  `json:"name"`
		Held     float64 `json:"held_ms"`
		Idle     float64 `json:"idle_ms"`
		InTx     bool    `json:"in_tx"`
		LastSQL  string  `json:"last_sql"`
		Pinned   string  `json:"pinned"`
		Blocked  bool    `json:"waits_for_write_lock"`
		WaitsFor string  `json:"waits_for"`
	}
	writeLock struct {
		Owner        *holder  `json:"owner"`
		OtherProcess bool     `json:"other_process_has_it"`
		NextWriter   string   `json:"next_writer_waits_for_connection"` // its name, or ""
		Waiters      []waiter `json:"waiters"`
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
		Wait       float64 `json:"wait_ms"`      // for a connection or for the write lock
		LockWait   float64 `json:"lock_wait_ms"` // the part that was for the lock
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

// moment is who holds and who waits.
type moment struct {
	holders              []dberrors.Holder
	waiters, lockWaiters []lease.Waiter
	lockOwner            *dberrors.Holder
}

// takeMoment reads lists that each have their own lock. So it tries a few times to get ones that agree.
func takeMoment(db *lease.DB) (m moment) {
	for range 10 {
		before, _ := db.WriteLock()
		m.holders = db.Holders()
		m.waiters = db.Waiters()
		m.lockOwner, m.lockWaiters = db.WriteLock()
		anyBlocked := slices.ContainsFunc(m.holders, func(h dberrors.Holder) bool { return h.Blocked })
		if sameOwner(before, m.lockOwner) && (!anyBlocked || len(m.lockWaiters) > 0) {
			break
		}
	}
	return m
}

// sameOwner reports whether the write lock seems not to have changed hands between two looks.
func sameOwner(before, after *dberrors.Holder) bool {
	if before == nil || after == nil {
		return before == after
	}
	return before.Name == after.Name && !after.Blocked
}

// addUnfinished counts the holds and waits that have not ended, or a route that is stuck would seem to cost nothing.
func (m moment) addUnfinished(routes []route) {
	of := func(name string) *route {
		if i := slices.IndexFunc(routes, func(r route) bool { return r.Name == name }); i >= 0 {
			return &routes[i]
		}
		return new(route)
	}
	for _, h := range m.holders {
		of(h.Name).Held += millis(h.Held)
	}
	for _, w := range slices.Concat(m.waiters, m.lockWaiters) {
		of(w.Name).Wait += millis(w.Waited)
	}
	for _, w := range m.lockWaiters {
		of(w.Name).LockWait += millis(w.Waited)
	}
}

func newView(db *lease.DB, routes []route) *view {
	s, m := db.LeaseStats(), takeMoment(db)
	m.addUnfinished(routes)
	slices.SortFunc(routes, func(a, b route) int { return cmp.Or(cmp.Compare(b.Held, a.Held), cmp.Compare(a.Name, b.Name)) })
	v := &view{
		Made: time.Now(), Backend: db.Info().Backend, Size: s.Size, Open: s.Open, InUse: s.InUse, Waiting: len(m.waiters), Checkouts: s.Checkouts,
		Timeouts: s.Timeouts, Shed: s.Shed, Busy: s.Busy, Statements: s.Statements, CacheHits: s.CacheHits,
		HitRate: percent(s.CacheHits, s.CacheHits+s.Statements),
		Holders: []holder{}, Waiters: newWaiters(m.waiters), Routes: routes,
	}
	for _, x := range m.holders {
		v.Holders = append(v.Holders, newHolder(x))
	}
	for _, x := range db.Replicas() {
		v.Replicas = append(v.Replicas, replica{x.Name, x.Problem, millis(x.Lag), x.InUse, x.Reads, percent(x.Reads, s.Statements)})
	}
	if len(v.Replicas) == 0 { // otherwise the holders include theirs
		v.InUse = len(m.holders)
	}
	if v.Backend == dburl.SQLite {
		v.WriteLock = newWriteLock(m)
	}
	return v
}

func newWriteLock(m moment) *writeLock {
	lock := &writeLock{Waiters: newWaiters(m.lockWaiters)}
	lock.OtherProcess = slices.ContainsFunc(m.lockWaiters, func(w lease.Waiter) bool { return w.OtherProcess })
	if i := slices.IndexFunc(m.waiters, func(w lease.Waiter) bool { return w.NextWriter }); i >= 0 {
		lock.NextWriter = m.waiters[i].Name
	}
	if m.lockOwner != nil && m.lockOwner.Held > 0 { // with no connection, it is only next
		lock.Owner = new(newHolder(*m.lockOwner))
	}
	return lock
}

func newHolder(x dberrors.Holder) holder {
	return holder{x.Name, millis(x.Held), millis(x.Idle), x.InTx, x.LastSQL, x.Pinned, x.Blocked, x.WaitsFor}
}

func newWaiters(list []lease.Waiter) []waiter {
	waiters := make([]waiter, len(list))
	for i, x := range list {
		waiters[i] = waiter{x.Name, millis(x.Waited)}
	}
	return waiters
}

// group is the waiters that have one name. Its time is the longest of theirs.
type group struct {
	waiter
	Count int
}

// grouped keeps the order of the waiters, which is the longest first.
func grouped(waiters []waiter) (groups []*group) {
	byName := map[string]*group{}
	for _, w := range waiters {
		if byName[w.Name] == nil {
			byName[w.Name] = &group{waiter: w}
			groups = append(groups, byName[w.Name])
		}
		byName[w.Name].Count++
	}
	return groups
}

// AllWaiting counts those who wait for a connection or for the write lock. It is exported for the template.
func (v *view) AllWaiting() int {
	if v.WriteLock == nil {
		return v.Waiting
	}
	return v.Waiting + len(v.WriteLock.Waiters)
}
