package leasepgx

import (
	"context"
	"database/sql"
	"errors"
	"sync"
	"sync/atomic"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"

	"github.com/dblease/dblease/internal/native"
	"github.com/dblease/dblease/lease/internal/bridge"
)

// Begin is pgxpool.Pool's Begin. On the context of an InTx it makes a savepoint.
func (s statements) Begin(ctx context.Context) (pgx.Tx, error) { return s.begin(ctx, pgx.TxOptions{}) }

// BeginTx is pgxpool.Pool's BeginTx. It refuses a CommitQuery, which could end the transaction in any way.
func (db *DB) BeginTx(ctx context.Context, txOptions pgx.TxOptions) (pgx.Tx, error) {
	return db.begin(ctx, txOptions)
}

func (s statements) begin(ctx context.Context, o pgx.TxOptions) (pgx.Tx, error) {
	level, known := map[pgx.TxIsoLevel]sql.IsolationLevel{
		"": sql.LevelDefault, pgx.ReadUncommitted: sql.LevelReadUncommitted, pgx.ReadCommitted: sql.LevelReadCommitted,
		pgx.RepeatableRead: sql.LevelRepeatableRead, pgx.Serializable: sql.LevelSerializable,
	}[o.IsoLevel]
	if !known || o.CommitQuery != "" {
		return nil, errors.New("dblease: leasepgx supports neither an unknown IsoLevel nor a CommitQuery")
	}
	held, err := s.core.Begin(ctx, s.tx.held(), sql.TxOptions{Isolation: level, ReadOnly: o.AccessMode == pgx.ReadOnly})
	if err != nil {
		return nil, s.tx.explain(err)
	}
	t := &tx{level: held, parent: s.tx, ctx: context.WithoutCancel(ctx)}
	t.statements = statements{s.core, t}
	rest := o.BeginQuery // a second BEGIN only applies its options
	if rest == "" && (o.AccessMode == pgx.ReadWrite || o.DeferrableMode != "") {
		rest = "SET TRANSACTION " + string(o.AccessMode) + " " + string(o.DeferrableMode)
	}
	if rest != "" {
		if err := t.exec(ctx, rest); err != nil {
			return nil, errors.Join(err, t.Rollback(ctx))
		}
	}
	return t, nil
}

// tx implements [pgx.Tx]. Goroutines may share it.
type tx struct {
	statements
	level  bridge.Tx
	parent *tx
	ctx    context.Context        // it gives the tenant to the methods that take no context
	names  sync.Map               // from Prepare, to their SQL
	own    atomic.Pointer[pgx.Tx] // pgx's handle on this transaction, if LargeObjects has needed one
}

// held, resolve and explain may be called on nil, which stands for no transaction.
func (t *tx) held() bridge.Tx {
	if t == nil {
		return nil
	}
	return t.level
}

func (t *tx) resolve(name string) string {
	for ; t != nil; t = t.parent {
		if text, ok := t.names.Load(name); ok {
			return text.(string)
		}
	}
	return name
}

func (t *tx) explain(err error) error {
	if t != nil && err == sql.ErrTxDone {
		return pgx.ErrTxClosed
	}
	return err
}

func (t *tx) Commit(ctx context.Context) error   { return t.end(ctx, true) }
func (t *tx) Rollback(ctx context.Context) error { return t.end(ctx, false) }

// nothing is the text with which pgx's handle begins and commits.
const nothing = "-- large objects"

func (t *tx) end(ctx context.Context, commit bool) error {
	if own := t.own.Swap(nil); own != nil { // closed, it cannot reach the connection's next holder
		_ = t.core.Raw(t.ctx, t.level, func(any) error { return (*own).Commit(t.ctx) }) // any failure shows below
	}
	return t.explain(t.level.End(ctx, commit))
}

// Prepare checks a statement. Its name lasts as long as the transaction.
func (t *tx) Prepare(ctx context.Context, name, sql string) (*pgconn.StatementDescription, error) {
	request := &native.Describe{SQL: sql}
	if err := t.exec(ctx, "-- prepare", request); err != nil {
		return nil, err
	}
	if request.Result.Name = name; name != "" {
		t.names.Store(name, sql)
	}
	return request.Result, nil
}

// Conn counts as the lease's Raw. It returns nil if the transaction has ended or cannot begin. The connection must not be
// used after the transaction, or while another goroutine uses the lease.
func (t *tx) Conn() (conn *pgx.Conn) {
	_ = t.core.Raw(t.ctx, t.level, func(native any) error { conn = native.(*pgx.Conn); return nil })
	return conn
}

// LargeObjects counts as the lease's Raw, and has the limits of Conn.
func (t *tx) LargeObjects() pgx.LargeObjects {
	if t.own.Load() == nil {
		_ = t.core.Raw(t.ctx, t.level, func(native any) error { // after a failure there is no handle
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
	return pgx.LargeObjects{}
}
