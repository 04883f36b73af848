package core

import (
	"errors"
	"iter"
	"time"

	"github.com/dblease/dblease/lease/internal/turn"
	"github.com/dblease/dblease/lease/internal/values"
)

// A lease must never read backwards in time. It reads from one connection of one replica, until a call needs the primary, and then stays
// there. Any other connection to a replica may lead to a server that is further behind. So a read that changes to one must be as of its own
// start, which is later than all that the lease has seen.

var (
	// ErrBehind is for a read to return if another replica may do.
	ErrBehind = errors.New("core: the replica is behind")

	errOnPrimary = errors.New("core: the lease reads from the primary")
)

// ReplicaRead runs a read on a holder whose turn the caller has. It must respect the call's NotBefore.
type ReplicaRead func(*Holder) (*values.Result, error)

// ReadReplica runs read on the lease's replica. A lease that has none tries the candidates in order, for as long as they have no
// connection free or read fails with ErrBehind. After any failure but ErrAgain, the primary must answer.
func (l *Lease) ReadReplica(c *Call, candidates iter.Seq[*Source], read ReplicaRead) (*values.Result, error) {
	if !l.mayUseReplica(c) {
		return nil, errOnPrimary
	}
	if h := l.replica.Load(); h != nil {
		return l.readAgain(c, h, read)
	}
	for source := range candidates {
		h := newHolder(source, l, forReplica)
		if !l.replica.CompareAndSwap(nil, h) {
			return nil, ErrAgain // another goroutine has chosen one
		}
		if r, err := l.firstRead(c, h, read); err != ErrBehind {
			return r, err
		}
	}
	if l.replica.Load() != nil { // another goroutine has been luckier, and the lease should not leave that replica now
		return nil, ErrAgain
	}
	return nil, errOnPrimary
}

// mayUseReplica also raises the call's NotBefore as far as the lease's earlier reads demand.
func (l *Lease) mayUseReplica(c *Call) bool {
	c.NotBefore = max(c.NotBefore, min(time.Duration(l.changedAt.Load()), c.Asked))
	if !l.onPrimary.Load() {
		return true
	}
	c.NotBefore = max(c.NotBefore, c.Asked)
	return c.Yield && !l.main.connected() // it counts as a new request, and the lease has left nothing on the primary
}

// noteChange says that the lease has read on another connection than the one that its next read may get.
func (l *Lease) noteChange() {
	now := int64(l.main.now())
	for was := l.changedAt.Load(); was < now && !l.changedAt.CompareAndSwap(was, now); was = l.changedAt.Load() {
	}
}

func (l *Lease) firstRead(c *Call, h *Holder, read ReplicaRead) (r *values.Result, err error) {
	defer h.Leave()
	if !l.adopt(h) || !l.mayUseReplica(c) {
		l.dropReplica(h)
		return nil, errOnPrimary
	}
	c.detour = noDetour
	err = ErrBehind
	if h.tryConnect(c.Ctx) == nil {
		r, err = read(h)
	}
	if err == ErrBehind {
		l.dropReplica(h)
	}
	return r, err
}

// dropReplica lets the lease choose anew. The caller has the holder's turn.
func (l *Lease) dropReplica(h *Holder) {
	l.replica.CompareAndSwap(h, nil)
	h.end()
}

func (l *Lease) readAgain(c *Call, h *Holder, read ReplicaRead) (*values.Result, error) {
	c.detour = noDetour
	switch err := h.enter(c); {
	case err == turn.ErrDismissed:
		return l.readAside(c, h.source, read)
	case err == errEnded && h != l.replica.Load():
		return nil, ErrAgain
	case err != nil:
		return nil, err
	}
	defer h.Leave()
	switch {
	case !l.mayUseReplica(c) || h.broken:
		return nil, errOnPrimary
	case h.conn == nil: // it has been given back
		l.noteChange()
		l.dropReplica(h)
		return nil, ErrAgain
	}
	return read(h)
}

// readAside is for a read that has waited behind a slow one. It uses a free connection to the same replica, or else waits on.
func (l *Lease) readAside(c *Call, source *Source, read ReplicaRead) (*values.Result, error) {
	spare := l.connectSpare(c, source, waited)
	if spare == nil {
		return nil, ErrAgain
	}
	defer spare.Leave()
	usual := c.NotBefore
	c.NotBefore = max(usual, c.Asked)
	r, err := read(spare)
	if err == ErrBehind && !c.Parallel {
		c.NotBefore = usual
		c.stays = true
		return nil, ErrAgain
	}
	l.noteChange()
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
