package core

import (
	"context"
	"errors"

	"github.com/dblease/dblease/lease/internal/values"
)

// A lease reads from at most one replica, through a holder that has one connection in its life, since a second might lead to a
// server that is further behind. Once a call has needed the primary, the lease stays there.

var (
	// ErrBehind is for a read to return if another replica may do.
	ErrBehind = errors.New("core: the replica is behind")

	errOnPrimary = errors.New("core: the lease reads from the primary")
)

// ReplicaRead runs a read on a holder whose turn the caller has.
type ReplicaRead func(*Holder) (*values.Result, error)

// ReadReplica runs read on the lease's replica. The first call tries the candidates in order, for as long as they have no
// connection free or read fails with ErrBehind. After any failure but ErrAgain, the primary must answer.
func (l *Lease) ReadReplica(c *Call, candidates func() []*Source, read ReplicaRead) (*values.Result, error) {
	if l.onPrimary.Load() {
		return nil, errOnPrimary
	}
	for h := l.replica.Load(); h != nil; h = l.replica.Load() {
		err := h.enterReplica(c)
		if err == errEnded && h != l.replica.Load() {
			continue // it was a candidate that has failed
		}
		if err != nil {
			return nil, err
		}
		defer h.Leave()
		if l.onPrimary.Load() || h.conn == nil || h.broken {
			return nil, errOnPrimary
		}
		return read(h)
	}
	for _, source := range candidates() {
		h := newHolder(source, l, forReplica)
		if !l.replica.CompareAndSwap(nil, h) {
			return l.ReadReplica(c, candidates, read)
		}
		if r, err := l.firstRead(c.Ctx, h, read); err != ErrBehind {
			return r, err
		}
	}
	return nil, errOnPrimary
}

func (h *Holder) enterReplica(c *Call) error {
	switch {
	case !c.Parallel:
		return h.enter(c)
	case h.tryEnter():
		return nil
	}
	return errOccupied
}

func (l *Lease) firstRead(ctx context.Context, h *Holder, read ReplicaRead) (r *values.Result, err error) {
	defer h.Leave()
	if !l.adopt(h) || l.onPrimary.Load() {
		return nil, errOnPrimary
	}
	err = ErrBehind
	if h.tryConnect(ctx) == nil {
		r, err = read(h)
	}
	if err == ErrBehind {
		l.replica.Store(nil)
		h.end()
	}
	return r, err
}

// StayOnPrimary makes the lease use the primary from now on. Its replica's connection goes back once any stream has ended.
func (l *Lease) StayOnPrimary() {
	if l.onPrimary.Load() || l.onPrimary.Swap(true) {
		return
	}
	if h := l.replica.Load(); h != nil {
		h.keepYielding()
	}
}
