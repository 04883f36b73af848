// Package pool defines what a backend owes the lease package, and the configuration and statistics that all backends
// share. Programs use [Config] and [Stats]. The rest matters only to a backend, and may change in any release.
package pool

import (
	"context"
	"time"

	"github.com/dblease/dblease/internal/lender"
	"github.com/dblease/dblease/internal/writelock"
)

// Pool is a fixed number of slots, each with a connection. Goroutines may share it.
type Pool interface {
	// Slots returns the queue in which callers wait for a slot. It is the only one on the way to a connection.
	Slots() *lender.Lender
	// WriteLock returns the queue in which writers wait, or nil if the engine lets several write at once.
	WriteLock() *writelock.Lock
	// Connect returns the connection of a slot that the caller has been lent. since is when it began to wait, on the clock of
	// Slots. It fails with ErrUnavailable, a ConnectionTimeout, the server's refusal or the context's error.
	Connect(ctx context.Context, slot int, since time.Duration) (Conn, error)
	// WatchReplicas starts to follow any read replicas, and returns them. mark gives the caller's count of the changes that have
	// committed, and warn hears each new reason why a replica cannot be used.
	WatchReplicas(mark func() uint64, warn func(replica, problem string)) []Replica
	// OnRefusal names a function that hears the error code whenever the engine will not say what its schema holds.
	OnRefusal(warn func(code string))
	// SlowAfter returns how long a statement may run before it counts as slow.
	SlowAfter() time.Duration
	Info() Info
	Stats() Stats
	// Close refuses new checkouts, waits for the holders, and closes any replicas too. If ctx ends first it returns the
	// context's error, and the pool finishes closing when the last connection comes back. It is safe to repeat.
	Close(ctx context.Context) error
}

// MinSlowAfter is the least that SlowAfter returns.
const MinSlowAfter = 10 * time.Millisecond

// Replica is a pool of connections to one standby.
type Replica interface {
	Pool
	Name() string // its host and port
	// Await returns the replica's progress once that meets a need. It reports false if that would take more than a moment.
	Await(ctx context.Context, need Need) (Progress, bool)
	// Health describes the replica. Replicas are followed only while this or Await is called now and then.
	Health() Health
}

// Need says what a replica's answer must include.
type Need struct {
	At   time.Time // all that the primary had then
	Mark uint64    // and the caller's changes up to this count
}

// Progress describes a moment of which a replica has replayed all.
type Progress struct {
	At       time.Time
	Mark     uint64 // the caller's count of changes at that moment
	Lineage  string // names the primary's log
	Position uint64 // in that log
}

// Meets reports whether a replica that has come so far has all that is needed.
func (p Progress) Meets(need Need) bool { return !p.At.Before(need.At) && p.Mark >= need.Mark }

// Health is what was last seen of a replica.
type Health struct {
	Problem string // why it cannot be used, or ""
	Lag     time.Duration
}

// Info describes an open pool.
type Info struct {
	Config     Config // as in effect, with any password in URL hidden
	Backend    string // "sqlite" or "postgres"
	DriverName string // the name from which sqlx takes the bind type
	NativeArgs bool   // arguments go to the driver as they are, not through database/sql's conversion
	Database   string // its name on PostgreSQL, and "main" on SQLite
	Host       string // the first in the URL; "" on SQLite
	Port       int
	Warning    string // about something that Open has found, or ""
	Native     Opaque // the driver's own configuration, or nil
	// Mask shortens a statement to one line with no literals or comments.
	Mask func(query string) string
	// MayBeRead reports whether a text is one query whose own words change nothing. Only a connection can tell for sure.
	MayBeRead func(query string) bool
}

// Stats is a snapshot of a pool.
type Stats struct {
	Size, Open, InUse, Waiting int           // levels
	Checkouts, Timeouts, Busy  uint64        // totals since Open
	Shed                       uint64        // the Timeouts and Busy errors that came early, because callers were hanging up
	Waits                      uint64        // for a connection, whatever came of them; total since Open
	WaitTime                   time.Duration // for a connection; total since Open
	WriteWaitTime              time.Duration // in the queue for SQLite's write lock; likewise
}

// StatsOf returns the part of a pool's snapshot that its queue knows.
func StatsOf(slots *lender.Lender) Stats {
	s := slots.Stats()
	return Stats{
		Size: slots.Config().Size, InUse: s.InUse, Waiting: s.Waiting,
		Checkouts: s.Loans, Timeouts: s.Timeouts, Shed: s.Shed, Waits: s.Waits, WaitTime: s.WaitTime,
	}
}
