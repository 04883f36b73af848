package catalog

import (
	"cmp"
	"slices"

	"github.com/dblease/dblease/internal/classify"
	"github.com/dblease/dblease/internal/native"
	"github.com/dblease/dblease/internal/sqltext"
	"github.com/dblease/dblease/pool"
)

// Finding is what the catalog adds to a statement's text.
type Finding struct {
	Class         pool.Class
	Reads, Writes pool.Tables
	Suspect       string         // the first function that is in doubt, or that sets state
	Doubts        []native.Doubt // the worst reason in the statement's own functions, and in each of its triggers
	Temporary     bool           // it reaches one of the session's temporary objects
	OfServer      bool           // it asks about the server or the session
	Unlogged      bool           // it uses a table that a standby does not have
	MayAlter      bool           // some function that it calls may change the schema
	Own           bool           // it calls something other than PostgreSQL's own functions, or something unknown
	Unresolved    bool           // it names a relation or function that does not exist, and so should fail
	Defers        bool           // it fires a trigger that may run at the commit, under the search path of that moment

	Sets          classify.Settings // that its functions change
	MaySetState   bool              // through a trigger, a rule, a default or a constraint, which Class leaves out
	FoldsSettings bool              // its plan may hold a custom setting's value, which an IMMUTABLE function has read
	KeepsPlans    bool              // it calls a PL/pgSQL function, which keeps plans of its own for the session
	Perishable    bool              // see [classify.Verdict]
	AsksLastWrite bool              // likewise
	CachesIDs     bool              // some sequence of the database has a CACHE
	WatchesDDL    bool              // the database has an event trigger
}

// Case is a statement to be judged.
type Case struct {
	Uses     []classify.Use
	Path     Path
	ReadOnly []sqltext.Name // functions that the user vouches for
}

// Judge follows the statement's names to all that they reach. It reports false if something on the way has not been learnt.
func (c *Catalog) Judge(s Case) (Finding, bool) {
	missing := map[key]bool{}
	found := c.walk(s, missing)
	return found, len(missing) == 0
}

// Learn fetches all that is needed to judge the statements. Each level of views, calls and triggers takes a round trip.
func (c *Catalog) Learn(ask Asker, cases ...Case) error {
	for {
		missing := map[key]bool{}
		for _, s := range cases {
			c.walk(s, missing)
		}
		if len(missing) == 0 {
			return nil
		}
		if err := c.learn(ask, missing); err != nil {
			return err
		}
	}
}

func (c *Catalog) walk(s Case, missing map[key]bool) Finding {
	j := &judge{catalog: c, statement: s, seen: map[visit]bool{}, missing: missing}
	j.scope = scope{role: s.Path.Role, setting: s.Path.Setting}
	for _, o := range j.find(key{kind: database}) {
		j.CachesIDs = o.Database.CachesIDs
		j.WatchesDDL = o.Database.WatchesDDL
	}
	if j.text(s.Uses) != "" {
		j.Unresolved = true
		j.Reads = pool.AllTables()
	}
	return j.Finding
}

// judge is one walk over what is known. It visits each object once in each scope, so it ends at a fixed point.
type judge struct {
	Finding
	catalog   *Catalog
	statement Case
	seen      map[visit]bool
	missing   map[key]bool

	scope  scope
	caller string // the outermost function that is being looked into

	dynamic   bool // some body runs a text that it builds or is given
	quotesDDL bool // some body has a string that could be such a text, and change the schema
}

// scope is how the code that is being looked into runs.
type scope struct {
	role, setting string    // who runs it, and under what search_path
	trigger       string    // the outermost trigger that it is a part of
	tables        [2]string // the innermost trigger's names for the old rows and the new
	// aside says that the statement does not call it, but sets it off. It then adds tables, but no class, since what a trigger
	// or a default does is no reason to pin a connection or to refuse a write.
	aside   bool
	folding bool // it is a part of an IMMUTABLE function, whose result the server may keep in a plan
}

type visit struct {
	oid    uint32
	how    classify.Kind
	change classify.Change
	scope  scope
}

// first reports whether an object is visited in this way for the first time.
func (j *judge) first(v visit) bool {
	v.scope = j.scope
	was := j.seen[v]
	j.seen[v] = true
	return !was
}

func (j *judge) restore(outer scope) { j.scope = outer }

func (j *judge) find(k key) []*object {
	e, ok := j.catalog.get(k)
	if !ok {
		j.missing[k] = true
		return nil
	}
	j.Temporary = j.Temporary || e.temporary()
	return e.objects
}

// add notes what some code does. If that is doubt, what names the code, and why says what it does.
func (j *judge) add(class pool.Class, what, why string) {
	if class.Has(pool.Doubt) {
		j.Writes = pool.AllTables()
		j.FoldsSettings = j.FoldsSettings || j.scope.folding
	} else if class.Has(pool.State) {
		why = "sets connection state"
	}
	if class.Has(pool.Doubt | pool.State) {
		j.explain(native.Doubt{
			Trigger: j.scope.trigger, What: cmp.Or(what, j.caller), Why: why, OnlyState: !class.Has(pool.Doubt), Pins: !j.scope.aside,
		})
	}
	if j.scope.aside {
		j.MaySetState = j.MaySetState || class.Has(pool.Doubt|pool.State)
		return
	}
	j.Class |= class
	if class.Has(pool.Doubt|pool.State) && j.Suspect == "" {
		j.Suspect = cmp.Or(what, j.caller)
	}
}

func (j *judge) explain(d native.Doubt) {
	at := slices.IndexFunc(j.Doubts, func(known native.Doubt) bool { return known.Trigger == d.Trigger })
	if at < 0 {
		j.Doubts = append(j.Doubts, d)
		return
	}
	known := j.Doubts[at]
	costsMore := d.Pins && !known.Pins || d.Pins == known.Pins && known.OnlyState && !d.OnlyState
	if costsMore {
		j.Doubts[at] = d
	}
}

// writesAnything notes a write that may run code which is not looked into.
func (j *judge) writesAnything(what, why string) {
	defer j.restore(j.scope)
	j.scope.aside = true
	j.add(pool.Doubt, what, why)
}

// text judges the names in a statement, or in the source of a function. It returns one that must exist and does not, or "".
func (j *judge) text(uses []classify.Use) (unresolved string) {
	if len(uses) == 0 {
		return ""
	}
	path := j.path()
	var named []*relation
	for _, u := range uses {
		if u.Kind > classify.Target {
			continue
		}
		found := j.lookUp(relations, u.Name, path)
		for _, o := range found {
			named = append(named, o.Relation)
			j.use(o, u)
		}
		transition := u.Name.Schema == "" && slices.Contains(j.scope.tables[:], u.Name.Name)
		if len(found) == 0 && u.Sure && !transition {
			unresolved = cmp.Or(unresolved, u.Name.Name)
		}
	}
	for _, u := range uses {
		switch u.Kind {
		case classify.Function:
			if !j.call(u, path) && u.Sure {
				unresolved = cmp.Or(unresolved, u.Name.Name+"()")
			}
		case classify.Attribute:
			j.attribute(u.Name, path, named)
		case classify.TimeSource:
			if mayBeText(u.Name.Name, named) {
				j.add(pool.Volatile, "", "")
			}
		case classify.Type:
			j.each(j.lookUp(types, u.Name, path))
		case classify.Operator:
			j.each(j.lookUp(operators, u.Name, path))
		case classify.Template:
			for _, o := range j.lookUp(relations, u.Name, path) {
				j.tree(o.Relation.Domains)
			}
		}
	}
	return unresolved
}

// mayBeText reports whether a name could be anything but a column of times or numbers in the statement's relations.
func mayBeText(column string, named []*relation) bool {
	quantity := false
	for _, r := range named {
		if r.hasQuantity(column) {
			quantity = true
		} else if r.hasColumn(column) {
			return true
		}
	}
	return !quantity
}

// each judges what types or operators run.
func (j *judge) each(objects []*object) {
	for _, o := range objects {
		if j.first(visit{oid: o.OID, how: classify.Type}) {
			j.tree(o.Runs)
			j.calls(o.Calls)
		}
	}
}

func (j *judge) tree(t *tree) {
	if t == nil {
		return
	}
	j.add(t.class, "", "may change the role or the search path") // nothing else puts a tree in doubt
	j.OfServer = j.OfServer || t.ofServer
	j.Sets |= t.sets
	j.FoldsSettings = j.FoldsSettings || t.readsSettings && j.scope.folding
	j.calls(t.calls)
	for _, oid := range t.types {
		for _, o := range j.find(key{kind: types, oid: oid}) {
			if j.first(visit{oid: oid, how: classify.Attribute}) { // a visit of another kind than in each
				j.tree(o.Runs) // a tree shows its casts itself
			}
		}
	}
	for _, o := range j.relations(t.reads...) {
		j.read(o)
	}
	for _, o := range j.relations(t.targets...) {
		j.write(o, classify.Change{Events: t.events, Columns: classify.AnyColumn})
	}
}
