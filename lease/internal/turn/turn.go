// Package turn lets goroutines use one thing one at a time.
//
// It guarantees that callers get the turn in the order in which they asked, that a wait ends with its context, and that
// no request for a check is missed: after Poke, the check runs again before anyone else gets the turn.
package turn

import (
	"context"
	"errors"
	"slices"
	"sync"
	"sync/atomic"
)

// ErrClosed means that no more turns are given.
var ErrClosed = errors.New("turn: closed")

// Turn is the right to use the thing. The zero value is free. Goroutines may share it.
type Turn struct {
	mu      sync.Mutex // guards all fields, but closed may be read without it
	taken   bool
	poked   bool
	closed  atomic.Bool
	waiters []chan error
}

// Take waits for the turn. It fails with the context's error or ErrClosed.
func (t *Turn) Take(ctx context.Context) error {
	t.mu.Lock()
	switch {
	case t.Closed():
		t.mu.Unlock()
		return ErrClosed
	case !t.taken:
		t.taken = true
		t.mu.Unlock()
		return nil
	}
	answer := make(chan error, 1)
	t.waiters = append(t.waiters, answer)
	t.mu.Unlock()
	select {
	case err := <-answer:
		return err
	case <-ctx.Done():
	}
	t.mu.Lock()
	defer t.mu.Unlock()
	if i := slices.Index(t.waiters, answer); i >= 0 {
		t.waiters = slices.Delete(t.waiters, i, i+1)
		return ctx.Err()
	}
	return <-answer // it came just in time, and the caller will meet its context's end soon enough
}

// Try takes the turn if it is free, and reports whether it did.
func (t *Turn) Try() bool {
	t.mu.Lock()
	defer t.mu.Unlock()
	free := !t.taken && !t.Closed()
	t.taken = t.taken || free
	return free
}

// Give runs check and hands the turn on, even if check panics.
func (t *Turn) Give(check func()) {
	passed := false
	defer func() {
		if !passed {
			t.pass(true)
		}
	}()
	for !passed {
		check()
		passed = t.pass(false)
	}
}

// pass hands the turn on, unless someone has asked for another check and that may still be had.
func (t *Turn) pass(regardless bool) bool {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.poked && !regardless {
		t.poked = false
		return false
	}
	t.taken = len(t.waiters) > 0
	if t.taken {
		t.waiters[0] <- nil
		t.waiters = t.waiters[1:]
	}
	return true
}

// Poke has check run soon, and never waits: it runs now if the turn is free, and otherwise when the turn is given.
func (t *Turn) Poke(check func()) { t.poke(check, false) }

// PokeAndClose does both in one step.
func (t *Turn) PokeAndClose(check func()) { t.poke(check, true) }

// Close fails all present and later calls of Take.
func (t *Turn) Close() {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.closeLocked()
}

func (t *Turn) closeLocked() {
	for _, answer := range t.waiters {
		answer <- ErrClosed
	}
	t.waiters = nil
	t.closed.Store(true)
}

// Closed reports whether no more turns are given.
func (t *Turn) Closed() bool { return t.closed.Load() }

func (t *Turn) poke(check func(), closing bool) {
	t.mu.Lock()
	if closing {
		t.closeLocked()
	}
	free := !t.taken
	t.taken = true
	t.poked = !free
	t.mu.Unlock()
	if free {
		t.Give(check)
	}
}
