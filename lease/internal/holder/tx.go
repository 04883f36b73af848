package holder

import (
	"context"
	"database/sql"
	"fmt"

	dberrors "github.com/dblease/dblease/errors"
	"github.com/dblease/dblease/lease/internal/scoping"
	"github.com/dblease/dblease/pool"
)

var (
	errTxEnded    = fmt.Errorf("%w, and this transaction was rolled back with it", dberrors.ErrLeaseEnded)
	errTxClosed   = fmt.Errorf("dblease: a statement has ended this transaction: %w", sql.ErrTxDone)
	errInnerLevel = fmt.Errorf("%w by a nested transaction; only the innermost level may run statements",
		dberrors.ErrLeaseOccupied)
	errTxStream = fmt.Errorf("%w by a result of this transaction with more than 16 MiB unread; read or close it first",
		dberrors.ErrLeaseOccupied)
	errRawTx = fmt.Errorf("%w by a transaction that a BEGIN statement opened", dberrors.ErrLeaseOccupied)
)

type txState uint8

const (
	txOpen txState = iota
	txCommitted
	txRolledBack
)

// Tx is one level of a transaction: the outermost, or a savepoint. Goroutines may share it.
type Tx struct {
	ctx      context.Context
	holder   *Holder
	parent   *Tx
	depth    int
	opts     sql.TxOptions // of the outermost level
	key      string
	settings pool.Settings

	// Guarded by the holder's mu.
	state txState
	lost  bool
	hooks []hook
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
	t := &Tx{ctx: c.Ctx, holder: h, parent: c.Tx, opts: c.Opts, key: c.Key, settings: c.Settings}
	if c.Outlives {
		t.ctx = context.WithoutCancel(c.Ctx)
	}
	if t.parent != nil {
		t.depth, t.opts = t.parent.depth+1, t.parent.opts
	} else if h.status.InTx {
		return errRawTx
	}
	c.Sent = true
	if place := h.place(c, !c.Opts.ReadOnly); place != nil {
		defer place.Leave()
		if err := h.queue(c, place); err != nil {
			return err
		}
	}
	err := h.Conn.Begin(c.Ctx, t.depth, c.Opts)
	if err == nil && t.parent == nil {
		err = h.env.Scoping.Begun(c.Ctx, &h.Session, false)
	}
	if err == nil {
		h.tx, h.history, c.Began, c.Class = t, max(h.history, used), t, pool.Boundary
		h.undone = false
	}
	return err
}

// Enter takes the holder's turn for a call in the transaction. If it succeeds, the holder's Leave must follow.
func (t *Tx) Enter(c *Call) error {
	h, ctx := t.holder, c.Ctx
	if c.Op >= Commit {
		ctx = context.Background() // a transaction must end whatever has become of its context
	}
	if t.Finished() {
		return sql.ErrTxDone
	}
	if err := h.take(ctx); err != nil && t.Finished() {
		return sql.ErrTxDone
	} else if err == ErrEnded {
		return errTxEnded
	} else if err != nil {
		return err
	}
	return h.orLeave(func() error {
		switch {
		case t.Finished():
			return sql.ErrTxDone
		case c.Op >= Commit:
			return nil
		case h.tx != t:
			return errInnerLevel
		}
		switch err := h.bufferStream(ctx); {
		case err != nil:
			return err
		case h.stream != nil:
			return errTxStream
		case !h.status.InTx && !h.status.Broken:
			return errTxClosed
		case c.Key != "" && c.Key != t.key:
			return scoping.ErrKeyInTx
		case c.Settings != "" && c.Settings != t.settings:
			return scoping.ErrSettingsInTx
		}
		c.Key, c.Settings = t.key, t.settings
		return nil
	})
}

// Finished reports whether the level has been committed or rolled back.
func (t *Tx) Finished() bool {
	t.holder.mu.Lock()
	defer t.holder.mu.Unlock()
	return t.state != txOpen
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
	c.Sent, c.Class, c.Published = true, pool.Boundary, commit && t.depth == 0 && !t.opts.ReadOnly
	if commit {
		err = t.commit(c.Ctx)
	} else {
		err = t.rollback(t.depth)
	}
	h.status = h.Conn.Status()
	return err
}

func (t *Tx) close(committed bool) {
	h := t.holder
	h.mu.Lock()
	defer h.mu.Unlock()
	t.lost = h.status.Broken && h.marks == 0
	for ; h.tx != t.parent; h.tx = h.tx.parent {
		h.tx.state = txRolledBack
	}
	if !committed {
		return
	}
	if t.state = txCommitted; t.parent != nil {
		t.parent.hooks, t.hooks = append(t.parent.hooks, t.hooks...), nil
	}
}

func (t *Tx) commit(ctx context.Context) error {
	h := t.holder
	err := ctx.Err()
	switch {
	case err != nil:
	case h.status.Broken:
		err = errConnectionLost
	case !h.status.InTx:
		err = errTxClosed
	case h.tx != t:
		err = t.rollback(t.depth + 1) // a savepoint that nobody finished
	}
	if err == nil {
		if err = h.Conn.Commit(ctx, t.depth); err != nil && h.Conn.Status().Unsent && ctx.Err() == nil {
			return errConnectionLost
		}
		if err == nil || t.depth == 0 {
			return err
		}
	}
	_ = t.rollback(t.depth) // err says why
	return err
}

// rollback undoes the level at depth. If a savepoint cannot be undone, the whole transaction must not commit.
func (t *Tx) rollback(depth int) error {
	conn := t.holder.Conn
	if !conn.Status().InTx {
		return nil
	}
	err := conn.Rollback(depth)
	if err != nil && depth > 0 {
		_ = conn.Rollback(0)
	}
	return err
}
