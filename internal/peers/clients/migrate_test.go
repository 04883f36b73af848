package clients

import (
	"bufio"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"testing"
	"testing/fstest"
	"time"

	"github.com/gofrs/flock"
	"github.com/golang-migrate/migrate/v4"
	"github.com/golang-migrate/migrate/v4/database"
	"github.com/golang-migrate/migrate/v4/database/pgx/v5"
	"github.com/golang-migrate/migrate/v4/database/sqlite"
	"github.com/golang-migrate/migrate/v4/source/iofs"
	"github.com/stretchr/testify/require"

	"github.com/dblease/dblease"
	"github.com/dblease/dblease/internal/testdb"
)

// lockVariable makes the test binary a process that migrates. It names the file to lock on SQLite.
const lockVariable = "MIGRATE_WITH_LOCK"

// migrateUp says "ready", waits for the end of its input, and then migrates as docs/migrating.md advises.
func migrateUp(lockFile string) error {
	ctx, cancel := context.WithTimeout(context.Background(), time.Minute)
	defer cancel()
	db, err := dblease.OpenEnv(ctx)
	if err != nil {
		return err
	}
	defer db.Close()
	fmt.Println("ready")
	_, _ = io.ReadAll(os.Stdin)

	var driver database.Driver
	if db.Info().Backend == "postgres" {
		driver, err = pgx.WithInstance(db.SQL(), &pgx.Config{})
	} else {
		lock := flock.New(lockFile) // golang-migrate's own lock for SQLite does not reach other processes
		if err := lock.Lock(); err != nil {
			return err
		}
		defer lock.Close()
		driver, err = sqlite.WithInstance(db.SQL(), &sqlite.Config{})
	}
	files := fstest.MapFS{"1_table.up.sql": {Data: []byte("CREATE TABLE steps (n INT); INSERT INTO steps VALUES (1)")}}
	for n := 2; n <= 30; n++ {
		files[fmt.Sprint(n, "_row.up.sql")] = &fstest.MapFile{Data: fmt.Appendf(nil, "INSERT INTO steps VALUES (%d)", n)}
	}
	source, sourceErr := iofs.New(files, ".")
	err = errors.Join(err, sourceErr)
	if err != nil {
		return err
	}
	m, err := migrate.NewWithInstance("iofs", source, db.Info().Backend, driver)
	if err != nil {
		return err
	}
	defer m.Close()
	err = m.Up()
	if errors.Is(err, migrate.ErrNoChange) {
		return nil
	}
	return err
}

func TestGolangMigrateInTwoProcessesAtOnce(t *testing.T) {
	testdb.Each(t, func(t *testing.T, b testdb.Backend) {
		self, err := os.Executable()
		require.NoError(t, err)
		url := b.URL(t)
		env := append(os.Environ(), "DATABASE_URL="+url, "DATABASE_POOL_SIZE=2", lockVariable+"="+t.TempDir()+"/lock")
		var log testdb.Log
		var processes [2]*exec.Cmd
		var inputs [2]io.Closer
		for i := range processes {
			p := exec.CommandContext(t.Context(), self)
			p.Env, p.Stderr, processes[i] = env, &log, p
			inputs[i], err = p.StdinPipe()
			out, outErr := p.StdoutPipe()
			require.NoError(t, errors.Join(err, outErr, p.Start()))
			_, err = bufio.NewReader(out).ReadString('\n')
			require.NoError(t, err, &log)
		}
		require.NoError(t, errors.Join(inputs[0].Close(), inputs[1].Close(), processes[0].Wait(), processes[1].Wait()), &log)
		var steps string
		require.NoError(t, openEmpty(t, url).Get(&steps, "SELECT count(*) || ' of ' || count(DISTINCT n) FROM steps"))
		require.Equal(t, "30 of 30", steps)
	})
}
