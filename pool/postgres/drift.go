package postgres

import (
	"github.com/dblease/dblease/internal/classify"
	"github.com/dblease/dblease/pool"
)

// The server decides what a statement's names and literals mean when it parses it, by the settings of that moment. So a holder
// that has changed those settings itself neither uses nor adds the kept statements that holders share.

// unseenSettings stands for whatever a function, a trigger or a hook may have set.
const unseenSettings = classify.BuiltinSettings << 1

// drift is how far a holder may have moved its session's settings from those that it was given.
type drift struct {
	lasting classify.Settings // until the session is reset
	local   classify.Settings // until the transaction ends

	lastRun     string
	needsReset  bool // something has run that may have left state, though its class does not say so
	shapedPlans bool // a function may have kept plans that it made under settings which are not known
}

func (d *drift) changed() classify.Settings { return d.lasting | d.local }

// shares reports whether a statement may be one of those that holders share.
func (c *conn) shares(s *statement) bool {
	changed := c.drift.changed()
	switch {
	case s.private, changed.Has(unseenSettings):
		return false
	case !c.session.named:
		return true // only its types are kept, and those depend on nothing but the search path
	}
	return !changed.Has(classify.BuiltinSettings) && (!changed.Has(classify.CustomSettings) || !s.found.FoldsSettings)
}

// mayLeaveState reports whether a statement may set state through something that its class leaves out, such as a trigger.
func (s *statement) mayLeaveState() bool {
	return s.found.MaySetState || s.Opaque || s.Reauthorizes
}

// noteDrift follows the settings that a statement may change.
func (c *conn) noteDrift(s *statement) {
	d, hidden := &c.drift, s.mayLeaveState()
	if s.found.KeepsPlans && (s.Sets | s.found.Sets).Has(classify.BuiltinSettings) {
		d.shapedPlans = true
	}
	changes := s.Sets | s.found.Sets
	// Nothing has been prepared since a statement that follows itself last ran, so a loop need not prepare it each time.
	repeated := s.query != "" && s.query == d.lastRun && !s.Script && d.lasting.Has(unseenSettings)
	d.lastRun = s.query
	if s.Class.Has(pool.Doubt) && !repeated || hidden && !d.lasting.Has(unseenSettings) {
		changes |= unseenSettings
	}
	if hidden {
		d.needsReset = true
	}
	if hidden || s.Class.Has(pool.State|pool.Doubt) {
		d.lasting |= changes
	}
	if changes != 0 {
		d.local |= changes
		c.session.renew()
	}
}

// settleDrift follows anything that may have ended a transaction or undone part of one, and with it the settings made there.
func (c *conn) settleDrift() {
	if c.drift.local == 0 {
		return
	}
	c.session.renew()
	if !c.inTx() {
		c.drift.local = 0
	}
}
