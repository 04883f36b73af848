package view

import (
	"context"
	"strings"

	"github.com/dblease/dblease/pool/postgres/internal/catalog"
	"github.com/dblease/dblease/pool/postgres/internal/link"
)

// searchPath is the schemas in which a connection looks names up.
type searchPath struct {
	schemas   []string
	text      string   // the same as one string, to compare
	temporary bool     // one of them is the connection's own
	version   *version // under which it was asked; nil if it is not known
}

// lookup is what a holder has done that bears on how names are looked up.
type lookup struct {
	tenantPath searchPath // the path that the tenant's settings give
	ownPath    searchPath // the path once the holder may have changed it

	pathSet       bool // the holder may have changed the search path, or made temporary objects
	pathIsLocal   bool // that change may end with the transaction
	pathInDoubt   bool // a function may have changed the path, so the next statement that relies on it must ask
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
func (v *View) alone(path *searchPath) bool { return path.temporary || v.changes.Altered() }

func (v *View) askPath(ctx context.Context, current *version) (*searchPath, error) {
	var steps []link.Step
	if v.settings.Path != "" && v.link.Idle() {
		steps = append(steps, v.settings.Alone)
	}
	steps = append(steps, link.Step{SQL: "SELECT pg_catalog.unnest(pg_catalog.current_schemas(true))"})
	results, err := v.link.Pg.ExecBatch(ctx, link.NewBatch(steps)).ReadAll()
	if err != nil {
		return nil, err
	}
	path := v.path()
	*path = searchPath{version: current}
	for _, row := range results[len(steps)-1].Rows {
		name := string(row[0])
		switch {
		case !strings.HasPrefix(name, "pg_temp_"):
			path.text += name + "\x00"
		case v.pathSet || v.schema.options.SetsUp:
			path.temporary = true
		default:
			continue // an earlier holder made it, and the reset has emptied it
		}
		path.schemas = append(path.schemas, name)
	}
	if path == &v.tenantPath && !path.temporary {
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
