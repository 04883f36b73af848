package core

import (
	"context"
	"time"

	"github.com/dblease/dblease/internal/lender"
	"github.com/dblease/dblease/internal/writelock"
	"github.com/dblease/dblease/lease/internal/fresh"
	"github.com/dblease/dblease/pool"
	"github.com/dblease/dblease/reqcache"
)

// Env is what all leases of a DB share. It never changes once one has begun.
type Env struct {
	Primary *Source
	Cache   reqcache.Config
	Changes *fresh.Log

	SetUp    SetUp         // nil without WithSetup
	LongHold time.Duration // after which the listener hears of a checkout, unless it is 0
	Listener Listener
}

// Listener hears what leases and holders do. It decides nothing, and is called with no mutex held.
type Listener interface {
	CheckedOut(ctx context.Context, h *Holder, wait time.Duration, err error)
	Released(h *Holder, use Use)
	HeldLong(h *Holder)
	Stalled(h *Holder)              // some reader keeps the engine from trimming its log
	Leaked(l *Lease, tx, rows bool) // at most once for a lease
	Ended(l *Lease)
}

// Source is a pool from which holders take connections: the primary, or a replica. It never changes.
type Source struct {
	Slots *lender.Lender

	env       *Env
	pool      pool.Pool
	info      pool.Info
	writeLock *writelock.Lock // nil unless writers queue
}

// NewSource returns the source for a pool.
func (env *Env) NewSource(p pool.Pool) *Source {
	return &Source{Slots: p.Slots(), env: env, pool: p, info: p.Info(), writeLock: p.WriteLock()}
}
