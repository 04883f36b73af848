package lease

import (
	"context"
	"fmt"
	"time"

	dberrors "github.com/dblease/dblease/errors"
	"github.com/dblease/dblease/pool"
)

var errConnectionLost = fmt.Errorf("%w: its connection was lost, and with it a transaction or connection state",
	dberrors.ErrLeaseEnded)

// session is a checked-out connection and what has happened on it. Leaving a lease, it takes all this along.
type session struct {
	conn   pool.Conn
	status pool.Status // as of the last call on conn
	watch  *time.Timer // for Warnings.LongHold

	key     string // the WithSetup key that has been applied
	partial bool   // it needs a reset first, as after a setup that was not finished
	wrapped bool   // the open transaction exists only to carry the setup

	state bool // a statement has set connection state
	doubt bool // a statement may have
	used  bool // any statement has run
	wrote bool // the lease's last write ran here
}

func (s *session) dirty() bool { return s.state || s.doubt || s.key != "" || s.partial }

// occupied reports whether a transaction or a stream has the connection to itself.
func (l *lease) occupied() bool { return l.tx != nil || l.stream != nil }

// boundLocked reports whether the lease's later statements rely on this very connection.
func (l *lease) boundLocked() bool {
	return l.occupied() || l.status.InTx || l.state || l.doubt || l.pins > 0 && l.used
}

// pinnedLocked reports whether the connection must stay with the lease.
func (l *lease) pinnedLocked() bool { return l.boundLocked() || l.pins > 0 || l.holds > 0 }

// leavesLocked reports whether the connection should go back to the pool now. A broken one that the lease relies on
// stays, so that later statements fail and do not carry on without what was lost.
func (l *lease) leavesLocked() bool {
	if l.status.Broken {
		return !l.boundLocked()
	}
	return (l.yielding || l.db.urgent.Load() > 0) && !l.pinnedLocked()
}

// attach makes s the lease's session.
func (l *lease) attach(s session, start, now time.Duration) {
	l.session = s
	l.status = l.conn.Status()
	l.mu.Lock()
	a := &l.activity
	a.since, a.idleSince, a.working, a.slot = now, now, 0, l.status.Slot
	a.totals.Wait += now - start
	a.totals.Checkouts++
	l.mu.Unlock()
	l.db.slots[l.status.Slot].holder.Store(l)
	l.watchHold()
}

// detach takes the session from the lease, keeping only what matters to its next holder.
func (l *lease) detach() session {
	s, slot := l.session, &l.db.slots[l.status.Slot]
	l.session = session{}
	slot.holder.Store(nil)
	l.mu.Lock()
	a := &l.activity
	held := l.db.now() - a.since
	idle := held - a.working
	l.mu.Unlock()
	slot.held.Add(int64(held))
	slot.idle.Add(int64(idle))
	if s.watch != nil {
		s.watch.Stop()
	}
	l.db.observe(context.Background(), l, Event{Kind: EventRelease, Duration: held})
	return session{conn: s.conn, key: s.key, partial: s.partial || s.state || s.doubt || s.status.Dirty}
}

// release gives the connection back to the pool.
func (l *lease) release() {
	s := l.detach()
	s.conn.Release(s.dirty() && !l.db.info.Config.TransactionPooling)
}
