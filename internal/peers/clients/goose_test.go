package clients

import (
	"context"
	"database/sql"
	"errors"
	"testing"
	"testing/fstest"

	"github.com/pressly/goose/v3"
	"github.com/pressly/goose/v3/lock"
	"github.com/stretchr/testify/require"

	"github.com/dblease/dblease/internal/testdb"
)

func TestGoose(t *testing.T) {
	testdb.Each(t, func(t *testing.T, b testdb.Backend) {
		db := openEmpty(t, b.URL(t))
		migrations := fstest.MapFS{
			"1_tables.sql": {Data: []byte(`-- +goose Up
CREATE TABLE authors (id INT PRIMARY KEY);
CREATE TABLE posts (author INT REFERENCES authors ON DELETE CASCADE);
INSERT INTO authors VALUES (1);
INSERT INTO posts VALUES (1);
-- +goose Down
DROP TABLE posts;
DROP TABLE authors;`)},
			"2_alone.sql": {Data: []byte("-- +goose NO TRANSACTION\n-- +goose Up\n" + b.Pick(`PRAGMA foreign_keys = OFF;
CREATE TABLE copy (id INT PRIMARY KEY CHECK (id > 0));
INSERT INTO copy SELECT id FROM authors;
DROP TABLE authors;
ALTER TABLE copy RENAME TO authors;
PRAGMA foreign_keys = ON;
VACUUM;`, "CREATE INDEX CONCURRENTLY ON posts (author);"))},
		}
		count := func(ctx context.Context, query string) (n int) {
			require.NoError(t, db.GetContext(ctx, &n, query))
			return n
		}
		const locks = `SELECT count(*) FROM pg_locks WHERE locktype = 'advisory'
			AND database = (SELECT oid FROM pg_database WHERE datname = current_database())`

		// This one queries the DB while goose holds a connection of its own from it.
		dialect, options := goose.DialectSQLite3, []goose.ProviderOption{goose.WithGoMigrations(
			goose.NewGoMigration(3, &goose.GoFunc{RunDB: func(ctx context.Context, sqlDB *sql.DB) error {
				if b == testdb.Postgres && count(ctx, locks) != 1 {
					return errors.New("the session lock is not held")
				}
				_, err := sqlDB.ExecContext(ctx, "INSERT INTO posts VALUES (1)")
				return err
			}}, nil))}
		if b == testdb.Postgres {
			locker, err := lock.NewPostgresSessionLocker()
			require.NoError(t, err)
			dialect, options = goose.DialectPostgres, append(options, goose.WithSessionLocker(locker))
		}
		provider, err := goose.NewProvider(dialect, db.SQL(), migrations, options...)
		require.NoError(t, err)

		for _, want := range []int{3, 0} {
			require.NoError(t, db.Run(t.Context(), "migrate", func(ctx context.Context) error {
				applied, err := provider.Up(ctx)
				require.Len(t, applied, want, "%v", err)
				return err
			}))
		}
		require.Equal(t, 2, count(t.Context(), "SELECT count(*) FROM posts"))
		if b == testdb.Postgres {
			require.Zero(t, count(t.Context(), locks))
		}

		require.NoError(t, db.Run(t.Context(), "migrate", func(ctx context.Context) error {
			_, err := provider.DownTo(ctx, 0)
			return err
		}))
		_, err = db.Exec("SELECT 1 FROM posts")
		require.ErrorContains(t, err, "posts")
	})
}
