package catalog

import (
	"fmt"
	"slices"
	"strings"

	"github.com/dblease/dblease/internal/classify"
	"github.com/dblease/dblease/internal/schema"
	"github.com/dblease/dblease/pool"
)

// This file judges what reading or writing a relation does.

// mostChildren is the most partitions of one table that are told apart.
const mostChildren = 200

// Kinds of relation, as in pg_class.relkind.
const (
	view        = "v"
	sequence    = "S"
	foreign     = "f"
	partitioned = "p"
)

func (j *judge) relations(oids ...uint32) (found []*object) {
	for _, oid := range oids {
		found = append(found, j.find(key{kind: relations, oid: oid})...)
	}
	return found
}

func (j *judge) use(o *object, u classify.Use) {
	if u.Kind == classify.Target {
		j.write(o, u.Change)
	} else {
		j.read(o)
	}
}

func (j *judge) read(o *object) {
	if !j.first(visit{oid: o.OID, how: classify.Relation}) {
		return
	}
	j.Reads = schema.Union(j.Reads, pool.Table(o.OID))
	j.open(o)
	if len(o.Relation.Children) > mostChildren {
		j.Reads = pool.AllTables()
		return
	}
	for _, child := range j.relations(o.Relation.Children...) {
		j.read(child)
	}
}

// open judges what any use of a relation does.
func (j *judge) open(o *object) {
	r := o.Relation
	j.tree(o.Runs)
	if o.Builtin || r.Kind == sequence || r.Kind == foreign {
		j.add(pool.Volatile, "", "") // it changes with no write that we could see
		j.OfServer = true
	}
	j.Unlogged = j.Unlogged || r.Unlogged
}

func (j *judge) write(o *object, change classify.Change) {
	r := o.Relation
	if !j.first(visit{oid: o.OID, how: classify.Target, change: change}) {
		return
	}
	j.Writes = schema.Union(j.Writes, pool.Table(o.OID))
	j.open(o)
	j.tree(r.Policies)
	switch {
	case o.Builtin:
		j.add(pool.Doubt, "", "writes to the system table "+o.Name)
	case r.Kind == foreign:
		j.writesAnything(o.fullName(), "is a foreign table")
	case len(r.Children) > mostChildren:
		j.writesAnything(o.fullName(), fmt.Sprint("has over ", mostChildren, " partitions"))
	case r.Kind == view:
		j.writeThrough(o, change.Events)
	default:
		j.writeChildren(r, change)
	}

	defer j.restore(j.scope)
	j.scope.aside = true
	j.tree(r.Defaults)
	j.tree(r.Domains)
	change.Columns = j.changedColumns(r, change)
	for _, rule := range r.Rules {
		if change.Events.Has(rule.Event) {
			j.tree(rule.Action)
		}
	}
	for i := range r.Triggers {
		if t := &r.Triggers[i]; r.fires(t, change) {
			j.trigger(o, t)
		}
	}
	for _, c := range r.Cascades {
		j.cascade(r, c, change)
	}
}

// writeThrough follows a write to a view on to the view's relations, unless a trigger takes its place.
func (j *judge) writeThrough(o *object, events classify.Events) {
	for _, t := range o.Relation.Triggers {
		if t.Type&insteadOf != 0 {
			events &^= t.events()
		}
	}
	if events == 0 || o.Runs == nil {
		return
	}
	for _, under := range j.relations(o.Runs.reads...) {
		if under.OID != o.OID { // before version 16 a view names itself
			j.write(under, classify.Change{Events: events, Columns: classify.AnyColumn}) // it may call its columns otherwise
		}
	}
}

func (j *judge) writeChildren(r *relation, change classify.Change) {
	if r.Kind == partitioned && change.Events.Has(classify.Update) {
		change.Events |= classify.Delete | classify.Insert // as a row moves to another partition
	}
	for _, child := range j.relations(r.Children...) {
		j.write(child, change)
	}
}

// changedColumns returns the columns that an update may change: those that it assigns, those that its triggers do, and those
// that are computed.
func (j *judge) changedColumns(r *relation, change classify.Change) classify.Columns {
	columns := change.Columns.With(r.names(r.Generated)...)
	for _, t := range r.Triggers {
		if t.Type&(forEachRow|before) != forEachRow|before || !t.events().Has(change.Events&classify.Update) {
			continue
		}
		for _, o := range j.find(key{kind: functions, oid: t.Function}) {
			if body := o.Function.body; body != nil {
				columns = columns.Union(body.Assigns)
			} else {
				columns = columns.With(strings.Split(string(t.Args), "\x00")...)
			}
		}
	}
	return columns
}

// updates reports whether a change may update any of the columns with the given numbers.
func (r *relation) updates(change classify.Change, columns []int) bool {
	return change.Events.Has(classify.Update) && slices.ContainsFunc(r.names(columns), change.Columns.Has)
}

func (r *relation) fires(t *trigger, change classify.Change) bool {
	events := change.Events
	if len(t.Columns) > 0 && !r.updates(change, t.Columns) {
		events &^= classify.Update
	}
	return t.events().Has(events)
}

func (j *judge) trigger(on *object, t *trigger) {
	defer j.restore(j.scope)
	if j.scope.trigger == "" {
		j.scope.trigger = t.Name + " on " + on.fullName()
	}
	j.scope.tables = t.Tables
	j.tree(t.When)
	for _, o := range j.find(key{kind: functions, oid: t.Function}) {
		if f := o.Function; f.body == nil && !classify.TouchesOnlyItsRow(f.Symbol) && !j.vouchedFor(o) {
			j.add(pool.Doubt, o.fullName(), unknownInC) // however it is declared
		}
		j.function(o, 0)
		if t.Deferrable { // at the commit, no function's role or path is in force any more
			j.Defers = true
			j.scope.role = j.statement.Path.Role
			j.scope.setting = j.statement.Path.Setting
			j.function(o, 0)
		}
	}
}

// cascade follows a foreign key that refers to r.
func (j *judge) cascade(r *relation, c cascade, change classify.Change) {
	var events classify.Events
	if change.Events.Has(classify.Delete) {
		events |= c.OnDelete
	}
	if r.updates(change, c.Keys) {
		events |= c.OnUpdate
	}
	if events == 0 {
		return
	}
	defer j.restore(j.scope)
	for _, o := range j.relations(c.Table) {
		caused := classify.Change{Events: events, Columns: classify.Columns("").With(o.Relation.names(c.Columns)...)}
		j.write(o, caused)
		j.scope.role = o.Relation.Owner // as whom the server runs it, and some of its triggers
		j.write(o, caused)
	}
}
