// Package shard is a free list of a fixed set of values, split into shards that each have their own mutex.
//
// A caller starts at the shard that its core used before, and steals from the others. Only when all are empty does it join
// the one first-in, first-out queue, so nobody waits while any shard has a free item.
package shard

import (
	"context"
	"errors"
	"runtime"
	"sync"
	"sync/atomic"
	"time"
)

var (
	// ErrTimeout means that no item came free within the list's timeout.
	ErrTimeout = errors.New("shard: timed out")
	// ErrClosed means that the list has been closed.
	ErrClosed = errors.New("shard: closed")
)

// List hands out each of its items to one caller at a time. Goroutines may share it.
type List[T any] struct {
	shards  []shard[T]
	size    int
	timeout time.Duration
	epoch   time.Time

	// detour counts the waiters, plus one once the list is closed. While it is not zero, callers go through mu.
	// A waiter raises it and then looks at the shards; Put fills a shard and then looks at it. So one of the two
	// always sees the other.
	detour  atomic.Int32
	waiters sync.Pool // of *waiter[T]

	// starts holds the shard at which each core begins to look, so that an item tends to stay in one core's cache.
	starts  sync.Pool // of *int
	started atomic.Uint32

	mu         sync.Mutex // guards the fields below; taken before a shard's mutex
	head, tail *waiter[T]
	timer      *time.Timer // expires the head of the queue
	armed      bool
	closed     bool
	retired    int // items that have come back since Close
	drained    chan struct{}
	slow       Stats // Waiting, and the totals of callers that queued
}

type shard[T any] struct {
	mu   sync.Mutex // guards free and gets
	free []*Item[T] // a stack, so that the warmest item goes out first
	gets uint64
	_    [88]byte // keeps neighbours on their own cache lines
}

// Item is one of a list's values. It belongs to the caller that got it, until Put.
type Item[T any] struct {
	Value T
	home  *shard[T]
}

// Stats is a snapshot of a list.
type Stats struct {
	InUse, Waiting int           // levels
	Gets, Timeouts uint64        // totals
	Waits          uint64        // total of the calls that found no free item
	WaitTime       time.Duration // total
}

// New spreads values over the given number of shards. Get waits for at most timeout, and not at all if that is zero
// or less.
func New[T any](values []T, shards int, timeout time.Duration) *List[T] {
	l := &List[T]{
		shards:  make([]shard[T], max(1, min(shards, len(values)))),
		size:    len(values),
		timeout: timeout,
		epoch:   time.Now(),
		drained: make(chan struct{}),
	}
	l.waiters.New = func() any { return &waiter[T]{ready: make(chan struct{}, 1)} }
	l.starts.New = func() any { return new(int(l.started.Add(1) % uint32(len(l.shards)))) }
	for i := len(values) - 1; i >= 0; i-- {
		s := &l.shards[i%len(l.shards)]
		s.free = append(s.free, &Item[T]{Value: values[i], home: s})
	}
	return l
}

// TryGet returns a free item, or nil if Get would have to queue or fail.
func (l *List[T]) TryGet() *Item[T] {
	if l.detour.Load() != 0 {
		return nil
	}
	return l.steal(1)
}

// Get returns a free item, waiting its turn if there is none. It fails with [ErrTimeout], [ErrClosed] or the
// context's error.
func (l *List[T]) Get(ctx context.Context) (*Item[T], error) {
	if item := l.TryGet(); item != nil {
		return item, nil
	}
	return l.wait(ctx)
}

// Put gives an item back. Call it once for each item received.
func (l *List[T]) Put(item *Item[T]) {
	s := item.home
	s.mu.Lock()
	s.free = append(s.free, item)
	s.mu.Unlock()
	if l.detour.Load() != 0 {
		l.mu.Lock()
		woke := l.head != nil
		l.dispatchLocked()
		l.mu.Unlock()
		if woke {
			// Let the waiter use the item now. Otherwise it lies idle until this goroutine blocks, most likely in
			// this very queue, and a queue once formed never drains.
			runtime.Gosched()
		}
	}
}

// steal takes an item from any shard, and adds gets to that shard's total.
func (l *List[T]) steal(gets uint64) *Item[T] {
	i := 0
	if len(l.shards) > 1 {
		start := l.starts.Get().(*int)
		i = *start
		l.starts.Put(start)
	}
	for range l.shards {
		s := &l.shards[i]
		s.mu.Lock()
		if n := len(s.free) - 1; n >= 0 {
			item := s.free[n]
			s.free = s.free[:n]
			s.gets += gets
			s.mu.Unlock()
			return item
		}
		s.mu.Unlock()
		if i++; i == len(l.shards) {
			i = 0
		}
	}
	return nil
}

// Close fails all waiters and later callers. The channel that it returns is closed once every item is back. It is
// safe to repeat.
func (l *List[T]) Close() <-chan struct{} {
	l.mu.Lock()
	defer l.mu.Unlock()
	if !l.closed {
		l.closed = true
		l.detour.Add(1)
		for l.head != nil {
			l.answerLocked(l.head, nil, ErrClosed)
		}
		if l.timer != nil {
			l.timer.Stop()
		}
		l.dispatchLocked()
	}
	return l.drained
}

// Stats returns a snapshot.
func (l *List[T]) Stats() Stats {
	l.mu.Lock()
	defer l.mu.Unlock()
	stats := l.slow
	stats.InUse = l.size - l.retired
	for i := range l.shards {
		s := &l.shards[i]
		s.mu.Lock()
		stats.InUse -= len(s.free)
		stats.Gets += s.gets
		s.mu.Unlock()
	}
	return stats
}
