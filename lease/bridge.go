package lease

import (
	"context"
	"database/sql"
	"database/sql/driver"
	"errors"
	"fmt"
	"runtime/debug"
	"slices"
	"time"

	"github.com/jmoiron/sqlx"

	dberrors "github.com/dblease/dblease/errors"
	"github.com/dblease/dblease/pool"
)

// The bridge is a database/sql driver whose connections own nothing. Each call goes to the lease in its context.

// idleVirtualConns is how many of those connections database/sql keeps between calls.
const idleVirtualConns = 1024

var errOtherTx = fmt.Errorf("%w: this sql.Conn cannot join a transaction that is on another connection",
	dberrors.ErrLeaseOccupied)

type connector struct{ db *DB }

func (c connector) Connect(ctx context.Context) (driver.Conn, error) {
	v := &virtualConn{db: c.db}
	return v, v.ResetSession(ctx)
}

func (c connector) Driver() driver.Driver { return c }

func (c connector) Open(string) (driver.Conn, error) { return c.Connect(context.Background()) }

// Close is called by the sql.DB's own.
func (c connector) Close() error {
	if c.db.closing.Load() {
		return nil
	}
	return c.db.Close()
}

// virtualConn is what database/sql borrows for one call, transaction or sql.Conn; a driver cannot tell which. A borrow
// starts with Connect or ResetSession and ends with IsValid or Close. database/sql serialises all calls on it.
type virtualConn struct {
	db *DB

	origin   route  // of the context that started the borrow
	own      *lease // an anonymous lease, if that had none
	holding  bool   // the home lease may not give its connection away
	repeated bool   // a statement has run, so any further one shows this to be a sql.Conn
	acquired *Lease // by DB.Conn
	tx       *txn
}

// Conn returns a single connection: the lease's if ctx has one, and otherwise that of a new lease. It is pinned until
// it is closed.
func (db *DB) Conn(ctx context.Context) (*sql.Conn, error) {
	conn, err := db.Connx(ctx)
	if err != nil {
		return nil, err
	}
	return conn.Conn, nil
}

// Connx is [DB.Conn] with the methods of sqlx.
func (db *DB) Connx(ctx context.Context) (*sqlx.Conn, error) {
	ctx, held, err := db.Acquire(ctx, "sql.Conn")
	if err != nil {
		return nil, err
	}
	conn, err := db.DB.Connx(ctx)
	if err != nil {
		held.Release()
		return nil, err
	}
	return conn, conn.Raw(func(driverConn any) error {
		v := driverConn.(*virtualConn)
		v.acquired, v.repeated = held, true
		return nil
	})
}

func (v *virtualConn) ResetSession(ctx context.Context) error {
	v.origin = v.db.route(ctx)
	return nil
}

func (v *virtualConn) IsValid() bool {
	defer v.db.contain(new(error))
	was := *v
	*v = virtualConn{db: v.db}
	if was.tx != nil {
		_ = was.tx.end(false) // only when the sql.DB is closed under it
	}
	if l := was.home(); was.holding {
		l.update(func() { l.holds-- })
	}
	if was.own != nil {
		was.own.unref()
	}
	was.acquired.Release()
	return true
}

func (v *virtualConn) Close() error {
	v.IsValid()
	return nil
}

func (v *virtualConn) home() *lease {
	if v.own != nil {
		return v.own
	}
	return v.origin.home
}

// hold keeps the connection with the lease until the borrow ends, in case this is a sql.Conn.
func (v *virtualConn) hold() {
	if l := v.home(); !v.holding {
		v.holding = true
		l.mu.Lock()
		defer l.mu.Unlock()
		l.holds++
	}
}

// newCall routes a call. A Tx outranks the call's context, and so does the lease in which a sql.Conn was made.
func (v *virtualConn) newCall(ctx context.Context, query string, args []driver.NamedValue) (*call, error) {
	r := route{tx: v.tx}
	if v.tx != nil {
		r.home = v.tx.home
	} else {
		if v.home() == nil {
			v.own = v.db.newLease(name{})
			v.own.anonymous = true
		}
		r = v.db.route(ctx)
		if r.home != v.home() {
			if r.tx != nil {
				return nil, errOtherTx
			}
			r = route{home: v.home()}
		}
	}
	c := v.db.newCall(ctx, r, query)
	c.args, c.cache = args, c.cache && v.acquired == nil
	c.oneConn = v.repeated || v.origin.tx != nil
	return c, nil
}

func (v *virtualConn) ExecContext(ctx context.Context, query string, args []driver.NamedValue) (_ driver.Result, err error) {
	defer v.db.contain(&err)
	c, err := v.newCall(ctx, query, args)
	if err != nil {
		return nil, err
	}
	defer c.recycle()
	v.hold()
	v.repeated = true
	return c.exec()
}

func (v *virtualConn) QueryContext(ctx context.Context, query string, args []driver.NamedValue) (_ driver.Rows, err error) {
	defer v.db.contain(&err)
	if again, ok := ctx.(replay); ok {
		return newRows(again.result, nil), nil
	}
	c, err := v.newCall(ctx, query, args)
	if err != nil {
		return nil, err
	}
	defer c.recycle()
	v.repeated = true
	r, s, err := c.read(wantStream)
	if err != nil {
		v.hold()
		return nil, err
	}
	if r == &c.result {
		kept := *r
		kept.values, r = slices.Clone(r.values), &kept
	}
	// The hold waits for Close, since the loop over these rows may need the connection for a statement with no lease.
	out := newRows(r, s)
	out.conn, out.ctx, out.query = v, ctx, query
	// A write's rows tell its outcome, which the end of the lease must not hide.
	if l := c.home; l != nil && !l.anonymous && !c.class.Has(pool.Write) {
		l.mu.Lock()
		defer l.mu.Unlock()
		if !l.ended.Load() {
			out.home = l
			l.openRows++
		}
	}
	return out, nil
}

func (v *virtualConn) Ping(ctx context.Context) error {
	_, err := v.ExecContext(ctx, "-- ping", nil) // a query would take a transaction's snapshot
	return err
}

func (v *virtualConn) BeginTx(ctx context.Context, opts driver.TxOptions) (_ driver.Tx, err error) {
	defer v.db.contain(&err)
	if v.tx != nil {
		return nil, errors.New("dblease: this sql.Conn already has a transaction")
	}
	c, err := v.newCall(ctx, "", nil)
	if err != nil {
		return nil, err
	}
	defer c.recycle()
	v.hold()
	v.repeated = true
	t, err := c.begin(sql.TxOptions{Isolation: sql.IsolationLevel(opts.Isolation), ReadOnly: opts.ReadOnly})
	if err != nil {
		return nil, err
	}
	v.tx = t
	return virtualTx{v}, nil
}

func (v *virtualConn) Begin() (driver.Tx, error) {
	return v.BeginTx(context.Background(), driver.TxOptions{})
}

type virtualTx struct{ conn *virtualConn }

func (t virtualTx) Commit() error   { return t.end(true) }
func (t virtualTx) Rollback() error { return t.end(false) }

func (t virtualTx) end(commit bool) (err error) {
	defer t.conn.db.contain(&err)
	open := t.conn.tx
	if t.conn.tx = nil; open == nil {
		return sql.ErrTxDone
	}
	t.conn.noteAbandoned(open.ctx, "")
	return open.end(commit)
}

// noteAbandoned is called as rows or a transaction that were opened with ctx close.
func (v *virtualConn) noteAbandoned(ctx context.Context, query string) {
	if ctx.Err() != nil {
		v.db.observe(ctx, v.home(), Event{Kind: EventAbandon, query: query})
	}
}

// CheckNamedValue implements [driver.NamedValueChecker].
func (v *virtualConn) CheckNamedValue(arg *driver.NamedValue) (err error) {
	defer v.db.contain(&err)
	arg.Value, err = v.db.convert(arg.Value)
	return err
}

// convert returns an argument as the backend takes it.
func (db *DB) convert(arg any) (any, error) {
	switch arg.(type) {
	case int, int64, string, time.Time:
		return arg, nil
	}
	if db.info.NativeArgs {
		return arg, nil
	}
	return driver.DefaultParameterConverter.ConvertValue(arg)
}

// namedValue converts argument i of a call that does not pass through database/sql.
func (db *DB) namedValue(i int, arg any) (value driver.NamedValue, err error) {
	if named, ok := arg.(sql.NamedArg); ok {
		value.Name, arg = named.Name, named.Value
	}
	value.Ordinal = i + 1
	value.Value, err = db.convert(arg)
	return value, err
}

// contain turns a panic in the user's code into an error. database/sql calls a driver while it holds locks that a panic
// would leave taken, so that the caller's own deferred Rollback or Close would never return.
func (db *DB) contain(err *error) {
	cause := recover()
	if cause == nil {
		return
	}
	*err = fmt.Errorf("dblease: code that database/sql had called panicked: %v", cause)
	defer func() { _ = recover() }() // it may have been the logger
	db.Logger().Error("dblease: a panic under database/sql was returned as an error", "stack", string(debug.Stack()))
}
