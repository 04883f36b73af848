package view

import (
	"testing"

	"github.com/jackc/pgx/v5/pgconn"
	"github.com/stretchr/testify/require"

	"github.com/dblease/dblease/internal/testdb"
	"github.com/dblease/dblease/pool"
	"github.com/dblease/dblease/pool/postgres/internal/link"
)

// fixture is one connection's view.
type fixture struct {
	*View
	t *testing.T
}

// open returns the views of two connections of one pool.
func open(t *testing.T) (a, b fixture) {
	url, schema := testdb.Postgres.URL(t), NewSchema(Options{})
	schema.Stop() // there is no pool to borrow from
	testdb.Admin(t, url, "CREATE TABLE x (n int); CREATE TABLE y (n int); CREATE VIEW v AS TABLE x")
	connect := func() fixture {
		pg, err := pgconn.Connect(t.Context(), url)
		require.NoError(t, err)
		t.Cleanup(func() { _ = pg.Close(link.EndedContext()) })
		return fixture{New(schema, link.Of(pg)), t}
	}
	return connect(), connect()
}

func (f fixture) judge(sql string) *Statement {
	require.NoError(f.t, f.KeepUp(f.t.Context()))
	s, err := f.Judge(f.t.Context(), sql)
	require.NoError(f.t, err)
	return s
}

func (f fixture) run(sql string) {
	s := f.judge(sql)
	f.Starting(s)
	require.NoError(f.t, f.link.Pg.Exec(f.t.Context(), sql).Close())
	f.Follow(s)
}

func (f fixture) reads(sql string) pool.Tables { return f.judge(sql).Found.Reads }

func (f fixture) scope() string {
	scope, _ := f.Scope(f.judge("TABLE x"), true)
	return scope
}

func TestAWriteNamesTheTablesThatItsReadersDo(t *testing.T) {
	a, b := open(t)
	a.run("INSERT INTO x VALUES (1)")
	written := a.Written()
	require.Len(t, written, 1)
	require.Subset(t, b.reads("TABLE v"), written)
	require.NotSubset(t, b.reads("TABLE y"), written)
	require.Empty(t, a.Written())
}

func TestWhatATransactionSeesOfItsOwnDDLIsNotShared(t *testing.T) {
	a, b := open(t)
	x, y := b.reads("TABLE x"), b.reads("TABLE y")
	a.run("BEGIN")
	a.run("CREATE OR REPLACE VIEW v AS TABLE y")
	require.Subset(t, a.reads("TABLE v"), y)
	a.run("ROLLBACK")
	require.Subset(t, b.reads("TABLE v"), x)
	require.Subset(t, a.reads("TABLE v"), x)
}

func TestAHolderThatChangesSettingsSharesNoScopeUntilItIsReset(t *testing.T) {
	a, b := open(t)
	require.Equal(t, b.scope(), a.scope())
	a.run("SET statement_timeout = '9s'")
	require.Equal(t, b.scope(), a.scope())
	a.run("SET TIME ZONE 'Asia/Tokyo'")
	tokyo := a.scope()
	a.run("SET TIME ZONE 'Asia/Seoul'")
	require.NotContains(t, []string{b.scope(), tokyo}, a.scope())
	a.Reset()
	require.Equal(t, b.scope(), a.scope())
}
