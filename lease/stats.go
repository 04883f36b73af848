package lease

import (
	"cmp"
	"context"
	"database/sql"
	"fmt"
	"maps"
	"slices"
	"sync/atomic"
	"time"

	dberrors "github.com/dblease/dblease/errors"
	"github.com/dblease/dblease/pool"
)

// slot is one of the pool's places: who holds it, and its share of the totals, which no two holders then contend for.
type slot struct {
	holder                           atomic.Pointer[lease]
	statements, cacheHits, handovers atomic.Uint64
	held, idle                       atomic.Int64
	_                                [80]byte // keeps neighbours on their own cache lines
}

// Stats is a snapshot of a DB. The fields that it adds to the pool's are totals since New.
type Stats struct {
	pool.Stats
	Statements uint64        // sent to the database
	CacheHits  uint64        // answered from a cache instead
	HeldTime   time.Duration // for which connections were checked out, counted as each comes back
	IdleTime   time.Duration // the part of that in which they ran no statement
}

// Totals is what one lease has done so far.
type Totals struct {
	Statements int           // sent to the database
	CacheHits  int           // answered from the cache instead
	Checkouts  int           // of a connection
	Wait       time.Duration // for a connection
	InDatabase time.Duration // running statements
}

// ServerTiming returns the totals as the value of a Server-Timing header.
func (t Totals) ServerTiming() string {
	return fmt.Sprintf(`db;dur=%.2f;desc="%d statements, %d cache hits", db-wait;dur=%.2f`,
		t.InDatabase.Seconds()*1000, t.Statements, t.CacheHits, t.Wait.Seconds()*1000)
}

// Totals returns what the lease in ctx has done, its spares included. With no lease they are zero.
func (db *DB) Totals(ctx context.Context) Totals {
	if l := db.route(ctx).home; l != nil {
		return l.totals()
	}
	return Totals{}
}

func (l *lease) totals() Totals {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.activity.totals
}

// Waiter describes a lease that waits for a connection.
type Waiter struct {
	Name   string
	Waited time.Duration
}

// Waiters lists the leases that wait for a connection, longest first.
func (db *DB) Waiters() []Waiter {
	db.queue.mu.Lock()
	waiting := maps.Clone(db.queue.waiting)
	db.queue.mu.Unlock()
	var waiters []Waiter
	now := db.now()
	for l, since := range waiting {
		waiters = append(waiters, Waiter{l.describeName(), now - since})
	}
	slices.SortFunc(waiters, func(a, b Waiter) int { return cmp.Compare(b.Waited, a.Waited) })
	return waiters
}

// LeaseStats returns a snapshot.
func (db *DB) LeaseStats() Stats {
	stats := Stats{Stats: db.pool.Stats()}
	for i := range db.slots {
		s := &db.slots[i]
		stats.Checkouts += s.handovers.Load()
		stats.Statements += s.statements.Load()
		stats.CacheHits += s.cacheHits.Load()
		stats.HeldTime += time.Duration(s.held.Load())
		stats.IdleTime += time.Duration(s.idle.Load())
	}
	return stats
}

// Stats describes the real pool in the terms of database/sql. SQL().Stats describes only the calls in flight.
func (db *DB) Stats() sql.DBStats {
	s := db.pool.Stats()
	return sql.DBStats{
		MaxOpenConnections: s.Size, OpenConnections: s.Open, InUse: s.InUse, Idle: max(s.Open-s.InUse, 0),
		WaitCount: int64(s.Waits), WaitDuration: s.WaitTime,
	}
}

// Holders lists the leases that hold a connection, longest held first.
func (db *DB) Holders() []dberrors.Holder { return db.holdersWhere(func(*lease) bool { return true }) }

func (db *DB) holdersWhere(keep func(*lease) bool) []dberrors.Holder {
	var holders []dberrors.Holder
	now := db.now()
	for i := range db.slots {
		if l := db.slots[i].holder.Load(); l != nil && keep(l) {
			holders = append(holders, l.describe(now))
		}
	}
	slices.SortFunc(holders, func(a, b dberrors.Holder) int { return cmp.Compare(b.Held, a.Held) })
	return holders
}

func (l *lease) describe(now time.Duration) dberrors.Holder {
	l.mu.Lock()
	n, a := l.name, l.activity
	l.mu.Unlock()
	h := dberrors.Holder{Name: n.String(), Held: max(now-a.since, 0), InTx: a.inTx, LastSQL: l.db.info.Mask(a.lastSQL)}
	if !a.running {
		h.Idle = max(now-a.idleSince, 0)
	}
	return h
}

func (l *lease) describeName() string {
	l.mu.Lock()
	n := l.name
	l.mu.Unlock()
	return n.String()
}
