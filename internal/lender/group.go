package lender

import (
	"context"
	"sync/atomic"
)

// group is the tickets of one job runner. They go first while they have less than a quarter of the slots.
type group struct{ held atomic.Int32 }

// add changes the number of slots that the group holds. It may be called on nil.
func (g *group) add(delta int32) {
	if g != nil {
		g.held.Add(delta)
	}
}

type groupKey struct{}

// WithGroup returns a context whose requests for slots form a new group.
func WithGroup(ctx context.Context) context.Context {
	return context.WithValue(ctx, groupKey{}, new(group))
}
