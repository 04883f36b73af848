package lease

import "time"

// countedTexts bounds how many different statements of one lease are counted.
const countedTexts = 256

// Warnings chooses optional warnings. A zero field leaves its warning off. Each is logged at most once a second.
type Warnings struct {
	// LongHold warns when a lease has held a connection for this long, while it still does.
	LongHold time.Duration
	// Repeats warns when a lease has sent one statement this many times, which is the mark of N+1 queries. Reads that
	// the cache answers do not count.
	Repeats int
}

// WithWarnings turns optional warnings on.
func WithWarnings(w Warnings) Option { return func(db *DB) { db.warnings = w } }

// watchHold starts the clock on a checkout. The caller has the turn.
func (l *lease) watchHold() {
	db := l.db
	if db.warnings.LongHold > 0 {
		l.watch = time.AfterFunc(db.warnings.LongHold, func() {
			db.warn("dblease: a lease has held its connection for a long time", "holder", l.describe(db.now()).String())
		})
	}
}

// count notes that a statement has been sent on the lease's account.
func (l *lease) count(query string) {
	limit, n := l.db.warnings.Repeats, 0
	l.mu.Lock()
	l.activity.totals.Statements++
	if limit > 0 && !l.anonymous {
		if l.repeats == nil {
			l.repeats = map[string]int{}
		}
		if n = l.repeats[query] + 1; n > 1 || len(l.repeats) < countedTexts {
			l.repeats[query] = n
		}
	}
	l.mu.Unlock()
	if n > 0 && n == limit {
		l.db.warn("dblease: a lease keeps sending one statement; fetch its rows together (N+1 queries)",
			"lease", l.describeName(), "times", n, "sql", l.db.info.Mask(query))
	}
}
