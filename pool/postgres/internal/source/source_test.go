package source

import (
	"context"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/stretchr/testify/require"

	"github.com/dblease/dblease/internal/testdb"
)

// open returns a source of one slot, which keeps its connection for the given time.
func open(t *testing.T, keepFor time.Duration, configure func(*pgxpool.Config)) *Source {
	config, err := pgxpool.ParseConfig(testdb.With(testdb.ServerURL(t), "pool_max_conns=1"))
	require.NoError(t, err)
	configure(config)
	s, err := New(t.Context(), config)
	require.NoError(t, err)
	s.keepFor = keepFor
	t.Cleanup(func() { s.Close(time.Minute) })
	return s
}

func asUsual(*pgxpool.Config) {}

// use holds the slot while fn runs, and returns the ID of its server process.
func use(t *testing.T, s *Source, fn func()) uint32 {
	conn := s.Kept(0)
	if conn == nil {
		var err error
		conn, err = s.Take(t.Context(), 0, time.Minute)
		require.NoError(t, err)
	}
	defer s.Put(0, conn)
	fn()
	return conn.Conn().PgConn().PID()
}

func nothing() {}

func TestABusySlotPassesPgxpoolOnce(t *testing.T) {
	s := open(t, time.Hour, asUsual)
	require.Equal(t, use(t, s, nothing), use(t, s, nothing))
	require.EqualValues(t, 1, s.pgx.Stat().AcquireCount())
}

func TestAnIdleSlotGivesItsConnectionBack(t *testing.T) {
	s := open(t, 20*time.Millisecond, asUsual)
	use(t, s, nothing)
	testdb.Until(t, "pgxpool has it", func() bool { return s.pgx.Stat().IdleConns() == 1 })
}

func TestABusySlotStillEndsAConnectionsLifetime(t *testing.T) {
	s := open(t, 5*time.Millisecond, func(c *pgxpool.Config) { c.MaxConnLifetime = 50 * time.Millisecond })
	first := use(t, s, nothing)
	testdb.Until(t, "it has another", func() bool { return use(t, s, nothing) != first })
}

func TestHooksSeeEveryCheckout(t *testing.T) {
	for _, configure := range []func(*pgxpool.Config){
		func(c *pgxpool.Config) { c.AfterRelease = func(*pgx.Conn) bool { return true } },
		func(c *pgxpool.Config) {
			c.PrepareConn = func(context.Context, *pgx.Conn) (bool, error) { return true, nil }
		},
	} {
		s := open(t, time.Hour, configure)
		use(t, s, nothing)
		use(t, s, nothing)
		require.EqualValues(t, 2, s.pgx.Stat().AcquireCount())
	}
}

func TestOthersGetAConnectionWhetherItWasKeptOrHeld(t *testing.T) {
	kept, held := open(t, time.Hour, asUsual), open(t, time.Hour, asUsual)
	use(t, kept, nothing)
	require.EqualValues(t, 1, kept.Share().Stat().IdleConns())
	use(t, held, func() { held.Share() })
	theirs, err := held.pgx.Acquire(t.Context())
	require.NoError(t, err)
	defer theirs.Release()
	_, err = held.Take(t.Context(), 0, time.Millisecond)
	require.Equal(t, ErrTaken, err)
}

func TestRenewReplacesAConnectionWhetherItWasKeptOrHeld(t *testing.T) {
	s := open(t, time.Hour, asUsual)
	first := use(t, s, nothing)
	s.Renew()
	second := use(t, s, s.Renew)
	require.NotEqual(t, first, second)
	require.NotEqual(t, second, use(t, s, nothing))
}
