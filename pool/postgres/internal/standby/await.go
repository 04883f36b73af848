package standby

import (
	"context"
	"time"

	"github.com/dblease/dblease/pool"
)

// This file has a read wait until its standby has come far enough.

const (
	patience     = 20 * time.Millisecond  // for a standby to catch up
	longPatience = 250 * time.Millisecond // for the primary to answer, and for a standby if the read would wait for the primary's pool too
	trustedFor   = time.Second            // after a poll; since then the standby may have been promoted, or have fallen silent
)

// pause keeps reads from waiting for a standby that has lately been too slow. It grows with each further wait in vain, and shrinks
// with each that succeeds, so one bad moment costs little.
type pause struct {
	length time.Duration
	until  time.Time
}

func (p *pause) active() bool { return time.Now().Before(p.until) }

func (p *pause) note(caughtUp bool) {
	const longest = 2 * time.Second
	if caughtUp {
		p.length /= 2
	} else if !p.active() { // those who have waited together count as one
		p.length = min(max(4*p.length, patience), longest)
		p.until = time.Now().Add(p.length)
	}
}

// Await returns the standby's progress once that meets a need. It reports false if that would take long.
func (s *Standby) Await(ctx context.Context, need pool.Need) (pool.Progress, bool) {
	w := s.watch
	w.want()
	w.mu.Lock()
	defer w.mu.Unlock()
	if s.meetsLocked(need) {
		return s.replayed.progress(), true
	}
	farBehind := s.lag > w.lag+longPatience && time.Since(s.seen.at) < trustedFor
	knownBehind := farBehind || s.pause.active() && s.replayed != w.history.newest()
	if s.problem != "" || knownBehind || !w.awaitSampleLocked(ctx, need) {
		return pool.Progress{}, false
	}
	if !s.meetsLocked(need) && !s.pause.active() {
		s.awaitReplayLocked(ctx, need)
	}
	return s.replayed.progress(), s.meetsLocked(need)
}

func (s *Standby) meetsLocked(need pool.Need) bool {
	return s.watch.serves(s.replayed, need) && time.Since(s.seen.at) < trustedFor
}

// serves reports whether a standby that has replayed a sample meets a need.
func (w *Watch) serves(s sample, need pool.Need) bool {
	return !s.at.IsZero() && s.moves == w.moves.Load() && s.progress().Meets(need)
}

// awaitSampleLocked sees to it that the newest sample serves a need. All who ask while a question is on its way share the next one.
func (w *Watch) awaitSampleLocked(ctx context.Context, need pool.Need) bool {
	sampled := func() bool { return w.serves(w.history.newest(), need) }
	w.waitLocked(ctx, longPatience, func() bool {
		overdue := !w.asking.at.IsZero() && time.Since(w.asking.at) > longPatience
		if sampled() || w.failure != nil || overdue {
			return true
		}
		if !w.serves(w.asking, need) {
			w.asked.send()
		}
		return false
	})
	return sampled()
}

func (s *Standby) awaitReplayLocked(ctx context.Context, need pool.Need) {
	limit := patience
	if s.watch.primary.Full() {
		limit = longPatience
	}
	s.watch.waitLocked(ctx, limit, func() bool {
		if s.meetsLocked(need) || s.problem != "" {
			return true
		}
		s.asked.send()
		return false
	})
	if ctx.Err() == nil {
		s.pause.note(s.meetsLocked(need))
	}
}

// waitLocked calls done after each answer from a server, until it reports true or the time is up. It lets go of the mutex in between.
func (w *Watch) waitLocked(ctx context.Context, limit time.Duration, done func() bool) {
	if done() {
		return
	}
	if deadline, ok := ctx.Deadline(); ok { // most of the caller's time is for the primary, if this wait is in vain
		limit = min(limit, time.Until(deadline)/4)
	}
	timer := time.NewTimer(limit)
	defer timer.Stop()
	for waiting := true; waiting; waiting = waiting && !done() {
		changed := w.changed
		w.mu.Unlock()
		select {
		case <-changed:
		case <-timer.C:
			waiting = false
		case <-ctx.Done():
			waiting = false
		}
		w.mu.Lock()
	}
}
