// Package gate is the part of a pool that both backends share: the slots, the wait for one, the totals and the close.
package gate

import (
	"context"
	"errors"
	"sync"
	"sync/atomic"
	"time"

	dberrors "github.com/dblease/dblease/errors"
	"github.com/dblease/dblease/pool"
	"github.com/dblease/dblease/shard"
)

// Gate admits at most Size holders, in order. Goroutines may share it.
type Gate[T any] struct {
	*shard.List[T]
	size    int
	timeout time.Duration
	busy    atomic.Uint64
	late    atomic.Uint64 // timeouts of callers that had passed the gate
	closing sync.Once
	closed  chan struct{}
}

// New makes a gate over one value for each slot.
func New[T any](slots []T, cfg pool.Config) *Gate[T] {
	return &Gate[T]{
		List:    shard.New(slots, cfg.Shards, cfg.Timeout),
		size:    len(slots),
		timeout: max(cfg.Timeout, 0),
		closed:  make(chan struct{}),
	}
}

// Wait is Get with the typed errors of dblease.
func (g *Gate[T]) Wait(ctx context.Context) (*shard.Item[T], error) {
	item, err := g.Get(ctx)
	switch {
	case err == nil:
	case errors.Is(err, shard.ErrTimeout):
		err = g.timedOut()
	case errors.Is(err, shard.ErrClosed):
		err = dberrors.ErrClosed
	}
	return item, err
}

// Timeout counts and returns the error for a caller that has a slot, and has waited in vain for its connection.
func (g *Gate[T]) Timeout() error {
	g.late.Add(1)
	return g.timedOut()
}

func (g *Gate[T]) timedOut() error {
	return &dberrors.ConnectionTimeout{Waited: g.timeout, Size: g.size, Waiting: g.List.Stats().Waiting}
}

// Busy counts and returns the error for a lock that could not be had.
func (g *Gate[T]) Busy(waited time.Duration, cause error) error {
	g.busy.Add(1)
	return &dberrors.Busy{Waited: waited, Err: cause}
}

// Stats returns a snapshot, given the number of open connections.
func (g *Gate[T]) Stats(open int) pool.Stats {
	s := g.List.Stats()
	return pool.Stats{
		Size: g.size, Open: open, InUse: s.InUse, Waiting: s.Waiting,
		Checkouts: s.Gets, Waits: s.Waits, Timeouts: s.Timeouts + g.late.Load(), Busy: g.busy.Load(), WaitTime: s.WaitTime,
	}
}

// Close shuts the gate, and runs finish once when the last slot is back, even if ctx has ended by then.
func (g *Gate[T]) Close(ctx context.Context, finish func()) error {
	drained := g.List.Close()
	g.closing.Do(func() {
		go func() {
			<-drained
			finish()
			close(g.closed)
		}()
	})
	select {
	case <-drained:
	case <-ctx.Done():
		if g.List.Stats().InUse > 0 {
			return ctx.Err()
		}
	}
	<-g.closed // finish bounds itself
	return nil
}
