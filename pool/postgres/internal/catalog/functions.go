package catalog

import (
	"slices"
	"strings"

	"github.com/dblease/dblease/internal/classify"
	"github.com/dblease/dblease/internal/sqltext"
	"github.com/dblease/dblease/pool"
)

// This file judges what a call does.

// unknownInC is the reason for doubt about a compiled function.
const unknownInC = "is written in C, and is not known to be harmless"

// call judges by the worst of the overloads that could be meant. It reports whether the name is known.
func (j *judge) call(u classify.Use, path []string) bool {
	found := j.lookUp(functions, u.Name, path)
	if len(found) == 0 { // it is syntax, or a cast, or the statement will fail
		j.Own = j.Own || u.Name.Schema != "" || u.Args == 0
		casts := j.lookUp(types, u.Name, path)
		j.each(casts)
		return len(casts) > 0
	}
	anyFits := slices.ContainsFunc(found, func(o *object) bool { return o.Function.takes(u.Args) })
	for i, o := range found {
		hidden := slices.ContainsFunc(found[:i], func(earlier *object) bool { return earlier.Function.hides(o.Function, u.Args) })
		if !hidden && (o.Function.takes(u.Args) || !anyFits) {
			j.function(o, u.Args)
		}
	}
	return true
}

// attribute judges x.f, if that could be a call of f and not a column of one of the statement's relations.
func (j *judge) attribute(name sqltext.Name, path []string, named []*relation) {
	isColumn := slices.ContainsFunc(named, func(r *relation) bool { return r.hasColumn(name.Name) })
	for _, o := range j.lookUp(functions, name, path) {
		f := o.Function
		takesRow := func(r *relation) bool { return !r.hasColumn(name.Name) && (f.Generic || f.FirstArg == r.RowType) }
		takesVariable := j.caller != "" && (f.Generic || f.TakesRow) // in a body, x need not be one of those relations
		if !o.Builtin && f.takes(1) && (!isColumn || takesVariable || slices.ContainsFunc(named, takesRow)) {
			j.function(o, 1)
		}
	}
}

func (j *judge) calls(oids []uint32) {
	for _, oid := range oids {
		for _, o := range j.find(key{kind: functions, oid: oid}) {
			j.function(o, classify.AnyCount)
		}
	}
}

func (j *judge) function(o *object, args int) {
	f := o.Function
	if args < f.Args && f.Optional > 0 && j.first(visit{oid: o.OID, how: classify.Attribute}) {
		j.tree(f.Defaults)
	}
	if !j.first(visit{oid: o.OID, how: classify.Function}) {
		return
	}
	defer j.restore(j.scope)
	if j.caller == "" {
		j.caller = o.fullName()
		defer func() { j.caller = "" }()
	}
	j.Own = j.Own || !o.Builtin
	j.KeepsPlans = j.KeepsPlans || f.Language == "plpgsql"
	j.scope.folding = j.scope.folding || f.Volatility == "i" && f.body != nil
	switch {
	case j.vouchedFor(o):
		j.add(pool.Volatile, "", "")
		j.Reads = pool.AllTables()
		j.FoldsSettings = j.FoldsSettings || j.scope.folding
		return
	case f.body == nil:
		j.compiled(o)
	default:
		j.body(o)
	}
	j.tree(o.Runs)
	j.calls(o.Calls)
}

func (j *judge) vouchedFor(o *object) bool {
	return slices.ContainsFunc(j.statement.ReadOnly, func(n sqltext.Name) bool {
		return n.Name == o.Name && (n.Schema == "" || n.Schema == o.Schema)
	})
}

// compiled judges a function in C by its name and its declaration.
func (j *judge) compiled(o *object) {
	f := o.Function
	class := classify.CompiledFunction(o.Name, f.Volatility, o.Builtin, f.Converts)
	switch {
	case o.Builtin && o.Name == "set_config":
		j.add(pool.State, "", "")
		return
	case classify.TouchesOnlyItsRow(f.Symbol):
		return
	case !o.Builtin && f.Volatility == "s":
		j.Reads = pool.AllTables() // it may run queries of its own
	}
	j.add(class, o.fullName(), unknownInC)
	j.AsksLastWrite = j.AsksLastWrite || o.Builtin && (o.Name == "lastval" || o.Name == "currval")
	aboutServer := (o.Builtin || strings.HasPrefix(o.Name, "pg_")) && !classify.SameAnywhere(o.Name)
	j.OfServer = j.OfServer || class != 0 && aboutServer
}

// body judges a function by its source, as the role and under the search path with which the server would run it.
func (j *judge) body(o *object) {
	f, body, name := o.Function, o.Function.body, o.fullName()
	if f.Definer != "" {
		j.scope.role = f.Definer
	}
	if setting, ok := f.setting("search_path"); ok {
		j.scope.setting = setting
	}
	for _, setting := range []string{"role", "session_authorization", "standard_conforming_strings"} {
		if _, ok := f.setting(setting); ok {
			j.add(pool.Doubt, name, "has a SET clause for "+setting)
		}
	}
	j.add(body.Class, name, body.Doubt)
	if body.Opaque {
		j.writesAnything(name, "writes to tables that it does not name")
	}
	j.Sets |= body.Sets
	j.dynamic = j.dynamic || body.Dynamic
	j.quotesDDL = j.quotesDDL || body.QuotesDDL
	j.MayAlter = j.MayAlter || body.Schema || j.dynamic && j.quotesDDL
	j.OfServer = j.OfServer || body.OfServer
	j.Perishable = j.Perishable || body.Perishable
	j.AsksLastWrite = j.AsksLastWrite || body.AsksLastWrite
	j.FoldsSettings = j.FoldsSettings || body.ReadsSettings && j.scope.folding
	if unresolved := j.text(body.Uses); unresolved != "" {
		j.add(pool.Doubt, name, "names "+unresolved+", which is not on its search path")
	}
}
