// Package schema is the part of following the schema that both backends share: which version is current, when to look
// for another process's changes, and which tables a connection has written meanwhile.
package schema

import (
	"cmp"
	"slices"
	"sync/atomic"
	"time"

	"github.com/dblease/dblease/pool"
)

// One connection looks again after 100 times what the last look took, within these bounds. If that has not finished a
// moment later, every connection looks, rather than rely on it.
const (
	shortestGap, longestGap = time.Second, 1800 * time.Millisecond
	moment                  = 150 * time.Millisecond
	trustFor                = longestGap + moment
)

// Version is the schema between two changes, with what a backend has learnt of it.
type Version[K any] struct {
	Number   uint64 // differs from that of every other version, and is never 0
	Outdated atomic.Bool
	Known    K
}

// Watch follows one database's schema. Goroutines may share it.
type Watch[K any] struct {
	init     func(*K)
	epoch    time.Time
	current  atomic.Pointer[Version[K]]
	versions atomic.Uint64
	altering atomic.Int32 // connections that have sent DDL which they have not yet announced
	// Times since epoch: the start of the last look that finished, of the last that began, and the last Doubt.
	looked, looking, doubted atomic.Int64
	cost                     atomic.Int64 // of the last look
}

// NewWatch returns a watch that calls init for each new version.
func NewWatch[K any](init func(*K)) *Watch[K] {
	w := &Watch[K]{init: init, epoch: time.Now().Add(-trustFor)}
	w.Advance()
	return w
}

// Current returns the current version.
func (w *Watch[K]) Current() *Version[K] { return w.current.Load() }

// Number returns the number of the current version.
func (w *Watch[K]) Number() uint64 { return w.Current().Number }

// Advance forgets all that is known, because the schema has changed.
func (w *Watch[K]) Advance() {
	next := &Version[K]{Number: w.versions.Add(1)}
	w.init(&next.Known)
	if last := w.current.Swap(next); last != nil {
		last.Outdated.Store(true)
	}
}

// Doubt makes the next statement look, because the schema may have changed.
func (w *Watch[K]) Doubt() { w.doubted.Store(int64(w.Now())) }

// Due reports whether the caller must look for changes now. If so, it passes the returned time to Looked afterwards.
func (w *Watch[K]) Due() (now time.Duration, due bool) {
	now = w.Now()
	age := now - time.Duration(w.looked.Load())
	if w.doubted.Load() > w.looked.Load() {
		return now, true
	}
	gap := min(max(100*time.Duration(w.cost.Load()), shortestGap), longestGap)
	if age < gap {
		return now, false
	}
	began := w.looking.Load()
	return now, age >= gap+moment || now-time.Duration(began) >= gap && w.looking.CompareAndSwap(began, int64(now))
}

// Trust says how far what is known of the schema can be relied on.
type Trust uint8

// The degrees of trust.
const (
	Fresh   Trust = iota
	Aging         // it still holds, but a look must start now to end in time
	Doubted       // this process may have changed the schema since the last look
	Expired       // the last look is too old
)

// Trust is Due for a backend whose looks take long, and so run in the background.
func (w *Watch[K]) Trust() Trust {
	looked, cost := w.looked.Load(), time.Duration(w.cost.Load())
	age := w.Now() - time.Duration(looked)
	gap := min(max(100*cost, shortestGap), longestGap-2*cost)
	switch {
	case age > trustFor:
		return Expired
	case w.doubted.Load() > looked:
		return Doubted
	case age >= gap:
		return Aging
	}
	return Fresh
}

// Now reads the watch's clock, whose times Looked takes.
func (w *Watch[K]) Now() time.Duration { return time.Since(w.epoch) }

// Looked records a look that began at the given time.
func (w *Watch[K]) Looked(began time.Duration) {
	w.cost.Store(int64(w.Now() - began))
	w.looked.Store(int64(began))
}

// mostTables bounds a set. A larger one stands for all tables.
const mostTables = 256

// Union adds more to set, which it may change.
func Union(set pool.Tables, more ...pool.Table) pool.Tables {
	for _, table := range more {
		if len(set) >= mostTables {
			return pool.AllTables()
		}
		if !slices.Contains(set, table) {
			set = append(set, table)
		}
	}
	return set
}

// Changes is what one connection has written and not yet reported. It belongs to the connection's holder.
type Changes[K any] struct {
	tables   pool.Tables
	since    *Version[K] // by which the first of them was found
	altering bool
	unsure   bool // its open transaction may hold DDL that no text showed
}

// Add notes a statement's tables, as the given version has them.
func (c *Changes[K]) Add(by *Version[K], tables pool.Tables) {
	c.tables = Union(c.tables, tables...)
	c.since = cmp.Or(c.since, by)
}

// Peek returns the tables so far. The result is valid until the next call.
func (c *Changes[K]) Peek() pool.Tables { return c.tables }

// Take returns the tables, and forgets them unless a transaction is open. If the schema may have changed since they were
// found, a write may have reached any other.
func (c *Changes[K]) Take(w *Watch[K], inTx bool) pool.Tables {
	tables, since := c.tables, c.since
	if !inTx {
		c.tables = tables[:0]
		c.since = nil
	}
	if len(tables) > 0 && (w.altering.Load() > 0 || since != w.Current() || w.Now()-time.Duration(w.looked.Load()) > trustFor) {
		return pool.AllTables()
	}
	return tables
}

// Forget drops the tables, whose changes have been rolled back.
func (c *Changes[K]) Forget() {
	c.tables = c.tables[:0]
	c.since = nil
}

// Altering comes before DDL is sent.
func (c *Changes[K]) Altering(w *Watch[K]) {
	if !c.altering {
		c.altering = true
		w.altering.Add(1)
	}
}

// MayHaveAltered follows a call that may have run DDL. It has the pool look now, and again when any transaction ends.
func (c *Changes[K]) MayHaveAltered(w *Watch[K], inTx bool) {
	w.Doubt()
	c.unsure = inTx
}

// Altered reports whether the connection has sent DDL that others may not see yet.
func (c *Changes[K]) Altered() bool { return c.altering }

// Settle announces the connection's DDL, if there is any. It comes after that statement, which the connection itself
// sees at once, and again at each boundary of its transaction, where the change reaches the others or is undone.
func (c *Changes[K]) Settle(w *Watch[K], inTx bool) {
	if c.unsure {
		c.MayHaveAltered(w, inTx)
	}
	if !c.altering {
		return
	}
	w.Advance()
	if !inTx {
		c.altering = false
		w.altering.Add(-1)
	}
}
