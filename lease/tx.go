package lease

import (
	"cmp"
	"context"
	"database/sql"
	"errors"
	"fmt"
	"time"

	dberrors "github.com/dblease/dblease/errors"
	"github.com/dblease/dblease/pool"
)

var (
	errTxEnded    = fmt.Errorf("%w, and this transaction was rolled back with it", dberrors.ErrLeaseEnded)
	errTxClosed   = fmt.Errorf("dblease: a statement has ended this transaction: %w", sql.ErrTxDone)
	errInnerLevel = fmt.Errorf("%w by a nested transaction; only the innermost level may run statements",
		dberrors.ErrLeaseOccupied)
	errTxStream = fmt.Errorf("%w by a result of this transaction with more than 16 MiB unread; read or close it first",
		dberrors.ErrLeaseOccupied)
	errRawTx    = fmt.Errorf("%w by a transaction that a BEGIN statement opened", dberrors.ErrLeaseOccupied)
	errPanicked = errors.New("dblease: panicked")
)

type txState uint8

const (
	txOpen txState = iota
	txCommitted
	txRolledBack
)

// txn is one level of a transaction: the outermost, or a savepoint. Goroutines may share it.
type txn struct {
	ctx    context.Context
	home   *lease // the lease in whose name it runs, or nil
	lease  *lease // the lease that has its connection: home, or an anonymous one
	parent *txn
	depth  int
	opts   sql.TxOptions // of the outermost level
	key    string

	// Guarded by lease.mu.
	state txState
	hooks []hook
}

// InTx runs fn in a transaction, which commits if fn returns nil and rolls back if it fails or panics. Statements join
// it through the context that fn receives, and through no other. Inside another InTx it is a savepoint.
//
// On SQLite a transaction takes the write lock as it begins, unless opts says that it is read-only.
func (db *DB) InTx(ctx context.Context, opts *sql.TxOptions, fn func(context.Context) error) error {
	r := db.route(ctx)
	if r.home != nil && r.home.ref() {
		defer r.home.unref()
	}
	c := db.newCall(ctx, r, "")
	t, err := c.begin(*cmp.Or(opts, &sql.TxOptions{}))
	c.recycle()
	if err != nil {
		return err
	}
	defer func() {
		_ = t.end(false) // the failure or panic that led here matters more
		t.runHooks()
	}()
	s := within(ctx)
	s.lease, s.tx = cmp.Or(t.home, t.lease), t
	if err := fn(&s); err != nil {
		return err
	}
	return t.end(true)
}

// begin starts a transaction, or a savepoint if the call is already in one.
func (c *call) begin(opts sql.TxOptions) (*txn, error) {
	t := &txn{ctx: c.ctx, parent: c.tx, opts: opts}
	switch level := opts.Isolation; {
	case level < sql.LevelDefault, level > sql.LevelSerializable, level == sql.LevelWriteCommitted:
		return nil, fmt.Errorf("dblease: the isolation level %v is not supported", level)
	case t.parent == nil:
	case level != sql.LevelDefault && level != t.parent.opts.Isolation:
		return nil, fmt.Errorf("dblease: a nested transaction cannot change the isolation level from %v to %v",
			t.parent.opts.Isolation, level)
	default:
		t.depth, t.opts = t.parent.depth+1, t.parent.opts
	}
	if err := c.open(); err != nil {
		return nil, err
	}
	err := c.do(func() error {
		l := c.lease
		if t.depth == 0 && l.status.InTx {
			return errRawTx
		}
		c.sent = true
		if err := l.conn.Begin(c.ctx, t.depth, opts); err != nil {
			return err
		}
		if t.depth == 0 {
			if err := c.applySetupInTx(); err != nil {
				return err
			}
			if l.anonymous {
				l.ref() // it must outlive the call; end lets go
			}
		}
		t.home, t.lease, t.key, l.tx, l.used = c.home, l, c.key, t, true
		c.invalidate(pool.Locks, true)
		return nil
	})
	c.observe(EventBoundary, t.verb("BEGIN", "SAVEPOINT"), err)
	return t, err
}

// verb names one of the level's boundaries, for observers.
func (t *txn) verb(outermost, savepoint string) string {
	if t.depth == 0 {
		return outermost
	}
	return savepoint
}

// enterTx takes the turn for a call in a transaction.
func (c *call) enterTx() error {
	t, l := c.tx, c.tx.lease
	if err := t.take(c.ctx); err != nil {
		return err
	}
	defer c.giveUnlessEntered(l)
	if l.tx != t {
		return errInnerLevel
	}
	if err := l.bufferStream(c.ctx); err != nil {
		return err
	}
	switch {
	case l.stream != nil:
		return errTxStream
	case !l.status.InTx && !l.status.Broken:
		return errTxClosed
	case c.key != "" && c.key != t.key:
		return errKeyInTx
	}
	c.lease, c.key = l, t.key
	return nil
}

// take waits for the turn of the transaction's lease, and fails if the level is no longer open.
func (t *txn) take(ctx context.Context) error {
	if t.finished() {
		return sql.ErrTxDone
	}
	err := t.lease.take(ctx)
	switch {
	case t.finished():
		if err == nil {
			t.lease.give()
		}
		return sql.ErrTxDone
	case err == errGone:
		return errTxEnded
	}
	return err
}

func (t *txn) finished() bool {
	t.lease.mu.Lock()
	defer t.lease.mu.Unlock()
	return t.state != txOpen
}

// end finishes the level and all inside it.
func (t *txn) end(commit bool) (err error) {
	l := t.lease
	if err := t.take(context.Background()); err != nil {
		return err
	}
	defer l.give()
	l.finishShort(t.ctx)
	start := l.db.now()
	l.mu.Lock()
	l.activity.running = true
	l.mu.Unlock()

	err = errPanicked
	defer func() {
		l.doubt = l.doubt || err == errPanicked
		t.close(start, commit && err == nil)
	}()
	l.cutStream(sql.ErrTxDone, !commit && t.depth == 0)
	verb := "ROLLBACK"
	if commit {
		verb, err = t.verb("COMMIT", "RELEASE"), t.commit()
	} else {
		err = t.rollback(t.depth)
	}
	l.status = l.conn.Status()
	if t.home != nil {
		t.home.writes.Add(1)
	}
	if commit && t.depth == 0 && !t.opts.ReadOnly {
		l.db.writes.Add(1)
	}
	err = l.explain(err)
	l.db.observe(t.ctx, l, Event{Kind: EventBoundary, Duration: l.db.now() - start, Err: err, query: verb})
	return err
}

// close records the end of the level and of all inside it.
func (t *txn) close(start time.Duration, committed bool) {
	l, now := t.lease, t.lease.db.now()
	l.mu.Lock()
	defer l.mu.Unlock()
	l.restLocked(start, now)
	for ; l.tx != t.parent; l.tx = l.tx.parent {
		l.tx.state = txRolledBack
	}
	if t.depth == 0 && l.anonymous {
		l.unrefLocked()
	}
	if !committed {
		return
	}
	if t.state = txCommitted; t.parent != nil {
		t.parent.hooks, t.hooks = append(t.parent.hooks, t.hooks...), nil
	}
}

func (t *txn) commit() error {
	l := t.lease
	err := t.ctx.Err()
	switch {
	case err != nil:
	case l.status.Broken:
		err = errConnectionLost
	case !l.status.InTx:
		err = errTxClosed
	case l.tx != t:
		err = t.rollback(t.depth + 1) // a savepoint that nobody finished
	}
	if err == nil {
		if err = l.conn.Commit(t.ctx, t.depth); err != nil && l.conn.Status().Unsent && t.ctx.Err() == nil {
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
func (t *txn) rollback(depth int) error {
	conn := t.lease.conn
	if !conn.Status().InTx {
		return nil
	}
	err := conn.Rollback(depth)
	if err != nil && depth > 0 {
		_ = conn.Rollback(0)
	}
	return err
}
