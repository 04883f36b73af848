package source

import (
	"math/rand/v2"
	"sync"
	"time"
)

const (
	minBackoff = 20 * time.Millisecond
	maxBackoff = 500 * time.Millisecond
)

// backoff spaces out attempts to connect while they fail. Callers in between get the last failure at once.
type backoff struct {
	mu    sync.Mutex // guards all fields
	err   error
	delay time.Duration
	next  time.Time
}

// repeated is a failure that backoff has remembered.
type repeated struct{ error }

func (r repeated) Unwrap() error { return r.error }

// holdBack returns the last failure, unless it is time for another attempt.
func (b *backoff) holdBack() error {
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.err == nil {
		return nil
	}
	if time.Now().Before(b.next) {
		return repeated{b.err}
	}
	b.delay = min(2*b.delay, maxBackoff)
	b.next = time.Now().Add(b.delay/2 + rand.N(b.delay/2))
	return nil
}

func (b *backoff) fail(err error) {
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.err == nil {
		b.delay = minBackoff
		b.next = time.Time{} // one failure may be chance, so the next attempt goes ahead
	}
	b.err = err
}

func (b *backoff) succeed() {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.err = nil
}
