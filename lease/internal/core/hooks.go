package core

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

// RunHooks runs what is due at the end of a level.
func (t *Tx) RunHooks() {
	t.holder.mu.Lock()
	if t.state == txOpen { // its holder ended under it
		t.state = txRolledBack
	}
	committed, hooks := t.state == txCommitted, t.hooks
	t.hooks = nil
	t.holder.mu.Unlock()
	for _, h := range hooks {
		if h.onCommit == committed {
			h.fn()
		}
	}
}

// CountAsCommitted corrects the fate of a level that has ended, if a statement of the user's had committed it before. It must come
// before RunHooks.
func (t *Tx) CountAsCommitted() {
	t.holder.mu.Lock()
	defer t.holder.mu.Unlock()
	t.state = txCommitted
}
