package bench

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"go.uber.org/goleak"

	"github.com/dblease/dblease"
	"github.com/dblease/dblease/internal/testdb"
	"github.com/dblease/dblease/lease"
	"github.com/dblease/dblease/pool"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

func quick(url string, w Workload) Config {
	return Config{Pool: pool.Config{URL: url}, Workload: w, Sizes: []int{2}, Clients: 4, Rounds: 1, Duration: time.Second}
}

func open(t *testing.T, url string) *lease.DB {
	db, err := dblease.Open(t.Context(), pool.Config{URL: url})
	require.NoError(t, err)
	t.Cleanup(func() { require.NoError(t, db.Close()) })
	return db
}

func tables(t *testing.T, b testdb.Backend, url string) (names []string) {
	require.NoError(t, open(t, url).Select(&names, b.Pick("SELECT name FROM sqlite_schema",
		"SELECT tablename FROM pg_tables WHERE schemaname = 'public'")))
	return names
}

func TestSizesAreInterleavedOnFreshPoolsAndLeaveNothing(t *testing.T) {
	testdb.Each(t, func(t *testing.T, b testdb.Backend) {
		cfg := quick(b.URL(t), BuiltIn(0.2, time.Millisecond))
		var opened []int
		var jobs atomic.Int32
		cfg.Sizes, cfg.Rounds, cfg.Workers = []int{3, 1, 3}, 2, 1
		cfg.Open = func(ctx context.Context, cfg pool.Config) (*lease.DB, error) {
			opened = append(opened, cfg.Size)
			return dblease.Open(ctx, cfg)
		}
		cfg.Job = func(ctx context.Context, db *lease.DB) error { jobs.Add(1); return db.PingContext(ctx) }
		report, err := Sweep(t.Context(), cfg)
		require.NoError(t, err)
		require.Equal(t, []int{1, 3, 3, 1}, opened[1:])
		require.Len(t, report.Results, 2)
		for _, r := range report.Results {
			require.NoError(t, r.Err)
			require.True(t, r.RPS > 0 && r.P50 >= 1 && r.P95 >= r.P50 && r.P99 >= r.P95, "%+v", r)
			require.True(t, r.Wait > 0 && r.Utilisation > 0 && r.Idle > 0 && r.CacheHitRate > 0, "%+v", r)
		}
		require.Positive(t, jobs.Load())
		require.Empty(t, tables(t, b, cfg.Pool.URL))
	})
}

func TestAnInterruptedSweepReportsWhatItHas(t *testing.T) {
	testdb.Each(t, func(t *testing.T, b testdb.Backend) {
		ctx, cancel := context.WithCancel(t.Context())
		cfg := quick(b.URL(t), BuiltIn(0.5, 0))
		cfg.Sizes, cfg.Duration = []int{1, 2, 3}, 50*time.Millisecond
		cfg.Open = func(ctx context.Context, cfg pool.Config) (*lease.DB, error) {
			if cfg.Size == 2 {
				cancel()
			}
			return dblease.Open(ctx, cfg)
		}
		report, err := Sweep(ctx, cfg)
		require.ErrorIs(t, err, context.Canceled)
		require.True(t, report.Interrupted)
		require.Len(t, report.Results, 1)
		require.Empty(t, tables(t, b, cfg.Pool.URL))
	})
}

func TestHandlerReplaysBodiesAndTellsFailuresApart(t *testing.T) {
	t.Parallel()
	var calls atomic.Int32
	var seen sync.Map
	build := func(db *lease.DB) http.Handler {
		return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			body, _ := io.ReadAll(r.Body)
			seen.Store(r.Method+string(body), true)
			if err := db.PingContext(r.Context()); err != nil {
				lease.ServeError(w, err)
				return
			}
			pause(r.Context(), 5*time.Millisecond)
			if calls.Add(1)%3 == 0 {
				panic("broken")
			}
		})
	}
	cfg := quick(":memory:", Handler(build, httptest.NewRequest("GET", "/", nil), httptest.NewRequest("POST", "/", strings.NewReader(" x"))))
	cfg.Sizes, cfg.Clients, cfg.Pool.Timeout = []int{1}, 8, 20*time.Millisecond
	report, err := Sweep(t.Context(), cfg)
	require.NoError(t, err)
	require.Positive(t, report.Results[0].Timeouts)
	require.Positive(t, report.Results[0].Errors)
	require.Zero(t, report.Recommended)
	for key := range seen.Range {
		require.Contains(t, []string{"GET", "POST x"}, key)
	}
}

func TestAnOpenLoopCountsFromTheIntendedStart(t *testing.T) {
	t.Parallel()
	// One client that takes 10 ms falls ever further behind 1,000 a second, though no request takes long by itself.
	cfg := quick(":memory:", Func(func(ctx context.Context, _ *lease.DB) error { pause(ctx, 10*time.Millisecond); return nil }))
	cfg.Rate, cfg.Clients = 1000, 1
	report, err := Sweep(t.Context(), cfg)
	require.NoError(t, err)
	require.Greater(t, report.Results[0].P50, 200.0)
	require.Contains(t, fmt.Sprint(report.Notes), "No size kept up")
}

func TestAWorkloadThatFailsAtOnceIsAnError(t *testing.T) {
	broken := errors.New("broken")
	_, err := Sweep(t.Context(), quick(":memory:", Func(func(context.Context, *lease.DB) error { return broken })))
	require.ErrorIs(t, err, broken)
}

func TestAScriptWritesOnlyIfAllowed(t *testing.T) {
	testdb.Each(t, func(t *testing.T, b testdb.Backend) {
		url := b.URL(t)
		db := open(t, url)
		db.MustExec("CREATE TABLE t (n INT); INSERT INTO t VALUES (0)")
		n := func() (n int) { require.NoError(t, db.Get(&n, "SELECT n FROM t")); return n }
		for _, script := range []string{
			"SELECT 1; update t SET n = 1", "WITH d AS (SELECT 1) DELETE FROM t RETURNING n", "DROP TABLE t",
			b.Pick("PRAGMA query_only = 0", "SELECT set_config('default_transaction_read_only', 'off', false)"),
			b.Pick("PRAGMA journal_mode = delete", "RESET ALL"),
		} {
			_, err := Sweep(t.Context(), quick(url, Script(script, false, 0)))
			require.ErrorIs(t, err, ErrScriptWrites, script)
		}
		if b == testdb.Postgres {
			db.MustExec("CREATE FUNCTION bump() RETURNS int LANGUAGE sql AS 'UPDATE t SET n = 1 RETURNING n'")
			for _, url := range []string{url, testdb.With(url, "pgbouncer=true")} {
				_, err := Sweep(t.Context(), quick(url, Script("SELECT bump()", false, 0)))
				require.ErrorContains(t, err, "read-only")
			}
			db.MustExec("CREATE FUNCTION wipe() RETURNS void LANGUAGE sql AS 'RESET ALL'; SELECT lo_create(7)")
			for _, script := range []string{"SELECT wipe(); COMMIT; SELECT bump()", "SELECT lo_unlink(7)"} {
				_, _ = Sweep(t.Context(), quick(url, Script(script, false, 0))) // what matters is that nothing changes
			}
			require.NoError(t, db.Get(new(int), "SELECT 1 FROM pg_largeobject_metadata"))
		}
		report, err := Sweep(t.Context(), quick(url, Script("SELECT n, 'DELETE;' FROM t; SELECT n, 'DELETE;' FROM t; BEGIN; SELECT 1; END -- drop", false, 0)))
		require.NoError(t, err)
		require.Equal(t, b == testdb.SQLite, report.Results[0].CacheHitRate > 0)
		require.Zero(t, n())
		_, err = Sweep(t.Context(), quick(url, Script("BEGIN; UPDATE t SET n = n + 1; COMMIT", true, 0)))
		require.NoError(t, err)
		require.Positive(t, n())
	})
}

func TestSizesAboveTheServersLimitAreLeftOut(t *testing.T) {
	t.Parallel()
	cfg := quick(testdb.Postgres.URL(t), BuiltIn(0, 0))
	cfg.Sizes, cfg.Processes, cfg.Duration = []int{2, 1000}, 600, 50*time.Millisecond
	report, err := Sweep(t.Context(), cfg)
	require.NoError(t, err)
	require.Len(t, report.Results, 1)
	require.Regexp(t, `\[1000\] were left out.*make 1200, but max_connections allows`, fmt.Sprint(report.Notes))
}

func TestAdvice(t *testing.T) {
	curve := func(change func([]Result)) []Result {
		results := []Result{{Size: 1, RPS: 50, P99: 30}, {Size: 2, RPS: 96, P99: 20}, {Size: 4, RPS: 100, P99: 10}, {Size: 8, RPS: 99, P99: 10}}
		change(results)
		return results
	}
	for _, c := range []struct {
		change func([]Result)
		p99    time.Duration
		want   int
		notes  string
	}{
		{func([]Result) {}, 0, 2, `^\[\]$`},
		{func(r []Result) { r[1].RPS = 94 }, 0, 4, `^\[\]$`},
		{func(r []Result) { r[1].Timeouts = 1 }, 0, 4, `^\[\]$`},
		{func([]Result) {}, 15 * time.Millisecond, 4, `^\[\]$`},
		{func([]Result) {}, time.Millisecond, 0, `^\[\]$`},
		{func(r []Result) { r[3].RPS = 200 }, 0, 8, "had not flattened"},
		{func(r []Result) { r[1].RPS, r[1].Spread = 93, 0.09 }, 0, 4, "Noise hides"},
		{func(r []Result) { r[2].Spread = 0.3 }, 0, 2, "Noise hides"},
		{func(r []Result) { r[2].RPS, r[2].Spread = 400, 0.9 }, 0, 4, `^\[\]$`},
		{func(r []Result) { r[3].WriteWait = 0.8 }, 0, 2, "write lock is the limit"},
		{func(r []Result) { r[3].WriteWait, r[3].RPS, r[0].Busy = 0.8, 200, 3 }, 0, 8, `larger sizes. 3 statements ended in Busy, since[^.]*. Keep transactions short.\]$`},
		{func(r []Result) { r[0].Busy = 3 }, 0, 2, "write lock is the limit"},
		{func(r []Result) { r[1].Idle, r[1].Hold = 0.9, 5 }, 0, 2, "ReclaimIdle"},
		{func(r []Result) { r[1].Hold = 200 }, 0, 2, "take 200 ms.*at least 12s"},
	} {
		report := &Report{Results: curve(c.change)}
		(&sweep{Config: Config{Clients: 64, P99: c.p99, Duration: time.Second, Rounds: 3}}).advise(report)
		require.Equal(t, c.want, report.Recommended, report.Reason)
		require.Regexp(t, c.notes, fmt.Sprint(report.Notes))
	}
}

func TestAdviceForARateAndForSeveralProcesses(t *testing.T) {
	advise := func(s sweep, results ...Result) *Report {
		s.Duration, s.Rounds, s.Clients = 4500*time.Millisecond, 3, 64
		report := &Report{Results: results}
		s.advise(report)
		return report
	}
	full, roomy := Result{Size: 2, RPS: 96, Utilisation: 1, Idle: 0.9}, Result{Size: 4, RPS: 98, Utilisation: 0.5}
	require.Equal(t, 4, advise(sweep{Config: Config{Rate: 98}}, full, roomy).Recommended)
	require.Equal(t, 2, advise(sweep{Config: Config{Rate: 98}, inEffect: pool.Config{ReclaimIdle: time.Millisecond}}, full, roomy).Recommended)
	require.Zero(t, advise(sweep{Config: Config{Rate: 103}}, full, roomy).Recommended)

	report := advise(sweep{Config: Config{Processes: 20}, limit: 97}, Result{Size: 2, RPS: 50}, Result{Size: 4, RPS: 100}, Result{Size: 8, RPS: 200})
	require.Equal(t, 4, report.Recommended)
	require.Contains(t, fmt.Sprint(report.Notes), "Keep the size to 4 or less")
}

// BenchmarkTheory checks the tool against Little's law: a full pool serves its size divided by the time that a request
// holds a connection. The handler times that for itself.
func BenchmarkTheory(b *testing.B) {
	for _, size := range []int{1, 4, 16} {
		b.Run(fmt.Sprint("size=", size), func(b *testing.B) {
			for b.Loop() {
				var held, requests atomic.Int64
				report, err := Sweep(b.Context(), Config{
					Pool: pool.Config{URL: ":memory:"}, Sizes: []int{size}, Duration: 3 * time.Second,
					Workload: Func(func(ctx context.Context, db *lease.DB) error {
						err := db.PingContext(ctx)
						start := time.Now()
						pause(ctx, 5*time.Millisecond)
						held.Add(int64(time.Since(start)))
						requests.Add(1)
						return err
					}),
				})
				require.NoError(b, err)
				theory := float64(size) / time.Duration(held.Load()/requests.Load()).Seconds()
				b.ReportMetric(report.Results[0].RPS/theory, "measured/theory")
				require.InEpsilon(b, theory, report.Results[0].RPS, 0.15)
			}
		})
	}
}
