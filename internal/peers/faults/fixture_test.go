package faults

import (
	"cmp"
	"context"
	"errors"
	"os"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/stretchr/testify/require"
	"go.uber.org/goleak"

	"github.com/dblease/dblease"
	dberrors "github.com/dblease/dblease/errors"
	"github.com/dblease/dblease/internal/testdb"
	"github.com/dblease/dblease/lease"
	"github.com/dblease/dblease/pool"
	"github.com/dblease/dblease/pool/postgres"
)

func TestMain(m *testing.M) {
	if role := os.Getenv(roleVariable); role != "" {
		beChild(role)
		return
	}
	goleak.VerifyTestMain(m)
}

// soak returns the first value, or the second in a long run.
func soak[T any](short, long T) T {
	if testdb.Soaking() {
		return long
	}
	return short
}

const (
	entries = "CREATE TABLE IF NOT EXISTS entries (n BIGINT)" // no key, so that a doubled write shows
	enter   = "INSERT INTO entries VALUES ($1)"
)

// fixture is a DB that has the table entries. At the end of the test, every connection must be back.
type fixture struct {
	*lease.DB
	t   *testing.T
	url string
	log *testdb.Log
}

func open(t *testing.T, cfg pool.Config, opts ...lease.Option) *fixture {
	t.Helper()
	return adopt(t, cfg, opts, dblease.Open)
}

func openConfigured(t *testing.T, cfg pool.Config, configure func(*pgxpool.Config)) *fixture {
	t.Helper()
	return adopt(t, cfg, nil, func(ctx context.Context, cfg pool.Config, opts ...lease.Option) (*lease.DB, error) {
		p, err := postgres.Open(ctx, cfg, postgres.Configure(configure))
		if err != nil {
			return nil, err
		}
		return lease.New(p, opts...), nil
	})
}

func adopt(t *testing.T, cfg pool.Config, opts []lease.Option,
	open func(context.Context, pool.Config, ...lease.Option) (*lease.DB, error),
) *fixture {
	t.Helper()
	cfg.Timeout, cfg.BusyTimeout = cmp.Or(cfg.Timeout, 30*time.Second), cmp.Or(cfg.BusyTimeout, time.Minute)
	f := &fixture{t: t, url: cfg.URL, log: &testdb.Log{}}
	var err error
	f.DB, err = open(t.Context(), cfg, append(opts, lease.WithLogger(f.log.Logger()))...)
	require.NoError(t, err)
	t.Cleanup(func() {
		testdb.Until(t, "InUse is 0", func() bool { return f.LeaseStats().InUse == 0 })
		require.NoError(t, f.Close())
	})
	f.MustExec(entries)
	return f
}

func (f *fixture) try(ctx context.Context, query string, args ...any) error {
	_, err := f.ExecContext(ctx, query, args...)
	return err
}

func (f *fixture) number(ctx context.Context, query string, args ...any) (n int) {
	f.t.Helper()
	require.NoError(f.t, f.GetContext(ctx, &n, query, args...))
	return n
}

func (f *fixture) stored() (numbers []int64) {
	f.t.Helper()
	require.NoError(f.t, f.Select(&numbers, "SELECT n FROM entries ORDER BY n"))
	return numbers
}

func (f *fixture) run(fn func(ctx context.Context)) {
	_ = f.Run(context.Background(), "test", func(ctx context.Context) error { fn(ctx); return nil })
}

// onEveryConnection runs fn once on each, all held together.
func (f *fixture) onEveryConnection(fn func(ctx context.Context)) {
	for range f.LeaseStats().Size {
		ctx, held, err := f.Acquire(context.Background(), "test")
		require.NoError(f.t, err)
		defer held.Release()
		fn(ctx)
	}
}

// admin is a PostgreSQL connection outside the pool.
type admin struct {
	t    *testing.T
	conn *pgx.Conn
}

func connect(t *testing.T, url string) admin {
	conn, err := pgx.Connect(t.Context(), url)
	require.NoError(t, err)
	t.Cleanup(func() { require.NoError(t, conn.Close(context.Background())) })
	return admin{t, conn}
}

func (a admin) exec(query string) {
	_, err := a.conn.Exec(a.t.Context(), query)
	require.NoError(a.t, err)
}

func (a admin) number(query string) (n int) {
	require.NoError(a.t, a.conn.QueryRow(a.t.Context(), query).Scan(&n))
	return n
}

const others = " FROM pg_stat_activity WHERE datname = current_database() AND pid <> pg_backend_pid() " +
	"AND backend_type = 'client backend'"

// await waits until n of the database's other sessions meet a condition.
func (a admin) await(n int, condition string) {
	testdb.Until(a.t, condition, func() bool { return a.number("SELECT count(*)"+others+" AND "+condition) == n })
}

// killAll ends the database's other sessions, and waits until they are gone.
func (a admin) killAll() { a.exec("SELECT pg_terminate_backend(pid, 60000)" + others) }

// duringCommit calls write, holds its commit up, and calls fault meanwhile.
func (a admin) duringCommit(write func() error, fault func()) error {
	a.exec(`CREATE FUNCTION hold() RETURNS trigger LANGUAGE plpgsql AS
			'BEGIN PERFORM pg_advisory_xact_lock(1); RETURN NULL; END';
		CREATE CONSTRAINT TRIGGER hold AFTER INSERT ON public.entries INITIALLY DEFERRED
			FOR EACH ROW EXECUTE FUNCTION hold();
		SELECT pg_advisory_lock(1)`)
	defer a.exec("DROP FUNCTION hold CASCADE")
	outcome := make(chan error)
	go func() { outcome <- write() }()
	a.await(1, "wait_event = 'advisory'")
	fault()
	a.exec("SELECT pg_advisory_unlock(1)")
	return <-outcome
}

// ledger writes distinct numbers from many goroutines, and remembers what it was told about each.
type ledger struct {
	f       *fixture
	last    atomic.Int64
	acked   atomic.Int64
	stop    atomic.Bool
	writers sync.WaitGroup
	told    sync.Map // number to error
}

func (f *fixture) startLedger() *ledger {
	l := &ledger{f: f}
	for writer := range 8 {
		l.writers.Go(func() {
			for pace := time.Tick(time.Millisecond); !l.stop.Load(); <-pace {
				n := l.last.Add(1)
				write := func(ctx context.Context) error { return f.try(ctx, enter, n) }
				var err error
				if writer%2 == 0 {
					err = write(context.Background())
				} else {
					err = f.InTx(context.Background(), nil, write)
				}
				l.told.Store(n, err)
				if err == nil {
					l.acked.Add(1)
				}
			}
		})
	}
	f.t.Cleanup(l.halt)
	return l
}

func (l *ledger) halt() {
	l.stop.Store(true)
	l.writers.Wait()
}

func (l *ledger) awaitProgress() {
	goal := l.acked.Load() + 100
	testdb.Until(l.f.t, "writes succeed", func() bool { return l.acked.Load() >= goal })
}

// audit checks that each acknowledged number is stored once, and each refused one not at all.
func (l *ledger) audit() {
	l.halt()
	copies := map[int64]int{}
	for _, n := range l.f.stored() {
		copies[n]++
	}
	for n, told := range l.told.Range {
		switch err, _ := told.(error); {
		case err == nil:
			require.Equal(l.f.t, 1, copies[n.(int64)], "acknowledged")
		case errors.Is(err, dberrors.ErrOutcomeUnknown):
			require.LessOrEqual(l.f.t, copies[n.(int64)], 1)
		default:
			require.Zero(l.f.t, copies[n.(int64)], err)
		}
	}
}
