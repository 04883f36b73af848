package lease

import "context"

// hook is a function that waits for a transaction to end in a given state.
type hook struct {
	on txState
	fn func()
}

// AfterCommit runs fn once the outermost InTx around ctx has committed, and never if that or the savepoint of ctx rolls
// back. Outside InTx it runs fn now. By then the transaction's context is finished, so fn must use another.
func (db *DB) AfterCommit(ctx context.Context, fn func()) { db.enlist(ctx, hook{txCommitted, fn}) }

// AfterRollback runs fn in exactly the cases where [DB.AfterCommit] would not. Those include a commit that ends in
// ErrOutcomeUnknown.
func (db *DB) AfterRollback(ctx context.Context, fn func()) { db.enlist(ctx, hook{txRolledBack, fn}) }

// enlist adds h to the level that will decide its fate, unless that is decided already.
func (db *DB) enlist(ctx context.Context, h hook) {
	state := txCommitted
	if t := db.route(ctx).tx; t != nil {
		t.lease.mu.Lock()
		for t.state == txCommitted && t.parent != nil {
			t = t.parent
		}
		if state = t.state; state == txOpen {
			t.hooks = append(t.hooks, h)
		}
		t.lease.mu.Unlock()
	}
	if state == h.on {
		h.fn()
	}
}

// runHooks runs what is due at the end of an InTx. A savepoint that committed has passed its hooks to its parent.
func (t *txn) runHooks() {
	t.lease.mu.Lock()
	if t.state == txOpen { // its lease ended under it
		t.state = txRolledBack
	}
	state, hooks := t.state, t.hooks
	t.hooks = nil
	t.lease.mu.Unlock()
	for _, h := range hooks {
		if h.on == state {
			h.fn()
		}
	}
}
