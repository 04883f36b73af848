package view

import (
	"crypto/rand"

	"github.com/dblease/dblease/internal/classify"
	"github.com/dblease/dblease/pool"
)

// The server decides what a statement's names and literals mean when it parses it, by the settings of that moment. So a holder
// that has changed those settings itself neither uses nor adds the prepared statements that holders share.

// Unseen stands for whatever a function, a trigger or a hook may have set.
const Unseen = classify.BuiltinSettings << 1

// drift is how far a holder may have moved its connection's settings from those that it was given.
type drift struct {
	lasting classify.Settings // until the connection is reset
	local   classify.Settings // until the transaction ends

	lastRun    string // the text of the last statement
	needsReset bool   // something has run that may have left state, though its class does not say so
}

// ownScope stands for a connection's temporary objects and its holder's own settings, as they are now.
type ownScope struct {
	changes uint64
	text    string // unique; made when it is first needed
}

func (o *ownScope) renew() {
	o.changes++
	o.text = ""
}

func (o *ownScope) String() string {
	if o.text == "" {
		o.text = rand.Text()
	}
	return o.text
}

// Drift returns the settings that the holder may have changed.
func (v *View) Drift() classify.Settings { return v.drift.lasting | v.drift.local }

// NeedsReset reports whether a trigger or the like may have left state on the connection.
func (v *View) NeedsReset() bool { return v.drift.needsReset }

// RequireReset makes NeedsReset report true.
func (v *View) RequireReset() { v.drift.needsReset = true }

// HookRan says that a hook has sent statements before the holder's first, which may have set a role or anything else.
func (v *View) HookRan() { v.drift.lasting = Unseen }

// Epoch returns how often the schema has changed, and how often the connection's own objects and settings have.
func (v *View) Epoch() (schema, own uint64) { return v.schema.Number(), v.own.changes }

// Scope returns all that decides how the server reads a statement, apart from its text. own says that this includes something of
// the holder's own. planned says that the server would keep the statement's plan, and not just tell its types.
func (v *View) Scope(s *Statement, planned bool) (scope string, own bool) {
	scope = s.path + v.settings.Builtin
	if s.Found.FoldsSettings || s.Class.Has(pool.Doubt) && s.private {
		scope += v.settings.Custom
	}
	if v.shares(s, planned) {
		return scope, false
	}
	return scope + v.own.String(), true
}

func (v *View) shares(s *Statement, planned bool) bool {
	changed := v.Drift()
	switch {
	case s.private, changed.Has(Unseen):
		return false
	case !planned:
		return true // its types depend on nothing but the search path
	case changed.Has(classify.BuiltinSettings):
		return false
	}
	return !changed.Has(classify.CustomSettings) || !s.Found.FoldsSettings
}

// PlanScope is Scope for the plans that a function would make now. It gives the server's own settings and the custom ones apart.
func (v *View) PlanScope() (builtin, custom string) {
	builtin, custom = v.settings.Builtin, v.settings.Custom
	if v.Drift().Has(classify.BuiltinSettings | Unseen) {
		builtin += v.own.String()
	}
	if v.Drift() != 0 {
		custom += v.own.String()
	}
	return builtin, custom
}

// NoteDrift follows the settings that a statement may change. Follow calls it, but a batch needs it before it runs too.
func (v *View) NoteDrift(s *Statement) {
	d := &v.drift
	hidden := s.Found.MaySetState || s.Opaque || s.Reauthorizes // it may set state through something that its class leaves out
	changes := s.AllSets()
	// Nothing has been prepared since a statement that follows itself last ran, so a loop need not prepare it each time.
	repeated := s.SQL != "" && s.SQL == d.lastRun && !s.Script && d.lasting.Has(Unseen)
	d.lastRun = s.SQL
	if s.Class.Has(pool.Doubt) && !repeated || hidden && !d.lasting.Has(Unseen) {
		changes |= Unseen
	}
	if hidden {
		d.needsReset = true
	}
	if hidden || s.Class.Has(pool.State|pool.Doubt) {
		d.lasting |= changes
	}
	if changes != 0 {
		d.local |= changes
		v.own.renew()
	}
}

// settleDrift follows anything that may have ended a transaction or undone part of one, and with it the settings made there.
func (v *View) settleDrift() {
	if v.drift.local == 0 {
		return
	}
	v.own.renew()
	if !v.link.InTx() {
		v.drift.local = 0
	}
}
