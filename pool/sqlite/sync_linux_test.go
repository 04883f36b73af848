package sqlite

import (
	"context"
	"database/sql"
	"errors"
	"os"
	"path/filepath"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"

	"github.com/jmoiron/sqlx"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	dberrors "github.com/dblease/dblease/errors"
	"github.com/dblease/dblease/lease"
	"github.com/dblease/dblease/pool"
)

func openWithFlush(t *testing.T, cfg pool.Config, flush func(*os.File) error) (*lease.DB, string) {
	path := filepath.Join(t.TempDir(), "test.db")
	cfg.URL = path + cfg.URL
	p, err := Open(t.Context(), cfg)
	require.NoError(t, err)
	db := lease.New(p)
	t.Cleanup(func() { require.NoError(t, db.Close()) })
	db.MustExec("CREATE TABLE t (id INTEGER PRIMARY KEY); CREATE TABLE other (id INTEGER PRIMARY KEY)")
	p.sync.flush = flush
	return db, path
}

// Each sync notes the newest row committed when it began, and publishes that when it ends.
func TestNoWriteIsAcknowledgedBeforeALaterSync(t *testing.T) {
	var durable, syncs atomic.Int64
	var witness *sql.DB
	db, path := openWithFlush(t, pool.Config{OnConnect: []string{"PRAGMA wal_autocheckpoint = 7"}}, func(file *os.File) error {
		var newest int64
		err := errors.Join(witness.QueryRow("SELECT coalesce(max(id), 0) FROM t").Scan(&newest), flushData(file))
		syncs.Add(1)
		durable.Store(newest)
		return err
	})
	witness, err := sql.Open("sqlite", path+"?_pragma=busy_timeout(30000)")
	require.NoError(t, err)
	defer witness.Close()
	var writers sync.WaitGroup
	for range 16 {
		writers.Go(func() {
			for i := range 30 {
				var id int64
				insert := func(ctx context.Context) error {
					return db.GetContext(ctx, &id, "INSERT INTO t VALUES (NULL) RETURNING id")
				}
				switch i % 10 {
				case 0:
					db.MustExec("PRAGMA wal_checkpoint(TRUNCATE)")
				case 1, 2:
					assert.NoError(t, db.InTx(t.Context(), nil, insert))
				case 3: // changes nothing, but relies on what it found
					assert.NoError(t, db.Get(&id, "SELECT coalesce(max(id), 0) FROM t"))
					db.MustExec("INSERT OR IGNORE INTO t VALUES (?)", id)
				default:
					assert.NoError(t, insert(t.Context()))
				}
				assert.GreaterOrEqual(t, durable.Load(), id)
			}
		})
	}
	writers.Wait()
	require.Less(t, syncs.Load(), int64(16*30), "writers share syncs")
}

func TestAFailedSyncIsNeverASuccess(t *testing.T) {
	failure := error(syscall.EIO)
	db, path := openWithFlush(t, pool.Config{}, func(*os.File) error { return failure })
	_, err := db.Exec("INSERT INTO t VALUES (1)")
	require.ErrorIs(t, err, dberrors.ErrOutcomeUnknown)
	require.ErrorIs(t, err, syscall.EIO)
	failure = nil
	_, err = db.Exec("INSERT INTO t VALUES (2)")
	require.True(t, errors.Is(err, syscall.EIO) && !errors.Is(err, dberrors.ErrOutcomeUnknown), err)
	var n int
	require.ErrorIs(t, db.Get(&n, "SELECT count(*) FROM t"), syscall.EIO, "the first row may not be on the disk")
	require.NoError(t, db.Get(&n, "SELECT count(*) FROM other"))
	witness := sqlx.MustOpen("sqlite", path)
	defer witness.Close()
	require.NoError(t, witness.Get(&n, "SELECT count(*) FROM t WHERE id = 2"))
	require.Zero(t, n)
}

func TestTheSyncFollowsTheFileOrFails(t *testing.T) {
	db, path := openWithFlush(t, pool.Config{Size: 1}, flushData)
	db.MustExec("PRAGMA foreign_keys = on") // the only connection is reopened, and the -wal file made anew
	db.MustExec("INSERT INTO t VALUES (1)")
	require.NoError(t, errors.Join(os.Remove(path+"-wal"), os.WriteFile(path+"-wal", nil, 0o600)))
	_, err := db.Exec("INSERT INTO t VALUES (2)")
	require.ErrorIs(t, err, dberrors.ErrOutcomeUnknown)
}

func TestSQLiteSyncsByItselfOutsideTheConditions(t *testing.T) {
	forbidden := func(*os.File) error { return errors.New("shared") }
	check := func(ctx context.Context, db *lease.DB, schema string, want int) {
		var level int
		require.NoError(t, db.GetContext(ctx, &level, "PRAGMA "+schema+".synchronous"))
		require.Equal(t, want, level)
		db.MustExecContext(ctx, "INSERT INTO t VALUES (NULL)")
	}
	for url, want := range map[string]int{"?_synchronous=FULL": 2, "?_journal_mode=DELETE": 2, "?_sync=normal": 1} {
		db, _ := openWithFlush(t, pool.Config{URL: url}, forbidden)
		check(t.Context(), db, "main", want)
	}
	db, path := openWithFlush(t, pool.Config{}, flushData)
	require.NoError(t, db.Run(t.Context(), "attach", func(ctx context.Context) error {
		db.MustExecContext(ctx, "ATTACH ? AS other; PRAGMA other.journal_mode = WAL; CREATE TABLE other.u (a)", path+"2")
		check(ctx, db, "other", 2)
		return nil
	}))
}

func TestACommitInsideAScriptIsSynced(t *testing.T) {
	syncs := 0
	db, _ := openWithFlush(t, pool.Config{}, func(*os.File) error { syncs++; return nil })
	require.NoError(t, db.Run(t.Context(), "import", func(ctx context.Context) error {
		db.MustExecContext(ctx, "BEGIN; INSERT INTO t VALUES (1); COMMIT; BEGIN")
		require.Equal(t, 1, syncs)
		_, err := db.ExecContext(ctx, "ROLLBACK")
		return err
	}))
}

// Whatever a lease has set, short of synchronous=OFF, it waits for the sync of the commits that it may have read.
func TestALeasesPragmasDoNotEscapeTheSync(t *testing.T) {
	for setUp, want := range map[string]int{
		"PRAGMA foreign_keys = ON":                                                   1,
		"PRAGMA synchronous = FULL":                                                  1,
		"PRAGMA synchronous = OFF":                                                   0,
		"PRAGMA synchronous = OFF; PRAGMA synchronous = 1":                           1,
		"PRAGMA journal_mode = OFF; PRAGMA journal_mode=WAL; PRAGMA synchronous = 1": 1,
	} {
		for _, write := range []string{
			"INSERT INTO t VALUES (NULL)", "DELETE FROM t WHERE id < 0", "CREATE TABLE IF NOT EXISTS t (id)",
			"BEGIN; INSERT INTO t VALUES (NULL); COMMIT", "INSERT INTO t VALUES (NULL); PRAGMA synchronous = OFF",
		} {
			syncs := 0
			db, _ := openWithFlush(t, pool.Config{Size: 1}, func(*os.File) error { syncs++; return nil })
			require.NoError(t, db.Run(t.Context(), "test", func(ctx context.Context) error {
				db.MustExecContext(ctx, setUp)
				syncs = 0
				db.MustExecContext(ctx, write)
				require.Equal(t, want, syncs, "%s, then %s", setUp, write)
				return nil
			}))
		}
	}
}

func TestAFolderThatCannotBeSyncedIsNoFailure(t *testing.T) {
	require.NoError(t, syncFolder("/proc")) // EINVAL
}
