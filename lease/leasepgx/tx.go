package leasepgx

import (
	"context"
	"database/sql"
	"errors"
	"sync"
	"sync/atomic"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"

	dberrors "github.com/dblease/dblease/errors"
	"github.com/dblease/dblease/internal/native"
	"github.com/dblease/dblease/internal/sqltext"
	"github.com/dblease/dblease/lease/internal/bridge"
	"github.com/dblease/dblease/pool"
)

// Begin is pgxpool.Pool's Begin. On the context of an InTx it makes a savepoint.
func (s statements) Begin(ctx context.Context) (pgx.Tx, error) {
	return asTx(s.begin(ctx, pgx.TxOptions{}))
}

// BeginTx is pgxpool.Pool's BeginTx.
func (db *DB) BeginTx(ctx context.Context, txOptions pgx.TxOptions) (pgx.Tx, error) {
	return asTx(db.begin(ctx, txOptions))
}

// WithTx returns a context whose calls join a transaction, as those on the context of an InTx do. So a job that is enqueued on it, and a function
// that is given to AfterCommit, wait for its commit.
//
// It must be what a [DB]'s Begin or BeginTx returned, or a transaction nested in that. Otherwise calls on the context fail, and say why.
// Only calls on that DB join it. As with its own methods, they run in the innermost nested transaction that is open.
func WithTx(ctx context.Context, transaction pgx.Tx) context.Context {
	if own, ok := transaction.(*tx); ok {
		return own.level.Join(ctx)
	}
	return context.WithValue(ctx, bridge.ScopeKey{}, bridge.ErrForeignTx)
}

func asTx(t *tx, err error) (pgx.Tx, error) {
	if err != nil {
		return nil, err
	}
	return t, nil
}

func (s statements) begin(ctx context.Context, o pgx.TxOptions) (*tx, error) {
	nested := s.inTx(ctx)
	if nested && o.CommitQuery != "" {
		return nil, errors.New("dblease: inside another transaction this one is a savepoint, so it cannot have a CommitQuery")
	}
	opts, script := splitOptions(o)
	begin := ""
	if !nested { // in a savepoint, a second BEGIN only applies its options
		begin, script = cutBegin(script)
	}
	level, err := s.core.Begin(ctx, s.tx.levelOf(), opts, begin)
	if err != nil {
		return nil, s.tx.explain(err)
	}
	t := &tx{statements: s, level: level, parent: s.tx.innermostTx(), ctx: context.WithoutCancel(ctx), commitQuery: o.CommitQuery}
	t.tx = t
	if script != "" {
		if _, err := t.Exec(ctx, script); err != nil {
			return nil, errors.Join(err, t.Rollback(ctx))
		}
	}
	if t.parent != nil {
		t.parent.child.Store(t)
	}
	return t, nil
}

// cutBegin cuts a BEGIN statement from the start of a script, if it has one.
func cutBegin(script string) (begin, rest string) {
	for s := range sqltext.Postgres.Statements(script) {
		if begin != "" || !s.Tokens[0].Is("begin", "start") {
			return begin, script[s.Tokens[0].Pos:]
		}
		begin = s.Text
	}
	return begin, ""
}

// splitOptions returns the options as those of database/sql if it has them all, and otherwise as a script that starts with a BEGIN.
func splitOptions(o pgx.TxOptions) (opts sql.TxOptions, script string) {
	if o.BeginQuery != "" {
		return opts, o.BeginQuery
	}
	known := true
	switch o.IsoLevel {
	case "":
	case pgx.ReadUncommitted:
		opts.Isolation = sql.LevelReadUncommitted
	case pgx.ReadCommitted:
		opts.Isolation = sql.LevelReadCommitted
	case pgx.RepeatableRead:
		opts.Isolation = sql.LevelRepeatableRead
	case pgx.Serializable:
		opts.Isolation = sql.LevelSerializable
	default:
		known = false
	}
	opts.ReadOnly = o.AccessMode == pgx.ReadOnly
	if known && o.DeferrableMode == "" && (o.AccessMode == "" || opts.ReadOnly) {
		return opts, ""
	}
	script = "BEGIN"
	if o.IsoLevel != "" {
		script += " ISOLATION LEVEL " + string(o.IsoLevel)
	}
	return opts, script + " " + string(o.AccessMode) + " " + string(o.DeferrableMode)
}

// tx implements [pgx.Tx]. Goroutines may share it.
type tx struct {
	// Fixed once begin returns.
	statements
	level       bridge.Tx
	parent      *tx
	ctx         context.Context // it gives the tenant to the methods that take no context
	commitQuery string

	child atomic.Pointer[tx]     // the nested transaction that is open, if there is one
	names sync.Map               // from Prepare, to their SQL; only the outermost has any
	own   atomic.Pointer[pgx.Tx] // pgx's handle on this transaction, if LargeObjects has needed one
}

// The next four methods may be called on nil, which stands for no transaction.

// innermostTx returns the level in which t's statements run. As in pgx, that is any nested transaction that is open.
func (t *tx) innermostTx() *tx {
	for t != nil {
		child := t.child.Load()
		if child == nil {
			break
		}
		t = child
	}
	return t
}

func (t *tx) levelOf() bridge.Tx {
	if t == nil {
		return nil
	}
	return t.level
}

func (t *tx) resolve(name string) (text string, ok bool) {
	if t == nil {
		return "", false
	}
	stored, ok := t.outermost().names.Load(name)
	if !ok {
		return "", false
	}
	return stored.(string), true
}

func (t *tx) explain(err error) error {
	if t != nil && err == sql.ErrTxDone {
		return pgx.ErrTxClosed
	}
	return err
}

func (t *tx) outermost() *tx {
	for t.parent != nil {
		t = t.parent
	}
	return t
}

func (t *tx) Rollback(ctx context.Context) error {
	t.closeHandles()
	return t.end(ctx, false)
}

func (t *tx) Commit(ctx context.Context) error {
	t.closeHandles()
	if t.commitQuery != "" {
		return t.commitByQuery(ctx)
	}
	if child := t.child.Load(); child != nil { // in pgx its work is committed too
		err := child.Commit(ctx)
		if dberrors.Code(err) == inFailedTx && t.parent == nil {
			err = pgx.ErrTxCommitRollback
		}
		if err != nil {
			return errors.Join(err, t.end(ctx, false))
		}
	}
	return t.end(ctx, true)
}

func (t *tx) commitByQuery(ctx context.Context) error {
	tag, err := t.Exec(ctx, t.commitQuery)
	if err == nil && tag.String() == "ROLLBACK" {
		err = pgx.ErrTxCommitRollback
	}
	_ = t.level.End(ctx, false) // this undoes only what that query has left open
	if err == nil {
		t.level.CountAsCommitted()
	}
	t.level.RunHooks()
	return err
}

func (t *tx) end(ctx context.Context, commit bool) error {
	err := t.level.End(ctx, commit)
	if t.parent != nil {
		t.parent.child.CompareAndSwap(t, nil)
	}
	t.level.RunHooks()
	return t.explain(err)
}

const inFailedTx = "25P02"

// nothing is the text with which pgx's handle begins and commits.
const nothing = "-- large objects"

// closeHandles closes pgx's handles on this level and those inside it, so that they cannot reach the connection's next holder.
func (t *tx) closeHandles() {
	for level := t; level != nil; level = level.child.Load() {
		if own := level.own.Swap(nil); own != nil {
			_ = t.raw(func(any) error { return (*own).Commit(t.ctx) }) // any failure shows as the level ends
		}
	}
}

func (t *tx) raw(fn func(native any) error) error {
	_, err := t.send(t.ctx, bridge.Request{Form: pool.Raw, Fn: fn})
	return err
}

// Prepare checks a statement. Its name lasts as long as the transaction.
func (t *tx) Prepare(ctx context.Context, name, sql string) (*pgconn.StatementDescription, error) {
	var asked native.Request
	if _, err := t.send(ctx, bridge.Request{Form: pool.Check, SQL: sql, Native: &asked}); err != nil {
		return nil, err
	}
	asked.Description.Name = name
	if name != "" {
		t.outermost().names.Store(name, sql)
	}
	return asked.Description, nil
}

// Conn counts as the lease's Raw. It returns nil if the transaction has ended or cannot begin. The connection must not be
// used after the transaction, or while another goroutine uses the lease.
func (t *tx) Conn() (conn *pgx.Conn) {
	_ = t.raw(func(native any) error {
		conn = native.(*pgx.Conn)
		return nil
	})
	return conn
}

// LargeObjects counts as the lease's Raw, and has the limits of Conn.
func (t *tx) LargeObjects() pgx.LargeObjects {
	if t.own.Load() == nil {
		_ = t.raw(func(native any) error { // after a failure there is no handle
			own, err := native.(*pgx.Conn).BeginTx(t.ctx, pgx.TxOptions{BeginQuery: nothing, CommitQuery: nothing})
			if err == nil {
				t.own.Store(&own)
			}
			return err
		})
	}
	if own := t.own.Load(); own != nil {
		return (*own).LargeObjects()
	}
	var b pgx.Batch // the only way to a transaction of pgx's that is closed
	b.BeginTx(pgx.TxOptions{})
	return pgx.FailedBatchResults(&b, nil).Tx().LargeObjects()
}
