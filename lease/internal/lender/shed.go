package lender

import (
	"context"
	"sync/atomic"
	"time"
)

// In a long queue, callers get their connection just as they give up, and nobody's work is finished. The sign of that is
// that most of those who waited long are cancelled while they hold the connection. The remedy is to refuse waiters at half
// that wait, which leaves the others time to finish.

const (
	longWait = 20 * time.Millisecond // a shorter one is not why a caller gave up
	jury     = 16                    // checkouts after long waits that make one verdict
)

// shedder decides how long a first checkout may wait. It starts afresh whenever the queue is empty.
type shedder struct {
	limit        time.Duration // 0 unless it is shedding
	seen, hungUp int
	waited       time.Duration // by those who hung up
	held, wasted time.Duration // by all, and by those
}

// note takes the outcome of a checkout that followed a long wait.
func (s *shedder) note(waited, held time.Duration, hungUp bool) {
	if s.limit > 0 && waited > s.limit+s.limit/4+longestGap {
		return // it was granted before the limit fell
	}
	s.held += held
	if s.seen++; hungUp && waited >= held/4 { // otherwise its own work was too slow, and no limit would help
		s.hungUp, s.waited, s.wasted = s.hungUp+1, s.waited+waited, s.wasted+held
	}
	if s.seen < jury {
		return
	}
	limit := s.limit
	if s.hungUp > jury/2 || s.hungUp > jury/8 && s.wasted > s.held/4 { // a few slow requests can waste as much as many
		limit = s.waited / time.Duration(s.hungUp) / 2
	}
	*s = shedder{limit: limit}
}

// Group is the holders of one job runner. They go first while they have less than a quarter of the pool.
type Group struct{ held atomic.Int32 }

type groupKey struct{}

// WithGroup returns a context whose checkouts form a new group.
func WithGroup(ctx context.Context) context.Context {
	return context.WithValue(ctx, groupKey{}, new(Group))
}
