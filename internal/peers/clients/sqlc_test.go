package clients

import (
	"context"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	dberrors "github.com/dblease/dblease/errors"
	"github.com/dblease/dblease/internal/peers/clients/sqlc/postgres"
	"github.com/dblease/dblease/internal/peers/clients/sqlc/sqlite"
	"github.com/dblease/dblease/internal/testdb"
	"github.com/dblease/dblease/lease"
)

// generated is what the two generated packages have in common. Their parameter types differ only in name.
type generated[Add, Rename any] interface {
	AuthorName(context.Context, int64) (string, error)
	AuthorNames(context.Context) ([]string, error)
	AddAuthor(context.Context, Add) error
	RenameAuthor(context.Context, Rename) (string, error)
}

type addParams = struct {
	ID   int64
	Name string
}

type renameParams = struct {
	Name string
	ID   int64
}

func TestSqlc(t *testing.T) {
	testdb.Each(t, func(t *testing.T, b testdb.Backend) {
		db := open(t, b)
		if b == testdb.SQLite {
			prepared, err := sqlite.Prepare(t.Context(), db)
			require.NoError(t, err)
			defer prepared.Close()
			useGenerated(t, db, sqlite.New(db))
			useGenerated(t, db, prepared)
			return
		}
		prepared, err := postgres.Prepare(t.Context(), db)
		require.NoError(t, err)
		defer prepared.Close()
		useGenerated(t, db, postgres.New(db))
		useGenerated(t, db, prepared)
	})
}

func useGenerated[Add ~addParams, Rename ~renameParams](t *testing.T, db *lease.DB, queries generated[Add, Rename]) {
	db.MustExec("DELETE FROM authors")
	require.NoError(t, queries.AddAuthor(t.Context(), Add{ID: 1, Name: "Ada"}))
	request(t, db, func(ctx context.Context) {
		store{
			read: func(ctx context.Context) (string, error) { return queries.AuthorName(ctx, 1) },
			rename: func(ctx context.Context, name string) error {
				_, err := queries.RenameAuthor(ctx, Rename{ID: 1, Name: name}) // a write that is sent as a query
				return err
			},
		}.visit(ctx, t, db)

		err := db.InTx(ctx, nil, func(ctx context.Context) error {
			assert.NoError(t, queries.AddAuthor(ctx, Add{ID: 2, Name: "Edsger"}))
			return queries.AddAuthor(ctx, Add{ID: 3, Name: "Grace"})
		})
		assert.True(t, dberrors.IsUniqueViolation(err), "%v", err)
		names, err := queries.AuthorNames(ctx)
		assert.NoError(t, err)
		assert.Equal(t, []string{"Grace"}, names)
	})
}
