package lease

import (
	"cmp"
	"context"
	"log/slog"
	"sync"
	"time"
)

// warningGap is the least time between two warnings with the same message, so that overload does not flood the log.
const warningGap = time.Second

type throttle struct {
	mu   sync.Mutex // guards sent
	sent map[string]throttled
}

type throttled struct {
	next    time.Duration
	skipped int
}

// admit reports whether a message may be logged now, and how many like it were not.
func (t *throttle) admit(message string, now time.Duration) (skipped int, ok bool) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.sent == nil {
		t.sent = map[string]throttled{}
	}
	last := t.sent[message]
	if now < last.next {
		t.sent[message] = throttled{last.next, last.skipped + 1}
		return 0, false
	}
	t.sent[message] = throttled{next: now + warningGap}
	return last.skipped, true
}

// Logger returns the logger that the DB's warnings go to.
func (db *DB) Logger() *slog.Logger { return cmp.Or(db.logger, slog.Default()) }

// warn logs a constant message, unless it has just done so.
func (db *DB) warn(message string, args ...any) {
	if skipped, ok := db.throttle.admit(message, db.now()); ok {
		if skipped > 0 {
			args = append(args, "suppressed", skipped)
		}
		db.Logger().Warn(message, args...)
	}
}

// reportLeak warns, once for a lease and its spares, of what was left open at its end.
func (l *lease) reportLeak(tx, rows bool) {
	home := cmp.Or(l.owner, l)
	home.mu.Lock()
	repeat := home.leaked
	home.leaked = true
	home.mu.Unlock()
	if !repeat {
		l.db.Logger().Warn("dblease: a lease ended with rows or a transaction still open; "+
			"rows were closed and the transaction rolled back",
			"lease", home.describeName(), "transaction", tx, "rows", rows)
		l.db.observe(context.Background(), home, Event{Kind: EventLeak})
	}
}
