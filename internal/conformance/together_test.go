package conformance

import (
	"context"
	"database/sql"
	"fmt"
	"runtime"
	"strings"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgtype"
	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	dberrors "github.com/dblease/dblease/errors"
	"github.com/dblease/dblease/internal/testdb"
	"github.com/dblease/dblease/lease"
	"github.com/dblease/dblease/pool"
	"github.com/dblease/dblease/pool/postgres"
)

// gate is an argument that keeps its statement's turn until it is opened.
type gate struct{ reached, opened chan struct{} }

func (g gate) TextValue() (pgtype.Text, error) {
	select {
	case g.reached <- struct{}{}:
	default:
	}
	<-g.opened
	return pgtype.Text{String: "1", Valid: true}, nil
}

// inLine has the functions wait for the lease's turn in the order given, and then lets them run. The read that holds them up
// takes one round trip.
func (f *fixture) inLine(ctx context.Context, fns ...func()) {
	f.t.Helper()
	g := gate{make(chan struct{}, 1), make(chan struct{})}
	var group sync.WaitGroup
	group.Go(func() { assert.NoError(f.t, f.GetContext(ctx, new(string), nameOf, g)) })
	defer group.Wait()
	defer close(g.opened)
	<-g.reached
	for _, fn := range fns {
		testdb.Queue(f.t, &group, fn)
	}
}

// reads returns a function that checks a query's one value.
func (f *fixture) reads(ctx context.Context, want, query string, args ...any) func() {
	return func() {
		var got sql.NullString
		assert.NoError(f.t, f.GetContext(ctx, &got, query, args...), query)
		assert.Equal(f.t, want, got.String, query)
	}
}

// fails returns a function that checks a query's error code.
func (f *fixture) fails(ctx context.Context, code, query string, args ...any) func() {
	return func() {
		err := f.GetContext(ctx, new(string), query, args...)
		assert.Error(f.t, err, query)
		assert.Equal(f.t, code, dberrors.Code(err), query)
	}
}

// runs counts the statements with a text that the server is running.
func (f *fixture) runs(outside *sql.DB, text string) (n int) {
	const query = "SELECT count(*) FROM pg_stat_activity WHERE datname = current_database() AND state = 'active' AND query = $1"
	require.NoError(f.t, outside.QueryRow(query, text).Scan(&n))
	return n
}

// eachRoute runs a test on a pool of one behind a proxy that counts round trips: directly, with unnamed statements, and behind PgBouncer.
func eachRoute(t *testing.T, test func(t *testing.T, f *fixture, proxy *testdb.Proxy), opts ...lease.Option) {
	t.Parallel()
	for _, route := range []string{"default_query_exec_mode=cache_statement", "default_query_exec_mode=exec", "pgbouncer=true"} {
		t.Run(route, func(t *testing.T) {
			direct := testdb.Postgres.URL(t)
			url := direct
			if route == "pgbouncer=true" {
				url = testdb.Bouncer(t, url, "transaction", 2)
			}
			proxy := testdb.Through(t, url)
			f := open(t, testdb.Postgres, pool.Config{URL: testdb.With(proxy.URL, route), Size: 1}, append(opts, withSettings())...)
			f.url = direct
			f.text(t.Context(), nameOf, 1)
			test(t, f, proxy)
		})
	}
}

const (
	plus   = "SELECT (id + $1::int)::text FROM users WHERE id = 1"
	divide = "SELECT (6 / (id * $1::int))::text FROM users WHERE id = 1"
	sleep  = "SELECT 'slept' FROM pg_sleep($1)"
)

func TestPromise03WaitingReadsTravelTogether(t *testing.T) {
	var spans atomic.Int64
	type readKey struct{}
	observer := lease.WithObserver(func(ctx context.Context, e lease.Event) {
		if e.Kind == lease.EventStatement && ctx.Value(readKey{}) == e.SQL() {
			spans.Add(1)
		}
	})
	eachRoute(t, func(t *testing.T, f *fixture, proxy *testdb.Proxy) {
		stmt, err := f.PrepareContext(t.Context(), plus)
		require.NoError(t, err)
		defer stmt.Close()
		ways := f.ways()
		delete(ways, "batch")
		delete(ways, "Raw")
		ways["prepared"] = func(ctx context.Context, _ string, args ...any) (got string, err error) {
			return got, stmt.QueryRowContext(ctx, args...).Scan(&got)
		}
		ways["named arguments"] = func(ctx context.Context, query string, args ...any) (string, error) {
			return ways["leasepgx"](ctx, strings.ReplaceAll(query, "$1", "@n"), pgx.NamedArgs{"n": args[0]})
		}
		for name, read := range ways {
			read.must(t, t.Context(), plus, 0)
			f.subtest(name, func(t *testing.T, ctx context.Context) {
				spans.Store(0)
				var fns []func()
				for i := range 12 {
					fns = append(fns, func() {
						got, err := read(context.WithValue(ctx, readKey{}, f.Info().Mask(plus)), plus, i)
						assert.NoError(t, err)
						assert.Equal(t, fmt.Sprint(i+1), got)
					})
				}
				require.Equal(t, 2, proxy.Trips(func() { f.inLine(ctx, fns...) }))
				require.Equal(t, []int{13, 12}, []int{f.Totals(ctx).Statements, int(spans.Load())})
				if name != "named arguments" {
					require.Zero(t, proxy.Trips(fns[7]), "it has its own cache entry")
				}
			})
		}
	}, observer)
}

func TestPromise03NewTextsArePreparedTogether(t *testing.T) {
	eachRoute(t, func(t *testing.T, f *fixture, proxy *testdb.Proxy) {
		f.request(func(ctx context.Context) {
			var fns []func()
			for i := range 12 {
				fns = append(fns, f.reads(ctx, "bob", fmt.Sprintf("SELECT name AS n%d FROM users WHERE id = 2", i)))
			}
			require.LessOrEqual(t, proxy.Trips(func() { f.inLine(ctx, fns...) }), 3)
		})
	})
}

func TestPromise03AnotherTablesLockDoesNotHoldUpTheFirstRead(t *testing.T) {
	eachRoute(t, func(t *testing.T, f *fixture, _ *testdb.Proxy) {
		f.MustExec("CREATE TABLE locked AS SELECT 'free' AS v")
		f.text(t.Context(), "TABLE locked")
		migration := f.outside().MustBegin()
		migration.MustExec("LOCK locked")
		f.request(func(ctx context.Context) {
			first := func() {
				f.reads(ctx, "bob", nameOf, 2)()
				assert.NoError(t, migration.Rollback())
			}
			f.inLine(ctx, first, f.reads(ctx, "free", "SELECT v FROM locked"))
		})
	})
}

func TestPromise20ReadsThatTravelTogetherKeepTheirTenants(t *testing.T) {
	const folded = "SELECT shown() || $1::text"
	eachRoute(t, func(t *testing.T, f *fixture, proxy *testdb.Proxy) {
		f.MustExec(`CREATE FUNCTION mark() RETURNS text IMMUTABLE LANGUAGE sql AS $$ SELECT coalesce(current_setting('app.mark', true), '') $$;
			CREATE FUNCTION shown() RETURNS text STABLE LANGUAGE plpgsql AS $$ BEGIN RETURN (SELECT mark() FROM users LIMIT 1); END $$`)
		for _, query := range []string{showMark + " || $1::text", folded} {
			var trips int
			for range 2 {
				f.request(func(ctx context.Context) {
					var fns []func()
					for i, tenant := range []string{"a", "b", "", "a", "a", "", "b"} {
						if tenant == "" {
							fns = append(fns, f.reads(ctx, fmt.Sprint(i), query, fmt.Sprint(i)))
						} else {
							fns = append(fns, f.reads(with(ctx, "app.mark", tenant), fmt.Sprint(tenant, i), query, fmt.Sprint(i)))
						}
					}
					trips = proxy.Trips(func() { f.inLine(ctx, fns...) })
				})
			}
			require.Equal(t, 2, trips, query)
		}
		f.request(func(ctx context.Context) {
			refused := with(ctx, "app.mark", "b", "work_mem", "plenty")
			f.inLine(ctx, f.reads(with(ctx, "app.mark", "a"), "a1", folded, "1"), f.fails(refused, "22023", showMark+" || $1::text", "2"),
				f.reads(with(ctx, "app.mark", "b"), "b3", folded, "3"), f.reads(ctx, "4", folded, "4"))
		})
	})
}

func TestPromise20ReadsWithOneSetupKeyTravelTogether(t *testing.T) {
	const query = showMark + " || (6 / $1::int)"
	eachRoute(t, func(t *testing.T, f *fixture, proxy *testdb.Proxy) {
		f.text(t.Context(), query, 1)
		trips := func(n int) (trips int) {
			f.request(func(ctx context.Context) {
				a, b := as(ctx, "a"), as(ctx, "b")
				fns := []func(){f.reads(a, "a6", query, 1), f.reads(b, "b6", query, 1), f.fails(a, "22012", query, 0)}
				for i := range n {
					fns = append(fns, f.reads(a, "a0", query, 7+i), f.reads(b, "b0", query, 7+i))
				}
				trips = proxy.Trips(func() { f.inLine(a, append(fns, f.reads(ctx, "6", query, 1))...) })
			})
			return trips
		}
		trips(1)
		require.LessOrEqual(t, trips(8), trips(1))
	}, withMarkSetUp())
}

func TestPromise03AReadThatFailsCostsTheOthersNothing(t *testing.T) {
	eachRoute(t, func(t *testing.T, f *fixture, proxy *testdb.Proxy) {
		f.text(t.Context(), divide, 1)
		f.request(func(ctx context.Context) {
			require.Equal(t, 2, proxy.Trips(func() {
				f.inLine(ctx, f.fails(ctx, "22012", divide, 0), f.reads(ctx, "6", divide, 1), f.fails(lease.Uncached(ctx), "22012", divide, 0),
					f.reads(ctx, "3", divide, 2), f.fails(lease.Uncached(ctx), "22012", divide, 0))
			}))
		})
		f.request(func(ctx context.Context) {
			panics := func() { assert.PanicsWithValue(t, "boom", func() { f.text(lease.Uncached(ctx), divide, explosive{}) }) }
			f.inLine(ctx, f.reads(ctx, "6", divide, 1), f.fails(ctx, "42601", "SELECT name FROM users WHERE"), panics,
				f.fails(ctx, "42P01", "SELECT 1 FROM absent"), f.fails(ctx, "", divide, make(chan int)), f.reads(ctx, "2", divide, 3))
			require.Equal(t, 1, f.Totals(ctx).Checkouts)
		})
	})
}

func TestPromise03OnlyReadsTravelAndEqualOnesOnce(t *testing.T) {
	eachRoute(t, func(t *testing.T, f *fixture, proxy *testdb.Proxy) {
		const insert, random = addUser + " RETURNING name", "SELECT random()::text"
		f.text(t.Context(), insert, "di")
		f.text(t.Context(), random)
		f.request(func(ctx context.Context) {
			require.Equal(t, 4, proxy.Trips(func() {
				f.inLine(ctx, f.reads(ctx, "ann", nameOf, 1), f.reads(ctx, "ed", insert, "ed"), f.reads(ctx, "bob", nameOf, 2),
					f.reads(ctx, "fay", insert, "fay"), f.reads(ctx, "cy", nameOf, 3))
			}))
		})
		f.request(func(ctx context.Context) {
			ann, bob := f.reads(ctx, "ann", nameOf, 1), f.reads(ctx, "bob", nameOf, 2)
			require.Equal(t, 2, proxy.Trips(func() { f.inLine(ctx, ann, bob, ann, bob, bob, ann) }))
			require.Equal(t, 3, f.Totals(ctx).Statements)
			var distinct sync.Map
			draw := func() { distinct.Store(f.text(ctx, random), true) }
			f.inLine(ctx, draw, draw, draw)
			draws := 0
			for range distinct.Range {
				draws++
			}
			require.Equal(t, 3, draws)
		})
		f.tx(t.Context(), func(ctx context.Context) {
			f.text(ctx, nameOf, 1)
			require.Equal(t, 3, proxy.Trips(func() { f.inLine(ctx, f.reads(ctx, "ann", nameOf, 1), f.reads(ctx, "bob", nameOf, 2)) }))
		})
	})
}

func TestPromise03EqualReadsAreSentOnceAfterTheFirstGivesUp(t *testing.T) {
	eachRoute(t, func(t *testing.T, f *fixture, proxy *testdb.Proxy) {
		const query = "SELECT name FROM users WHERE name = $1 OR id = 2 ORDER BY id LIMIT 1"
		f.text(t.Context(), query, "")
		_, hog := f.acquire("hog")
		f.request(func(ctx context.Context) {
			impatient, cancel := context.WithCancel(ctx)
			var first, others sync.WaitGroup
			testdb.Queue(t, &first, func() { assert.Error(t, f.GetContext(impatient, new(string), query, "asked")) })
			for range 8 {
				testdb.Queue(t, &others, f.reads(ctx, "bob", query, "asked"))
			}
			cancel()
			first.Wait()
			f.awaitWaiting(1)
			hog.Release()
			others.Wait()
		})
		require.Equal(t, 1, strings.Count(proxy.Sent(), "asked"))
	})
}

func TestPromise03ReadsBehindAPoolerShareNoTransactionID(t *testing.T) {
	eachRoute(t, func(t *testing.T, f *fixture, _ *testdb.Proxy) {
		const query = "SELECT pg_current_xact_id()::text"
		f.text(t.Context(), query)
		f.request(func(ctx context.Context) {
			var a, b string
			ctx = lease.Uncached(ctx)
			f.inLine(ctx, func() { a = f.text(ctx, query) }, func() { b = f.text(ctx, query) })
			require.NotEqual(t, a, b)
		})
	})
}

// panicsAt is a pgx tracer that panics at the "start" or the "end" of a query whose context says so.
type panicsAt struct{}

func (panicsAt) TraceQueryStart(ctx context.Context, _ *pgx.Conn, _ pgx.TraceQueryStartData) context.Context {
	if ctx.Value(panicsAt{}) == "start" {
		panic("boom")
	}
	return ctx
}

func (panicsAt) TraceQueryEnd(ctx context.Context, _ *pgx.Conn, _ pgx.TraceQueryEndData) {
	if ctx.Value(panicsAt{}) == "end" {
		panic("boom")
	}
}

func TestPromise03ATracersPanicCostsTheOthersNothing(t *testing.T) {
	t.Parallel()
	p, err := postgres.Open(t.Context(), pool.Config{URL: open(t, testdb.Postgres, pool.Config{}).url},
		postgres.Configure(func(config *pgxpool.Config) { config.ConnConfig.Tracer = panicsAt{} }))
	require.NoError(t, err)
	f := &fixture{DB: lease.New(p), Backend: testdb.Postgres, t: t}
	defer f.Close()
	f.run(func(ctx context.Context) {
		f.exec(ctx, f.setState())
		for _, when := range []string{"start", "end"} {
			panics := func() { assert.Panics(t, func() { f.text(context.WithValue(ctx, panicsAt{}, when), nameOf, 1) }) }
			f.inLine(ctx, panics, f.reads(ctx, "bob", nameOf, 2), panics, f.reads(ctx, "1234", f.getState()), panics)
		}
	})
}

func TestPromise11AReadIsCachedAsOfWhenItWasSent(t *testing.T) {
	t.Parallel()
	type firstKey struct{}
	var other *fixture
	// This runs after both reads have been answered, and before the second has its turn.
	write := lease.WithObserver(func(ctx context.Context, e lease.Event) {
		if e.Kind == lease.EventStatement && ctx.Value(firstKey{}) != nil {
			other.exec(context.Background(), "SELECT pg_sleep(0.05)")
			other.exec(context.Background(), rename, "bea", 2)
		}
	})
	f := open(t, testdb.Postgres, pool.Config{Size: 2}, write)
	other = f
	f.request(func(ctx context.Context) {
		f.exec(ctx, f.setState()) // so that no read moves
		f.inLine(ctx, f.reads(context.WithValue(ctx, firstKey{}, true), "ann", nameOf, 1), f.reads(ctx, "bob", nameOf, 2))
		require.Equal(t, "bea", f.text(ctx, nameOf, 2))
	})
}

func TestPromise03AReadThatIsGivenUpStops(t *testing.T) {
	const blocked, wide = "SELECT v FROM locked", "SELECT generate_series(1, 1200), repeat(v, 250) FROM locked"
	eachRoute(t, func(t *testing.T, f *fixture, _ *testdb.Proxy) {
		f.MustExec("CREATE TABLE locked AS SELECT 'free' AS v")
		f.text(t.Context(), blocked)
		require.NoError(t, f.query(t.Context(), wide).Close())
		f.text(t.Context(), sleep, 0)
		outside := f.outside()
		givesUp := func(ctx context.Context, done chan struct{}) func() {
			return func() {
				assert.ErrorIs(t, f.GetContext(lease.Uncached(ctx), new(string), sleep, 600), context.Canceled)
				close(done)
			}
		}
		f.subtest("while it runs", func(t *testing.T, ctx context.Context) {
			impatient, cancel := context.WithCancel(ctx)
			var stopper sync.WaitGroup
			stopper.Go(func() {
				testdb.Until(t, "it runs", func() bool { return f.runs(outside.DB, sleep) == 1 })
				cancel()
			})
			large := func() {
				rows := f.query(ctx, f.series(3000, 1000))
				assert.Equal(t, 3000, drain(t, rows, 0))
				assert.NoError(t, rows.Err())
			}
			f.inLine(ctx, f.reads(ctx, "ann", nameOf, 1), givesUp(impatient, make(chan struct{})), large, f.reads(ctx, "bob", nameOf, 2))
			stopper.Wait()
			require.Equal(t, 1, f.Totals(ctx).Checkouts)
		})
		f.subtest("while it is behind rows that are open", func(t *testing.T, ctx context.Context) {
			f.text(ctx, sleep, 0)
			impatient, cancel := context.WithCancel(ctx)
			var rows *sql.Rows
			var stopper sync.WaitGroup
			migration := outside.MustBegin()
			migration.MustExec("LOCK locked")
			returned := make(chan struct{})
			stopper.Go(func() {
				testdb.Until(t, "the first waits", func() bool { return f.runs(outside.DB, wide) == 1 })
				cancel()
				<-returned
				assert.NoError(t, migration.Rollback())
			})
			f.inLine(ctx, func() { rows = f.query(ctx, wide) }, givesUp(impatient, returned))
			stopper.Wait()
			testdb.Until(t, "it has stopped", func() bool { return f.Holders()[0].Pinned == "" })
			require.Equal(t, 1200, drain(t, rows, 0))
		})
		f.subtest("and rows before it can close while it runs", func(t *testing.T, ctx context.Context) {
			f.text(ctx, sleep, 0)
			impatient, cancel := context.WithCancel(ctx)
			f.inLine(ctx, func() {
				rows := f.query(ctx, f.series(1200, 1000))
				assert.True(t, rows.Next())
				assert.NoError(t, rows.Close())
				cancel()
			}, givesUp(impatient, make(chan struct{})))
		})
		f.subtest("while it is behind another", func(t *testing.T, ctx context.Context) {
			f.text(ctx, sleep, 0) // one that had to be stopped last time would not be sent along
			migration := outside.MustBegin()
			migration.MustExec("LOCK locked")
			impatient, cancel := context.WithCancel(ctx)
			returned := make(chan struct{})
			var stopper sync.WaitGroup
			stopper.Go(func() {
				testdb.Until(t, "the first waits", func() bool { return f.runs(outside.DB, blocked) == 1 })
				cancel()
				<-returned
				assert.NoError(t, migration.Rollback())
			})
			f.inLine(ctx, f.reads(ctx, "free", blocked), givesUp(impatient, returned))
			stopper.Wait()
			testdb.Until(t, "it has stopped, with no further call", func() bool { return f.Holders()[0].Pinned == "" })
			require.Zero(t, f.runs(outside.DB, sleep))
			require.Equal(t, "cy", f.text(ctx, nameOf, 3))
			require.Equal(t, 1, f.Totals(ctx).Checkouts)
		})
	})
}

// No test can time a stray request to cancel, so a function stands in for it. It raises that error until the last read has had its turn.
func TestPromise03AReadThatACancelHasHitIsSentAgain(t *testing.T) {
	t.Parallel()
	const series = "SELECT hit(i, $1), repeat('x', 1000) FROM generate_series(1, 3000) i"
	type lastKey struct{}
	f := open(t, testdb.Postgres, pool.Config{Size: 1}, lease.WithObserver(func(ctx context.Context, e lease.Event) {
		if disarm, ok := ctx.Value(lastKey{}).(func()); ok && e.Kind == lease.EventStatement {
			disarm()
		}
	}))
	f.MustExec(`CREATE TABLE armed (); CREATE FUNCTION hit(i int, at int) RETURNS int STABLE LANGUAGE plpgsql AS $$ BEGIN
		IF i = at AND EXISTS (TABLE armed) THEN RAISE query_canceled; END IF; RETURN i; END $$`)
	require.NoError(t, f.Select(new([]struct{ Hit, Repeat string }), series, 0))
	outside := f.outside()
	try := func(row int) (failure error) {
		f.text(t.Context(), sleep, 0)
		outside.MustExec("INSERT INTO armed DEFAULT VALUES")
		f.request(func(ctx context.Context) {
			impatient, cancel := context.WithCancel(ctx)
			var stopper sync.WaitGroup
			stopper.Go(func() {
				testdb.Until(t, "the first runs", func() bool { return f.runs(outside.DB, sleep) == 1 })
				cancel()
			})
			first := func() { assert.ErrorIs(t, f.GetContext(impatient, new(string), sleep, 600), context.Canceled) }
			hit := func() {
				rows, err := f.QueryContext(ctx, series, row)
				if err != nil {
					failure = err
					return
				}
				n := drain(t, rows, 0)
				failure = rows.Err()
				assert.True(t, n == 3000 || failure != nil, n)
			}
			last := context.WithValue(ctx, lastKey{}, func() { outside.MustExec("DELETE FROM armed") })
			f.inLine(ctx, first, hit, f.reads(last, "bob", nameOf, 2))
			stopper.Wait()
			require.Equal(t, 4, f.Totals(ctx).Statements)
		})
		return failure
	}
	// The stand-in works only if all three travel in one group, which they do not while the pool is checking what it knows of the schema.
	for _, row := range []int{1, 20, 2900} {
		err := try(row)
		for again := 0; err != nil && again < 3; again++ {
			err = try(row)
		}
		require.NoError(t, err, row)
	}
}

func TestPromise19AGroupSurvivesAnotherProcesssMigration(t *testing.T) {
	const all = "SELECT * FROM users WHERE id = $1"
	eachRoute(t, func(t *testing.T, f *fixture, _ *testdb.Proxy) {
		columns := func(ctx context.Context, id, want int) func() {
			return func() {
				values, err := f.QueryRowxContext(ctx, all, id).SliceScan()
				assert.NoError(t, err)
				assert.Len(t, values, want)
			}
		}
		columns(t.Context(), 1, 2)()
		f.outside().MustExec("ALTER TABLE users ADD age int")
		f.request(func(ctx context.Context) { f.inLine(ctx, columns(ctx, 1, 3), columns(ctx, 2, 3), columns(ctx, 3, 3)) })
	})
}

func TestPromise03AnUnreadResultDoesNotBlockItsGroup(t *testing.T) {
	const huge = "SELECT generate_series(1, 200000) AS i, repeat('x', 1000) AS pad"
	f := open(t, testdb.Postgres, pool.Config{Size: 2})
	f.request(func(ctx context.Context) {
		_, hog := f.acquire("hog") // so that no read moves before it has been sent
		var rows *sql.Rows
		var before, after runtime.MemStats
		runtime.GC()
		runtime.ReadMemStats(&before)
		first := func() {
			rows = f.query(ctx, huge)
			hog.Release()
		}
		long := strings.Repeat("y", 4<<20)
		f.inLine(ctx, first, f.reads(ctx, "bob", nameOf, 2), f.reads(ctx, fmt.Sprint(len(long)), "SELECT length($1::text)::text", long))
		runtime.GC()
		runtime.ReadMemStats(&after)
		require.Less(t, int64(after.HeapAlloc)-int64(before.HeapAlloc), int64(64<<20))
		require.Equal(t, 200_000, drain(t, rows, 0))
		require.NoError(t, rows.Err())
		require.Equal(t, "cy", f.text(ctx, nameOf, 3))
	})
}

func TestPromise03TenThousandGoroutinesOnAPoolOfOne(t *testing.T) {
	testdb.Each(t, func(t *testing.T, b testdb.Backend) {
		f := open(t, b, pool.Config{Size: 1})
		f.request(func(ctx context.Context) {
			var group sync.WaitGroup
			for i := range 10_000 {
				group.Go(f.reads(ctx, fmt.Sprint(i+1), "SELECT id + CAST($1 AS int) FROM users WHERE id = 1", i))
			}
			group.Wait()
		})
	})
}

func TestPromise21ConcurrentReadsTravelTogetherToAReplica(t *testing.T) {
	t.Parallel()
	primary := testdb.Own(t)
	proxy := testdb.Through(t, testdb.StandbyOf(t, primary).URL())
	f := open(t, testdb.Postgres, pool.Config{URL: primary.URL(), Replicas: []string{proxy.URL}, Size: 1})
	testdb.Until(t, "a replica answers", func() bool { return f.onReplica(func(ctx context.Context) { f.text(ctx, nameOf, 1) }) == 1 })
	defer f.hog()()
	for _, mode := range []func(context.Context) context.Context{lease.Replica, lease.Parallel} {
		require.Equal(t, 4, f.onReplica(func(ctx context.Context) {
			ctx = mode(ctx)
			require.Equal(t, 2, proxy.Trips(func() {
				f.inLine(ctx, f.reads(ctx, "ann", nameOf, 1), f.reads(ctx, "bob", nameOf, 2), f.reads(ctx, "cy", nameOf, 3))
			}))
		}))
	}
}
