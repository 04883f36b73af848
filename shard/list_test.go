package shard

import (
	"context"
	"math/rand/v2"
	"runtime"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestNobodyWaitsWhileAnyShardHasAnItem(t *testing.T) {
	l := New([]int{0, 1, 2, 3, 4}, 4, 0)
	var items []*Item[int]
	for range 5 {
		item, err := l.Get(t.Context())
		require.NoError(t, err)
		items = append(items, item)
	}
	_, err := l.Get(t.Context())
	require.ErrorIs(t, err, ErrTimeout)
	for _, item := range items {
		l.Put(item)
		require.Same(t, item, l.TryGet())
	}
	stats := l.Stats()
	stats.WaitTime = 0
	require.Equal(t, Stats{InUse: 5, Gets: 10, Timeouts: 1, Waits: 1}, stats)
}

func TestWaitersAreServedOrTimedOutInOrder(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		l := New([]int{0, 1}, 2, time.Minute)
		a, b := l.TryGet(), l.TryGet()
		outcomes := make(chan []any, 4)
		for i := range 4 {
			go func() {
				start := time.Now()
				item, err := l.Get(t.Context())
				outcomes <- []any{i, item, err, time.Since(start)}
			}()
			<-time.After(time.Second)
		}
		l.Put(b)
		require.Nil(t, l.TryGet(), "a newcomer does not jump the queue")
		require.Equal(t, []any{0, b, nil, 4 * time.Second}, <-outcomes)
		require.Equal(t, []any{1, (*Item[int])(nil), ErrTimeout, time.Minute}, <-outcomes)
		l.Put(a)
		require.Equal(t, []any{2, a, nil, 59 * time.Second}, <-outcomes)

		drained := l.Close()
		require.Equal(t, ErrClosed, (<-outcomes)[2])
		l.Put(a)
		_, err := l.Get(t.Context())
		require.Equal(t, ErrClosed, err)
		select {
		case <-drained:
			t.Fatal("drained with an item still out")
		default:
		}
		l.Put(b)
		<-l.Close()
	})
}

func TestStress(t *testing.T) {
	l := New([]*atomic.Int32{{}, {}, {}}, 2, time.Minute)
	var callers sync.WaitGroup
	for seed := range uint64(16) {
		callers.Go(func() {
			random := rand.New(rand.NewPCG(seed, 0))
			for range 2000 {
				ctx, cancel := context.WithCancel(t.Context())
				if random.IntN(3) == 0 {
					go cancel()
				}
				item, err := l.Get(ctx)
				if cancel(); err != nil {
					assert.Equal(t, context.Canceled, err)
					continue
				}
				assert.EqualValues(t, 1, item.Value.Add(1))
				runtime.Gosched()
				item.Value.Add(-1)
				l.Put(item)
			}
		})
	}
	callers.Wait()
	require.Zero(t, l.Stats().InUse+l.Stats().Waiting)
}
