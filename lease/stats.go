package lease

import (
	"cmp"
	"database/sql"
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
	Held       time.Duration // with a connection, counted as it goes back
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
		WaitDuration: s.WaitTime,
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
