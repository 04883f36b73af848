package bridge

import (
	"context"
	"database/sql"
	"errors"

	"github.com/dblease/dblease/pool"
)

// Direct is a way into the core for an API other than database/sql. Goroutines share it. A call's tx may be nil, and
// otherwise outranks its context.
type Direct interface {
	// Send makes a request in the driver's own forms. It returns a cursor only for a query that has not failed.
	Send(ctx context.Context, tx Tx, r Request) (Cursor, error)
	// InTx reports whether the statements of a context run in a transaction.
	InTx(ctx context.Context) bool
	// Begin starts a transaction that outlives ctx. begin is for [pool.TxRequest.SQL].
	Begin(ctx context.Context, tx Tx, opts sql.TxOptions, begin string) (Tx, error)
}

// Request holds those fields of a [pool.Request] that are its caller's to choose.
type Request struct {
	Form     pool.Form
	SQL      string
	Args     []any
	Fn       func(native any) error
	Native   pool.Opaque
	Prepared bool
}

// Tx is a transaction from [Direct]. Its calls run in the innermost level that is open inside it.
type Tx interface {
	// End ends the level. It leaves its hooks for RunHooks.
	End(ctx context.Context, commit bool) error
	// RunHooks runs the functions that waited for the level's end.
	RunHooks()
	// CountAsCommitted records, between those two, that a statement had committed the transaction.
	CountAsCommitted()
	// Join returns a context whose calls run in the level.
	Join(ctx context.Context) context.Context
}

// ErrForeignTx is the error of a context that was to join a transaction which is not dblease's.
var ErrForeignTx = errors.New("dblease: leasepgx.WithTx was given a transaction that no leasepgx.DB began")

// ScopeKey is the key under which a context has its leases and transactions, or else ErrForeignTx.
type ScopeKey struct{}

// DirectOf returns the direct way to the core behind a sql.DB from [Open].
func DirectOf(db *sql.DB) Direct { return db.Driver().(*connector).core }
