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
	wrote   bool // the holder may have used a sequence
	mingled bool // and did so while an earlier holder's values were there, which can no longer be discarded
}

// mayDiscardIDs reports whether discarding is worth its cost. It also drops the values that a sequence with a CACHE has set
// aside, which would use that sequence up many times as fast. So a database with one waits until a statement asks for an ID.
func (p *Pool) mayDiscardIDs() bool { return !p.cachesIDs.Load() || p.asksForIDs.Load() }

// hideEarlierIDs discards those values before the holder has any of its own, or else refuses a statement that would see them.
func (c *conn) hideEarlierIDs(s *statement, possible bool) error {
	asks, writes := s.AsksLastWrite || s.found.AsksLastWrite, s.Class.Has(pool.Write|pool.Doubt)
	if asks {
		c.pool.asksForIDs.Store(true)
	}
	switch {
	case !c.session.earlierIDs:
	case (asks || writes) && possible && !c.ids.mingled && c.pool.mayDiscardIDs():
		c.discards = append(c.discards, discardIDs)
	case asks:
		return errEarlierID
	case writes:
		c.ids.mingled = true
	}
	c.ids.wrote = c.ids.wrote || writes
	return nil
}
