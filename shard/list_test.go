package shard

import (
	"runtime"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestASlotIsFoundInWhicheverShardHasIt(t *testing.T) {
	l := New(5, 4)
	var slots []int
	for slot, ok := l.Get(); ok; slot, ok = l.Get() {
		slots = append(slots, slot)
	}
	require.ElementsMatch(t, []int{0, 1, 2, 3, 4}, slots)
	for _, slot := range slots {
		l.Put(slot)
		require.Equal(t, 1, l.Len())
		again, ok := l.Get()
		require.True(t, ok)
		require.Equal(t, slot, again)
	}
}

func TestNoSlotHasTwoUsers(t *testing.T) {
	var users [3]atomic.Int32
	l := New(len(users), 2)
	var callers sync.WaitGroup
	for range 16 {
		callers.Go(func() {
			for range 2000 {
				if slot, ok := l.Get(); ok {
					assert.EqualValues(t, 1, users[slot].Add(1))
					runtime.Gosched()
					users[slot].Add(-1)
					l.Put(slot)
				}
			}
		})
	}
	callers.Wait()
	require.Equal(t, len(users), l.Len())
}
