package bridge

import (
	"context"
	"database/sql"
	"database/sql/driver"
	"log/slog"
	"testing"

	"github.com/stretchr/testify/require"
)

// recorder is a core that notes what its borrows are told. Its statement "panic" panics.
type recorder struct {
	Core
	calls []string
}

func (r *recorder) NewBorrow() Borrow    { return borrow{core: r} }
func (r *recorder) Logger() *slog.Logger { return slog.New(slog.DiscardHandler) }
func (r *recorder) Close() error         { return nil }

type borrow struct {
	Borrow
	core *recorder
}

func (s borrow) note(call string) error {
	s.core.calls = append(s.core.calls, call)
	return nil
}

func (s borrow) Start(context.Context)                      { _ = s.note("start") }
func (s borrow) Stop()                                      { _ = s.note("stop") }
func (s borrow) Check(context.Context, string) error        { return s.note("check") }
func (s borrow) Begin(context.Context, sql.TxOptions) error { return s.note("begin") }
func (s borrow) End(bool) error                             { return s.note("end") }

func (s borrow) Exec(_ context.Context, statement Statement) (driver.Result, error) {
	query := statement.SQL
	if query == "panic" {
		panic("in the user's code")
	}
	if CalledByConn() {
		query += " of a Conn"
	}
	return driver.ResultNoRows, s.note(query)
}

func open(t *testing.T) (*sql.DB, *recorder) {
	r := &recorder{}
	db := Open(r)
	t.Cleanup(func() { require.NoError(t, db.Close()) })
	return db, r
}

func mustExec(t *testing.T, exec func(context.Context, string, ...any) (sql.Result, error), query string) {
	_, err := exec(t.Context(), query)
	require.NoError(t, err)
}

func TestABorrowHearsOfEachBorrow(t *testing.T) {
	db, r := open(t)
	mustExec(t, db.ExecContext, "a")
	conn, err := db.Conn(t.Context())
	require.NoError(t, err)
	mustExec(t, conn.ExecContext, "b")
	mustExec(t, conn.ExecContext, "c")
	require.NoError(t, conn.Close())
	require.Equal(t, []string{"start", "a", "stop", "start", "b of a Conn", "c of a Conn", "stop"}, r.calls)
}

func TestAPanicBecomesAnErrorAndTheTransactionCanEnd(t *testing.T) {
	db, r := open(t)
	tx, err := db.BeginTx(t.Context(), nil)
	require.NoError(t, err)
	_, err = tx.ExecContext(t.Context(), "panic")
	require.ErrorContains(t, err, "in the user's code")
	require.NoError(t, tx.Rollback())
	require.Equal(t, []string{"start", "begin", "end", "stop"}, r.calls)
}

func TestATextIsCheckedOnceWhileItStaysPrepared(t *testing.T) {
	db, r := open(t)
	prepare := func() *sql.Stmt {
		stmt, err := db.PrepareContext(t.Context(), "a")
		require.NoError(t, err)
		return stmt
	}
	first, second := prepare(), prepare()
	require.NoError(t, first.Close())
	require.NoError(t, second.Close())
	require.NoError(t, prepare().Close())
	require.Equal(t, []string{"start", "check", "stop", "start", "stop", "start", "check", "stop"}, r.calls)
}
