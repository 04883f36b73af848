package kept

import (
	"fmt"
	"testing"

	"github.com/jackc/pgx/v5"
	"github.com/stretchr/testify/require"

	dberrors "github.com/dblease/dblease/errors"
	"github.com/dblease/dblease/internal/testdb"
	"github.com/dblease/dblease/pool/postgres/internal/link"
)

// fixture is a cache for two statements of each kind, on a connection.
type fixture struct {
	*Cache
	t    *testing.T
	link *link.Link
}

func open(t *testing.T) fixture {
	conn, err := pgx.Connect(t.Context(), testdb.With(testdb.ServerURL(t), "statement_cache_capacity=2"))
	require.NoError(t, err)
	t.Cleanup(func() { _ = conn.Close(link.EndedContext()) })
	return fixture{New(conn.Config()), t, link.Of(conn.PgConn())}
}

func (f fixture) prepare(keys ...Key) (wants []*Want, refused *Want, err error) {
	for _, key := range keys {
		wants = append(wants, &Want{Key: key, Keep: true})
	}
	refused, err = f.Prepare(f.t.Context(), f.link, nil, wants)
	return wants, refused, err
}

func (f fixture) has(key Key) bool { return f.Find(&Want{Key: key, Keep: true}) }

func (f fixture) requireOnServer(want int) {
	result := f.link.Pg.ExecParams(f.t.Context(), "TABLE pg_prepared_statements", nil, nil, nil, nil).Read()
	require.NoError(f.t, result.Err)
	require.Len(f.t, result.Rows, want)
	require.Equal(f.t, want, f.OnServer())
}

func TestAStatementIsFoundOnlyUnderItsKeyAndEpoch(t *testing.T) {
	f := open(t)
	shared, own := Key{SQL: "SELECT 1", Scope: "a"}, Key{SQL: "SELECT 1", Scope: "b", Own: true}
	wants, _, err := f.prepare(shared, own)
	require.NoError(t, err)
	require.NotEqual(t, wants[0].Statement.Name, wants[1].Statement.Name)
	require.Equal(t, []bool{true, true, false}, []bool{f.has(shared), f.has(own), f.has(Key{SQL: "SELECT 1"})})
	f.KeepUp(Epoch{Own: 1})
	require.Equal(t, []bool{true, false}, []bool{f.has(shared), f.has(own)})
	f.KeepUp(Epoch{Schema: 1, Own: 1})
	require.False(t, f.has(shared))
}

func TestDroppedStatementsServeTheirCallAndAreThenClosed(t *testing.T) {
	f := open(t)
	var keys []Key
	for i := range 10 {
		keys = append(keys, Key{SQL: fmt.Sprint("SELECT ", i%5)})
	}
	wants, _, err := f.prepare(keys...)
	require.NoError(t, err)
	for i, w := range wants {
		result := f.link.Pg.ExecPrepared(t.Context(), w.Statement.Name, nil, nil, nil).Read()
		require.NoError(t, result.Err)
		require.Equal(t, fmt.Sprint(i%5), string(result.Rows[0][0]))
	}
	f.requireOnServer(5)
	f.Clear(false)
	_, _, err = f.prepare(keys[0])
	require.NoError(t, err)
	f.requireOnServer(1)
}

func TestARefusedTextIsToldFromAFailedPrelude(t *testing.T) {
	f := open(t)
	wants, refused, err := f.prepare(Key{SQL: "SELECT 1"}, Key{SQL: "SELEC 2"}, Key{SQL: "SELECT 3"})
	require.Equal(t, "42601", dberrors.Code(err))
	require.Same(t, wants[1], refused)
	refused, err = f.Prepare(t.Context(), f.link, []link.Step{{SQL: "SELECT 1 / 0"}}, wants[2:])
	require.Equal(t, "22012", dberrors.Code(err))
	require.Nil(t, refused)
	f.requireOnServer(1)
}
