package lease

import (
	"context"
	"time"

	"github.com/dblease/dblease/lease/internal/bridge"
	"github.com/dblease/dblease/lease/internal/core"
)

// scope is a context that carries a lease of one DB, or else only modes. Scopes form their own chain, so that a
// statement makes one context lookup however many leases and modes surround it. A scope never changes.
type scope struct {
	context.Context
	outer   *scope
	db      *DB // nil if it carries only modes
	lease   *core.Lease
	tx      *core.Tx      // the innermost InTx
	modes   modes         // which inner scopes inherit
	since   time.Duration // when it began, on the pool's clock; only replicas need that
	granted modes         // by Middleware, to the statements of this very scope

	innermost bool // tx stands for the innermost level that is open inside it, as a pgx.Tx does
}

// modes is a set of wishes, each named after the function that adds it to a context.
type modes uint8

const (
	cached modes = 1 << iota
	uncached
	streaming
	parallel
	primary
	mayReplica
	exact     // from the cookie of a client that has just written
	foreignTx // from leasepgx.WithTx, for a transaction that no call can join
)

func (m modes) has(other modes) bool { return m&other != 0 }

func (s *scope) Value(key any) any {
	if key == (bridge.ScopeKey{}) {
		return s
	}
	return s.Context.Value(key)
}

// scopeOf returns the innermost scope of a context, or nil.
func scopeOf(ctx context.Context) *scope {
	found := ctx.Value(bridge.ScopeKey{})
	s, ok := found.(*scope)
	if !ok && found != nil {
		return &scope{Context: ctx, modes: foreignTx}
	}
	return s
}

// within returns a scope inside ctx that changes nothing yet.
func within(ctx context.Context) scope {
	s := scope{Context: ctx}
	s.outer = scopeOf(ctx)
	if s.outer != nil {
		s.modes = s.outer.modes
	}
	return s
}

// join returns a scope on the lease in ctx, or on a new one if that has none. The caller must Unref the lease.
func (db *DB) join(ctx context.Context, name string, granted modes) *scope {
	s := within(ctx)
	outer := s.outer.target(db)
	s.db = db
	s.lease = outer.home
	s.tx = outer.tx
	s.granted = granted
	if db.replicas != nil {
		s.since = db.slots.Now()
	}
	if outer.home != nil && outer.home.Ref() {
		return new(s)
	}
	both := &struct { // one allocation
		scope scope
		lease core.Lease
	}{scope: s}
	both.scope.lease = &both.lease
	both.lease.Init(ctx, &db.env, name)
	return &both.scope
}

// target is where a context sends a DB's statements.
type target struct {
	home  *core.Lease // nil if there is none
	tx    *core.Tx
	since time.Duration
	modes modes // those that no other outranks
}

func (db *DB) targetOf(ctx context.Context) target {
	return scopeOf(ctx).target(db)
}

func (s *scope) target(db *DB) target {
	for at := s; at != nil; at = at.outer {
		if at.db != db {
			continue
		}
		m := s.modes | at.granted
		if m.has(uncached) {
			m |= primary
		}
		if m.has(uncached|streaming) || db.env.Cache.Disabled {
			m &^= cached
		}
		if m.has(primary) {
			m &^= mayReplica
		}
		if at.tx != nil {
			m &^= cached | parallel | mayReplica
		}
		to := target{home: at.lease, tx: at.tx, since: at.since, modes: m}
		if at.innermost {
			to.tx = to.tx.Innermost()
		}
		return to
	}
	if s != nil {
		return target{modes: s.modes & foreignTx}
	}
	return target{}
}

// with returns a scope inside ctx that adds and drops modes.
func with(ctx context.Context, add, drop modes) *scope {
	s := within(ctx)
	s.modes = s.modes&^drop | add
	return &s
}

// Uncached returns a context whose reads go to the database, and never to a replica. Its writes still invalidate.
func Uncached(ctx context.Context) context.Context { return with(ctx, uncached, cached) }

// Cached returns a context in which a lease from Run or Acquire caches reads, as a request's does.
func Cached(ctx context.Context) context.Context { return with(ctx, cached, uncached) }

// Streaming returns a context for a long-lived handler, such as an event stream. Its reads are not cached, and its
// lease gives the connection back now and after each statement, unless it is pinned.
func Streaming(ctx context.Context) context.Context {
	s := with(ctx, streaming, 0)
	s.eachLease((*core.Lease).KeepYielding)
	return s
}

// Parallel returns a context whose statements use a free connection of the pool at once if the lease's own is in use. Without it,
// only a read does so, and only after it has waited behind a slow statement. They keep the request's cache, tenant, name, totals and
// cancellation.
//
// A statement takes its turn as usual if the pool has no connection free or anyone waits for one, so this never waits for
// the pool. It also does so in a transaction, and once the lease has connection state.
func Parallel(ctx context.Context) context.Context { return with(ctx, parallel, 0) }

// Primary returns a context whose reads are never answered by a replica. The lease then stays on the primary.
func Primary(ctx context.Context) context.Context { return with(ctx, primary, 0) }

// Replica returns a context in which a lease from Run, or of a request that is not GET or HEAD, may read from a replica.
// It does not outrank [Primary].
func Replica(ctx context.Context) context.Context { return with(ctx, mayReplica, 0) }

// SetName names the lease in ctx, for routers that do not set the request's Pattern. The name becomes a metric label,
// so it should come from a small set.
func SetName(ctx context.Context, name string) {
	s := within(ctx)
	s.eachLease(func(l *core.Lease) { l.SetName(name) })
}

// Detach returns a context with the values of ctx but no lease, transaction or cancellation, for work that outlives
// its request.
func Detach(ctx context.Context) context.Context { return withoutLease(context.WithoutCancel(ctx)) }

// withoutLease keeps only what is a fact about the request's client, and no wish of the program's.
func withoutLease(ctx context.Context) context.Context {
	return &scope{Context: ctx, modes: within(ctx).modes & exact}
}

func (s *scope) eachLease(fn func(*core.Lease)) {
	for ; s != nil; s = s.outer {
		if s.lease != nil {
			fn(s.lease)
		}
	}
}
