package sqlite

import (
	"context"
	"database/sql"
	"database/sql/driver"
	"errors"
	"os"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/dblease/dblease/lease"
	"github.com/dblease/dblease/pool"
)

// slowDisk is a database whose sync can be held up.
type slowDisk struct {
	*lease.DB
	holding atomic.Bool
	held    chan struct{}
	resume  chan error
}

func openSlowDisk(t *testing.T) *slowDisk {
	d := &slowDisk{held: make(chan struct{}), resume: make(chan error)}
	d.DB, _ = openWithFlush(t, pool.Config{}, func(*os.File) error {
		if !d.holding.Swap(false) {
			return nil
		}
		d.held <- struct{}{}
		return <-d.resume
	})
	d.MustExec(`CREATE VIEW seen AS SELECT id FROM t; CREATE TABLE source (id); CREATE VIRTUAL TABLE search USING fts5 (body);
		CREATE TRIGGER copies AFTER INSERT ON source BEGIN INSERT INTO t VALUES (NULL); END`)
	return d
}

// during calls fn while a write waits for its sync, which then ends with the given error.
func (d *slowDisk) during(write func(), fn func(), outcome error) {
	var writer sync.WaitGroup
	defer writer.Wait()
	d.holding.Store(true)
	writer.Go(write)
	<-d.held
	defer func() { d.resume <- outcome }()
	fn()
}

func (d *slowDisk) waits(t *testing.T, read func(context.Context) error) bool {
	ctx, cancel := context.WithTimeout(t.Context(), 50*time.Millisecond)
	defer cancel()
	return errors.Is(d.Run(ctx, "reader", read), context.DeadlineExceeded)
}

func TestOnlyAReadOfAnUnsyncedTableWaits(t *testing.T) {
	d := openSlowDisk(t)
	get := func(query string) func(context.Context) error {
		return func(ctx context.Context) error { return d.GetContext(ctx, new(int), query) }
	}
	patient, cancel := context.WithTimeout(t.Context(), time.Minute)
	defer cancel()
	const insert = "INSERT INTO t VALUES (NULL)"
	for name, write := range map[string]func(){
		"alone":     func() { d.MustExec(insert) },
		"returning": func() { assert.NoError(t, d.Get(new(int), insert+" RETURNING id")) },
		"a trigger": func() { d.MustExec("INSERT INTO source VALUES (1)") },
		"a script":  func() { d.MustExec("BEGIN; " + insert + "; COMMIT") },
		"InTx": func() {
			tx := d.MustBegin()
			tx.MustExec(insert)
			tx.MustExec("DELETE FROM source")
			assert.NoError(t, tx.Commit())
		},
	} {
		d.during(write, func() {
			for _, query := range []string{
				"SELECT count(*) FROM t", "SELECT max(id) FROM seen", "SELECT count(*) + random() FROM t", "SELECT 1; SELECT count(*) FROM t",
				"SELECT count(*) FROM other JOIN t USING (id)", "CREATE TEMP TABLE copy AS SELECT id FROM t",
			} {
				require.True(t, d.waits(t, get(query)), "%s: %s", name, query)
			}
			require.True(t, d.waits(t, func(ctx context.Context) error {
				_, err := d.ExecContext(ctx, "CREATE TEMP TABLE copy AS SELECT id FROM t")
				return err
			}), name)
			require.True(t, d.waits(t, func(ctx context.Context) error {
				return d.InTx(ctx, &sql.TxOptions{ReadOnly: true}, get("SELECT count(*) FROM t"))
			}), name)
			for _, query := range []string{"SELECT count(*) FROM other", "SELECT count(*) + random() FROM other", "SELECT count(*) FROM search", "SELECT 1"} {
				require.NoError(t, get(query)(patient), "%s: %s", name, query)
			}
		}, nil)
		require.NoError(t, get("SELECT count(*) FROM t")(t.Context()))
	}
	for query, write := range map[string]func(){
		"SELECT count(*) FROM search": func() { d.MustExec("INSERT INTO search VALUES ('x')") },
		"PRAGMA user_version":         func() { d.MustExec("PRAGMA user_version = 3") },
		"SELECT count(*) FROM t": func() {
			assert.NoError(t, d.Raw(t.Context(), func(native any) error {
				_, err := native.(driver.ExecerContext).ExecContext(t.Context(), insert, nil)
				return err
			}))
		},
	} {
		d.during(write, func() { require.True(t, d.waits(t, get(query)), query) }, nil)
	}
}

func TestAWriterWaitsAtItsEndForWhatItHasSeen(t *testing.T) {
	d := openSlowDisk(t)
	undo := errors.New("undo")
	for name, work := range map[string]func(ctx context.Context, seen func()) error{
		"a rollback": func(ctx context.Context, seen func()) error {
			return d.InTx(ctx, nil, func(ctx context.Context) error {
				assert.NoError(t, d.GetContext(ctx, new(int), "SELECT count(*) FROM t"), "it does not wait under the write lock")
				seen()
				return undo
			})
		},
		"synchronous=OFF": func(ctx context.Context, seen func()) error {
			d.MustExecContext(ctx, "PRAGMA synchronous = OFF")
			seen()
			_, err := d.ExecContext(ctx, "INSERT OR IGNORE INTO t SELECT max(id) FROM t")
			return err
		},
	} {
		seen, ended := make(chan struct{}), make(chan struct{})
		d.during(func() { d.MustExec("INSERT INTO t VALUES (NULL)") }, func() {
			go func() {
				defer close(ended)
				_ = d.Run(t.Context(), name, func(ctx context.Context) error { return work(ctx, func() { close(seen) }) })
			}()
			<-seen
			select {
			case <-ended:
				t.Error(name, "has ended before the sync")
			case <-time.After(50 * time.Millisecond):
			}
		}, nil)
		<-ended
	}
}

func TestALeaseCannotTurnTheEnginesSyncsOff(t *testing.T) {
	for _, url := range []string{"", "?_synchronous=FULL", "?_journal_mode=DELETE"} {
		db, _ := openWithFlush(t, pool.Config{URL: url, Size: 1}, flushData)
		const show = "SELECT min(synchronous, 1) || ' ' || journal_mode FROM pragma_synchronous, pragma_journal_mode"
		var want, got string
		require.NoError(t, db.Get(&want, show))
		require.NoError(t, db.Run(t.Context(), "asks", func(ctx context.Context) error { return db.GetContext(ctx, &got, "PRAGMA journal_mode = OFF") }))
		require.Equal(t, want, "1 "+got)
		for _, pragma := range []string{
			"PRAGMA synchronous = OFF", "pragma MAIN.Synchronous('no')", "PRAGMA synchronous = 8", "BEGIN; COMMIT; PRAGMA synchronous = 0",
			"EXPLAIN PRAGMA synchronous = OFF", "PRAGMA journal_mode = OFF", "PRAGMA journal_mode = mem",
		} {
			for _, send := range []func(context.Context) error{
				func(ctx context.Context) error { _, err := db.ExecContext(ctx, pragma); return err },
				func(ctx context.Context) error {
					return db.Raw(ctx, func(native any) error {
						_, err := native.(driver.ExecerContext).ExecContext(ctx, pragma, nil)
						return err
					})
				},
			} {
				require.NoError(t, db.Run(t.Context(), "careless", func(ctx context.Context) error {
					return errors.Join(send(ctx), db.GetContext(ctx, &got, show))
				}))
				require.Equal(t, want, got, "%s: %s", url, pragma)
			}
		}
	}
}
