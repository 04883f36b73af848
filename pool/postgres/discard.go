package postgres

import (
	"context"
	"slices"
	"strings"

	"github.com/dblease/dblease/internal/classify"
	"github.com/dblease/dblease/pool"
)

// A session keeps two things that no statement's class shows: the last values of its sequences, and the plans of its PL/pgSQL
// functions. A reset after every lease would cost a round trip. So they are discarded along with the first statement that could
// see what another caller has left there.

const (
	discardIDs   = "DISCARD SEQUENCES"
	discardPlans = "DISCARD PLANS"
)

// planScope holds the settings under which a session's functions have made their plans. The zero value means that they have none.
type planScope struct {
	made            bool
	builtin, custom string
}

// leftovers is what a checkout knows of the discarding.
type leftovers struct {
	discards  []string  // that must come before the current statement
	queued    bool      // they are among the pending riders
	nextPlans planScope // holds once they have run
	queried   bool      // the open transaction has its snapshot
}

// unknownPlans differs from every scope that settings give.
const unknownPlans = "?"

// discardLeftovers comes before each statement.
func (c *conn) discardLeftovers(ctx context.Context, s *statement) error {
	status := c.pgx.PgConn().TxStatus()
	c.leftovers = leftovers{queried: c.queried}
	if status == 'E' && !s.Script { // it will fail, or only end the transaction
		return nil
	}
	// Discarding takes a transaction's snapshot, which a script may not want before it has taken a lock or set the isolation level.
	// So if a transaction starts with anything but a query, all is discarded before it begins.
	if status == 'I' && !s.Queries && (c.unbegun() || s.Begins) {
		c.discardAll()
	}
	possible := status == 'I' || status == 'T' && (s.Queries || !s.Script || c.queried)
	c.queried = c.queried || s.Queries && c.inTx()
	if err := c.hideEarlierIDs(s, possible); err != nil {
		return err
	}
	c.hideOtherPlans(s, possible)
	if s.Queries || len(c.discards) == 0 { // they ride with it
		return nil
	}
	if c.pool.cfg.TransactionPooling && (s.Script || !s.Begins) {
		c.wrap() // so that they reach the statement's own server connection
	}
	if c.unbegun() {
		c.pending = slices.Concat([]rider{{sql: "BEGIN"}}, c.discardRiders(), []rider{{sql: "COMMIT"}}, c.pending)
		c.queued = true
		return nil
	}
	err := c.discardNow(ctx)
	c.unsent = err != nil
	return err
}

func (c *conn) discardAll() {
	if c.session.earlierIDs && !c.ids.mingled && c.pool.mayDiscardIDs() {
		c.discard(discardIDs)
	}
	if c.session.plans.made {
		c.discard(discardPlans)
	}
}

func (l *leftovers) discard(statement string) {
	if !slices.Contains(l.discards, statement) {
		l.discards = append(l.discards, statement)
	}
}

// discardRiders returns the discards that have yet to be sent.
func (l *leftovers) discardRiders() (riders []rider) {
	if l.queued {
		return nil
	}
	for _, statement := range l.discards {
		riders = append(riders, rider{sql: statement})
	}
	return riders
}

// hideOtherPlans is for a statement that may run a function's plans, which like a kept statement are shaped by the settings.
func (c *conn) hideOtherPlans(s *statement, possible bool) {
	unread := s.Class.Has(pool.Doubt) || s.found.MaySetState // it runs code that may do anything
	if !s.found.KeepsPlans && !unread {
		return
	}
	was, changed := c.session.plans, c.drift.changed()
	now := planScope{made: true, builtin: c.settings.builtin, custom: c.settings.custom}
	if changed.Has(classify.BuiltinSettings | unseenSettings) {
		now.builtin += c.session.uniqueScope()
	}
	if changed != 0 {
		now.custom += c.session.uniqueScope()
	}
	if !s.found.FoldsSettings && !unread {
		now.custom = was.custom
	}
	if was.made && was != now || c.pool.cfg.TransactionPooling { // where other clients use the same server connection
		c.session.plans = planScope{made: true, builtin: unknownPlans}
		if possible {
			c.discard(discardPlans)
		}
	} else if !slices.Contains(c.discards, discardPlans) {
		c.session.plans = now
	}
	c.nextPlans = now
	if s.Class.Has(pool.Doubt) {
		c.drift.shapedPlans = true
	}
}

// discardNow is for a statement that nothing can ride with.
func (c *conn) discardNow(ctx context.Context) error {
	if len(c.discards) == 0 || c.queued {
		return nil
	}
	err := c.pgx.PgConn().Exec(ctx, strings.Join(c.discards, ";")).Close()
	c.noteDiscards(err)
	return err
}

// noteDiscards follows what they were sent with. After a failure they may not have run, so they are sent again.
func (c *conn) noteDiscards(err error) {
	if err == nil && slices.Contains(c.discards, discardIDs) {
		c.session.earlierIDs = false
	}
	if err == nil && slices.Contains(c.discards, discardPlans) {
		c.session.plans = c.nextPlans
	} else if err != nil && c.nextPlans.made && c.session.plans != c.nextPlans {
		c.session.plans = planScope{made: true, builtin: unknownPlans}
	}
	c.discards = nil
}

// leaveLeftovers comes when what the holder has left on the session becomes an earlier holder's.
func (c *conn) leaveLeftovers() {
	if c.ids.wrote && !c.pool.cfg.TransactionPooling {
		c.session.earlierIDs = true
	}
	c.ids = lastIDs{}
	if c.drift.shapedPlans {
		c.session.plans = planScope{made: true, builtin: unknownPlans}
	}
}
