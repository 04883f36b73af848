// Package unit is the lease itself: a unit of work, with its lifetime, name, totals, cache and holders.
//
// It guarantees that a lease ends when its last user does, that its holders end with it, and that no cached answer
// outlives it or reaches another lease. It knows nothing of pins, transactions or slots.
package unit

import (
	"context"
	"fmt"
	"slices"
	"sync"
	"sync/atomic"

	dberrors "github.com/dblease/dblease/errors"
	"github.com/dblease/dblease/lease/internal/fresh"
	"github.com/dblease/dblease/lease/internal/holder"
	"github.com/dblease/dblease/reqcache"
)

var errOneConn = fmt.Errorf("%w by a transaction or an unread result, and a sql.Conn cannot use a second connection",
	dberrors.ErrLeaseOccupied)

// Env is what all leases of a DB share. It never changes.
type Env struct {
	Holders  holder.Env
	Cache    reqcache.Config
	Changes  *fresh.Log
	Listener Listener
}

// Listener hears how leases end. It is called with no mutex held.
type Listener interface {
	Leaked(l *Lease, tx, rows bool) // at most once for a lease
	Ended(l *Lease)
}

// Lease is one unit of work. Goroutines may share it.
type Lease struct {
	env  *Env
	ctx  context.Context // with which it began
	main holder.Holder

	cancelled  atomic.Bool   // a call has come with a context that had ended
	ended      atomic.Bool   // set under mu
	settled    atomic.Bool   // it reads only from its main holder
	spareWrote atomic.Bool   // the last write ran on a spare
	version    atomic.Uint64 // raised by whatever must clear the cache
	aside      atomic.Pointer[aside]
	route      atomic.Pointer[route] // nil unless it follows a request

	mu       sync.Mutex // guards the fields below, and those of the route
	given    string     // the name from Run, Acquire or SetName
	refs     int32      // the lease ends when this returns to 0
	openRows int32
	leaked   bool
	hits     int
	cache    *reqcache.Cache[*entry] // nil until it has an entry, and once the lease has ended
	spares   *spares                 // nil until it has had one
	repeats  map[string]int
}

// spares is what a lease knows of its other holders. Most leases have none.
type spares struct {
	live    []*holder.Holder
	spent   holder.Totals            // by those that have ended
	flights map[string]chan struct{} // reads that are running on them
}

// Init starts a zero Lease with one reference.
func (l *Lease) Init(ctx context.Context, env *Env, name string) {
	l.ctx = ctx
	l.init(env, name, holder.Leased)
}

// Anonymous starts a lease that has no name, and allows connection state only to a sql.Conn.
func Anonymous(env *Env) *Lease {
	l := &Lease{ctx: context.Background()}
	l.init(env, "", holder.Unleased)
	return l
}

func (l *Lease) init(env *Env, name string, role holder.Role) {
	l.env, l.given, l.refs = env, name, 1
	l.main.Init(&env.Holders, l, role)
}

// anonymous reports whether the lease only keeps several calls that have no lease on one holder.
func (l *Lease) anonymous() bool { return l.main.Role() == holder.Unleased }

// Main returns the lease's own holder.
func (l *Lease) Main() *holder.Holder { return &l.main }

// Ended reports whether the lease has ended.
func (l *Lease) Ended() bool { return l.ended.Load() }

// Cancel notes that the lease's caller has given up.
func (l *Lease) Cancel() { l.cancelled.Store(true) }

// Cancelled implements [holder.Owner].
func (l *Lease) Cancelled() bool { return l.cancelled.Load() || l.ctx.Err() != nil }

// Ref keeps the lease alive until Unref. It reports false if the lease has ended.
func (l *Lease) Ref() bool {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.refs > 0 {
		l.refs++
	}
	return l.refs > 0
}

// Unref gives up a reference. It never waits for a statement.
func (l *Lease) Unref() {
	l.mu.Lock()
	l.refs--
	last := l.refs == 0
	var others []*holder.Holder
	if last {
		l.route.Load().end()
		l.ended.Store(true)
		l.cache = nil
	}
	if last && l.spares != nil {
		others = slices.Clone(l.spares.live)
	}
	l.mu.Unlock()
	for _, spare := range others { // not after the main holder, whose statement may be waiting for one of them
		spare.End()
	}
	if last {
		l.main.End()
	}
}

// Enter chooses the holder for a call outside any transaction, and takes its turn. That is the lease's own, a spare if
// that one is occupied, or one with no lease if l is nil or has ended. With oneConn, a spare will not do.
func Enter(ctx context.Context, env *Env, l *Lease, oneConn bool) (*holder.Holder, error) {
	if l != nil {
		switch err := l.main.Enter(ctx); {
		case err == holder.ErrOccupied && oneConn:
			return nil, errOneConn
		case err != holder.ErrOccupied && err != holder.ErrEnded:
			return &l.main, err
		}
		if spare := l.newSpare(ctx); spare != nil {
			return spare, nil
		}
	}
	h := new(holder.Holder)
	h.Init(&env.Holders, nil, holder.Single)
	return h, h.Enter(ctx)
}

// EnterAtOnce takes the turn of the lease's own holder if that is free, or else of a spare if the pool has a connection
// free. It returns nil if the call must take its turn after all.
func (l *Lease) EnterAtOnce(ctx context.Context) *holder.Holder {
	if l.main.TryEnter() {
		return &l.main
	}
	if !l.main.Replaceable() {
		return nil
	}
	spare := l.newSpare(ctx)
	if spare != nil && !spare.TryConnect(ctx) {
		spare.Leave()
		return nil
	}
	return spare
}

// newSpare returns a holder whose turn the caller has, or nil if the lease has ended.
func (l *Lease) newSpare(ctx context.Context) *holder.Holder {
	if l.Ended() {
		return nil
	}
	spare := new(holder.Holder)
	spare.Init(&l.env.Holders, l, holder.Spare)
	_ = spare.Enter(ctx) // nobody else knows of it yet
	if !l.adopt(spare) {
		return nil
	}
	return spare
}

// adopt makes a holder end with the lease, and reports false if that has ended already.
func (l *Lease) adopt(h *holder.Holder) bool {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.Ended() {
		return false
	}
	if l.spares == nil {
		l.spares = &spares{flights: map[string]chan struct{}{}}
	}
	l.spares.live = append(l.spares.live, h)
	return true
}

// HolderEnded implements [holder.Owner].
func (l *Lease) HolderEnded(h *holder.Holder, leakedTx bool) {
	var spent holder.Totals
	if h != &l.main {
		spent = h.Totals()
	}
	l.mu.Lock()
	if s := l.spares; s != nil {
		s.live = slices.DeleteFunc(s.live, func(spare *holder.Holder) bool { return spare == h })
		s.spent.Add(spent)
	}
	leakedRows := h == &l.main && l.openRows > 0
	report := (leakedTx || leakedRows) && !l.leaked
	l.leaked = l.leaked || report
	l.mu.Unlock()
	if report {
		l.env.Listener.Leaked(l, leakedTx, leakedRows)
	}
	if h == &l.main && !l.anonymous() {
		l.env.Listener.Ended(l)
	}
}

// OpenRows notes rows that must close with the lease, and reports whether they will. If so, CloseRows must follow.
func (l *Lease) OpenRows() bool {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.anonymous() || l.Ended() {
		return false
	}
	l.openRows++
	return true
}

// CloseRows takes an OpenRows back.
func (l *Lease) CloseRows() {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.openRows--
}

// Wrote notes which holder ran the lease's last write.
func (l *Lease) Wrote(h *holder.Holder) { l.spareWrote.Store(h != &l.main) }

// SpareWrote reports whether the lease's last write ran on a spare.
func (l *Lease) SpareWrote() bool { return l.spareWrote.Load() }

// Totals returns what the lease's holders have done, and how many reads its cache has answered.
func (l *Lease) Totals() (totals holder.Totals, hits int) {
	holders := []*holder.Holder{&l.main}
	l.mu.Lock()
	if hits = l.hits; l.spares != nil {
		totals, holders = l.spares.spent, append(holders, l.spares.live...)
	}
	l.mu.Unlock()
	for _, h := range holders {
		totals.Add(h.Totals())
	}
	return totals, hits
}

// Repeat counts one more sending of a statement, and returns how many there have been.
func (l *Lease) Repeat(query string) int {
	const countedTexts = 256
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.repeats == nil {
		l.repeats = map[string]int{}
	}
	if !l.anonymous() && (l.repeats[query] > 0 || len(l.repeats) < countedTexts) {
		l.repeats[query]++
	}
	return l.repeats[query]
}
