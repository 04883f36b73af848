package lease

import (
	"context"
	"time"

	"github.com/dblease/dblease/lease/internal/core"
)

// EventKind says what an [Event] reports.
type EventKind uint8

// The kinds of event. Later releases may add more.
const (
	EventCheckout  EventKind = iota + 1 // a connection was taken, or Err says why not; Duration is the wait
	EventRelease                        // a connection went back; Duration is how long it was held
	EventStatement                      // a statement was sent, and ran or failed; a stream, once it has ended
	EventBoundary                       // InTx or a Tx began, committed or rolled back, or failed to
	EventCacheHit                       // a read was answered from the cache
	EventEnd                            // a lease from Middleware, Run or Acquire ended
	EventLeak                           // a lease ended with rows or a transaction open
	EventAbandon                        // rows, whose SQL it has, or a sql.Tx were still open when their context ended
	EventShutdown                       // Shutdown was called; it may be repeated
)

// Event is something that has just happened.
type Event struct {
	Kind EventKind
	// Label is the lease's route or set name, or "" if it has neither. It never comes from a request's path.
	Label    string
	Duration time.Duration
	LockWait time.Duration // for which a statement or a boundary waited for SQLite's write lock
	Err      error         // an engine's error may quote data; dberrors.Code gives what is safe to export
	Replica  string        // the host and port of the replica that answered a statement, or "" for the primary

	query string
	mask  func(string) string
}

// SQL returns the event's statement on one line with its literals masked, or "".
func (e Event) SQL() string {
	if e.mask == nil {
		return ""
	}
	return e.mask(e.query)
}

// WithObserver calls fn after each event, with the statement's context if there is one. It may be given several times.
// Many goroutines call fn at once, some while they hold a connection, so it must be quick and run no statements.
func WithObserver(fn func(context.Context, Event)) Option {
	return func(db *DB) { db.observers = append(db.observers, fn) }
}

// observe reports an event of l, which may be nil. The caller holds no mutex.
func (db *DB) observe(ctx context.Context, l *core.Lease, e Event) {
	if len(db.observers) == 0 {
		return
	}
	defer func() { // or a connection on its way in or out would be lost
		if cause := recover(); cause != nil {
			db.warn("dblease: an observer panicked", "panic", cause)
		}
	}()
	e.mask = db.info.Mask
	if l != nil {
		e.Label = l.Label()
	}
	for _, fn := range db.observers {
		fn(ctx, e)
	}
}
