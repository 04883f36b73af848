package view

import (
	"context"

	"github.com/dblease/dblease/pool/postgres/internal/catalog"
	"github.com/dblease/dblease/pool/postgres/internal/link"
)

// searchPath says where a connection looks names up.
type searchPath struct {
	catalog.Path
	text    string   // its role and its setting as one string, to compare
	version *version // under which it was asked; nil if it is not known
}

// lookup is what a holder has done that bears on how names are looked up.
type lookup struct {
	tenantPath searchPath // the path that the tenant's settings give
	ownPath    searchPath // the path once the holder may have changed it

	pathSet       bool // the holder may have changed the search path, or made temporary objects
	pathIsLocal   bool // that change may end with the transaction
	pathInDoubt   bool // a function may have changed the path, so the next statement that relies on it must ask
	deferred      bool // the open transaction has fired a trigger that may look its names up only at the commit
	ranUnreadCode bool // a function, trigger or hook whose body is not known has run, and may have changed what names mean

	// What a transaction learns may be of an old snapshot or of its own DDL, so it is kept apart until it is checked.
	unshared   *catalog.Catalog
	unsharedOf *version
}

// knownPath returns the search path, or nil if the server must be asked.
func (v *View) knownPath(current *version) *searchPath {
	path := v.path()
	if path == &v.tenantPath && path.version != current {
		*path, _ = current.Known.paths.Get(v.settings.Path)
	}
	if path.version == current {
		return path
	}
	return nil
}

// path returns the place of the path that is in force.
func (v *View) path() *searchPath {
	if v.pathSet || v.changes.Altered() {
		return &v.ownPath
	}
	usual := &v.usualPath
	if v.settings.Path != "" {
		usual = &v.tenantPath
	}
	if v.ranUnreadCode && usual.version != v.schema.Current() { // what it would learn now may be that code's doing
		return &v.ownPath
	}
	return usual
}

// alone reports whether the connection sees objects that no other does.
func (v *View) alone(path *searchPath) bool { return path.Temporary != "" || v.changes.Altered() }

func (v *View) askPath(ctx context.Context, current *version) (*searchPath, error) {
	const query = `SELECT current_user, pg_catalog.current_setting('search_path'),
		(SELECT name FROM pg_catalog.unnest(pg_catalog.current_schemas(true)) name WHERE name ^@ 'pg_temp_' LIMIT 1)`
	question := link.Question{Queries: []link.Step{{SQL: query}}, Limit: longestQuestion}
	if v.settings.Path != "" && v.link.Idle() {
		question.Settings = v.settings.Local
	}
	results, err := v.ask(ctx, question)
	if err != nil {
		return nil, err
	}
	row := results[0].Rows[0]
	path := v.path()
	*path = searchPath{version: current, Path: catalog.Path{Role: string(row[0]), Setting: string(row[1])}}
	path.text = path.Role + "\x00" + path.Setting + "\x00"
	if v.pathSet || v.schema.options.SetsUp { // otherwise an earlier holder made any such schema, and the reset has emptied it
		path.Temporary = string(row[2])
	}
	if path == &v.tenantPath && path.Temporary == "" {
		current.Known.paths.Add(v.settings.Path, *path)
	}
	return path, nil
}

// forgetPath follows anything that may have changed the search path.
func (v *View) forgetPath() {
	v.pathSet = true
	v.pathIsLocal = v.link.InTx()
	v.pathInDoubt = false
	v.ownPath.version = nil
}
