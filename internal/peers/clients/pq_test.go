package clients

import (
	"context"
	"errors"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"
	"github.com/lib/pq"
	"github.com/stretchr/testify/require"

	dberrors "github.com/dblease/dblease/errors"
	"github.com/dblease/dblease/internal/testdb"
	"github.com/dblease/dblease/lease/leasepgx"
)

// These check what docs/migrating.md tells people who come from lib/pq.
func TestFromLibPQ(t *testing.T) {
	t.Parallel()
	db, ctx := open(t, testdb.Postgres), t.Context()
	t.Run("errors", func(t *testing.T) {
		_, err := db.ExecContext(ctx, "INSERT INTO authors VALUES (2, 'Ada')")
		require.NotErrorAs(t, err, new(*pq.Error))
		require.True(t, dberrors.IsUniqueViolation(err))
		detail, _ := errors.AsType[*pgconn.PgError](err)
		require.Equal(t, "23505 authors_name_key", detail.Code+" "+detail.ConstraintName)
	})
	t.Run("pq.Array", func(t *testing.T) {
		want := []string{"a,b", `"c"`, "NULL", ""}
		for _, argument := range []any{pq.Array(want), want} {
			var got []string
			require.NoError(t, db.QueryRowContext(ctx, "SELECT $1::text[]", argument).Scan(pq.Array(&got)))
			require.Equal(t, want, got)
			var row struct{ Tags pq.StringArray }
			require.NoError(t, db.GetContext(ctx, &row, "SELECT $1::text[] AS tags", argument))
			require.EqualValues(t, want, row.Tags)
		}
	})
	t.Run("an argument of another type than its parameter", func(t *testing.T) {
		var got string
		require.ErrorContains(t, db.GetContext(ctx, &got, "SELECT $1 || ' days'", 7), "cannot encode the argument")
		require.NoError(t, db.GetContext(ctx, &got, "SELECT $1::int || ' days'", 7))
		require.Equal(t, "7 days", got)
		require.NoError(t, db.GetContext(ctx, &got, "SELECT $1 || ' days'", "8"))
		require.Equal(t, "8 days", got)
	})
	t.Run("pq.CopyIn", func(t *testing.T) {
		ctx, cancel := context.WithTimeout(ctx, 20*time.Second)
		defer cancel()
		tx, err := db.BeginTx(ctx, nil)
		require.NoError(t, err)
		statement, err := tx.PrepareContext(ctx, pq.CopyIn("authors", "id", "name")) //nolint:staticcheck // it is what old code has
		if err == nil {
			_, err = statement.ExecContext(ctx, 2, "Grace")
		}
		require.ErrorContains(t, err, "expected 0 arguments")
		require.NoError(t, tx.Rollback())

		conns, err := leasepgx.New(db)
		require.NoError(t, err)
		n, err := conns.CopyFrom(ctx, pgx.Identifier{"authors"}, []string{"id", "name"}, pgx.CopyFromRows([][]any{{2, "Grace"}}))
		require.NoError(t, err)
		require.EqualValues(t, 1, n)
	})
}

func TestFromPgxADeadlineIsDeadlineExceeded(t *testing.T) {
	t.Parallel()
	conns, err := leasepgx.New(open(t, testdb.Postgres))
	require.NoError(t, err)
	ctx, cancel := context.WithTimeout(t.Context(), 50*time.Millisecond)
	defer cancel()
	_, err = conns.Exec(ctx, "SELECT pg_sleep(60)")
	require.ErrorIs(t, err, context.DeadlineExceeded)
	require.False(t, pgconn.Timeout(err))
}
