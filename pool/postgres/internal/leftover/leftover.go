// Package leftover follows two things that a connection keeps and that no statement's class shows: the last values of its
// sequences, and the plans of its PL/pgSQL functions. A reset after every lease would cost a round trip. So they are discarded along
// with the first statement that could see what another caller has left there.
//
// It guarantees that lastval and currval give no earlier holder's value, and that no function runs a plan which was made under
// other settings. It sends nothing itself.
package leftover

import (
	"fmt"
	"slices"
	"sync/atomic"

	dberrors "github.com/dblease/dblease/errors"
	"github.com/dblease/dblease/internal/classify"
	"github.com/dblease/dblease/pool"
	"github.com/dblease/dblease/pool/postgres/internal/view"
)

const (
	discardIDs   = "DISCARD SEQUENCES"
	discardPlans = "DISCARD PLANS"
)

var errEarlierID = fmt.Errorf("%w whose last ID is surely its own, and an earlier lease's is still on this connection. "+
	"Use RETURNING, or try again", dberrors.ErrNoLease)

// Policy is what the connections of a pool share. Goroutines may share it.
type Policy struct {
	Pooled    bool        // other clients use the same server connections
	CachesIDs func() bool // reports whether some sequence has a CACHE

	asksForIDs atomic.Bool // some statement has called lastval or currval
}

// mayDiscardIDs reports whether discarding is worth its cost. It also drops the values that a sequence with a CACHE has set
// aside, which would use that sequence up many times as fast. So a database with one waits until a statement asks for an ID.
func (p *Policy) mayDiscardIDs() bool { return !p.CachesIDs() || p.asksForIDs.Load() }

// Moment says where a connection is in a transaction.
type Moment uint8

// The moments.
const (
	NoTx     Moment = iota
	Unbegun         // one is open, of which the server has not heard
	InTx            // the server has one open
	FailedTx        // the one that the server has open has failed
)

// Settings tells under which settings a function would make its plans now. A [view.View] is one.
type Settings interface {
	PlanScope() (builtin, custom string)
}

// planScope holds the settings under which a connection's functions have made their plans. The zero value means that they have none.
type planScope struct {
	made            bool
	builtin, custom string
}

// unknownPlans differs from every scope that settings give.
func unknownPlans() planScope { return planScope{made: true, builtin: "?"} }

// Tracker belongs to whoever has the connection.
type Tracker struct {
	policy     *Policy
	plans      planScope
	earlierIDs bool // lastval and currval may give an earlier holder's values
	holder     holderUse
	snapshot   bool // the open transaction has taken its snapshot

	// About the current statement.
	due       []string
	nextPlans planScope // holds once those have run
}

// holderUse is what the present holder has done since the last reset.
type holderUse struct {
	wrote       bool // it may have used a sequence
	inserted    bool // it has probably used one
	mingled     bool // it may have used one while an earlier holder's values were there, which can then no longer be discarded
	shapedPlans bool // a function may have kept plans that it made under settings which are not known
}

// New returns the tracker for a new connection.
func New(policy *Policy) *Tracker { return &Tracker{policy: policy} }

// Before returns the statements that must run before s, or refuses s. After must follow them.
func (t *Tracker) Before(s *view.Statement, at Moment, settings Settings) ([]string, error) {
	t.due = nil
	t.nextPlans = planScope{}
	idle := at <= Unbegun
	if idle {
		t.snapshot = false
	}
	if at == FailedTx && !s.Script { // it will fail, or only end the transaction
		return nil, nil
	}
	// Discarding takes a transaction's snapshot, which a script may not want before it has taken a lock or set the isolation level.
	// So if a transaction starts with anything but a query, all is discarded before it begins.
	if idle && !s.Queries && (at == Unbegun || s.Begins) {
		t.discardAll()
	}
	possible := idle || at == InTx && (s.Queries || !s.Script || t.snapshot)
	if s.Queries && at != NoTx {
		t.snapshot = true
	}
	if err := t.hideEarlierIDs(s, possible); err != nil {
		return nil, err
	}
	t.hideOtherPlans(s, possible, settings)
	return t.due, nil
}

// BeforeTx is Before for a transaction that begins before any of its statements is known.
func (t *Tracker) BeforeTx() []string {
	t.due = nil
	t.nextPlans = planScope{}
	t.snapshot = false
	t.discardAll()
	return t.due
}

func (t *Tracker) discardAll() {
	if t.earlierIDs && !t.holder.mingled && t.policy.mayDiscardIDs() {
		t.discard(discardIDs)
	}
	if t.plans.made {
		t.discard(discardPlans)
	}
}

func (t *Tracker) discard(statement string) {
	if !slices.Contains(t.due, statement) {
		t.due = append(t.due, statement)
	}
}

// hideEarlierIDs discards those values before the holder has any of its own. If it is too late for that, it refuses a
// statement that could see nothing else.
func (t *Tracker) hideEarlierIDs(s *view.Statement, possible bool) error {
	asks := s.AsksLastWrite || s.Found.AsksLastWrite
	writes := s.Class.Has(pool.Write | pool.Doubt)
	onlyChangesRows := s.CountsRows && s.Inserts.Name == "" && !s.Found.AsksLastWrite // a trigger that asks has its own insert
	inserts := s.Class.Has(pool.Doubt) || writes && !onlyChangesRows
	if asks {
		t.policy.asksForIDs.Store(true)
	}
	switch {
	case !t.earlierIDs:
	case (asks || writes) && possible && !t.holder.mingled && t.policy.mayDiscardIDs():
		t.discard(discardIDs)
	case asks && !t.holder.inserted && !inserts:
		return errEarlierID
	case writes:
		t.holder.mingled = true
	}
	t.holder.wrote = t.holder.wrote || writes
	t.holder.inserted = t.holder.inserted || inserts
	return nil
}

// hideOtherPlans is for a statement that may run a function's plans, which like a prepared statement are shaped by the settings.
func (t *Tracker) hideOtherPlans(s *view.Statement, possible bool, settings Settings) {
	unread := s.Class.Has(pool.Doubt) || s.Found.MaySetState // it runs code that may do anything
	if !s.Found.KeepsPlans && !unread {
		return
	}
	now := planScope{made: true}
	now.builtin, now.custom = settings.PlanScope()
	if !s.Found.FoldsSettings && !unread {
		now.custom = t.plans.custom
	}
	// It may change the settings itself before the function runs, as a script or a batch can.
	sets := s.AllSets()
	reshapes := s.Class.Has(pool.Doubt) || sets.Has(classify.BuiltinSettings) || sets != 0 && s.Found.FoldsSettings
	outdated := t.plans != now || reshapes && !t.holder.shapedPlans
	if t.plans.made && outdated || t.policy.Pooled {
		t.plans = unknownPlans()
		if possible {
			t.discard(discardPlans)
		}
	} else if !slices.Contains(t.due, discardPlans) {
		t.plans = now
	}
	t.nextPlans = now
	if reshapes {
		t.holder.shapedPlans = true
	}
}

// After follows the statements that were due, and whatever was sent with them. After a failure they may not have run, so they
// stay owed.
func (t *Tracker) After(err error) {
	if err == nil && slices.Contains(t.due, discardIDs) {
		t.earlierIDs = false
	}
	if err == nil && slices.Contains(t.due, discardPlans) {
		t.plans = t.nextPlans
	} else if err != nil && t.nextPlans.made && t.plans != t.nextPlans {
		t.plans = unknownPlans()
	}
	t.due = nil
}

// Distrust says that statements may not have run although After has been told so.
func (t *Tracker) Distrust() {
	if t.plans.made {
		t.plans = unknownPlans()
	}
}

// Leave makes what the holder has left on the connection an earlier holder's.
func (t *Tracker) Leave() {
	if t.holder.wrote && !t.policy.Pooled {
		t.earlierIDs = true
	}
	if t.holder.shapedPlans {
		t.plans = unknownPlans()
	}
	t.holder = holderUse{}
	t.snapshot = false
}

// Reset is Leave for a connection that is being reset. It returns what that reset must also run, or "".
func (t *Tracker) Reset() string {
	t.Leave()
	if !t.policy.mayDiscardIDs() {
		return ""
	}
	t.earlierIDs = false
	return discardIDs + ";"
}
