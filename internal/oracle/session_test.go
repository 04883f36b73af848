package oracle

import (
	"context"
	"fmt"
	"maps"
	"slices"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/stdlib"
	"github.com/jmoiron/sqlx"
)

// session is the oracle's side of a lease, or of one call that has none: a new plain connection.
type session struct {
	run  *run
	conn *sqlx.Conn // nil until it is needed
	pgx  *pgx.Conn  // the same, on PostgreSQL

	tenant string // whose settings or setup it has
	history
}

// history is what the manual's rules need to know of a lease's earlier steps.
type history struct {
	hasState    bool // a statement or Raw has set state
	wrote       bool
	wroteOuter  bool // a write has run on a second connection
	strayCounts bool // VACUUM or a write that failed may have left an ID that means nothing
	hadNoKey    bool // a call has had no tenant
	undone      bool // a script has failed, and its transaction has been rolled back
	lost        bool // SQLite has rolled a transaction back by itself, and the program has not ended it yet
}

func (s *session) target() target {
	if s.conn == nil {
		s.connect()
	}
	t := target{sqlx: s.conn, sql: s.conn, raw: func(_ context.Context, fn func(any) error) error { return s.conn.Raw(fn) }}
	if s.pgx != nil {
		t.pgx, t.raw = s.pgx, func(_ context.Context, fn func(any) error) error { return fn(s.pgx) }
	}
	return t
}

func (s *session) connect() {
	s.conn = must(s.run.plain.Connx(s.run.ctx))
	check(s.conn.Raw(func(driverConn any) error {
		if c, ok := driverConn.(*stdlib.Conn); ok {
			s.pgx = c.Conn()
		}
		return nil
	}))
}

// close rolls back and lets go of locks first, since a server does so only some time after a connection has closed.
func (s *session) close() {
	if s.conn != nil {
		_ = s.exec("ROLLBACK")
		_ = s.conn.Close()
	}
	s.conn, s.pgx, s.tenant = nil, nil, ""
}

func (s *session) exec(query string) error {
	_, err := s.target().sql.ExecContext(s.run.ctx, query)
	return err
}

func (s *session) inTx() bool {
	switch {
	case s.conn == nil:
		return false
	case s.pgx != nil:
		return s.pgx.PgConn().TxStatus() != 'I'
	}
	return s.exec("BEGIN") != nil || s.exec("ROLLBACK") != nil
}

// become applies a tenant by hand. A transaction keeps the one that it began with.
func (s *session) become(tenant string) {
	s.hadNoKey = s.hadNoKey || tenant == ""
	if tenant == s.tenant || s.inTx() {
		return
	}
	if s.run.setsUpSessions() {
		s.close() // a change of key resets the connection
		s.wrote = false
		if tenant != "" {
			check(s.run.setUp(s.run.ctx, s.target().sql, tenant))
		}
		s.tenant = tenant
		return
	}
	script := ""
	for name := range s.run.settings(s.tenant) {
		script += "RESET " + name + ";"
	}
	settings := s.run.settings(tenant)
	for _, name := range slices.Sorted(maps.Keys(settings)) {
		script += fmt.Sprintf("SELECT set_config('%s', '%s', false);", name, settings[name])
	}
	check(s.exec(script))
	s.tenant = tenant
}

// begin starts a transaction at depth 0, and a savepoint at any other.
func (s *session) begin(depth int, option string) error {
	switch {
	case depth > 0:
		return s.exec(fmt.Sprint("SAVEPOINT level", depth))
	case s.run.Lane == "sqlite":
		return s.exec("BEGIN IMMEDIATE")
	case option == "serializable":
		return s.exec("BEGIN ISOLATION LEVEL SERIALIZABLE")
	}
	return s.exec("BEGIN " + option)
}

// commit leaves nothing of the level open, as database/sql's and pgx's own helpers do.
func (s *session) commit(depth int) (err error) {
	switch {
	case depth > 0:
		err = s.exec(fmt.Sprint("RELEASE level", depth))
	case s.pgx != nil && s.pgx.PgConn().TxStatus() == 'E':
		err = pgx.ErrTxCommitRollback
	default:
		err = s.exec("COMMIT")
	}
	if err != nil {
		s.rollBack(depth)
	}
	return err
}

func (s *session) rollBack(depth int) {
	if depth == 0 || s.exec(fmt.Sprintf("ROLLBACK TO level%d; RELEASE level%[1]d", depth)) != nil {
		_ = s.exec("ROLLBACK") // which fails on SQLite if there is nothing left to undo
	}
}

// trouble is a panic that ends a program because the oracle, or the test around it, has failed.
type trouble struct{ error }

func check(err error) {
	if err != nil {
		panic(trouble{err})
	}
}

func must[T any](value T, err error) T {
	check(err)
	return value
}
