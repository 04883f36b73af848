package tenant

import (
	"testing"

	"github.com/jackc/pgx/v5/pgconn"
	"github.com/stretchr/testify/require"

	"github.com/dblease/dblease/internal/testdb"
	"github.com/dblease/dblease/pool"
	"github.com/dblease/dblease/pool/postgres/internal/link"
)

func parse(t *testing.T, values map[string]string) (*Settings, error) {
	key, err := pool.NewSettings(values)
	require.NoError(t, err)
	return Parse(key)
}

func TestBothFormsSetTheSameAndEndWithTheirTransaction(t *testing.T) {
	pg, err := pgconn.Connect(t.Context(), testdb.ServerURL(t))
	require.NoError(t, err)
	defer pg.Close(t.Context())
	const awkward = `it's \'; SELECT 1; --`
	s, err := parse(t, map[string]string{"app.Who": awkward, "search_path": `Information_Schema, "public"`})
	require.NoError(t, err)
	seen := func(steps ...link.Step) string {
		batch := link.NewBatch(steps)
		batch.ExecParams("SELECT current_setting('app.who', true) || current_schemas(false)::text", nil, nil, nil, nil)
		batch.ExecParams("COMMIT", nil, nil, nil, nil)
		results, err := pg.ExecBatch(t.Context(), batch).ReadAll()
		require.NoError(t, err)
		return string(results[len(steps)].Rows[0][0])
	}
	require.Equal(t, awkward+"{information_schema,public}", seen(s.Alone))
	require.Equal(t, "{public}", seen())
	require.Equal(t, awkward+"{information_schema,public}", seen(append([]link.Step{{SQL: "BEGIN"}}, s.Local...)...))
	require.Equal(t, "{public}", seen())
}

func TestSettingsAreSortedByWhatTheyCanChange(t *testing.T) {
	s, err := parse(t, map[string]string{"role": "r", "TimeZone": "UTC", "app.id": "7", "statement_timeout": "1s"})
	require.NoError(t, err)
	require.Equal(t, []string{"role\x00r\x00", "role\x00r\x00timezone\x00UTC\x00", "app.id\x007\x00"}, []string{s.Path, s.Builtin, s.Custom})
}

func TestSettingsThatCannotHoldAreRefusedByName(t *testing.T) {
	for name, value := range map[string]string{
		"a b": "1", "seed": "1", "transaction_isolation": "serializable", "client_encoding": "LATIN1", "search_path": "a,",
	} {
		_, err := parse(t, map[string]string{name: value})
		require.ErrorContains(t, err, name)
	}
}
