// Package shard is a free list of a fixed set of slots, split into shards that each have their own mutex.
//
// A caller starts at the shard that its core used before, and takes from the others if that one is empty. Nobody waits here.
package shard

import (
	"sync"
	"sync/atomic"
)

// List hands out each of the numbers from 0 to its size minus 1 to one caller at a time. Goroutines may share it.
type List struct {
	shards []shard

	// starts holds the shard at which each core begins to look, so that a slot tends to stay in one core's cache.
	starts  sync.Pool // of *int
	started atomic.Uint32
}

type shard struct {
	mu   sync.Mutex // guards free
	free []int      // a stack, so that the slot that was used last goes out first
	_    [96]byte   // keeps neighbours on their own cache lines
}

// New returns a list in which all slots are free.
func New(size, shards int) *List {
	l := &List{shards: make([]shard, max(1, min(shards, size)))}
	l.starts.New = func() any { return new(int(l.started.Add(1) % uint32(len(l.shards)))) }
	for slot := size - 1; slot >= 0; slot-- {
		l.Put(slot)
	}
	return l
}

// Get takes a free slot, and reports whether there was one.
func (l *List) Get() (slot int, ok bool) {
	first := 0
	if len(l.shards) > 1 {
		start := l.starts.Get().(*int)
		first = *start
		l.starts.Put(start)
	}
	for i := range l.shards {
		if slot, ok := l.shards[(first+i)%len(l.shards)].pop(); ok {
			return slot, true
		}
	}
	return 0, false
}

func (s *shard) pop() (slot int, ok bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	last := len(s.free) - 1
	if last < 0 {
		return 0, false
	}
	slot = s.free[last]
	s.free = s.free[:last]
	return slot, true
}

// Put gives a slot back. Call it once for each slot received.
func (l *List) Put(slot int) {
	s := &l.shards[slot%len(l.shards)]
	s.mu.Lock()
	defer s.mu.Unlock()
	s.free = append(s.free, slot)
}

// Len returns how many slots are free.
func (l *List) Len() int {
	free := 0
	for i := range l.shards {
		s := &l.shards[i]
		s.mu.Lock()
		free += len(s.free)
		s.mu.Unlock()
	}
	return free
}
