// Package turn lets goroutines use one thing one at a time.
//
// It guarantees that callers get the turn in the order in which they asked, unless one who has the turn changes that order. A wait
// ends with its context, and no request for a check is missed: after Poke, the check runs again before anyone else gets the turn.
package turn

import (
	"context"
	"errors"
	"slices"
	"sync"
	"sync/atomic"
)

var (
	// ErrClosed means that no more turns are given.
	ErrClosed = errors.New("turn: closed")
	// ErrDismissed ends the wait of one who has been named to Dismiss.
	ErrDismissed = errors.New("turn: dismissed")
)

// Turn is the right to use the thing. A waiter may leave a Note, which says what it wants. The zero value is free. Goroutines may
// share it.
type Turn[Note any] struct {
	mu      sync.Mutex // guards all fields, but closed may be read without it
	taken   bool
	poked   bool
	closed  atomic.Bool
	waiters []waiter[Note]
	chore   func() // comes before all waiters, and after Close too
}

type waiter[Note any] struct {
	answer chan error
	note   *Note
}

// Take waits for the turn, with a note that may be nil. It fails with the context's error, ErrClosed or ErrDismissed.
func (t *Turn[Note]) Take(ctx context.Context, note *Note) error {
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
	t.waiters = append(t.waiters, waiter[Note]{answer, note})
	t.mu.Unlock()
	select {
	case err := <-answer:
		return err
	case <-ctx.Done():
	}
	t.mu.Lock()
	defer t.mu.Unlock()
	if i := slices.IndexFunc(t.waiters, func(w waiter[Note]) bool { return w.answer == answer }); i >= 0 {
		t.waiters = slices.Delete(t.waiters, i, i+1)
		return ctx.Err()
	}
	return <-answer // it came just in time, and the caller will meet its context's end soon enough
}

// Try takes the turn if it is free, and reports whether it did.
func (t *Turn[Note]) Try() bool {
	t.mu.Lock()
	defer t.mu.Unlock()
	free := !t.taken && !t.Closed()
	t.taken = t.taken || free
	return free
}

// Give runs check and hands the turn on, even if check panics.
func (t *Turn[Note]) Give(check func()) {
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
func (t *Turn[Note]) pass(regardless bool) bool {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.poked && !regardless {
		t.poked = false
		return false
	}
	switch {
	case t.chore != nil:
		go t.chore()
		t.chore = nil
	case len(t.waiters) > 0:
		t.waiters[0].answer <- nil
		t.waiters[0] = waiter[Note]{}
		t.waiters = t.waiters[1:]
	default:
		t.taken = false
	}
	return true
}

// GiveNextTo makes the next turn that of a new goroutine, which runs chore. The caller has the turn, and chore must Give it.
func (t *Turn[Note]) GiveNextTo(chore func()) {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.chore = chore
}

// Notes returns the notes of the first waiters, up to a limit.
func (t *Turn[Note]) Notes(limit int) (notes []*Note) {
	t.mu.Lock()
	defer t.mu.Unlock()
	first := t.waiters[:min(limit, len(t.waiters))]
	notes = slices.Grow(notes, len(first))
	for _, w := range first {
		if w.note != nil {
			notes = append(notes, w.note)
		}
	}
	return notes
}

// Favour moves some of the first waiters, up to a limit, before the others. They keep their order. The caller has the turn.
func (t *Turn[Note]) Favour(limit int, favoured func(*Note) bool) {
	t.mu.Lock()
	defer t.mu.Unlock()
	front := 0
	for i, w := range t.waiters[:min(limit, len(t.waiters))] {
		if w.note != nil && favoured(w.note) {
			copy(t.waiters[front+1:], t.waiters[front:i])
			t.waiters[front] = w
			front++
		}
	}
}

// Dismiss ends the wait of whoever has left a note, and reports whether it was still waiting.
func (t *Turn[Note]) Dismiss(note *Note) bool {
	t.mu.Lock()
	defer t.mu.Unlock()
	i := slices.IndexFunc(t.waiters, func(w waiter[Note]) bool { return w.note == note })
	if i >= 0 {
		t.waiters[i].answer <- ErrDismissed
		t.waiters = slices.Delete(t.waiters, i, i+1)
	}
	return i >= 0
}

// Poke has check run soon, and never waits: it runs now if the turn is free, and otherwise when the turn is given.
func (t *Turn[Note]) Poke(check func()) { t.poke(check, false) }

// PokeAndClose does both in one step.
func (t *Turn[Note]) PokeAndClose(check func()) { t.poke(check, true) }

// Close fails all present and later calls of Take.
func (t *Turn[Note]) Close() {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.closeLocked()
}

func (t *Turn[Note]) closeLocked() {
	for _, w := range t.waiters {
		w.answer <- ErrClosed
	}
	t.waiters = nil
	t.closed.Store(true)
}

// Closed reports whether no more turns are given.
func (t *Turn[Note]) Closed() bool { return t.closed.Load() }

func (t *Turn[Note]) poke(check func(), closing bool) {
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
