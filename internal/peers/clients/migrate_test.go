package clients

import (
	"errors"
	"sync"
	"testing"
	"testing/fstest"

	"github.com/golang-migrate/migrate/v4"
	"github.com/golang-migrate/migrate/v4/database"
	"github.com/golang-migrate/migrate/v4/database/pgx/v5"
	"github.com/golang-migrate/migrate/v4/database/sqlite"
	"github.com/golang-migrate/migrate/v4/source/iofs"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/dblease/dblease"
	"github.com/dblease/dblease/internal/testdb"
	"github.com/dblease/dblease/pool"
)

// Each DB stands for a process. On SQLite, golang-migrate has no lock between processes, so there they go one after the other.
func TestGolangMigrate(t *testing.T) {
	testdb.Each(t, func(t *testing.T, b testdb.Backend) {
		url := b.URL(t)
		files := fstest.MapFS{
			"1_table.up.sql": {Data: []byte("CREATE TABLE authors (id INT); INSERT INTO authors VALUES (1)")},
			"2_row.up.sql":   {Data: []byte("INSERT INTO authors VALUES (2)")},
		}
		up := func() (err error) {
			db, err := dblease.Open(t.Context(), pool.Config{URL: url, Size: 2})
			if err != nil {
				return err
			}
			defer db.Close()
			var driver database.Driver
			if b == testdb.Postgres {
				driver, err = pgx.WithInstance(db.SQL(), &pgx.Config{})
			} else {
				driver, err = sqlite.WithInstance(db.SQL(), &sqlite.Config{})
			}
			source, sourceErr := iofs.New(files, ".")
			if err = errors.Join(err, sourceErr); err != nil {
				return err
			}
			m, err := migrate.NewWithInstance("iofs", source, string(b), driver)
			if err != nil {
				return err
			}
			defer m.Close()
			if err = m.Up(); errors.Is(err, migrate.ErrNoChange) {
				return nil
			}
			return err
		}
		var processes sync.WaitGroup
		for range 2 {
			if processes.Go(func() { assert.NoError(t, up()) }); b == testdb.SQLite {
				processes.Wait()
			}
		}
		processes.Wait()
		var ids []int
		require.NoError(t, openEmpty(t, url).Select(&ids, "SELECT id FROM authors ORDER BY id"))
		require.Equal(t, []int{1, 2}, ids)
	})
}
