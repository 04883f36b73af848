package postgres

import (
	"context"
	"slices"
	"strings"

	"github.com/dblease/dblease/internal/classify"
)

// A session keeps two things that no statement's class shows: the last values of its sequences, and the plans of its PL/pgSQL
// functions. A reset after every lease would cost a round trip. So they are discarded along with the first statement that could
// see what another caller has left there.

const (
	discardIDs   = "DISCARD SEQUENCES"
	discardPlans = "DISCARD PLANS"
)

// planScope holds the settings under which a session's functions have made their plans.
type planScope struct{ builtin, custom string }

// unknownPlans differs from every scope that settings give.
const unknownPlans = "?"

// discardLeftovers comes before each statement.
func (c *conn) discardLeftovers(ctx context.Context, s *statement) error {
	c.discards = nil
	// Discarding takes a transaction's snapshot, so there it must not come before a script that sets the isolation level.
	status := c.pgx.PgConn().TxStatus()
	possible := status == 'I' || status == 'T' && (s.Queries || !s.Isolates)
	if status == 'E' && !s.Script { // it will fail, or only end the transaction
		return nil
	}
	if err := c.hideEarlierIDs(s, possible); err != nil {
		return err
	}
	c.hideOtherPlans(s, possible)
	if s.Queries {
		return nil // they ride with it
	}
	err := c.discardNow(ctx)
	c.unsent = err != nil
	return err
}

// hideOtherPlans is for a statement that may run a function's plans, which like a kept statement are shaped by the settings.
func (c *conn) hideOtherPlans(s *statement, possible bool) {
	if !s.found.KeepsPlans && !s.found.MaySetState {
		return
	}
	was, now, changed := c.session.plans, planScope{c.settings.builtin, c.settings.custom}, c.drift.changed()
	if changed.Has(classify.BuiltinSettings) {
		now.builtin += c.session.uniqueScope()
	}
	if !s.found.FoldsSettings {
		now.custom = was.custom
	} else if changed != 0 {
		now.custom += c.session.uniqueScope()
	}
	othersToo := c.pool.cfg.TransactionPooling && (now.builtin != "" || s.found.FoldsSettings) // they use the same server connection
	if was != now || othersToo {
		c.session.plans.builtin = unknownPlans
		c.nextPlans = now
		if possible {
			c.discards = append(c.discards, discardPlans)
		}
	}
	if changed.Has(unseenSettings) && s.found.KeepsPlans {
		c.drift.shapedPlans = true
	}
}

// discardNow is for a statement that nothing can ride with.
func (c *conn) discardNow(ctx context.Context) error {
	if len(c.discards) == 0 {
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
		c.session.plans.builtin = unknownPlans
	}
}
