package conformance

import (
	"database/sql"
	"testing"

	"github.com/stretchr/testify/require"

	dberrors "github.com/dblease/dblease/errors"
	"github.com/dblease/dblease/internal/testdb"
	"github.com/dblease/dblease/pool"
)

func TestPromise7AConnWithNoLeaseKeepsItsStateUntilItIsClosed(t *testing.T) {
	testdb.Each(t, func(t *testing.T, b testdb.Backend) {
		f, ctx := open(t, b, pool.Config{Size: 1}), t.Context()
		clean := f.text(ctx, f.getState())
		for name, set := range map[string]func(*sql.Conn) error{
			"first": func(conn *sql.Conn) error { _, err := conn.ExecContext(ctx, f.setState()); return err },
			"prepared": func(conn *sql.Conn) error {
				statement, err := conn.PrepareContext(ctx, f.setState())
				require.NoError(t, err)
				defer statement.Close()
				_, err = statement.ExecContext(ctx)
				return err
			},
		} {
			conn, err := f.SQL().Conn(ctx)
			require.NoError(t, err)
			require.NoError(t, set(conn), name)
			for _, query := range []string{"BEGIN", "DELETE FROM users"} {
				_, err = conn.ExecContext(ctx, query)
				require.NoError(t, err, query)
			}
			var state string
			require.NoError(t, conn.QueryRowContext(ctx, f.getState()).Scan(&state))
			require.NotEqual(t, clean, state, name)
			require.NoError(t, conn.Close())
			require.Equal(t, []string{clean, "3"}, []string{f.text(ctx, f.getState()), f.text(ctx, count)})
			_, err = f.SQL().ExecContext(ctx, f.setState())
			require.ErrorIs(t, err, dberrors.ErrNoLease)
		}
	})
}
