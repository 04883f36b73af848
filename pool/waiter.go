package pool

import (
	"sync"
	"sync/atomic"
)

// Waiter is a query whose caller waits for a connection. The call that has the connection may send it along with its own, and the
// waiter then finds its answer there when its turn comes. Goroutines may share it. The zero value has withdrawn.
type Waiter struct {
	Sent bool // set by the backend; it belongs to whoever has the connection

	mu      sync.Mutex              // held while the request is in use, and to clear it
	request atomic.Pointer[Request] // nil once the waiter has withdrawn
}

// Offer lets others use a request until Withdraw.
func (w *Waiter) Offer(r *Request) { w.request.Store(r) }

// Withdraw gives the request back to its caller. It waits for any call of Use.
func (w *Waiter) Withdraw() {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.request.Store(nil)
}

// Withdrawn reports whether the caller has stopped waiting.
func (w *Waiter) Withdrawn() bool { return w.request.Load() == nil }

// Use returns what fn says of the request, which fn must not change. The request's arguments may be read only here, and fn must not
// wait for anything. Use reports false if the waiter has withdrawn, or if an argument's own code panics. That panic will recur in the
// waiter's goroutine, where it belongs.
func (w *Waiter) Use(fn func(*Request) bool) bool {
	w.mu.Lock()
	defer w.mu.Unlock()
	defer func() { _ = recover() }()
	r := w.request.Load()
	return r != nil && fn(r)
}
