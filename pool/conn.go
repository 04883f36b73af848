package pool

import (
	"context"
	"database/sql"
	"database/sql/driver"

	"github.com/dblease/dblease/internal/writelock"
)

// Conn is one checked-out connection. One goroutine uses it at a time, none while its [Rows] are open, and none after Release.
type Conn interface {
	// Prepare finds out what a request would do, without doing it. If the request names a prepared statement, or an argument
	// asks for it to be rewritten, Prepare first changes it into the request that will run.
	Prepare(ctx context.Context, r *Request) (Statement, Outcome)
	// Run runs a request that has just been prepared, and may overwrite the elements of its arguments. It returns rows only for a
	// Query that has not failed yet, and the outcome is then final only when they have closed.
	Run(ctx context.Context, s Statement, r *Request) (Rows, Outcome)
	// Skip drops the answer for the last outcome's Next, and stops that read if it is still running. Any other call drops the answers
	// that are in its way by itself.
	Skip() Outcome
	// Tx begins or ends a level of a transaction.
	Tx(ctx context.Context, r TxRequest) Outcome
	// Reset removes all connection state.
	Reset(ctx context.Context) Outcome
	// Abandon ends a call that has panicked, and returns its outcome. It may break the connection.
	Abandon() Outcome
	// Release rolls back any transaction, and resets the connection if it is dirty. The caller then gives the slot back.
	Release(dirty bool)
}

// Request is one call that a caller wants made.
type Request struct {
	Form   Form
	SQL    string
	Args   []driver.NamedValue
	Fn     func(native any) error // for Raw
	Native Opaque                 // if set, it asks for the driver's own forms of the call and its result
	Tenant

	Prepared bool             // the caller has prepared the text, so its parameters have the types that the server gives them
	Keep     bool             // the caller would like to cache the answer; Prepare clears this if it changes the request
	AsOf     *Progress        // if set, the statement must fail unless its server is a standby that has come this far
	Place    *writelock.Place // if set, a write uses this place in the queue, and does not make one

	// For a query outside any transaction.
	Waiter *Waiter   // as which it has waited for the connection, if it has
	Others []*Waiter // that Run may send along with it; they have the same SetUp, and its AsOf holds for them too
	Spread bool      // they could move to free connections instead, which is better for slow ones
}

// Form says what a request wants back.
type Form uint8

// The forms.
const (
	Exec  Form = iota // a count of rows
	Query             // the rows
	Raw               // the driver's own connection, for its Fn
	Check             // only whether the engine can compile the text
)

// Tenant is what a statement or a transaction must run under. It must stay the same for as long as a transaction is open.
type Tenant struct {
	Settings Settings
	// SetUp, if set, must run first in each transaction, and a statement that has no transaction gets one for that. It makes
	// calls of its own on the connection.
	SetUp func(context.Context) error
}

// Opaque is a value that only one backend understands.
type Opaque interface{ OfBackend() }

// Statement is what a request would do.
type Statement struct {
	Class     Class
	Queues    bool   // it is sure to need the write lock
	Portable  bool   // it changes nothing, and any connection of the pool that has no state would give the same answer
	OnStandby bool   // so would a standby
	Reads     Tables // the tables that such an answer would come from
	Own       Opaque
}

// TxRequest begins or ends one level of a transaction. The level at depth 0 is the transaction, and the others are savepoints.
type TxRequest struct {
	Op    TxOp
	Depth int

	// For Begin.
	Options sql.TxOptions
	SQL     string // if set, it is the caller's own BEGIN statement for depth 0, and stands for the options
	Tenant  Tenant
	Place   *writelock.Place
}

// TxOp says what becomes of a level.
type TxOp uint8

// The operations.
const (
	Begin  TxOp = iota
	Commit      // at depth 0 the transaction is over even if this fails
	Undo        // rolls back the level and all inside it, within a deadline of the backend's own
)

// Outcome is what a call has done, and how it has left the connection.
type Outcome struct {
	Err    error
	InTx   bool
	Broken bool // no further statement can work
	Unsent bool // the call found the connection broken before it could have had any effect

	Next      *Waiter // whose answer is the next on the connection, if reads have been sent ahead of their turn
	Lost      bool    // a read may have failed only because it was sent with others; sending it alone shows the truth
	Tentative bool    // that is likely to happen to these rows, so the caller must see none before their end
	Unclean   bool    // a trigger or the like may have left state, which no statement's class has shown

	Class   Class         // what running the statement has shown, which may be more than Prepare knew
	Suspect string        // the function that put it in doubt, if one did
	Result  driver.Result // of an Exec
	Reach   Reach         // of a plain read whose request has Keep
	Changed Tables        // that other connections may now find changed; valid until the next call

	Undone  bool // a script failed, and the transaction that it had begun has been rolled back
	Stalled bool // a reader keeps the engine from trimming its log
}
