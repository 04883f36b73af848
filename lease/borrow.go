package lease

import (
	"context"
	"database/sql"
	"database/sql/driver"
	"errors"
	"fmt"

	"github.com/jmoiron/sqlx"

	dberrors "github.com/dblease/dblease/errors"
	"github.com/dblease/dblease/lease/internal/bridge"
	"github.com/dblease/dblease/lease/internal/core"
)

var errOtherTx = fmt.Errorf("%w: this sql.Conn cannot join a transaction that is on another connection",
	dberrors.ErrLeaseOccupied)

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
		s := bridge.BorrowOf(driverConn).(*borrow)
		s.acquired = held
		s.repeated = true
		return nil
	})
}

// bridged is the DB as the bridge sees it.
type bridged struct{ *DB }

func (b bridged) NewBorrow() bridge.Borrow     { return &borrow{db: b.DB} }
func (b bridged) Convert(arg any) (any, error) { return b.args.Convert(arg) }

func (b bridged) Close() error {
	if b.closing.Load() {
		return nil
	}
	return b.DB.Close()
}

// borrow implements [bridge.Borrow]. It sends each call to the lease in which database/sql borrowed its connection.
type borrow struct {
	db *DB

	origin   target // of the context that started the borrow
	own      bool   // that context had no lease, so origin.home is an anonymous one
	pinned   bool   // it has pinned that lease's connection, in case it is a sql.Conn
	repeated bool   // a statement has run, so any further one shows it to be a sql.Conn
	acquired *Lease
	tx       target // of its open transaction, if it has one
}

func (b *borrow) Start(ctx context.Context) { b.origin = b.db.targetOf(ctx) }

func (b *borrow) Stop() {
	was := *b
	*b = borrow{db: b.db}
	if was.tx.tx != nil {
		_ = was.db.end(was.tx.tx.Context(), was.tx, false) // only when the sql.DB is closed under it
	}
	if was.own {
		was.origin.home.Unref()
	} else if was.pinned {
		was.origin.home.Main().Unpin(core.SQLConn)
	}
	was.acquired.Release()
}

func (b *borrow) pin() {
	b.repeated = true
	if !b.pinned {
		b.pinned = true
		b.origin.home.Main().Pin(core.SQLConn)
	}
}

// targetOf says where a call goes. A Tx outranks the call's context, and so does the lease in which a sql.Conn was made.
func (b *borrow) targetOf(ctx context.Context) (target, error) {
	if b.tx.tx != nil {
		return b.tx, nil
	}
	if b.origin.home == nil {
		b.origin.home = core.Anonymous(&b.db.env)
		b.own = true
	}
	switch wanted := b.db.targetOf(ctx); {
	case wanted.home == b.origin.home:
		return wanted, nil
	case wanted.tx != nil && b.origin.tx != nil && wanted.tx.Holder() == b.origin.tx.Holder(): // a pgx.Tx that has no lease
		return wanted, nil
	case wanted.tx != nil:
		return target{}, errOtherTx
	}
	return target{home: b.origin.home}, nil
}

func (b *borrow) newCall(ctx context.Context, op core.Op, s bridge.Statement) (*call, error) {
	to, err := b.targetOf(ctx)
	if err != nil {
		return nil, err
	}
	if b.acquired != nil {
		to.modes &^= cached
	}
	c := b.db.newCall(ctx, to, op, s.SQL)
	c.Args = s.Args
	c.Prepared = s.Prepared
	c.Pinning = !b.repeated && op != core.Rows
	c.OneConn = b.repeated || b.origin.tx != nil
	c.OfConn = bridge.CalledByConn
	if b.repeated {
		c.OfConn = func() bool { return true }
	}
	return c, nil
}

func (b *borrow) Exec(ctx context.Context, s bridge.Statement) (driver.Result, error) {
	c, err := b.newCall(ctx, core.Exec, s)
	if err != nil {
		return nil, err
	}
	b.pin()
	return c.exec()
}

func (b *borrow) Query(ctx context.Context, s bridge.Statement) (bridge.Cursor, error) {
	c, err := b.newCall(ctx, core.Rows, s)
	if err != nil {
		return nil, err
	}
	defer c.recycle()
	r, err := c.run()
	b.repeated = true
	if err != nil {
		b.pin()
		return nil, err
	}
	// The pin waits for Close, since the loop over these rows may need the connection for a statement with no lease.
	rows := c.newCursor(r)
	rows.borrow = b
	rows.ctx = ctx
	rows.query = s.SQL
	return rows, nil
}

func (b *borrow) Check(ctx context.Context, query string) error {
	c, err := b.newCall(ctx, core.Check, bridge.Statement{SQL: query})
	if err != nil {
		return err
	}
	if !b.repeated && b.own {
		b.repeated = bridge.CalledByConn() // the stack of a statement's later calls would not tell
	}
	return c.do()
}

func (b *borrow) Begin(ctx context.Context, opts sql.TxOptions) error {
	if b.tx.tx != nil {
		return errors.New("dblease: this sql.Conn already has a transaction")
	}
	c, err := b.newCall(ctx, core.Begin, bridge.Statement{})
	if err != nil {
		return err
	}
	b.pin()
	b.tx, err = c.begin(opts)
	return err
}

func (b *borrow) End(commit bool) error {
	open := b.tx
	b.tx = target{}
	if open.tx == nil {
		return sql.ErrTxDone
	}
	b.noteAbandoned(open.tx.Context(), "")
	return b.db.end(open.tx.Context(), open, commit)
}

// noteAbandoned is called as rows or a transaction that were opened with ctx close.
func (b *borrow) noteAbandoned(ctx context.Context, query string) {
	if ctx.Err() != nil {
		b.db.observe(ctx, b.origin.home, Event{Kind: EventAbandon, query: query})
	}
}
