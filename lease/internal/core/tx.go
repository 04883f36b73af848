package core

import (
	"context"
	"database/sql"
	"fmt"

	dberrors "github.com/dblease/dblease/errors"
	"github.com/dblease/dblease/pool"
)

var (
	errTxEnded    = fmt.Errorf("%w, and this transaction was rolled back with it", dberrors.ErrLeaseEnded)
	errTxClosed   = fmt.Errorf("dblease: a statement has ended this transaction: %w", sql.ErrTxDone)
	errInnerLevel = fmt.Errorf("%w: this statement is for an outer transaction while a nested transaction is open. Use the innermost "+
		"one's Tx or context, or end it first",
		dberrors.ErrLeaseOccupied)
	errTxStream = fmt.Errorf("%w: a result of this transaction has more than 16 MiB unread. Read or close those rows first",
		dberrors.ErrLeaseOccupied)
	errRawTx = fmt.Errorf("%w: a transaction that a BEGIN statement opened is still open. End it first", dberrors.ErrLeaseOccupied)
)

type txState uint8

const (
	txOpen txState = iota
	txCommitted
	txRolledBack
	txAbandoned // its holder has ended under it, and its user has not ended it yet
)

// Tx is one level of a transaction: the outermost, or a savepoint. Goroutines may share it.
type Tx struct {
	ctx    context.Context
	holder *Holder
	parent *Tx
	depth  int
	opts   sql.TxOptions // of the outermost level
	marks  Pins          // that the connection had when the level began

	// Guarded by the holder's mu.
	state txState
	lost  bool
	hooks []hook
	inner []*Tx // the levels that were still open when this one ended
}

// Holder returns the holder of the transaction's connection.
func (t *Tx) Holder() *Holder { return t.holder }

// Context returns the context with which the level began.
func (t *Tx) Context() context.Context { return t.ctx }

// Nested reports whether the level is a savepoint.
func (t *Tx) Nested() bool { return t.depth > 0 }

// CheckOptions refuses options that a level inside parent, which may be nil, cannot have.
func CheckOptions(parent *Tx, opts sql.TxOptions) error {
	switch level := opts.Isolation; {
	case level < sql.LevelDefault, level > sql.LevelSerializable, level == sql.LevelWriteCommitted:
		return fmt.Errorf("dblease: the isolation level %v is not supported", level)
	case parent != nil && level != sql.LevelDefault && level != parent.opts.Isolation:
		return fmt.Errorf("dblease: a nested transaction cannot change the isolation level from %v to %v",
			parent.opts.Isolation, level)
	}
	return nil
}

func (h *Holder) begin(c *Call) error {
	t := &Tx{ctx: c.Ctx, holder: h, parent: c.Tx, opts: c.Opts}
	if c.Outlives {
		t.ctx = context.WithoutCancel(c.Ctx)
	}
	if t.parent != nil {
		t.depth = t.parent.depth + 1
		t.opts = t.parent.opts
	} else if h.inTx {
		return errRawTx
	}
	c.Sent = true
	if !c.Opts.ReadOnly && h.mayQueue(c) {
		defer h.joinWriters(c).Leave()
		if _, err := h.awaitWriters(c); err != nil {
			return err
		}
	}
	request := pool.TxRequest{Op: pool.Begin, Depth: t.depth, Options: c.Opts, SQL: c.SQL, Tenant: c.Tenant, Place: c.Place}
	if err := h.absorb(c, h.conn.Tx(c.Ctx, request)); err != nil {
		return err
	}
	t.marks = h.marks
	h.mu.Lock()
	h.tx = t
	h.mu.Unlock()
	h.history = max(h.history, used)
	h.undone = false
	c.Began = t
	c.Class = pool.Boundary
	return nil
}

// Enter takes the holder's turn for a call in the transaction. If it succeeds, the holder's Leave must follow.
func (t *Tx) Enter(c *Call) error {
	h, ctx := t.holder, c.Ctx
	if c.Op.EndsTx() {
		ctx = context.Background() // a transaction must end whatever has become of its context
	}
	if t.Finished() {
		return sql.ErrTxDone
	}
	if err := h.take(ctx); err != nil && t.Finished() {
		return sql.ErrTxDone
	} else if err == errEnded {
		return errTxEnded
	} else if err != nil {
		return err
	}
	return h.orLeave(func() error {
		switch {
		case t.Finished():
			return sql.ErrTxDone
		case c.Op.EndsTx():
			return nil
		case h.tx != t:
			return errInnerLevel
		}
		switch err := h.bufferStream(ctx); {
		case err != nil:
			return err
		case h.stream != nil:
			return errTxStream
		case !h.inTx && !h.broken:
			return errTxClosed
		}
		return nil
	})
}

// Innermost returns the innermost level that is open inside this one, or else this one.
func (t *Tx) Innermost() *Tx {
	t.holder.mu.Lock()
	defer t.holder.mu.Unlock()
	if t.state == txOpen && t.holder.tx != nil {
		return t.holder.tx
	}
	return t
}

// Finished reports whether the level has been committed or rolled back.
func (t *Tx) Finished() bool {
	t.holder.mu.Lock()
	defer t.holder.mu.Unlock()
	return t.state == txCommitted || t.state == txRolledBack
}

// Lost reports whether the level ended with its connection, and nothing else that the lease relies on did.
func (t *Tx) Lost() bool {
	t.holder.mu.Lock()
	defer t.holder.mu.Unlock()
	return t.lost
}

// end finishes the level and all inside it.
func (t *Tx) end(c *Call) (err error) {
	h, commit := t.holder, c.Op == Commit
	err = errPanicked
	defer func() { t.close(commit && err == nil) }()
	h.finishShort(t.ctx)
	h.cutStream(sql.ErrTxDone, !commit && t.depth == 0)
	h.startWork(c)
	c.Sent = true
	c.Class = pool.Boundary
	if commit {
		return t.commit(c)
	}
	return h.undo(c, t.depth)
}

func (t *Tx) close(committed bool) {
	h := t.holder
	// What a function may have left on a lost connection matters to nobody if it ran in a transaction that has failed with it.
	if h.broken && t.depth == 0 && !committed && h.marks == inDoubt {
		h.marks = t.marks
	}
	h.mu.Lock()
	defer h.mu.Unlock()
	t.lost = h.broken && h.marks == 0
	for h.tx != t.parent {
		if h.tx != t {
			t.inner = append(t.inner, h.tx)
		}
		h.tx.state = txRolledBack
		h.tx = h.tx.parent
	}
	if !committed {
		return
	}
	t.state = txCommitted
	if t.parent != nil {
		t.parent.hooks = append(t.parent.hooks, t.hooks...)
		t.hooks = nil
	}
}

func (t *Tx) commit(c *Call) error {
	h := t.holder
	if err := t.readyToCommit(c); err != nil {
		_ = h.undo(c, t.depth) // err says why
		return err
	}
	err := h.absorb(c, h.conn.Tx(c.Ctx, pool.TxRequest{Op: pool.Commit, Depth: t.depth}))
	switch {
	case err == nil:
	case h.unsent && c.Ctx.Err() == nil:
		return errConnectionLost
	case t.depth > 0:
		_ = h.undo(c, t.depth) // err says why
	}
	return err
}

func (t *Tx) readyToCommit(c *Call) error {
	h := t.holder
	switch {
	case c.Ctx.Err() != nil:
		return c.Ctx.Err()
	case h.broken:
		return errConnectionLost
	case !h.inTx:
		return errTxClosed
	case h.tx != t:
		return h.undo(c, t.depth+1) // a savepoint that nobody finished
	}
	return nil
}

// undo rolls back the level at depth. If a savepoint cannot be undone, the whole transaction must not commit.
func (h *Holder) undo(c *Call, depth int) error {
	if !h.inTx {
		return nil
	}
	err := h.absorb(c, h.conn.Tx(c.Ctx, pool.TxRequest{Op: pool.Undo, Depth: depth}))
	if err != nil && depth > 0 {
		_ = h.undo(c, 0) // err says why
	}
	return err
}
