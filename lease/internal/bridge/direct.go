package bridge

import (
	"context"
	"database/sql"
)

// Direct is a way into the core for an API other than database/sql. Goroutines share it. A call's tx may be nil, and
// otherwise outranks its context.
type Direct interface {
	Exec(ctx context.Context, tx Tx, query string, args []any) error
	Query(ctx context.Context, tx Tx, query string, args []any) (Cursor, error)
	Raw(ctx context.Context, tx Tx, fn func(native any) error) error
	// Begin starts a transaction that outlives ctx.
	Begin(ctx context.Context, tx Tx, opts sql.TxOptions) (Tx, error)
}

// Tx is a transaction from [Direct].
type Tx interface {
	End(ctx context.Context, commit bool) error
}

// DirectOf returns the direct way to the core behind a sql.DB from [Open].
func DirectOf(db *sql.DB) Direct { return db.Driver().(*connector).core }
