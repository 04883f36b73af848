// Package fresh knows when each table last changed, and so whether an answer from a given moment is still good.
//
// A reader notes the moment before it reads, and a writer marks its tables after it commits. That guarantees that an
// answer which overlapped a write is never taken for good once the write has returned. It knows nothing of connections.
package fresh

import (
	"slices"
	"sync/atomic"

	"github.com/dblease/dblease/pool"
)

// buckets bounds the memory, however many tables there are. Tables that share a bucket outdate each other's readers.
const buckets = 4093

// Moment is a point in the order of changes.
type Moment uint64

// Log records changes. The zero value is ready, and goroutines may share it.
type Log struct {
	now     atomic.Uint64
	all     atomic.Uint64 // the moment of the last change whose reach is unknown
	changed [buckets]atomic.Uint64
}

// Now returns the present moment.
func (l *Log) Now() Moment { return Moment(l.now.Load()) }

// Mark records a change to the tables.
func (l *Log) Mark(tables pool.Tables) {
	if len(tables) == 0 {
		return
	}
	now := l.now.Add(1)
	for _, table := range tables {
		last := &l.changed[table%buckets]
		if table == pool.AnyTable {
			last = &l.all
		}
		for was := last.Load(); was < now && !last.CompareAndSwap(was, now); was = last.Load() {
		}
	}
}

// Last returns the moment of the last change to any of the tables.
func (l *Log) Last(tables pool.Tables) Moment {
	last := l.all.Load()
	for _, table := range tables {
		if table == pool.AnyTable {
			return l.Now()
		}
		last = max(last, l.changed[table%buckets].Load())
	}
	return Moment(last)
}

// Good decides whether an answer as of the given moment still holds.
func (l *Log) Good(asOf Moment, reach pool.Reach) bool {
	if reach.Outdated != nil && reach.Outdated.Load() {
		return false
	}
	return l.Now() == asOf || Moment(l.all.Load()) <= asOf && !slices.ContainsFunc(reach.Tables, func(table pool.Table) bool {
		return table == pool.AnyTable || Moment(l.changed[table%buckets].Load()) > asOf
	})
}
