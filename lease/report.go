package lease

import (
	"context"
	"errors"
	"time"

	dberrors "github.com/dblease/dblease/errors"
	"github.com/dblease/dblease/lease/internal/core"
)

// listener turns what the core's parts report into events, warnings and totals.
type listener struct{ db *DB }

func (l listener) CheckedOut(ctx context.Context, h *core.Holder, wait time.Duration, err error) {
	if err != nil && errors.Is(err, dberrors.ErrConnectionTimeout) {
		l.db.warn("dblease: the pool is exhausted", "lease", h.Name(), "error", err)
	}
	l.db.observe(ctx, h.Lease(), Event{Kind: EventCheckout, Duration: wait, Err: err})
}

func (l listener) Released(h *core.Holder, use core.Use) {
	counter := &l.db.counters[h.Slot()]
	counter.held.Add(int64(use.Held))
	counter.idle.Add(int64(use.Idle))
	counter.pinned.Add(int64(use.Pinned))
	l.db.observe(context.Background(), h.Lease(), Event{Kind: EventRelease, Duration: use.Held})
}

func (l listener) HeldLong(h *core.Holder) {
	l.db.warn("dblease: a lease has held its connection for a long time", "holder", h.Describe().String())
}

func (l listener) Stalled(h *core.Holder) {
	l.db.warn("dblease: the write-ahead log keeps growing, because a reader blocks its checkpoint",
		"readers", l.db.slots.Holders(h))
}

func (l listener) Leaked(home *core.Lease, tx, rows bool) {
	l.db.Logger().Warn("dblease: a lease ended with rows or a transaction still open; "+
		"rows were closed and the transaction rolled back", "lease", home.Name(), "transaction", tx, "rows", rows)
	l.db.observe(context.Background(), home, Event{Kind: EventLeak})
}

func (l listener) Ended(home *core.Lease) {
	l.db.observe(context.Background(), home, Event{Kind: EventEnd})
}

// report counts a call that has reached the database, and tells the observers.
func (c *call) report(err error) {
	db, e := c.db, Event{Kind: EventBoundary, Duration: c.Took, LockWait: c.LockWait, Err: err}
	switch {
	case c.Op.IsStatement():
		db.counters[c.ran.Slot()].statements.Add(1)
		if c.replica != nil {
			c.replica.reads.Add(1)
			e.Replica = c.replica.Name()
		}
		if limit := db.warnings.Repeats; limit > 0 && c.home != nil && c.home.Repeat(c.SQL) == limit {
			db.warn("dblease: a lease keeps sending one statement; fetch its rows together (N+1 queries)",
				"lease", c.home.Name(), "times", limit, "sql", db.info.Mask(c.SQL), "at", callSite())
		}
		e.Kind = EventStatement
		e.query = c.SQL
		if c.Op == core.Raw {
			return
		}
	case c.Op == core.Rollback:
		e.query = "ROLLBACK"
	case c.Op == core.Begin && c.Tx == nil:
		e.query = "BEGIN"
	case c.Op == core.Begin:
		e.query = "SAVEPOINT"
	case c.Tx.Nested():
		e.query = "RELEASE"
	default:
		e.query = "COMMIT"
	}
	db.observe(c.Ctx, c.ran.Lease(), e)
}
