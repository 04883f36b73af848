package conformance

import (
	"context"
	"fmt"
	"sync"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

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
