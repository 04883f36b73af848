package conformance

import (
	"context"
	"database/sql"
	"errors"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/dblease/dblease"
	dberrors "github.com/dblease/dblease/errors"
	"github.com/dblease/dblease/internal/testdb"
	"github.com/dblease/dblease/lease"
	"github.com/dblease/dblease/pool"
)

func TestPromise07AConnWithNoLeaseKeepsItsStateUntilItIsClosed(t *testing.T) {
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

func TestPromise02ALimitOnTheSQLDBStarvesNothing(t *testing.T) {
	testdb.Each(t, func(t *testing.T, b testdb.Backend) {
		var log testdb.Log
		db, err := dblease.Open(t.Context(), pool.Config{URL: b.URL(t), Size: 1}, lease.WithLogger(log.Logger()))
		require.NoError(t, err)
		defer db.Close()
		ctx, cancel := context.WithTimeout(t.Context(), 20*time.Second)
		defer cancel()
		for range 2 { // with a new connection of database/sql, and with one that it has kept
			db.DB.SetMaxOpenConns(1)
			rows, err := db.QueryContext(ctx, "SELECT 1")
			require.NoError(t, err)
			require.NoError(t, db.QueryRowContext(ctx, "SELECT 2").Scan(new(int)))
			require.NoError(t, errors.Join(rows.Err(), rows.Close()))
		}
		require.Equal(t, 1, strings.Count(log.String(), "SetMaxOpenConns has no effect"))
		require.Equal(t, 1, db.Stats().MaxOpenConnections)
	})
}
