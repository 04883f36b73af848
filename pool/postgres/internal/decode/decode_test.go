package decode

import (
	"database/sql"
	"testing"

	"github.com/jackc/pgx/v5"
	_ "github.com/jackc/pgx/v5/stdlib"
	"github.com/stretchr/testify/require"

	"github.com/dblease/dblease/internal/testdb"
)

func TestTextAndBinaryGiveWhatStdlibDoes(t *testing.T) {
	url := testdb.With(testdb.ServerURL(t), "bytea_output=escape")
	conn, err := pgx.Connect(t.Context(), url)
	require.NoError(t, err)
	defer conn.Close(t.Context())
	plain, err := sql.Open("pgx", url)
	require.NoError(t, err)
	defer plain.Close()
	for _, value := range []string{
		"NULL::int", "true", "-7::int2", "-7", "9007199254740993", "0.1::float4", "0.1::float8", "1.50", "'é'", `'\x005c41ff'::bytea`,
		"'2026-03-01'::date", "'2026-03-01 09:00:00.123456+02'::timestamptz", `'{"a": 1}'::jsonb`, "ARRAY[1, 2]",
	} {
		var want any
		require.NoError(t, plain.QueryRowContext(t.Context(), "SELECT "+value).Scan(&want))
		described, err := conn.Prepare(t.Context(), "", "SELECT "+value)
		require.NoError(t, err)
		for _, formats := range [][]int16{nil, FormatsOf(described.Fields)} {
			result := conn.PgConn().ExecParams(t.Context(), described.SQL, nil, nil, nil, formats).Read()
			require.NoError(t, result.Err)
			got, err := Value(conn.TypeMap(), &result.FieldDescriptions[0], result.Rows[0][0])
			require.NoError(t, err)
			clear(result.Rows[0][0])
			require.Equal(t, want, got, value)
		}
	}
}
