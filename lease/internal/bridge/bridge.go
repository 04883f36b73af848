// Package bridge is a database/sql driver whose connections own nothing. Each call goes to a [Borrow].
//
// It guarantees that a borrow is told when database/sql starts and stops using it, and that no panic crosses
// database/sql, which would be left holding its locks.
package bridge

import (
	"context"
	"database/sql"
	"database/sql/driver"
	"fmt"
	"log/slog"
	"runtime/debug"
	"sync"
)

// Core is what the bridge leads to. Goroutines share it.
type Core interface {
	Direct
	NewBorrow() Borrow
	Convert(arg any) (any, error)
	Logger() *slog.Logger
	Close() error
}

// Borrow is what database/sql borrows for one call, one transaction or one sql.Conn; a driver cannot tell which. Its
// calls are serialised, and come between a Start and a Stop.
type Borrow interface {
	Start(ctx context.Context)
	Exec(ctx context.Context, s Statement) (driver.Result, error)
	Query(ctx context.Context, s Statement) (Cursor, error)
	Check(ctx context.Context, query string) error
	Begin(ctx context.Context, opts sql.TxOptions) error
	End(commit bool) error
	Stop()
}

// Statement is a text with its arguments.
type Statement struct {
	SQL      string
	Args     []driver.NamedValue
	Prepared bool // it comes from a sql.Stmt
}

// idleConns is generous, since the bridge's connections cost only memory.
const idleConns = 1024

// Open returns a sql.DB over core. Closing it closes core.
func Open(core Core) *sql.DB {
	c := &connector{core: core}
	c.db = sql.OpenDB(c)
	c.db.SetMaxIdleConns(idleConns)
	return c.db
}

// BorrowOf returns the borrow behind the value that sql.Conn's Raw passes.
func BorrowOf(driverConn any) Borrow { return driverConn.(*conn).borrow }

type connector struct {
	core     Core
	db       *sql.DB
	prepared preparedSet
	warned   sync.Once
}

// liftLimit undoes a call of SetMaxOpenConns. That would not limit the real connections, and would make a query inside a row
// loop wait for ever. It runs as each borrow starts, so before that borrow can keep another waiting.
func (c *connector) liftLimit() {
	if c.db.Stats().MaxOpenConnections == 0 {
		return
	}
	c.db.SetMaxOpenConns(0)
	c.db.SetMaxIdleConns(idleConns)
	c.warned.Do(func() {
		c.core.Logger().Warn("dblease: SetMaxOpenConns has no effect on this sql.DB; set Config.Size or DATABASE_POOL_SIZE instead")
	})
}

func (c *connector) Connect(ctx context.Context) (driver.Conn, error) {
	v := &conn{c, c.core.NewBorrow()}
	return v, v.ResetSession(ctx)
}

func (c *connector) Driver() driver.Driver            { return c }
func (c *connector) Open(string) (driver.Conn, error) { return c.Connect(context.Background()) }
func (c *connector) Close() error                     { return c.core.Close() }

// contain turns a panic in the user's code into an error. Otherwise the caller's own deferred Rollback or Close would
// wait for ever on a lock of database/sql.
func (c *connector) contain(err *error) {
	cause := recover()
	if cause == nil {
		return
	}
	*err = fmt.Errorf("dblease: code that database/sql had called panicked: %v", cause)
	defer func() { _ = recover() }() // it may have been the logger
	c.core.Logger().Error("dblease: a panic under database/sql was returned as an error", "stack", string(debug.Stack()))
}

type conn struct {
	connector *connector
	borrow    Borrow
}

func (c *conn) ResetSession(ctx context.Context) (err error) {
	defer c.connector.contain(&err)
	c.borrow.Start(ctx)
	c.connector.liftLimit()
	return nil
}

func (c *conn) IsValid() bool { return c.Close() == nil }

func (c *conn) Close() (err error) {
	defer c.connector.contain(&err)
	c.borrow.Stop()
	return nil
}

func (c *conn) CheckNamedValue(arg *driver.NamedValue) (err error) {
	defer c.connector.contain(&err)
	arg.Value, err = c.connector.core.Convert(arg.Value)
	return err
}

func (c *conn) ExecContext(ctx context.Context, query string, args []driver.NamedValue) (driver.Result, error) {
	return c.exec(ctx, Statement{SQL: query, Args: args})
}

func (c *conn) exec(ctx context.Context, s Statement) (_ driver.Result, err error) {
	defer c.connector.contain(&err)
	return c.borrow.Exec(ctx, s)
}

func (c *conn) QueryContext(ctx context.Context, query string, args []driver.NamedValue) (driver.Rows, error) {
	return c.query(ctx, Statement{SQL: query, Args: args})
}

func (c *conn) query(ctx context.Context, s Statement) (_ driver.Rows, err error) {
	defer c.connector.contain(&err)
	if again, ok := ctx.(replay); ok {
		return newRows(c.connector, again.cursor), nil
	}
	cursor, err := c.borrow.Query(ctx, s)
	if err != nil {
		return nil, err
	}
	return newRows(c.connector, cursor), nil
}

func (c *conn) Ping(ctx context.Context) error {
	_, err := c.ExecContext(ctx, "-- ping", nil) // a query would take a transaction's snapshot
	return err
}

func (c *conn) BeginTx(ctx context.Context, opts driver.TxOptions) (_ driver.Tx, err error) {
	defer c.connector.contain(&err)
	return (*tx)(c), c.borrow.Begin(ctx, sql.TxOptions{Isolation: sql.IsolationLevel(opts.Isolation), ReadOnly: opts.ReadOnly})
}

func (c *conn) Begin() (driver.Tx, error) { return nil, errNoContext }

type tx conn

func (t *tx) Commit() error   { return t.end(true) }
func (t *tx) Rollback() error { return t.end(false) }

func (t *tx) end(commit bool) (err error) {
	defer t.connector.contain(&err)
	return t.borrow.End(commit)
}
