package catalog

import (
	"cmp"
	"context"
	"maps"
	"slices"
	"strings"

	"github.com/jackc/pgx/v5/pgconn"

	"github.com/dblease/dblease/internal/classify"
	"github.com/dblease/dblease/internal/schema"
	"github.com/dblease/dblease/internal/sqltext"
	"github.com/dblease/dblease/pool"
)

// Finding is what the catalog adds to a statement's text.
type Finding struct {
	Class         pool.Class
	Reads, Writes pool.Tables
	Suspect       string // the first function that is in doubt, or that sets state
	Temporary     bool   // it reaches one of the session's temporary objects
	OfServer      bool   // a standby would answer it differently, or not at all
	MayAlter      bool   // some function that it calls mentions DDL
	Own           bool   // it calls something other than PostgreSQL's own functions, or something unknown

	Sets          classify.Settings // that its functions change
	MaySetState   bool              // through a trigger, a rule, a default or a constraint, which Class leaves out
	FoldsSettings bool              // its plan may hold a custom setting's value, which an IMMUTABLE function has read
	KeepsPlans    bool              // it calls a PL/pgSQL function, which keeps plans of its own for the session
	Perishable    bool              // see [classify.Verdict]
	AsksLastWrite bool              // likewise
	CachesIDs     bool              // some sequence of the database has a CACHE
}

// Case is a statement to be judged.
type Case struct {
	Uses     []classify.Use
	Path     []string       // the schemas in which the session looks names up, in order
	ReadOnly []sqltext.Name // functions that the user vouches for
}

// Judge follows the statement's names to all that they reach. It fetches what it lacks through pg. If pg is nil, it
// reports false instead.
func (c *Catalog) Judge(ctx context.Context, pg *pgconn.PgConn, s Case) (Finding, bool, error) {
	for {
		j := &judge{catalog: c, readOnly: s.ReadOnly, path: s.Path, seen: map[visit]bool{}, missing: map[key]bool{}}
		for _, database := range j.find(key{kind: schemas}) {
			j.CachesIDs = database.CachesIDs
		}
		j.text(s.Uses, s.Path)
		if len(j.missing) == 0 || pg == nil {
			return j.Finding, len(j.missing) == 0, nil
		}
		if err := c.learn(ctx, pg, slices.Collect(maps.Keys(j.missing))); err != nil {
			return Finding{}, false, err
		}
	}
}

// judge is one walk over what is known.
type judge struct {
	Finding
	catalog  *Catalog
	readOnly []sqltext.Name
	path     []string // of the code that is running
	seen     map[visit]bool
	missing  map[key]bool
	caller   string // the outermost function that is being looked into
	vague    bool   // the path has schemas that only may be in it
	aside    bool   // what is being looked into can add tables, but no class

	folding       bool // the walk only finds out whether an IMMUTABLE function reads a setting
	readsSettings bool
}

type visit struct {
	oid   uint32
	how   classify.Kind
	aside bool
	path  string
}

// mostChildren is the most partitions of one table that are told apart.
const mostChildren = 200

func (j *judge) find(k key) []*object {
	e, ok := j.catalog.get(k)
	if !ok {
		j.missing[k] = true
	}
	j.Temporary = j.Temporary || len(e.objects) > 0 && strings.HasPrefix(e.objects[0].Schema, "pg_temp")
	return e.objects
}

// lookUp returns the objects that a name may stand for: for functions and operators those of every schema in the path,
// and otherwise the first.
func (j *judge) lookUp(k kind, name sqltext.Name, path []string) (found []*object) {
	temporary := func(schema string) bool { return strings.HasPrefix(schema, "pg_temp") }
	if name.Schema != "" && name.Schema != "pg_temp" {
		path = []string{name.Schema}
	}
	for _, schema := range path {
		// The session's own schema is searched for a function or an operator only if the name asks for it.
		if own := temporary(schema); name.Schema == "pg_temp" && !own || name.Schema == "" && own && (k == functions || k == operators) {
			continue
		}
		found = append(found, j.find(key{kind: k, schema: schema, name: name.Name})...)
		if len(found) > 0 && (k == relations || k == types) && !j.vague {
			break
		}
	}
	return found
}

func (j *judge) first(oid uint32, how classify.Kind) bool {
	v := visit{oid, how, j.aside, strings.Join(j.path, "\x00")}
	was := j.seen[v]
	j.seen[v] = true
	return !was
}

func (j *judge) add(class pool.Class, by string) {
	if class.Has(pool.Doubt) {
		j.Writes = pool.AllTables()
	}
	if j.aside {
		j.MaySetState = j.MaySetState || class.Has(pool.Doubt|pool.State)
		return
	}
	j.Class |= class
	if class.Has(pool.Doubt|pool.State) && j.Suspect == "" {
		j.Suspect = cmp.Or(by, j.caller)
	}
}

// writesAnything notes a write that may run code which is not looked into.
func (j *judge) writesAnything() {
	j.Writes = pool.AllTables()
	j.MaySetState = true
}

// text judges the names in a statement, or in the source of a function.
func (j *judge) text(uses []classify.Use, path []string) {
	var named []*object
	for _, u := range uses {
		if u.Kind > classify.Insertion {
			continue
		}
		found := j.lookUp(relations, u.Name, path)
		named = append(named, found...)
		if len(found) == 0 && u.Kind != classify.Relation {
			j.writesAnything()
		}
		for _, o := range found {
			j.relation(o, u.Kind)
		}
	}
	for _, u := range uses {
		switch u.Kind {
		case classify.Function:
			j.call(u, path)
		case classify.Attribute:
			for _, f := range j.lookUp(functions, u.Name, path) {
				if !f.Builtin && f.takes(1) && mayTakeRow(f, named) {
					j.function(f, 1)
				}
			}
		case classify.TimeSource:
			if mayBeText(u.Name.Name, named) {
				j.add(pool.Volatile, "")
			}
		case classify.Type:
			j.each(j.lookUp(types, u.Name, path))
		case classify.Operator:
			j.each(j.lookUp(operators, u.Name, path))
		}
	}
}

// mayTakeRow reports whether x.f could be a call of f, and not a column of one of the statement's relations.
func mayTakeRow(f *object, named []*object) bool {
	hasColumn := func(r *object) bool { return slices.Contains(r.Columns, f.Name) }
	return !slices.ContainsFunc(named, hasColumn) ||
		slices.ContainsFunc(named, func(r *object) bool { return !hasColumn(r) && (f.Generic || f.FirstArg == r.RowType) })
}

// mayBeText reports whether a name could be anything but a column of times or numbers in the statement's relations.
func mayBeText(column string, named []*object) bool {
	textual := func(r *object) bool {
		return slices.Contains(r.Columns, column) && !slices.Contains(r.Quantities, column)
	}
	return slices.ContainsFunc(named, textual) ||
		!slices.ContainsFunc(named, func(r *object) bool { return slices.Contains(r.Quantities, column) })
}

func (f *object) takes(args int) bool {
	return args == classify.AnyCount || args >= f.Args-f.Optional && (args <= f.Args || f.Variadic)
}

// call judges by the worst of the overloads that could be meant.
func (j *judge) call(u classify.Use, path []string) {
	found := j.lookUp(functions, u.Name, path)
	if len(found) == 0 { // it is syntax, or a cast, or the statement will fail
		j.Own = j.Own || u.Name.Schema != "" || u.Args == 0
		j.each(j.lookUp(types, u.Name, path))
	}
	anyFits := slices.ContainsFunc(found, func(f *object) bool { return f.takes(u.Args) })
	var earlier []*object
	for _, f := range found {
		// A function hides one with the same arguments in a later schema.
		hidden := !j.vague && slices.ContainsFunc(earlier, func(e *object) bool { return e.Signature == f.Signature })
		earlier = append(earlier, f)
		if !hidden && (f.takes(u.Args) || !anyFits) {
			j.function(f, u.Args)
		}
	}
}

// each judges what types or operators run.
func (j *judge) each(objects []*object) {
	for _, o := range objects {
		if j.first(o.OID, classify.Type) {
			j.tree(o.tree)
			j.tree(tree{calls: o.Calls})
		}
	}
}

func (j *judge) tree(t tree) {
	j.add(t.class, "")
	j.OfServer = j.OfServer || t.ofServer
	j.Sets |= t.sets
	j.readsSettings = j.readsSettings || t.readsSettings
	for _, oid := range t.calls {
		for _, f := range j.find(key{kind: functions, oid: oid}) {
			j.function(f, classify.AnyCount)
		}
	}
	for _, oid := range t.types {
		for _, o := range j.find(key{kind: types, oid: oid}) {
			if j.first(oid, classify.Attribute) { // a visit of another kind than in each
				j.tree(o.tree) // a tree shows its casts itself
			}
		}
	}
	j.relations(t.reads, classify.Relation)
	if t.writes {
		j.add(pool.Write, "")
		j.relations(t.reads, classify.Target)
	}
}

func (j *judge) function(f *object, args int) {
	if args < f.Args && f.Optional > 0 && j.first(f.OID, classify.Attribute) {
		j.tree(f.fallbacks)
	}
	if !j.first(f.OID, classify.Function) {
		return
	}
	name := f.Schema + "." + f.Name
	j.Own = j.Own || !f.Builtin
	j.MayAlter = j.MayAlter || f.body.Schema
	j.KeepsPlans = j.KeepsPlans || f.Language == "plpgsql"
	j.AsksLastWrite = j.AsksLastWrite || f.Builtin && (f.Name == "lastval" || f.Name == "currval")
	compiled := f.Builtin || f.Language == "c" || f.Language == "internal"
	if f.Volatility == "i" && !compiled && !j.folding && !j.FoldsSettings {
		j.lookForSettings(f)
	}
	if j.caller == "" {
		j.caller = name
		defer func() { j.caller = "" }()
	}
	switch {
	case slices.ContainsFunc(j.readOnly, func(n sqltext.Name) bool { return n.Name == f.Name && (n.Schema == "" || n.Schema == f.Schema) }):
		j.add(pool.Volatile, name)
		j.Reads = pool.AllTables()
		return
	case f.Builtin && f.Name == "set_config":
		j.add(pool.State, "")
	case compiled:
		class := classify.CompiledFunction(f.Name, f.Volatility, f.Builtin, f.Converts)
		j.add(class, name)
		j.OfServer = j.OfServer || class != 0 && (f.Builtin || strings.HasPrefix(f.Name, "pg_")) && !classify.SameAnywhere(f.Name)
	case f.Language == "sql", f.Language == "plpgsql" && (f.Volatility == "s" || f.Volatility == "i" && j.folding):
		j.source(f, name)
	case f.Volatility != "i", j.folding:
		j.add(pool.Doubt, name)
	}
	j.tree(tree{calls: f.Calls})
}

// lookForSettings looks into an IMMUTABLE function, which is otherwise taken at its word. The server may call one when it plans
// a statement, and keep the result in the plan.
func (j *judge) lookForSettings(f *object) {
	inner := &judge{catalog: j.catalog, path: j.path, vague: j.vague, seen: map[visit]bool{}, missing: j.missing, folding: true}
	inner.function(f, f.Args)
	j.FoldsSettings = inner.readsSettings || inner.Class.Has(pool.Doubt)
	j.KeepsPlans = j.KeepsPlans || inner.KeepsPlans
}

// source judges a function by its body.
func (j *judge) source(f *object, name string) {
	if outer, vague := j.path, j.vague; f.Path != nil {
		j.path = parsePath(*f.Path, outer)
		j.vague = strings.Contains(*f.Path, "$user")
		defer func() {
			j.path = outer
			j.vague = vague
		}()
	}
	class := f.body.Class
	if f.body.Opaque || f.body.SetsPath || f.body.Replans {
		class |= pool.Doubt
	}
	j.add(class, name)
	j.OfServer = j.OfServer || f.body.OfServer
	j.Sets |= f.body.Sets
	j.Perishable = j.Perishable || f.body.Perishable
	j.AsksLastWrite = j.AsksLastWrite || f.body.AsksLastWrite
	j.readsSettings = j.readsSettings || f.body.ReadsSettings
	j.text(f.body.Uses, j.path)
	j.tree(f.tree)
}

// parsePath reads a function's own search_path. The session's schemas stand in for "$user".
func parsePath(setting string, session []string) (path []string) {
	for t := range sqltext.Postgres.Tokens(setting) {
		schemas := []string{sqltext.Postgres.Spell(t)}
		if schemas[0] == "$user" {
			schemas = session
		}
		for _, schema := range schemas {
			if t.IsName() && schema != "" && !slices.Contains(path, schema) {
				path = append(path, schema)
			}
		}
	}
	if !slices.Contains(path, "pg_catalog") {
		path = slices.Insert(path, 0, "pg_catalog")
	}
	return path
}

func (j *judge) relations(oids []uint32, how classify.Kind) {
	for _, oid := range oids {
		for _, o := range j.find(key{kind: relations, oid: oid}) {
			j.relation(o, how)
		}
	}
}

func (j *judge) relation(o *object, how classify.Kind) {
	const view, sequence, foreign = "v", "S", "f"
	if !j.first(o.OID, how) {
		return
	}
	set := &j.Reads
	if how != classify.Relation {
		set = &j.Writes
	}
	*set = schema.Union(*set, pool.Table(o.OID))
	if len(o.Children) > mostChildren {
		*set = pool.AllTables()
	} else {
		j.relations(o.Children, how)
	}
	j.tree(o.tree)
	if o.Builtin || o.Kind == sequence || o.Kind == foreign {
		j.add(pool.Volatile, "") // it changes with no write that we could see
		j.OfServer = true
	}
	j.OfServer = j.OfServer || o.Unlogged
	if how == classify.Relation {
		return
	}
	j.tree(o.policies)
	switch {
	case o.Builtin:
		j.add(pool.Doubt, "")
	case o.Hooked, o.Kind == foreign, len(o.Children) > mostChildren:
		j.writesAnything()
	case o.Kind == view:
		j.relations(o.tree.reads, how)
	}
	// Defaults, constraints and cascades count as triggers do: what they do is no reason to pin or refuse.
	aside := j.aside
	j.aside = true
	j.tree(o.fallbacks)
	if how == classify.Target {
		j.relations(o.Cascades, how)
	}
	j.aside = aside
}
