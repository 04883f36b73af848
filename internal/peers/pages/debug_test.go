package pages

import (
	"context"
	"errors"
	"net/http/httptest"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/dblease/dblease"
	"github.com/dblease/dblease/internal/testdb"
	"github.com/dblease/dblease/lease"
	"github.com/dblease/dblease/lease/leasedebug"
	"github.com/dblease/dblease/pool"
	"github.com/dblease/dblease/reqcache"
)

func openWithPage(t *testing.T, cfg pool.Config) (db *lease.DB, url string) {
	debug := leasedebug.New()
	cfg.Timeout, cfg.BusyTimeout = 10*time.Minute, 10*time.Minute
	db, err := dblease.Open(t.Context(), cfg, debug.Option(), lease.WithCache(reqcache.Config{MaxAge: time.Hour}))
	require.NoError(t, err)
	server := httptest.NewServer(debug)
	t.Cleanup(func() { server.Close(); assert.NoError(t, db.Close()) })
	return db, server.URL
}

func TestTheDebugPageExplainsAFullPool(t *testing.T) {
	testdb.Each(t, func(t *testing.T, b testdb.Backend) {
		db, url := openWithPage(t, pool.Config{URL: b.URL(t), Size: 2})
		require.NoError(t, db.Run(t.Context(), "migrate", func(ctx context.Context) error {
			_, err := db.ExecContext(ctx, "CREATE TABLE orders (id INT, total INT)")
			return err
		}))
		require.NoError(t, db.Run(lease.Cached(t.Context()), "GET /orders/{id}", func(ctx context.Context) (err error) {
			for i := 0; db.Totals(ctx).CacheHits < 3; i++ {
				err = errors.Join(err, db.GetContext(ctx, new(int), "SELECT count(*) FROM orders WHERE id = $1", i/4))
			}
			return err
		}))

		earlier := db.LeaseStats().HeldTime
		var running sync.WaitGroup
		finish := make(chan struct{})
		defer running.Wait()
		defer close(finish)
		start := func(name, until string, reached func() bool, fn func(context.Context) error) {
			running.Go(func() { assert.NoError(t, db.Run(t.Context(), name, fn)) })
			testdb.Until(t, until, reached)
		}
		sent := func(n uint64) func() bool {
			before := db.LeaseStats().Statements
			return func() bool { return db.LeaseStats().Statements == before+n }
		}
		start("nightly import", "it has written", sent(1), func(ctx context.Context) error {
			return db.InTx(ctx, nil, func(ctx context.Context) error {
				_, err := db.ExecContext(ctx, "UPDATE orders SET total = 0 WHERE id < 100")
				<-finish
				return err
			})
		})
		secondHolds := sent(2)
		if b == testdb.SQLite {
			secondHolds = func() bool { _, writers := db.WriteLock(); return len(writers) == 1 }
		}
		start("POST /orders", "it is stuck", secondHolds, func(ctx context.Context) error {
			db.MustExecContext(ctx, "CREATE TEMP TABLE basket (id INT)")
			_, err := db.ExecContext(ctx, "INSERT INTO orders SELECT id, 0 FROM basket")
			<-finish
			return err
		})
		start("GET /reports/{year}/{month}", "it waits", func() bool { return db.LeaseStats().Waiting == 1 }, db.PingContext)

		testdb.Until(t, "the import has held the longest", func() bool { return db.Holders()[0].Held > earlier })

		eachScreen(t, func(t *testing.T, p *tab) {
			p.open(url)
			p.seenAtOnce("#summary, .holder, #writers, #waiters")
			require.Equal(t, "2 of 2 connections in use, "+b.Pick("2 waiting (1 for the write lock)", "1 waiting"), p.text("h1"))
			require.Regexp(t, `^\d{4}-\d\d-\d\d \d\d:\d\d:\d\d`, p.text("time"))
			require.Regexp(t, `(?s)nightly import costs most.*The cache answered [1-9]\d%`, p.text("#summary"))
			require.Regexp(t, `^nightly import, .* has sent nothing .* a transaction is open.\nUPDATE orders SET total = \?`, p.texts(".holder")[0])
			require.Regexp(t, `^POST /orders, .* it has set connection state`, p.texts(".holder")[1])
			require.Contains(t, p.text("#waiters"), "GET /reports/{year}/{month}, for ")
			if b == testdb.SQLite {
				require.Contains(t, p.text("#summary"), "nightly import has the write lock, and 1 writer waits for it")
				require.Regexp(t, `^POST /orders, .* It is waiting for the write lock`, p.text(".holder.blocked"))
				require.Contains(t, p.text("#writers"), "POST /orders, for ")
			} else {
				require.NotContains(t, p.text("body"), "write lock")
			}
		})
	})
}

func TestTheDebugPageSaysWhereTheWriteLockIs(t *testing.T) {
	eachScreen(t, func(t *testing.T, p *tab) {
		address := testdb.SQLite.URL(t)
		db, url := openWithPage(t, pool.Config{URL: address, Size: 2})
		other, _ := openWithPage(t, pool.Config{URL: address})
		db.MustExec("CREATE TABLE orders (id INT)")
		says := func(text string) {
			testdb.Until(t, "the page says "+text, func() bool { p.open(url); return strings.Contains(p.text("#summary"), text) })
		}
		says("No writer in this process has or wants the write lock")

		var writers sync.WaitGroup
		defer writers.Wait()
		write := func(n int) {
			for range n {
				writers.Go(func() {
					assert.NoError(t, db.Run(t.Context(), "POST /orders", func(ctx context.Context) error {
						_, err := db.ExecContext(ctx, "INSERT INTO orders VALUES (1)")
						return err
					}))
				})
			}
		}
		tx := other.MustBegin()
		defer func() { _ = tx.Rollback() }()
		write(5)
		says("Another process has the write lock, and 5 writers wait for it")
		require.Contains(t, p.text("h1"), "5 waiting (5 for the write lock)")
		require.Regexp(t, `^5 × POST /orders, for up to`, p.text("#writers li"))
		require.NotEqual(t, "0.0\u00a0ms", p.texts("#routes td[title='For the lock']")[0], "waits count before they end")
		require.NoError(t, tx.Rollback())
		writers.Wait()
		p.open(url)
		require.NotEqual(t, "0.0\u00a0ms", p.texts("#routes td[title='For the lock']")[0])

		first, held, err := db.Acquire(t.Context(), "first")
		require.NoError(t, err)
		defer held.Release()
		db.MustExecContext(first, "BEGIN IMMEDIATE")
		write(1)
		says("first has the write lock, and 1 writer waits")
		_, second, err := db.Acquire(t.Context(), "second")
		require.NoError(t, err)
		defer second.Release()
		db.MustExecContext(first, "COMMIT")
		says("The next writer, POST /orders, waits for a connection")
		second.Release()
		writers.Wait()
		_, third, err := db.Acquire(t.Context(), "third")
		require.NoError(t, err)
		defer third.Release()
		write(1)
		says("any next writer waits for a connection")
	})
}

func TestTheDebugPageShowsAWaitForTheDisk(t *testing.T) {
	db, url := openWithPage(t, pool.Config{URL: testdb.SQLite.URL(t)})
	db.MustExec("CREATE TABLE orders (data BLOB); INSERT INTO orders VALUES (NULL)")
	ctx, stop := context.WithCancel(t.Context())
	var writers sync.WaitGroup
	defer writers.Wait()
	defer stop()
	for range 4 {
		writers.Go(func() {
			for ctx.Err() == nil {
				assert.NoError(t, db.InTx(t.Context(), nil, func(ctx context.Context) error {
					_, err := db.ExecContext(ctx, "UPDATE orders SET data = randomblob(100)")
					return err
				}))
			}
		})
	}
	eachScreen(t, func(t *testing.T, p *tab) {
		testdb.Until(t, "a holder waits for the disk", func() bool {
			p.open(url)
			return strings.Contains(p.text(".holder"), "It is waiting for the disk to sync its commit. Its last statement was:")
		})
		require.NotRegexp(t, "sync its commit.*transaction is open", p.text(".holder"))
	})
}

func TestTheDebugPageFitsReplicasAndLongNames(t *testing.T) {
	primary := testdb.Own(t)
	replicas := []string{testdb.StandbyOf(t, primary).URL(), primary.URL()}
	db, url := openWithPage(t, pool.Config{URL: primary.URL(), Replicas: replicas, ReplicaLag: time.Minute})
	name := "<b>" + strings.Repeat("long", 50)
	testdb.Until(t, "a replica answers", func() bool {
		require.NoError(t, db.Run(lease.Replica(t.Context()), name, func(ctx context.Context) error {
			return db.GetContext(ctx, new(int), "SELECT 1")
		}))
		return db.LeaseStats().ReplicaReads > 0
	})
	eachScreen(t, func(t *testing.T, p *tab) {
		p.open(url)
		require.Contains(t, p.text("#routes"), name)
		require.Equal(t, "healthy\nnot used: it is not a standby; it may have been promoted", p.text("#replicas td:nth-child(2)"))
		require.Equal(t, "1\n0", p.text("#replicas td[title=Reads]"))
	})
}
