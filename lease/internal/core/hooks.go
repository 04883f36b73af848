package core

import "slices"

// hook is a function that waits for a transaction to end in a given way.
type hook struct {
	onCommit bool
	fn       func()
}

// After runs fn once the level's fate is decided, if that is the given one. A savepoint that commits shares the fate of
// its parent.
func (t *Tx) After(commit bool, fn func()) {
	t.holder.mu.Lock()
	for t.state == txCommitted && t.parent != nil {
		t = t.parent
	}
	state := t.state
	if state == txOpen {
		t.hooks = append(t.hooks, hook{commit, fn})
	}
	t.holder.mu.Unlock()
	if state != txOpen && commit == (state == txCommitted) {
		fn()
	}
}

// RunHooks runs what is due at the end of a level, and of those that have ended with it.
func (t *Tx) RunHooks() {
	t.holder.mu.Lock()
	if t.state != txCommitted {
		t.state = txRolledBack
	}
	committed, hooks, inner := t.state == txCommitted, t.hooks, t.inner
	t.hooks = nil
	t.holder.mu.Unlock()
	runHooks(hooks, committed)
	for _, level := range slices.Backward(inner) {
		level.RunHooks()
	}
}

func runHooks(hooks []hook, committed bool) {
	for _, h := range hooks {
		if h.onCommit == committed {
			h.fn()
		}
	}
}

// abandonTx forgets the open levels of a holder that ends, and returns their hooks, the outermost level's first.
func (h *Holder) abandonTx() (hooks []hook) {
	h.mu.Lock()
	defer h.mu.Unlock()
	for ; h.tx != nil; h.tx = h.tx.parent {
		hooks = slices.Concat(h.tx.hooks, hooks)
		h.tx.hooks = nil
		h.tx.state = txAbandoned
	}
	return hooks
}

// CountAsCommitted corrects the fate of a level that has ended, if a statement of the user's had committed it before. It must come
// before RunHooks.
func (t *Tx) CountAsCommitted() {
	t.holder.mu.Lock()
	defer t.holder.mu.Unlock()
	t.state = txCommitted
	for _, level := range t.inner {
		level.state = txCommitted
	}
}
