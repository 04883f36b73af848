package faults

import (
	"context"
	"math/rand/v2"
	"os"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/dblease/dblease"
	dberrors "github.com/dblease/dblease/errors"
	"github.com/dblease/dblease/internal/testdb"
	"github.com/dblease/dblease/pool"
)

// requireUnbroken checks that the entries are 1, 2, 3 and so on, and returns how many there are.
func (f *fixture) requireUnbroken() int {
	n := f.number(f.t.Context(), "SELECT count(*) FROM entries")
	require.Equal(f.t, n, f.number(f.t.Context(), "SELECT count(DISTINCT n) FROM entries WHERE n BETWEEN 1 AND $1", n))
	return n
}

func TestSIGKILLDuringWrites(t *testing.T) {
	t.Parallel()
	url, random := testdb.SQLite.URL(t), rand.New(rand.NewPCG(testdb.Seed(t), 2))
	require.NoError(t, open(t, pool.Config{URL: url}).Close())
	for range soak(5, 200) {
		c, length := together(t, 1, "write until killed", url)[0], 10+random.IntN(600)
		testdb.Until(t, "it has written", func() bool { return len(c.out.String()) > length })
		require.NoError(t, c.Process.Kill())
		require.EqualError(t, c.Wait(), "signal: killed")

		f := open(t, pool.Config{URL: url})
		require.Equal(t, 1, f.number(t.Context(), "SELECT min(integrity_check = 'ok') FROM pragma_integrity_check"))
		stored := f.requireUnbroken()
		for _, line := range strings.Fields(c.out.String())[1:] {
			acked, err := strconv.Atoi(line)
			require.NoError(t, err)
			require.LessOrEqual(t, acked, stored)
		}
		require.NoError(t, f.Close())
	}
}

func TestEightProcessesOpenOneNewFile(t *testing.T) {
	t.Parallel()
	for range soak(5, 50) {
		url := testdb.SQLite.URL(t)
		for _, c := range together(t, 8, "open", url) {
			require.NoError(t, c.Wait())
		}
		header, err := os.ReadFile(url[len("sqlite:"):])
		require.NoError(t, err)
		require.EqualValues(t, 2, header[18], "WAL mode")
		require.Equal(t, 8, open(t, pool.Config{URL: url}).requireUnbroken())
	}
}

func TestTwoProcessesLoseNoUpdate(t *testing.T) {
	t.Parallel()
	f := open(t, pool.Config{URL: testdb.SQLite.URL(t)})
	for _, c := range together(t, 2, "count", f.url) {
		require.NoError(t, c.Wait())
	}
	require.Equal(t, 2*8*50, f.requireUnbroken())
}

func TestAnotherProcessHoldsTheWriteLock(t *testing.T) {
	t.Parallel()
	patient := open(t, pool.Config{URL: testdb.SQLite.URL(t), BusyTimeout: 10 * time.Second})
	hasty := open(t, pool.Config{URL: patient.url, BusyTimeout: 100 * time.Millisecond})
	c := together(t, 1, "hold", patient.url)[0]
	testdb.Until(t, "it has the lock", func() bool { return strings.Contains(c.out.String(), "holding") })

	var busy *dberrors.Busy
	require.ErrorAs(t, hasty.try(t.Context(), enter, 1), &busy)
	require.Nil(t, busy.Holder)
	require.GreaterOrEqual(t, busy.Waited, 100*time.Millisecond)
	for _, write := range []func(context.Context) error{
		func(ctx context.Context) error { return patient.try(ctx, enter, 2) },
		func(ctx context.Context) error {
			return patient.InTx(ctx, nil, func(ctx context.Context) error { return patient.try(ctx, enter, 3) })
		},
	} {
		ctx, cancel := context.WithTimeout(t.Context(), 50*time.Millisecond)
		defer cancel()
		start := time.Now()
		err := write(ctx)
		require.ErrorIs(t, err, context.DeadlineExceeded)
		require.NotErrorIs(t, err, dberrors.ErrOutcomeUnknown)
		require.Less(t, time.Since(start), 5*time.Second, "it waited for BusyTimeout")
	}
	require.Empty(t, patient.stored(), "a reader does not wait")
	require.NoError(t, c.in.Close())
	require.NoError(t, c.Wait())
	require.NoError(t, patient.try(t.Context(), enter, 4))
	require.Equal(t, []int64{4}, patient.stored())
}

func TestAFullDatabase(t *testing.T) {
	t.Parallel()
	f := open(t, pool.Config{URL: testdb.With(testdb.SQLite.URL(t), "_pragma=max_page_count(20)")})
	const huge = "INSERT INTO entries VALUES (zeroblob(1000000))"
	require.ErrorContains(t, f.try(t.Context(), huge), "database or disk is full")
	require.Error(t, f.InTx(t.Context(), nil, func(ctx context.Context) error {
		require.NoError(t, f.try(ctx, enter, 1))
		require.ErrorContains(t, f.try(ctx, huge), "database or disk is full")
		_ = f.try(ctx, enter, 2)
		return nil // the engine has rolled back, and a caller that ignores errors must not get half a transaction
	}))
	require.NoError(t, f.try(t.Context(), enter, 3))
	require.Equal(t, []int64{3}, f.stored())
}

func TestAReadOnlyFile(t *testing.T) {
	t.Parallel()
	url := testdb.SQLite.URL(t)
	require.NoError(t, open(t, pool.Config{URL: url}).Close())
	require.NoError(t, os.Chmod(url[len("sqlite:"):], 0o444))
	if os.Geteuid() == 0 { // no permission stops root, and SQLite treats the two alike
		url += "?mode=ro"
	}
	db, err := dblease.Open(t.Context(), pool.Config{URL: url})
	require.NoError(t, err)
	defer db.Close()
	_, err = db.Exec(enter, 1)
	require.ErrorContains(t, err, "readonly database")
	require.NoError(t, db.Get(new(int), "SELECT count(*) FROM entries"))
}

func TestTheWALStaysBoundedOrNamesTheReader(t *testing.T) {
	t.Parallel()
	const mib = 1 << 20
	f := open(t, pool.Config{URL: testdb.SQLite.URL(t)})
	walSize := func() int64 {
		info, err := os.Stat(f.url[len("sqlite:"):] + "-wal")
		require.NoError(t, err)
		return info.Size()
	}
	f.MustExec("CREATE TABLE blobs AS SELECT 0 AS n, zeroblob(0) AS data")
	write := func(i int) { f.MustExec("UPDATE blobs SET data = zeroblob($1)", mib+i%2) }
	stream := func(name string) (stop func()) {
		ctx, held, err := f.Acquire(t.Context(), name)
		require.NoError(t, err)
		rows, err := f.QueryContext(ctx, "WITH RECURSIVE s(i) AS (SELECT n FROM blobs UNION ALL SELECT i + 1 FROM s) "+
			"SELECT zeroblob(100000) FROM s")
		require.NoError(t, err)
		return func() { require.NoError(t, rows.Close()); held.Release() }
	}

	for i := range soak(30, 500) {
		write(i)
		require.Less(t, walSize(), int64(20*mib))
	}
	stop := stream("export")
	for i := range soak(80, 500) { // each reader starts before the last has ended
		next := stream("export")
		stop()
		stop = next
		write(i)
	}
	if walSize() > 72*mib {
		require.Regexp(t, "write-ahead log keeps growing.*export", f.log.String())
	}
	stop()
	for i := range 3 {
		write(i)
	}
	require.Less(t, walSize(), int64(20*mib))

	open(t, pool.Config{URL: f.url}).stored() // with the file open elsewhere, SQLite itself would leave the WAL be
	require.NoError(t, f.Close())
	require.Zero(t, walSize())
}
