package conformance

import (
	"context"
	"fmt"
	"runtime"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/dblease/dblease"
	dberrors "github.com/dblease/dblease/errors"
	"github.com/dblease/dblease/internal/testdb"
	"github.com/dblease/dblease/pool"
)

func TestPromise18QueuedWritersLeaveTheirConnectionsToReaders(t *testing.T) {
	t.Parallel()
	f := open(t, testdb.SQLite, pool.Config{Size: 3})
	long := f.MustBegin()
	var writers sync.WaitGroup
	var want []string
	for i := range 9 {
		name, read := fmt.Sprint("w", i), make(chan struct{})
		want = append(want, name)
		writers.Go(func() {
			f.request(func(ctx context.Context) {
				assert.NoError(t, f.try(ctx, count))
				close(read)
				write := func(ctx context.Context) error { return f.try(ctx, addUser, name) }
				switch i % 3 {
				case 0:
					assert.NoError(t, write(ctx))
					assert.NoError(t, f.try(ctx, "SELECT last_insert_rowid()"))
				case 1:
					assert.NoError(t, f.InTx(ctx, nil, write))
				default:
					_, err := f.SQL().ExecContext(ctx, addUser, name)
					assert.NoError(t, err)
				}
			})
		})
		<-read
		f.awaitInUse(1)
	}
	f.request(func(ctx context.Context) { require.Equal(t, "3", f.text(ctx, count)) })
	require.NoError(t, long.Commit())
	writers.Wait()
	var got []string
	require.NoError(t, f.Select(&got, "SELECT name FROM users WHERE id > 3 ORDER BY id"))
	require.ElementsMatch(t, want, got)
}

func TestPromise18PinnedWritersCannotDeadlockOneWithNoConnection(t *testing.T) {
	t.Parallel()
	f := open(t, testdb.SQLite, pool.Config{Size: 2})
	ctx, first := f.acquire("has the lock")
	long := f.MustBeginTx(ctx, nil)
	var writers sync.WaitGroup
	checkouts := f.LeaseStats().Checkouts
	writers.Go(func() { assert.NoError(t, f.try(t.Context(), addUser, "with no connection")) })
	testdb.Until(t, "it has given its connection up", func() bool { return f.LeaseStats().Checkouts > checkouts && f.inUse() == 1 })
	other, second := f.acquire("pinned")
	writers.Go(func() { defer second.Release(); assert.NoError(t, f.try(other, addUser, "pinned")) })
	require.NoError(t, long.Commit())
	f.exec(ctx, addUser, "again")
	first.Release()
	writers.Wait()
	require.Len(t, f.names(), 6)
}

// slowWrite is a transaction that keeps the write lock for a while.
func (f *fixture) slowWrite(ctx context.Context, length time.Duration) error {
	return f.InTx(ctx, nil, func(ctx context.Context) error {
		time.Sleep(length)
		return f.try(ctx, "UPDATE users SET name = name")
	})
}

func TestPromise18TheQueueForTheWriteLockSheds(t *testing.T) {
	f := open(t, testdb.SQLite, pool.Config{})
	err := testdb.Flood(t, func(ctx context.Context) error {
		return f.RetryTx(ctx, nil, func(ctx context.Context) error { return f.slowWrite(ctx, 10*time.Millisecond) })
	})
	var busy *dberrors.Busy
	require.ErrorAs(t, err, &busy)
	require.True(t, busy.Shed)
	require.True(t, dberrors.Retryable(err))
	require.Positive(t, f.LeaseStats().Shed)
	require.Equal(t, f.LeaseStats().Shed, f.LeaseStats().Busy)
}

func TestPromise15PoolsOnOneFileTakeTurnsToWrite(t *testing.T) {
	if runtime.GOOS != "linux" {
		testdb.Missing(t, "Linux's locks on bytes of an open file")
	}
	t.Parallel()
	f := open(t, testdb.SQLite, pool.Config{})
	other, err := dblease.Open(t.Context(), pool.Config{URL: testdb.With(f.url, "_sync=off"), BusyTimeout: 30 * time.Second})
	require.NoError(t, err)
	defer other.Close()
	var transactions atomic.Int64
	var stop atomic.Bool
	var writers sync.WaitGroup
	defer writers.Wait()
	defer stop.Store(true)
	for range 2 { // so that one always waits for the other
		writers.Go(func() {
			for !stop.Load() {
				assert.NoError(t, f.slowWrite(context.Background(), 20*time.Millisecond))
				transactions.Add(1)
			}
		})
	}
	const writes = 20
	for i := range writes {
		before := transactions.Load()
		testdb.Until(t, "the first pool has had its turn", func() bool { return transactions.Load() > before })
		_, err := other.Exec(addUser, fmt.Sprint("other", i))
		require.NoError(t, err)
		require.Less(t, transactions.Load(), int64(10*writes), "the other pool waits for more than its turn")
	}
}

func TestPromise15AFailedWriteKeepsNoOtherPoolWaiting(t *testing.T) {
	t.Parallel()
	f := open(t, testdb.SQLite, pool.Config{})
	other, err := dblease.Open(t.Context(), pool.Config{URL: f.url, BusyTimeout: time.Hour})
	require.NoError(t, err)
	defer other.Close()
	bounded, cancel := context.WithTimeout(t.Context(), 20*time.Second)
	defer cancel()
	f.run(func(ctx context.Context) {
		f.exec(ctx, "BEGIN")
		defer f.exec(ctx, "ROLLBACK")
		f.text(ctx, count)
		other.MustExec(addUser, "di")
		require.ErrorIs(t, f.try(ctx, addUser, "ed"), dberrors.ErrBusy, "its snapshot is old")
		_, err := other.ExecContext(bounded, addUser, "flo")
		require.NoError(t, err)
	})
}
