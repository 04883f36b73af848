package unit

import (
	"context"
	"errors"

	"github.com/dblease/dblease/lease/internal/holder"
	"github.com/dblease/dblease/lease/internal/values"
)

var errSettled = errors.New("unit: the lease reads from its main holder")

// aside is a lease's holder on another lender. It has one connection in its life, since a second might lead to a server
// that is further behind.
type aside struct {
	holder.Holder
	env *holder.Env
}

// Aside runs read in the turn of a holder on another lender, unless the lease has settled. The first call tries the
// candidates in order, for as long as they have no connection free or read fails with tryNext. Later calls use the same one.
// With atOnce it fails rather than wait for the turn.
func (l *Lease) Aside(ctx context.Context, atOnce bool, candidates func() []*holder.Env,
	read func(*holder.Holder, *holder.Env) (*values.Result, error), tryNext error,
) (r *values.Result, err error) {
	if l.settled.Load() {
		return nil, errSettled
	}
	for a := l.aside.Load(); a != nil; a = l.aside.Load() {
		if atOnce && !a.TryEnter() {
			return nil, errSettled
		} else if !atOnce {
			if err := a.Enter(ctx); err == holder.ErrEnded && a != l.aside.Load() {
				continue // it was a candidate that has failed
			} else if err != nil {
				return nil, err
			}
		}
		defer a.Leave()
		if l.settled.Load() || !a.Connected() {
			return nil, errSettled
		}
		return read(&a.Holder, a.env)
	}
	err = errSettled
	for _, env := range candidates() {
		a := &aside{env: env}
		a.Init(env, l, holder.Leased)
		if _ = a.Enter(ctx); !l.aside.CompareAndSwap(nil, a) { // nobody else knows of it yet, so Enter cannot fail
			return l.Aside(ctx, atOnce, candidates, read, tryNext)
		}
		if r, err = l.firstRead(ctx, a, read, tryNext); err != tryNext {
			break
		}
	}
	return r, err
}

func (l *Lease) firstRead(ctx context.Context, a *aside, read func(*holder.Holder, *holder.Env) (*values.Result, error),
	tryNext error,
) (r *values.Result, err error) {
	defer a.Leave()
	if !l.adopt(&a.Holder) || l.settled.Load() {
		return nil, errSettled
	}
	if err = tryNext; a.TryConnect(ctx) {
		r, err = read(&a.Holder, a.env)
	}
	if err == tryNext {
		l.aside.Store(nil)
		a.End()
	}
	return r, err
}

// Settle makes the lease use its main holder from now on. The other gives its connection back once any stream has ended.
func (l *Lease) Settle() {
	if !l.settled.Load() && !l.settled.Swap(true) {
		if a := l.aside.Load(); a != nil {
			a.KeepYielding()
		}
	}
}

// Yield gives back the lease's connection unless it is pinned, and reports whether it did.
func (l *Lease) Yield(ctx context.Context) bool {
	a := l.aside.Load()
	gave := a != nil && a.Yield(ctx)
	return l.main.Yield(ctx) || gave
}

// KeepYielding is [holder.Holder.KeepYielding] for the lease's holders.
func (l *Lease) KeepYielding() {
	if a := l.aside.Load(); a != nil {
		a.KeepYielding()
	}
	l.main.KeepYielding()
}
