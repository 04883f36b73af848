package postgres

import (
	"fmt"

	dberrors "github.com/dblease/dblease/errors"
	"github.com/dblease/dblease/pool"
)

// This file keeps lastval and currval from giving an earlier holder's values.

var errEarlierID = fmt.Errorf("%w whose last ID is surely its own, and an earlier lease's is still on this connection. "+
	"Use RETURNING, or try again", dberrors.ErrNoLease)

// lastIDs is what a checkout knows of its session's sequence values.
type lastIDs struct {
	wrote    bool // the holder may have used a sequence
	inserted bool // and has probably done so
	mingled  bool // and did so while an earlier holder's values were there, which can no longer be discarded
}

// mayDiscardIDs reports whether discarding is worth its cost. It also drops the values that a sequence with a CACHE has set
// aside, which would use that sequence up many times as fast. So a database with one waits until a statement asks for an ID.
func (p *Pool) mayDiscardIDs() bool { return !p.cachesIDs.Load() || p.asksForIDs.Load() }

// hideEarlierIDs discards those values before the holder has any of its own. If it is too late for that, it refuses a
// statement that could see nothing else.
func (c *conn) hideEarlierIDs(s *statement, possible bool) error {
	asks, writes := s.AsksLastWrite || s.found.AsksLastWrite, s.Class.Has(pool.Write|pool.Doubt)
	if asks {
		c.pool.asksForIDs.Store(true)
	}
	switch {
	case !c.session.earlierIDs:
	case (asks || writes) && possible && !c.ids.mingled && c.pool.mayDiscardIDs():
		c.discard(discardIDs)
	case asks && !c.ids.inserted && !s.mayInsert():
		return errEarlierID
	case writes:
		c.ids.mingled = true
	}
	c.ids.wrote = c.ids.wrote || writes
	c.ids.inserted = c.ids.inserted || s.mayInsert()
	return nil
}

// mayInsert reports whether the statement writes, and does more than update or delete.
func (s *statement) mayInsert() bool {
	return s.Class.Has(pool.Doubt) || s.Class.Has(pool.Write) && (s.Inserts.Name != "" || !s.CountsRows)
}
