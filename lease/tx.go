package lease

import (
	"cmp"
	"context"
	"database/sql"

	"github.com/dblease/dblease/lease/internal/bridge"
	"github.com/dblease/dblease/lease/internal/core"
)

// InTx runs fn in a transaction, which commits if fn returns nil and rolls back if it fails or panics. Statements join
// it through the context that fn receives, and through no other. Inside another InTx it is a savepoint.
//
// On SQLite a transaction takes the write lock as it begins, unless opts says that it is read-only.
func (db *DB) InTx(ctx context.Context, opts *sql.TxOptions, fn func(context.Context) error) error {
	var tx target
	defer func() { // last, so that a hook finds the connection of a transaction with no lease back in the pool
		if tx.tx != nil {
			tx.tx.RunHooks()
		}
	}()
	r := db.targetOf(ctx)
	if r.home == nil {
		r.home = core.Anonymous(&db.env)
		defer r.home.Unref()
	} else if r.home.Ref() {
		defer r.home.Unref()
	}
	tx, err := db.newCall(ctx, r, core.Begin, "").begin(*cmp.Or(opts, &sql.TxOptions{}))
	if err != nil {
		return err
	}
	defer func() {
		if !tx.tx.Finished() {
			_ = db.end(ctx, tx, false) // the failure or panic that led here matters more
		}
	}()
	if err := fn(db.inside(ctx, target{home: r.home, tx: tx.tx})); err != nil {
		return err
	}
	return db.end(ctx, tx, true)
}

// inside returns a context whose calls run in the transaction that r leads into.
func (db *DB) inside(ctx context.Context, r target) *scope {
	s := within(ctx)
	s.db = db
	s.lease = r.home
	s.tx = r.tx
	return &s
}

// begin runs and recycles the call that starts a transaction, and returns the target for its calls.
func (c *call) begin(opts sql.TxOptions) (target, error) {
	defer c.recycle()
	err := core.CheckOptions(c.Tx, opts)
	c.Opts = opts
	if err == nil {
		_, err = c.run()
	}
	return target{home: c.home, tx: c.Began}, err
}

// end finishes the transaction that r leads into.
func (db *DB) end(ctx context.Context, r target, commit bool) error {
	op := core.Rollback
	if commit {
		op = core.Commit
	}
	return db.newCall(ctx, r, op, "").do()
}

// AfterCommit runs fn once the outermost InTx around ctx has committed, and never if that or the savepoint of ctx rolls
// back. Outside InTx it runs fn now. By then the transaction's context is finished, so fn must use another.
func (db *DB) AfterCommit(ctx context.Context, fn func()) {
	db.after(ctx, true, fn)
}

// AfterRollback runs fn in exactly the cases where [DB.AfterCommit] would not. Those include a commit that ends in
// ErrOutcomeUnknown.
func (db *DB) AfterRollback(ctx context.Context, fn func()) {
	db.after(ctx, false, fn)
}

func (db *DB) after(ctx context.Context, commit bool, fn func()) {
	to := db.targetOf(ctx)
	switch {
	case to.modes.has(foreignTx): // nobody can tell whether that one commits
		if commit {
			db.Logger().Error("dblease: an AfterCommit function will not run", "error", bridge.ErrForeignTx)
		} else {
			fn()
		}
	case to.tx != nil:
		to.tx.After(commit, fn)
	case commit:
		fn()
	}
}
