// Package view is what one connection knows of the schema: its search path, what its holder has changed, and so what each
// statement means and does there.
//
// It guarantees that what it shares with other connections is true outside any transaction, that a set of tables is never too
// small for the schema that it has seen, and that two callers get the same Scope for a text only if the server reads it alike.
package view

import (
	"context"
	"sync/atomic"

	lru "github.com/hashicorp/golang-lru/v2"

	"github.com/dblease/dblease/internal/schema"
	"github.com/dblease/dblease/internal/sqltext"
	"github.com/dblease/dblease/pool"
	"github.com/dblease/dblease/pool/postgres/internal/catalog"
	"github.com/dblease/dblease/pool/postgres/internal/link"
	"github.com/dblease/dblease/pool/postgres/internal/tenant"
)

// Options says what a pool's configuration implies for its statements.
type Options struct {
	ReadOnly []sqltext.Name // the functions that change nothing, however they are declared
	Pooled   bool           // a transaction pooler stands in front of the server
	Hooked   bool           // a hook of the user's runs at each checkout, and may change the search path
	SetsUp   bool           // the user's code runs on each new connection, and may make temporary objects

	// Borrow runs fn on one of the pool's connections, outside any lease.
	Borrow func(ctx context.Context, fn func(*link.Link) error) error
}

// Schema is what the connections of a pool have learnt. Goroutines may share it.
type Schema struct {
	*schema.Watch[knowledge]
	options    Options
	cachesIDs  atomic.Bool
	watchesDDL atomic.Bool // the database has an event trigger, which even DDL on temporary objects fires
	inline     brake       // on the questions that holders ask
	upkeep     upkeep
	warn       atomic.Pointer[func(code string)]
}

// NewSchema returns a schema of which nothing is known.
func NewSchema(options Options) *Schema {
	s := &Schema{Watch: schema.NewWatch(newKnowledge), options: options}
	s.upkeep.ctx, s.upkeep.cancel = context.WithCancel(context.Background())
	return s
}

// OnRefusal names the function that hears the SQLSTATE whenever the server does not answer a question about the schema.
func (s *Schema) OnRefusal(warn func(code string)) { s.warn.Store(&warn) }

// CachesIDs reports whether some sequence of the database is known to have a CACHE.
func (s *Schema) CachesIDs() bool { return s.cachesIDs.Load() }

// knowledge is what the pool has learnt of one version of the schema. Each field has its own lock.
type knowledge struct {
	catalog    *catalog.Catalog
	statements *lru.Cache[statementKey, *Statement]
	paths      *lru.Cache[string, searchPath] // by the settings that lead to them
	missed     atomic.Bool                    // a statement has failed for want of a relation or a function
}

type version = schema.Version[knowledge]

func newKnowledge(k *knowledge) {
	k.catalog = catalog.New(nil)
	k.statements, _ = lru.New[statementKey, *Statement](keptVerdicts) // these fail only for size 0
	k.paths, _ = lru.New[string, searchPath](keptPaths)
}

// View belongs to whoever has the connection.
type View struct {
	// These last as long as the connection.
	schema    *Schema
	link      *link.Link
	usualPath searchPath // while no holder has changed it
	own       ownScope

	// These start afresh with each holder.
	settings tenant.Settings
	changes  schema.Changes[knowledge]
	trusted  bool // the schema had been checked recently enough when the current call began

	// These also start afresh at a reset.
	lookup
	drift drift
}

// New returns the view of a new connection.
func New(s *Schema, l *link.Link) *View { return &View{schema: s, link: l} }

// Settings returns the tenant's settings, which the caller must not change.
func (v *View) Settings() *tenant.Settings { return &v.settings }

// UseSettings says that statements run under other settings from now on.
func (v *View) UseSettings(settings *tenant.Settings) {
	if settings.Path != v.settings.Path {
		v.tenantPath = searchPath{}
		v.ownPath.version = nil
	}
	v.settings = *settings
}

// Starting comes just before a statement is sent.
func (v *View) Starting(s *Statement) {
	if s.Schema {
		v.changes.Altering(v.schema.Watch)
	}
}

// Follow notes what a statement that has run may have changed.
func (v *View) Follow(s *Statement) {
	switch {
	case s.Opaque, s.Class.Has(pool.Doubt), s.Class.Has(pool.Write) && v.namesInDoubt():
		v.changes.Add(s.version, pool.AllTables())
	case s.Class.Has(pool.Write):
		v.changes.Add(s.version, s.Found.Writes)
	}
	v.followOtherTriggers(s)
	v.NoteDrift(s)
	v.ranUnreadCode = v.ranUnreadCode || v.drift.lasting.Has(Unseen)
	v.pathInDoubt = v.pathInDoubt || s.Class.Has(pool.Doubt)
	if s.Found.MayAlter {
		v.changes.MayHaveAltered(v.schema.Watch, v.link.InTx())
	}
	if s.Replans {
		v.own.renew()
		v.unshared = nil
	}
	if s.SetsPath || s.Replans {
		v.forgetPath()
	}
	if s.Schema || s.Class.Has(pool.Boundary) {
		v.CrossBoundary()
	} else if !v.link.InTx() {
		v.settleDrift()
	}
}

// followOtherTriggers assumes the worst of triggers that no verdict covers: an event trigger, and a deferred trigger whose search path
// changes before the commit that runs it.
func (v *View) followOtherTriggers(s *Statement) {
	v.deferred = v.deferred || s.Found.Defers
	if v.deferred && (s.SetsPath || s.Replans) || s.Replans && v.schema.watchesDDL.Load() {
		v.changes.Add(s.version, pool.AllTables())
		v.RequireReset()
	}
	v.deferred = v.deferred && v.link.InTx()
}

// NoteMissing says that a statement has failed for want of a relation or a function, which someone may be about to make. Only the
// first such failure causes a check. After that, Surprises shows when the name has come to exist.
func (v *View) NoteMissing() {
	if !v.schema.Current().Known.missed.Swap(true) {
		v.schema.Doubt()
	}
}

// Surprises reports whether the success of a statement shows that the schema has changed, so that the statement was misjudged.
func (v *View) Surprises(s *Statement) bool {
	return s.Found.Unresolved && s.version.Known.missed.Swap(false)
}

// CrossBoundary follows DDL, and anything that may commit or undo it or a change of the search path.
func (v *View) CrossBoundary() {
	v.settleDrift()
	v.changes.Settle(v.schema.Watch, v.link.InTx())
	v.deferred = v.deferred && v.link.InTx()
	if v.pathIsLocal {
		v.ownPath.version = nil
		v.pathIsLocal = v.link.InTx()
		v.own.renew()
	}
}

// namesInDoubt reports whether a statement's names may have meant other tables than it was judged by.
func (v *View) namesInDoubt() bool { return v.ranUnreadCode || v.schema.options.Hooked }

// Reach says what the answer to a plain read depends on.
func (v *View) Reach(s *Statement) pool.Reach {
	reach := pool.Reach{Repeatable: true, Tables: s.Found.Reads, Outdated: &s.version.Outdated}
	if v.namesInDoubt() {
		reach.Tables = pool.AllTables()
	}
	return reach
}

// Written returns the tables that statements may have written since it was last called outside a transaction.
func (v *View) Written() pool.Tables { return v.changes.Take(v.schema.Watch, v.link.InTx()) }

// HasWritten reports whether Written would return any.
func (v *View) HasWritten() bool { return len(v.changes.Peek()) > 0 }

// RolledBack says that those writes have been undone.
func (v *View) RolledBack() { v.changes.Forget() }

// Reset says that the connection has been reset.
func (v *View) Reset() {
	v.lookup = lookup{}
	v.drift = drift{}
	v.own.renew()
}

// Settle announces what the holder has done to the schema, as it leaves with no transaction open. It reports whether a call of
// Tidy would spare the next holder some work.
func (v *View) Settle() (untidy bool) {
	v.changes.Settle(v.schema.Watch, false)
	return v.unshared != nil
}

// Tidy is KeepUp for a holder that is leaving, and whose temporary objects are about to go.
func (v *View) Tidy(ctx context.Context) error {
	v.ownPath.Temporary = ""
	return v.KeepUp(ctx)
}

// Leave forgets the holder.
func (v *View) Leave() {
	if v.Drift() != 0 {
		v.own.renew()
	}
	v.changes.Forget()
	*v = View{schema: v.schema, link: v.link, usualPath: v.usualPath, own: v.own, changes: v.changes}
}
