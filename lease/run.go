package lease

import (
	"context"
	"database/sql"
	"sync"
)

// Run calls fn with a lease, which takes a connection at its first statement and returns it when fn returns or panics.
// The name shows in errors and metrics. Inside another lease, Run shares that one. Its reads are not cached unless the
// context is [Cached].
func (db *DB) Run(ctx context.Context, name string, fn func(context.Context) error) error {
	s := db.join(ctx, named(name), false)
	defer s.lease.unref()
	return fn(s)
}

// Lease is a connection held by [DB.Acquire]. Goroutines may share it.
type Lease struct {
	home, pinned *lease
	once         sync.Once
}

// Acquire is like [DB.Run], but it takes a connection now and keeps it until [Lease.Release]. Prefer Run, which cannot
// leak. On failure it returns ctx itself and a nil Lease, which is safe to release.
func (db *DB) Acquire(ctx context.Context, name string) (context.Context, *Lease, error) {
	s := db.join(ctx, named(name), false)
	held := &Lease{home: s.lease, pinned: s.lease}
	if s.tx != nil {
		held.pinned = s.tx.lease
	}
	l := held.pinned
	l.update(func() { l.pins++ })
	acquired := false
	defer func() { // also when a hook panics
		if !acquired {
			held.Release()
		}
	}()
	if err := l.connect(ctx); err != nil {
		return ctx, nil, err
	}
	acquired = true
	return s, held, nil
}

// connect makes sure that the lease has a connection.
func (l *lease) connect(ctx context.Context) error {
	if err := ctx.Err(); err != nil {
		return err
	}
	if err := l.take(ctx); err == errGone {
		return sql.ErrTxDone // only a transaction's spare can have ended under a reference to its home
	} else if err != nil {
		return err
	}
	defer l.give()
	if l.conn != nil {
		return nil
	}
	return l.checkOut(ctx, l.db.now())
}

// Release ends this hold on the lease. It is safe to repeat.
func (l *Lease) Release() {
	if l == nil {
		return
	}
	l.once.Do(func() {
		l.pinned.update(func() { l.pinned.pins-- })
		l.home.unref()
	})
}
