// Package pool defines what a backend owes the lease package, and the configuration and statistics that all backends
// share. Programs use [Config] and [Stats]; the rest matters only to a backend.
package pool

import (
	"context"
	"database/sql"
	"database/sql/driver"
	"reflect"
	"time"
)

// Pool is a bounded set of connections. Goroutines may share it.
type Pool interface {
	// Acquire waits its turn for a connection. It fails with a ConnectionTimeout, ErrUnavailable, ErrClosed or the
	// context's error.
	Acquire(ctx context.Context) (Conn, error)
	// TryAcquire is Acquire, except that it returns nil, nil rather than queue.
	TryAcquire(ctx context.Context) (Conn, error)
	Info() Info
	Stats() Stats
	// Close refuses new checkouts and waits for the holders. If ctx ends first it returns the context's error, and
	// the pool finishes closing when the last connection comes back. It is safe to repeat.
	Close(ctx context.Context) error
}

// Conn is one checked-out connection. One goroutine uses it at a time, and none after Release. While [Rows] are open
// only Status may be called.
type Conn interface {
	// Rewrite comes first. If an argument asks for the statement to be replaced, it returns what to classify and run instead.
	Rewrite(ctx context.Context, query string, args []driver.NamedValue) (*Rewritten, error)
	// Classify says what a statement would do, without doing it.
	Classify(ctx context.Context, query string) (Class, error)
	// Check reports whether the engine can compile a statement.
	Check(ctx context.Context, query string) error
	// Exec and Query may overwrite the elements of args.
	Exec(ctx context.Context, query string, args []driver.NamedValue) (driver.Result, error)
	Query(ctx context.Context, query string, args []driver.NamedValue) (Rows, error)
	// Begin starts a transaction at depth 0, and a savepoint at any other.
	Begin(ctx context.Context, depth int, opts sql.TxOptions) error
	// Commit ends the level at depth. At depth 0 the transaction is over even if it fails.
	Commit(ctx context.Context, depth int) error
	// Rollback undoes the level at depth and all inside it. It sets its own deadline.
	Rollback(depth int) error
	// Raw passes the driver's own connection to fn.
	Raw(ctx context.Context, fn func(native any) error) error
	// Abandon ends whatever a call that panicked has left half done. It may break the connection.
	Abandon()
	// Reset removes all connection state.
	Reset(ctx context.Context) error
	Status() Status
	// Release rolls back any transaction, resets the connection if it is dirty, and frees its slot.
	Release(dirty bool)
}

// Rewritten is a statement that takes the place of the caller's.
type Rewritten struct {
	Query string
	Args  []driver.NamedValue
}

// Status is what a connection knows of itself and of the last call on it.
type Status struct {
	Slot   int // from 0 to Size-1, and unique among the connections in use
	InTx   bool
	Broken bool // no further statement can work

	Unsent  bool  // the last call found the connection broken before it could have had any effect
	Seen    Class // what running the last statement showed beyond its classification
	Blocker int   // after a Busy error, the slot that held the lock, or else -1
	Undone  bool  // a script failed, and the transaction that it had begun has been rolled back
	Stalled bool  // a reader keeps the engine from trimming its log
}

// Class says what a statement does. Zero is a plain read, the only kind that may be cached.
type Class uint16

// The classes, which combine.
const (
	Volatile   Class = 1 << iota // may answer differently with no write in between
	Locks                        // takes a lock or makes a setting that ends with the transaction
	Write                        // changes stored data
	State                        // changes the connection beyond the transaction
	NeedsLease                   // has no effect that outlasts the connection's checkout
	Doubt                        // may do anything
	Boundary                     // begins or ends a transaction or savepoint
	LastWrite                    // asks about the connection's last write
	Rollback                     // is nothing but a ROLLBACK of the whole transaction
)

// Has reports whether c includes any of the classes in other.
func (c Class) Has(other Class) bool { return c&other != 0 }

// Rows is a result being read from a connection.
type Rows interface {
	Columns() *Columns
	// Next fills dest with values that belong to the caller, or returns io.EOF.
	Next(dest []driver.Value) error
	// Close frees the connection, and returns the error that the driver's own Close would. With abort it may spoil
	// an open transaction, to avoid reading what is left.
	Close(abort bool) error
}

// LazyRows is implemented by [Rows] whose engine makes each row only when Next asks for it. Rows that nobody has asked
// for then cost nothing and hold no error, while a single Next may take very long.
type LazyRows interface {
	// Ready reports whether Next is known to return at once, and the row is worth making now.
	// With examine it may spend some time on finding out, which is allowed only before Query's caller has returned.
	Ready(examine bool) bool
}

// Columns describes a result. It never changes, so goroutines may share it.
type Columns struct {
	Names  []string
	Types  []ColumnType
	Native any // the driver's own description, where a statement has asked for the driver's own rows
}

// ColumnType holds the answers for a [sql.ColumnType].
type ColumnType struct {
	DatabaseType                         string
	ScanType                             reflect.Type
	Length, Precision, Scale             int64
	HasLength, HasPrecision, MayHoldNull bool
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
	// Mask shortens a statement to one line with no literals or comments.
	Mask func(query string) string
}

// Stats is a snapshot of a pool.
type Stats struct {
	Size, Open, InUse, Waiting int           // levels
	Checkouts, Timeouts, Busy  uint64        // totals since Open
	Shed                       uint64        // the Timeouts that came early, because callers were hanging up
	Waits                      uint64        // for a connection, whatever came of them; total since Open
	WaitTime                   time.Duration // for a connection; total since Open
	WriteWaitTime              time.Duration // in the queue for SQLite's write lock; likewise
}

// WriteQueue is implemented by a [Conn] whose writers queue for one lock in this process. It lets a writer wait there
// without its connection.
type WriteQueue interface {
	// Place joins the queue for the write that was classified last, or with begin for a transaction that may write. It
	// may return nil. No transaction may be open.
	Place(begin bool) Place
	// Assume makes the connection's next write use a place that another connection of the pool returned.
	Assume(Place)
}

// WriteLocker is implemented by a [Pool] whose writers queue for one lock in this process.
type WriteLocker interface {
	// WriteLock returns the slot that has the lock, or else -1, and the writers that wait for it, in no order.
	WriteLock() (slot int, waiters []WriteWaiter)
}

// WriteWaiter is a writer that waits for the lock.
type WriteWaiter struct {
	Ctx    context.Context // of its statement
	Slot   int             // that it keeps while it waits, or else -1
	Waited time.Duration
}

// Place is a writer's place in the queue. It belongs to one goroutine, and outlasts the connection that returned it.
type Place interface {
	// Ready reports whether its turn has come.
	Ready() bool
	// Wait waits for that. With a Busy error it gives the slot that held the lock, or else -1.
	Wait(ctx context.Context) (blocker int, err error)
	// Pass lets the next writer go first. The write that uses the place then queues again.
	Pass()
	// Leave ends the place, whether or not a write has used it.
	Leave()
}
