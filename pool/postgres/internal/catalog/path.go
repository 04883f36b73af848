package catalog

import (
	"slices"

	"github.com/dblease/dblease/internal/sqltext"
)

// Path says where a session looks names up.
type Path struct {
	Role, Setting string // its current role and its search_path; a function may replace either one
	Temporary     string // its own schema, if that may hold anything
}

// path returns the schemas in which the code that is being looked into finds its names.
func (j *judge) path() (path []string) {
	names := sqltext.SplitList(j.scope.setting)
	for _, implied := range []string{"pg_catalog", "pg_temp"} {
		if !slices.Contains(names, implied) {
			names = slices.Insert(names, 0, implied)
		}
	}
	for _, name := range names {
		if name == "$user" {
			name = j.scope.role
		}
		switch temporary := j.statement.Path.Temporary; {
		case name == "pg_temp" && temporary != "":
			path = append(path, temporary)
		case name == "pg_catalog", name != "pg_temp" && j.mayUse(name):
			path = append(path, name)
		}
	}
	return path
}

// mayUse reports whether a schema exists and the current role may use it. Otherwise the server passes over it.
func (j *judge) mayUse(schema string) bool {
	k := key{kind: access, schema: schema, name: j.scope.role}
	return len(j.find(k)) > 0 || j.missing[k] // until that is known, go on to learn what the schema has
}

// lookUp returns the objects that a name may stand for: for functions and operators those of every schema in the path, and
// otherwise the first.
func (j *judge) lookUp(k kind, name sqltext.Name, path []string) (found []*object) {
	overloaded := k == functions || k == operators
	switch {
	case name.Schema == "pg_temp":
		path = slices.DeleteFunc(slices.Clone(path), func(schema string) bool { return !isTemporary(schema) })
	case name.Schema != "":
		path = []string{name.Schema}
	case overloaded:
		path = j.homes(k, name.Name, path)
	}
	for _, schema := range path {
		found = append(found, j.find(key{kind: k, schema: schema, name: name.Name})...)
		if len(found) > 0 && !overloaded {
			break
		}
	}
	return found
}

// homes returns the schemas of a path that may have a function or operator of a name. The session's own is never searched for one.
func (j *judge) homes(of kind, name string, path []string) (schemas []string) {
	k := key{kind: functionHomes, name: name}
	if of == operators {
		k.kind = operatorHomes
	}
	homes := j.find(k)
	for _, schema := range path {
		has := j.missing[k] || slices.ContainsFunc(homes, func(o *object) bool { return o.Schema == schema })
		if has && !isTemporary(schema) {
			schemas = append(schemas, schema)
		}
	}
	return schemas
}
