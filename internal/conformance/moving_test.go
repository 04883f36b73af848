package conformance

import (
	"context"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/dblease/dblease/internal/testdb"
	"github.com/dblease/dblease/pool"
)

// behindSlow runs fn while the lease's connection runs a statement that does not end.
func (f *fixture) behindSlow(ctx context.Context, fn func()) {
	slow, cancel := context.WithCancel(ctx)
	done := make(chan error)
	go func() { done <- f.GetContext(slow, new(string), f.endless()) }()
	defer func() {
		cancel()
		require.ErrorIs(f.t, <-done, context.Canceled)
	}()
	testdb.Until(f.t, "it runs", func() bool {
		holders := f.Holders()
		return len(holders) > 0 && holders[0].Idle == 0 && holders[0].LastSQL == f.Info().Mask(f.endless())
	})
	fn()
}

func TestPromise03AReadBehindASlowStatementMoves(t *testing.T) {
	testdb.Each(t, func(t *testing.T, b testdb.Backend) {
		var applied atomic.Int64
		f := open(t, b, pool.Config{Size: 2}, withTenants(b, &applied))
		for name, read := range f.ways() {
			if name == "Raw" || name == "batch" {
				continue
			}
			f.subtest(name, func(t *testing.T, ctx context.Context) {
				f.behindSlow(as(ctx, "7"), func() {
					var group sync.WaitGroup
					for i := range 9 {
						group.Go(func() {
							got, err := read(as(ctx, "7"), b.Pick(nameOf, "SELECT name FROM users WHERE id = $1 AND current_setting('app.mark') = '7'"), 1+i%3)
							assert.NoError(t, err)
							assert.Equal(t, []string{"ann", "bob", "cy"}[i%3], got)
						})
					}
					group.Wait()
					require.Equal(t, 3, f.Totals(ctx).Statements, "equal reads are sent once")
				})
			})
		}
		require.Zero(t, f.LeaseStats().Waits)
	})
}

func TestPromise03WhatDependsOnItsConnectionDoesNotMove(t *testing.T) {
	testdb.Each(t, func(t *testing.T, b testdb.Backend) {
		cases := map[string]struct{ before, read string }{
			"a write":               {count, addUser + " RETURNING id"},
			"the lease has state":   {b.Pick("PRAGMA cache_size = 1", "SET app.mark = '1'"), count},
			"the last ID":           {"INSERT INTO users (name) VALUES ('di')", b.Pick("SELECT last_insert_rowid()", "SELECT lastval()")},
			"about the connection":  {count, b.Pick("SELECT total_changes()", "SELECT pg_backend_pid()")},
			"a setting":             {count, b.Pick("SELECT * FROM pragma_cache_size", "SELECT current_setting('work_mem')")},
			"OnConnect's own table": {"INSERT INTO own VALUES (1)", "SELECT count(*) FROM own"},
		}
		f := open(t, b, pool.Config{Size: 2, OnConnect: []string{"CREATE TEMP TABLE own (n int)"}})
		if b == testdb.Postgres {
			f.MustExec(`CREATE TABLE marked (n int); CREATE FUNCTION mark() RETURNS trigger LANGUAGE plpgsql AS
				$$ BEGIN PERFORM set_config('app.mark', '1', false); RETURN NULL; END $$;
				CREATE TRIGGER mark AFTER INSERT ON marked EXECUTE FUNCTION mark()`)
			cases["a trigger's state"] = struct{ before, read string }{"INSERT INTO marked VALUES (1)", showMark}
		}
		for name, c := range cases {
			f.subtest(name, func(t *testing.T, ctx context.Context) {
				f.exec(ctx, c.before)
				var args []any
				if name == "a write" {
					args = []any{"ed"}
				}
				f.behindSlow(ctx, func() {
					require.ErrorIs(t, f.GetContext(shortly(t, ctx), new(string), c.read, args...), context.DeadlineExceeded)
				})
			})
		}
	})
}

func TestPromise03AReadDoesNotMoveAwayFromAnEqualOne(t *testing.T) {
	t.Parallel()
	f := open(t, testdb.Postgres, pool.Config{})
	f.text(t.Context(), count)
	migration := f.outside().MustBegin()
	migration.MustExec("LOCK users")
	f.request(func(ctx context.Context) {
		var group sync.WaitGroup
		group.Go(f.reads(ctx, "3", count))
		f.awaitInUse(1)
		testdb.Queue(t, &group, f.reads(ctx, "3", count))
		require.Equal(t, "1", f.text(ctx, "SELECT 1"), "by now the equal one has waited long enough")
		require.NoError(t, migration.Rollback())
		group.Wait()
		require.Equal(t, 2, f.Totals(ctx).Statements)
	})
}

func TestPromise03AReadThatWasSentBehindASlowOneMovesToo(t *testing.T) {
	t.Parallel()
	f := open(t, testdb.Postgres, pool.Config{Size: 2})
	f.text(t.Context(), sleep, 0)
	outside := f.outside()
	f.request(func(ctx context.Context) {
		f.text(ctx, nameOf, 1)
		_, hog := f.acquire("hog")
		slow, cancel := context.WithCancel(ctx)
		var releaser sync.WaitGroup
		releaser.Go(func() {
			testdb.Until(t, "both have been sent", func() bool { return f.runs(outside.DB, sleep) == 1 })
			hog.Release()
		})
		f.inLine(ctx, func() { assert.ErrorIs(t, f.GetContext(slow, new(string), sleep, 600), context.Canceled) }, func() {
			f.reads(ctx, "bob", nameOf, 2)()
			cancel()
		})
		releaser.Wait()
		require.Equal(t, "cy", f.text(ctx, nameOf, 3))
	})
}

func TestPromise03AReadMovesPastASlowStream(t *testing.T) {
	t.Parallel()
	f := open(t, testdb.Postgres, pool.Config{})
	f.run(func(ctx context.Context) {
		rows := f.query(ctx, "SELECT repeat('x', 1000) || pg_sleep(CASE WHEN i < 200 THEN 0.005 ELSE 600 END) FROM generate_series(1, 300) i")
		require.Equal(t, "ann", f.text(ctx, nameOf, 1))
		require.NoError(t, rows.Close())
	})
}

func TestPromise08DoubtPinsNothingBehindAPooler(t *testing.T) {
	t.Parallel()
	f := open(t, testdb.Postgres, pool.Config{TransactionPooling: true})
	f.MustExec("CREATE FUNCTION murky() RETURNS int LANGUAGE plpgsql AS $$ BEGIN EXECUTE 'SELECT 1'; RETURN 1; END $$")
	f.run(func(ctx context.Context) {
		f.text(ctx, "SELECT murky()")
		require.True(t, f.Yield(ctx))
	})
}

func TestPromise21AReadBehindASlowOneMovesWithinItsReplica(t *testing.T) {
	t.Parallel()
	r := replicate(t, 1, pool.Config{ReplicaLag: time.Minute})
	defer r.hog()()
	standby := (&fixture{Backend: testdb.Postgres, t: t, url: r.standbys[0].URL()}).outside()
	r.request(func(ctx context.Context) {
		slow, cancel := context.WithCancel(ctx)
		var group sync.WaitGroup
		group.Go(func() { assert.Error(t, r.GetContext(slow, new(string), sleep, 600)) })
		testdb.Until(t, "it runs on the replica", func() bool { return r.runs(standby.DB, sleep) == 1 })
		before := r.LeaseStats()
		require.Equal(t, "3", r.text(ctx, count))
		require.Equal(t, []uint64{before.ReplicaReads + 1, before.Checkouts}, []uint64{r.LeaseStats().ReplicaReads, r.LeaseStats().Checkouts})
		cancel()
		group.Wait()
	})
}
