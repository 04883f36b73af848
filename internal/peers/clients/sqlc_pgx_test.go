package clients

import (
	"context"
	"testing"

	"github.com/jackc/pgx/v5"
	"github.com/stretchr/testify/require"

	dberrors "github.com/dblease/dblease/errors"
	"github.com/dblease/dblease/internal/peers/clients/sqlc/native"
	"github.com/dblease/dblease/internal/testdb"
	"github.com/dblease/dblease/lease"
	"github.com/dblease/dblease/lease/leasepgx"
)

func TestSqlcForPgx(t *testing.T) {
	t.Parallel()
	db := open(t, testdb.Postgres)
	conns, err := leasepgx.New(db)
	require.NoError(t, err)
	queries := native.New(conns)
	require.NoError(t, db.Run(lease.Cached(t.Context()), "test", func(ctx context.Context) error {
		requireNames := func(want ...string) {
			for range 2 {
				authors, err := queries.AuthorsIn(ctx, []int64{1, 2, 3})
				require.NoError(t, err)
				require.Len(t, authors, len(want))
				for i, author := range authors {
					require.Equal(t, want[i], author.Name)
				}
			}
		}
		requireNames("Ada")
		n, err := queries.CopyAuthors(ctx, []native.CopyAuthorsParams{{ID: 2, Name: "Bo"}, {ID: 3, Name: "Cy"}})
		require.True(t, n == 2 && err == nil, err)
		requireNames("Ada", "Bo", "Cy")
		queries.RenameAuthors(ctx, []native.RenameAuthorsParams{{ID: 1, Name: "A"}, {ID: 2, Name: "B"}}).
			Exec(func(_ int, err error) { require.NoError(t, err) })
		requireNames("A", "B", "Cy")
		err = pgx.BeginFunc(ctx, conns, func(tx pgx.Tx) error {
			require.NoError(t, queries.WithTx(tx).AddAuthor(ctx, native.AddAuthorParams{ID: 4, Name: "Di"}))
			return queries.WithTx(tx).AddAuthor(ctx, native.AddAuthorParams{ID: 5, Name: "A"})
		})
		require.True(t, dberrors.IsUniqueViolation(err), err)
		_, err = queries.AuthorName(ctx, 4)
		require.ErrorIs(t, err, pgx.ErrNoRows)
		require.Equal(t, 3, db.Totals(ctx).CacheHits)
		return nil
	}))
}
