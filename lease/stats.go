package lease

import (
	"cmp"
	"context"
	"database/sql"
	"fmt"
	"slices"
	"sync/atomic"
	"time"

	dberrors "github.com/dblease/dblease/errors"
	"github.com/dblease/dblease/internal/lender"
	"github.com/dblease/dblease/pool"
)

// counter is one slot's share of the totals, which no two holders then contend for.
type counter struct {
	statements, cacheHits atomic.Uint64
	held, idle, pinned    atomic.Int64
	_                     [88]byte // keeps neighbours on their own cache lines
}

// Stats is a snapshot of a DB. The fields that it adds to the pool's are totals since New.
type Stats struct {
	pool.Stats
	Statements   uint64        // sent to the database
	CacheHits    uint64        // answered from a cache instead
	ReplicaReads uint64        // the Statements that a replica answered
	HeldTime     time.Duration // for which connections were checked out, counted as each comes back
	IdleTime     time.Duration // the part of that in which they ran no statement
	PinnedTime   time.Duration // the part of IdleTime in which they could not have left early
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

// Totals returns what the lease in ctx has done, on all the connections that it has used. With no lease they are zero.
func (db *DB) Totals(ctx context.Context) Totals {
	l := db.targetOf(ctx).home
	if l == nil {
		return Totals{}
	}
	t, hits := l.Totals()
	return Totals{Statements: t.Statements, CacheHits: hits, Checkouts: t.Checkouts, Wait: t.Wait, InDatabase: t.InDatabase}
}

// Waiter describes a lease that waits for a connection, or for SQLite's write lock.
type Waiter struct {
	Name   string
	Waited time.Duration
	// NextWriter means that its turn to write has come, and it waits for a connection to do so.
	NextWriter bool
	// OtherProcess means that it waits for another process to give up the write lock.
	OtherProcess bool
}

// Waiters lists the leases that wait for a connection, longest first.
func (db *DB) Waiters() []Waiter {
	return longestFirst(db.slots.Waiters())
}

func longestFirst(queue []lender.Waiter) (waiters []Waiter) {
	for _, w := range queue {
		waiters = append(waiters, Waiter{w.Borrower.Name(), w.Waited, w.Writer, w.Elsewhere})
	}
	slices.SortFunc(waiters, func(a, b Waiter) int { return cmp.Compare(b.Waited, a.Waited) })
	return waiters
}

// WriteLock says which lease has SQLite's write lock, and which wait for it, longest first. The owner is nil if the lock is
// free or another process has it. On PostgreSQL both results are nil.
func (db *DB) WriteLock() (owner *dberrors.Holder, waiters []Waiter) {
	lock := db.pool.WriteLock()
	if lock == nil {
		return nil, nil
	}
	return lock.Owner(), longestFirst(lock.Waiters())
}

// LeaseStats returns a snapshot.
func (db *DB) LeaseStats() Stats {
	stats := Stats{Stats: db.pool.Stats()}
	for i := range db.counters {
		s := &db.counters[i]
		stats.Statements += s.statements.Load()
		stats.CacheHits += s.cacheHits.Load()
		stats.HeldTime += time.Duration(s.held.Load())
		stats.IdleTime += time.Duration(s.idle.Load())
		stats.PinnedTime += time.Duration(s.pinned.Load())
	}
	for _, r := range db.replicas {
		stats.ReplicaReads += r.reads.Load()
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
func (db *DB) Holders() []dberrors.Holder {
	holders := db.slots.Holders(nil)
	for _, r := range db.replicas {
		holders = append(holders, r.Slots().Holders(nil)...)
	}
	slices.SortStableFunc(holders, func(a, b dberrors.Holder) int { return cmp.Compare(b.Held, a.Held) })
	return holders
}
