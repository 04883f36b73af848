package core

import (
	"context"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/dblease/dblease/reqcache"
)

// Lease is one unit of work. Goroutines may share it.
type Lease struct {
	env  *Env
	ctx  context.Context // with which it began
	main Holder

	cutShort   atomic.Bool   // a call has failed because the lease's own context had ended
	ended      atomic.Bool   // set under mu
	onPrimary  atomic.Bool   // it reads from no replica any more
	spareWrote atomic.Bool   // the last write ran on a spare
	changedAt  atomic.Int64  // when it last read on a replica's connection that it has since left; a time.Duration
	version    atomic.Uint64 // raised by whatever must clear the cache
	replica    atomic.Pointer[Holder]
	request    atomic.Pointer[request] // nil unless it follows one

	mu       sync.Mutex // guards the fields below, and those of the request
	given    string     // the name from Run, Acquire or SetName
	refs     int32      // the lease ends when this returns to 0
	openRows int32
	leaked   bool
	hits     int
	cache    *reqcache.Cache[*entry] // nil until it has an entry, and once the lease has ended
	spares   *spares                 // nil until it has had one
	repeats  map[string]int
	flights  flights
}

// spares is what a lease knows of its other holders. Most leases have none.
type spares struct {
	live  []*Holder
	spent Totals // by those that have ended
}

// Init starts a zero Lease with one reference.
func (l *Lease) Init(ctx context.Context, env *Env, name string) {
	l.init(ctx, env, forLease)
	l.given = name
	if _, own := ctx.(*Own); own {
		l.main.ticket.Urgent = true
	}
}

// Anonymous starts a lease that has no name, and allows connection state only to a sql.Conn.
func Anonymous(env *Env) *Lease {
	l := new(Lease)
	l.init(context.Background(), env, forNoLease)
	return l
}

func (l *Lease) init(ctx context.Context, env *Env, role role) {
	l.env = env
	l.ctx = ctx
	l.refs = 1
	l.main.init(env.Primary, l, role)
}

// anonymous reports whether the lease only keeps several calls that have no lease on one holder.
func (l *Lease) anonymous() bool { return l.main.role == forNoLease }

// Main returns the lease's own holder.
func (l *Lease) Main() *Holder { return &l.main }

// Ended reports whether the lease has ended.
func (l *Lease) Ended() bool { return l.ended.Load() }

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
	var others []*Holder
	if last {
		l.request.Load().end()
		l.ended.Store(true)
		l.cache = nil
		l.repeats = nil
	}
	if last && l.spares != nil {
		others = slices.Clone(l.spares.live)
	}
	l.mu.Unlock()
	for _, spare := range others { // not after the main holder, whose statement may be waiting for one of them
		spare.end()
	}
	if last {
		l.main.end()
	}
}

// adopt makes a holder end with the lease, and reports false if that has ended already.
func (l *Lease) adopt(h *Holder) bool {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.Ended() {
		return false
	}
	if l.spares == nil {
		l.spares = new(spares)
	}
	l.spares.live = append(l.spares.live, h)
	return true
}

// holderEnded follows the end of a holder, whose connection has gone back. leakedTx says that a transaction was still open.
func (l *Lease) holderEnded(h *Holder, leakedTx bool) {
	var spent Totals
	if h != &l.main {
		spent = h.Totals()
	}
	l.mu.Lock()
	if s := l.spares; s != nil {
		s.live = slices.DeleteFunc(s.live, func(spare *Holder) bool { return spare == h })
		s.spent.add(spent)
	}
	leakedRows := h == &l.main && l.openRows > 0
	report := (leakedTx || leakedRows) && !l.leaked
	l.leaked = l.leaked || report
	l.mu.Unlock()
	if report {
		l.env.Listener.Leaked(l, leakedTx, leakedRows)
	}
	if h.role == asSpare {
		l.holderOn(h.source).moveWaiters() // its connection is free again
	}
	if h == &l.main && !l.anonymous() {
		l.env.Listener.Ended(l)
	}
}

// holderOn returns the lease's holder on a source, or else its own.
func (l *Lease) holderOn(source *Source) *Holder {
	if h := l.replica.Load(); h != nil && h.source == source {
		return h
	}
	return &l.main
}

// Yield gives back the lease's connections unless they are pinned, and reports whether it gave any.
func (l *Lease) Yield(ctx context.Context) bool {
	replica := l.replica.Load()
	gave := replica != nil && replica.yield(ctx)
	return l.main.yield(ctx) || gave
}

// KeepYielding gives the lease's connections back as soon as nothing pins them, and again until a call comes that does not ask so.
func (l *Lease) KeepYielding() {
	if replica := l.replica.Load(); replica != nil {
		replica.keepYielding()
	}
	l.main.keepYielding()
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

// Totals returns what the lease's holders have done, and how many reads its cache has answered.
func (l *Lease) Totals() (totals Totals, hits int) {
	holders := []*Holder{&l.main}
	l.mu.Lock()
	hits = l.hits
	if l.spares != nil {
		totals = l.spares.spent
		holders = append(holders, l.spares.live...)
	}
	l.mu.Unlock()
	for _, h := range holders {
		totals.add(h.Totals())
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
