// Package fresh knows when data last changed, and so whether an answer from a given moment is still good.
//
// A reader notes the moment before it reads, and a writer marks its change after it commits. That guarantees that an
// answer which overlapped a write is never taken for good once the write has returned. It knows nothing of connections.
package fresh

import "sync/atomic"

// Moment is a point in the order of changes.
type Moment uint64

// Log records changes. The zero value is ready, and goroutines may share it.
type Log struct{ now atomic.Uint64 }

// Now returns the present moment.
func (l *Log) Now() Moment { return Moment(l.now.Load()) }

// Mark records a change.
func (l *Log) Mark() { l.now.Add(1) }

// Good decides whether an answer as of the given moment still holds.
func (l *Log) Good(asOf Moment) bool { return l.Now() == asOf }
