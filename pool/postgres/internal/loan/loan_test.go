package loan

import (
	"testing"

	"github.com/jackc/pgx/v5"
	"github.com/stretchr/testify/require"

	"github.com/dblease/dblease/internal/testdb"
	"github.com/dblease/dblease/pool/postgres/internal/link"
	"github.com/dblease/dblease/pool/postgres/internal/tenant"
)

func connect(t *testing.T) (*pgx.Conn, *Loan) {
	config, err := pgx.ParseConfig(testdb.Postgres.URL(t))
	require.NoError(t, err)
	config.Tracer = NewTracer(nil)
	conn, err := pgx.ConnectConfig(t.Context(), config)
	require.NoError(t, err)
	t.Cleanup(func() { _ = conn.Close(link.EndedContext()) })
	return conn, Of(conn.PgConn())
}

func TestNoCallGoesOnAfterTheTransactionThatConfinesIt(t *testing.T) {
	conn, l := connect(t)
	for _, calls := range [][]string{{"COMMIT", "CREATE TABLE made ()"}, {"COMMIT; CREATE TABLE made ()"}} {
		_, err := conn.Exec(t.Context(), "BEGIN")
		require.NoError(t, err)
		_, err = l.Run(Terms{Confined: true}, func() error {
			for _, sql := range calls {
				_, _ = conn.Exec(t.Context(), sql) // ignoring the refusal does not hide it
			}
			return nil
		})
		require.Equal(t, tenant.ErrOutlasts, err)
		var made bool
		require.NoError(t, conn.QueryRow(t.Context(), "SELECT to_regclass('made') IS NOT NULL").Scan(&made))
		require.False(t, made)
	}
}

func TestAnotherScopeEmptiesPgxsCacheAndKeepsTheUsersNames(t *testing.T) {
	conn, l := connect(t)
	prepared := func() int {
		result := conn.PgConn().ExecParams(t.Context(), "TABLE pg_prepared_statements", nil, nil, nil, nil).Read()
		require.NoError(t, result.Err)
		return len(result.Rows)
	}
	require.NoError(t, l.Rescope(t.Context(), conn, "a", 1))
	_, err := conn.Prepare(t.Context(), "mine", "SELECT 1")
	require.NoError(t, err)
	_, err = conn.Prepare(t.Context(), "broken", "SELEC 1")
	require.Error(t, err)
	_, err = conn.Exec(t.Context(), "SELECT $1::int", 1)
	require.NoError(t, err)
	require.NoError(t, l.Rescope(t.Context(), conn, "a", 1))
	require.Equal(t, 2, prepared())
	require.NoError(t, l.Rescope(t.Context(), conn, "b", 1))
	require.Equal(t, 1, prepared())
	require.Equal(t, map[string]string{"mine": "SELECT 1"}, l.names)
}
