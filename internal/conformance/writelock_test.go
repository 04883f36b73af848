package conformance

import (
	"context"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/dblease/dblease"
	"github.com/dblease/dblease/internal/testdb"
	"github.com/dblease/dblease/pool"
)

func TestWriteLockNamesItsOwnerAndItsWaiters(t *testing.T) {
	t.Parallel()
	cfg := pool.Config{URL: testdb.SQLite.URL(t), BusyTimeout: time.Minute}
	db, err := dblease.Open(t.Context(), cfg)
	require.NoError(t, err)
	defer db.Close()
	other, err := dblease.Open(t.Context(), cfg) // stands for another process
	require.NoError(t, err)
	defer other.Close()

	written := make(chan error, 2)
	nothing := func(context.Context) error { return nil }
	require.NoError(t, db.Run(t.Context(), "owner", func(ctx context.Context) error {
		return db.InTx(ctx, nil, func(context.Context) error {
			go func() {
				written <- db.Run(t.Context(), "here", func(ctx context.Context) error { return db.InTx(ctx, nil, nothing) })
			}()
			go func() {
				written <- other.Run(t.Context(), "there", func(ctx context.Context) error { return other.InTx(ctx, nil, nothing) })
			}()
			testdb.Until(t, "a writer waits without its connection", func() bool {
				owner, waiters := db.WriteLock()
				return owner.Name == "owner" && len(waiters) == 1 && waiters[0].Name == "here" && len(db.Holders()) == 1
			})
			testdb.Until(t, "a writer waits for another process", func() bool {
				owner, waiters := other.WriteLock()
				return owner == nil && len(waiters) == 1 && waiters[0].Name == "there"
			})
			require.Contains(t, other.Holders()[0].String(), "waiting for the write lock")
			return nil
		})
	}))
	require.NoError(t, <-written)
	require.NoError(t, <-written)
	owner, waiters := db.WriteLock()
	require.Nil(t, owner)
	require.Empty(t, waiters)
}
