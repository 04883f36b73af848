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
	"github.com/dblease/dblease/lease/internal/holder"
	"github.com/dblease/dblease/lease/internal/unit"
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
		s := bridge.SessionOf(driverConn).(*session)
		s.acquired, s.repeated = held, true
		return nil
	})
}

// core is the DB as the bridge sees it.
type core struct{ *DB }

func (c core) NewSession() bridge.Session   { return &session{db: c.DB} }
func (c core) Convert(arg any) (any, error) { return c.args.Convert(arg) }

func (c core) Close() error {
	if c.closing.Load() {
		return nil
	}
	return c.DB.Close()
}

// session implements [bridge.Session]. It sends each call to the lease in which database/sql borrowed it.
type session struct {
	db *DB

	origin   route // of the context that started the borrow
	own      bool  // that had no lease, so origin.home is an anonymous one
	pinned   bool  // it has pinned that lease's connection, in case it is a sql.Conn
	repeated bool  // a statement has run, so any further one shows it to be a sql.Conn
	acquired *Lease
	tx       route // of its open transaction, if it has one
}

func (s *session) Start(ctx context.Context) { s.origin = s.db.route(ctx) }

func (s *session) Stop() {
	was := *s
	*s = session{db: s.db}
	if was.tx.tx != nil {
		_ = was.db.end(was.tx.tx.Context(), was.tx, false) // only when the sql.DB is closed under it
	}
	if was.own {
		was.origin.home.Unref()
	} else if was.pinned {
		was.origin.home.Main().Unpin(holder.SQLConn)
	}
	was.acquired.Release()
}

func (s *session) pin() {
	if s.repeated = true; !s.pinned {
		s.pinned = true
		s.origin.home.Main().Pin(holder.SQLConn)
	}
}

// newCall routes a call. A Tx outranks the call's context, and so does the lease in which a sql.Conn was made.
func (s *session) newCall(ctx context.Context, op holder.Op, query string, args []driver.NamedValue) (*call, error) {
	r := s.tx
	if r.tx == nil {
		if s.origin.home == nil {
			s.origin.home, s.own = unit.Anonymous(&s.db.env), true
		}
		if r = s.db.route(ctx); r.home != s.origin.home && r.tx != nil {
			return nil, errOtherTx
		} else if r.home != s.origin.home {
			r = route{home: s.origin.home}
		}
	}
	if s.acquired != nil {
		r.modes &^= cached
	}
	c := s.db.newCall(ctx, r, op, query)
	c.Pinning = !s.repeated && op != holder.Rows
	c.Args, c.oneConn = args, s.repeated || s.origin.tx != nil
	if c.OfConn = bridge.CalledByConn; s.repeated {
		c.OfConn = func() bool { return true }
	}
	return c, nil
}

func (s *session) Exec(ctx context.Context, query string, args []driver.NamedValue) (driver.Result, error) {
	c, err := s.newCall(ctx, holder.Exec, query, args)
	if err != nil {
		return nil, err
	}
	s.pin()
	return c.exec()
}

func (s *session) Query(ctx context.Context, query string, args []driver.NamedValue) (bridge.Cursor, error) {
	c, err := s.newCall(ctx, holder.Rows, query, args)
	if err != nil {
		return nil, err
	}
	defer c.recycle()
	r, err := c.run()
	if s.repeated = true; err != nil {
		s.pin()
		return nil, err
	}
	// The pin waits for Close, since the loop over these rows may need the connection for a statement with no lease.
	rows := c.newCursor(r)
	rows.session, rows.ctx, rows.query = s, ctx, query
	return rows, nil
}

func (s *session) Check(ctx context.Context, query string) error {
	c, err := s.newCall(ctx, holder.Check, query, nil)
	if err != nil {
		return err
	}
	s.repeated = s.repeated || s.own && bridge.CalledByConn() // the stack of a statement's later calls would not tell
	return c.do()
}

func (s *session) Begin(ctx context.Context, opts sql.TxOptions) error {
	if s.tx.tx != nil {
		return errors.New("dblease: this sql.Conn already has a transaction")
	}
	c, err := s.newCall(ctx, holder.Begin, "", nil)
	if err != nil {
		return err
	}
	s.pin()
	s.tx, err = c.begin(opts)
	return err
}

func (s *session) End(commit bool) error {
	open := s.tx
	if s.tx = (route{}); open.tx == nil {
		return sql.ErrTxDone
	}
	s.noteAbandoned(open.tx.Context(), "")
	return s.db.end(open.tx.Context(), open, commit)
}

// noteAbandoned is called as rows or a transaction that were opened with ctx close.
func (s *session) noteAbandoned(ctx context.Context, query string) {
	if ctx.Err() != nil {
		s.db.observe(ctx, s.origin.home, Event{Kind: EventAbandon, query: query})
	}
}
