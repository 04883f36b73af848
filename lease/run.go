package lease

import (
	"context"
	"sync"

	"github.com/dblease/dblease/lease/internal/core"
)

// Run calls fn with a lease, which takes a connection at its first statement and returns it when fn returns or panics.
// The name shows in errors and metrics. Inside another lease, Run shares that one. Its reads are not cached unless the
// context is [Cached].
func (db *DB) Run(ctx context.Context, name string, fn func(context.Context) error) error {
	s := db.join(ctx, name, 0)
	defer s.lease.Unref()
	return fn(s)
}

// Lease is a connection held by [DB.Acquire]. Goroutines may share it.
type Lease struct {
	home   *core.Lease
	pinned *core.Holder
	once   sync.Once
}

// Acquire is like [DB.Run], but it takes a connection now and keeps it until [Lease.Release]. Prefer Run, which cannot
// leak. On failure it returns ctx itself and a nil Lease, which is safe to release.
func (db *DB) Acquire(ctx context.Context, name string) (context.Context, *Lease, error) {
	s := db.join(ctx, name, 0)
	held := &Lease{home: s.lease, pinned: s.lease.Main()}
	if s.tx != nil {
		held.pinned = s.tx.Holder()
	}
	held.pinned.Pin(core.Acquire)
	acquired := false
	defer func() { // also when a hook panics
		if !acquired {
			held.Release()
		}
	}()
	s.lease.Refresh()
	s.lease.StayOnPrimary()
	if err := held.pinned.Connect(ctx); err != nil {
		return ctx, nil, err
	}
	acquired = true
	return s, held, nil
}

// Release ends this hold on the lease. It is safe to repeat.
func (l *Lease) Release() {
	if l == nil {
		return
	}
	l.once.Do(func() {
		l.pinned.Unpin(core.Acquire)
		l.home.Unref()
	})
}

// Yield gives the lease's connection back to the pool, and reports whether it did: it does not if there is none, or if
// it is pinned. The lease and its cache go on, and the next statement takes a connection again. Call it before slow
// work that needs no database.
func (db *DB) Yield(ctx context.Context) bool {
	l := db.targetOf(ctx).home
	return l != nil && l.Yield(ctx)
}
