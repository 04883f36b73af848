package lease

import (
	"cmp"
	"log/slog"
	"sync"
	"time"
)

// warningGap is the least time between two warnings with the same message, so that overload does not flood the log.
const warningGap = time.Second

// Warnings chooses optional warnings. A zero field leaves its warning off. Each is logged at most once a second.
type Warnings struct {
	// LongHold warns when a lease has held a connection for this long, while it still does.
	LongHold time.Duration
	// Repeats warns when a lease has sent one statement this many times, which is the mark of N+1 queries. Reads that
	// the cache answers do not count. The warning gives the file and line that sent the statement.
	Repeats int
}

// WithWarnings turns optional warnings on.
func WithWarnings(w Warnings) Option { return func(db *DB) { db.warnings = w } }

type throttle struct {
	mu   sync.Mutex // guards sent
	sent map[string]throttled
}

type throttled struct {
	next    time.Duration
	skipped int
}

// due reports whether a message may be logged now, and how many like it were not.
func (t *throttle) due(message string, now time.Duration) (skipped int, ok bool) {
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
	if skipped, ok := db.throttle.due(message, db.slots.Now()); ok {
		if skipped > 0 {
			args = append(args, "suppressed", skipped)
		}
		db.Logger().Warn(message, args...)
	}
}
