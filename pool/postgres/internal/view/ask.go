package view

import (
	"context"
	"time"

	"github.com/dblease/dblease/pool/postgres/internal/catalog"
)

// This file asks the server about the schema.

// mostObjects bounds what is known of a schema. At the bound, all is forgotten and learnt again as it is needed.
const mostObjects = 16 << 10

// basis says what a finding rests on.
type basis uint8

const (
	incomplete basis = iota // something is not known
	unshared                // on what only this connection is known to see
	shared                  // on what holds for all connections
)

// consult fills in what the catalog says of a statement's names. Unless it may ask, it goes by what is known already.
func (v *View) consult(ctx context.Context, s *Statement, mayAsk bool) (_ basis, err error) {
	path := v.knownPath(s.version)
	if path == nil && mayAsk {
		err = v.beforeAsking(ctx)
		if err == nil {
			path, err = v.askPath(ctx, s.version)
		}
	}
	if path == nil {
		return incomplete, err
	}
	s.path = path.text
	known := &s.version.Known.catalog
	question := catalog.Case{Uses: s.Uses, Path: path.schemas, ReadOnly: v.schema.options.ReadOnly}
	var complete bool
	if !v.alone(path) {
		s.Found, complete, _ = known.Judge(ctx, nil, question) // with no connection it cannot fail
		if complete {
			return shared, nil
		}
	}
	if !mayAsk {
		return incomplete, nil
	}
	basis := shared
	if !v.link.Idle() || path.temporary {
		basis = unshared
		known = v.unsharedCatalog(s.version)
	}
	if err := v.beforeAsking(ctx); err != nil {
		return incomplete, err
	}
	s.Found, complete, err = known.Judge(ctx, v.link.Pg, question)
	if known.Len() > mostObjects {
		v.schema.Advance()
	}
	if !complete {
		return incomplete, err
	}
	return basis, err
}

func (v *View) unsharedCatalog(of *version) *catalog.Catalog {
	if v.unshared == nil || v.unsharedOf != of {
		v.unshared = new(catalog.Catalog)
		v.unsharedOf = of
		if !v.changes.Altered() {
			v.unshared.Parent = &of.Known.catalog
		}
	}
	return v.unshared
}

// beforeAsking sends what is pending of a transaction that has begun, so that a question has its settings, and its failure
// spoils only the innermost level.
func (v *View) beforeAsking(ctx context.Context) error {
	if err := v.link.EnsureAlive(ctx); err != nil || v.link.Unbegun() {
		return err
	}
	return v.link.Flush(ctx)
}

// KeepUp shares what the holder's transactions have learnt, and looks for another process's schema changes if that is due. It
// does neither inside a transaction, and fails only if the connection is lost or ctx has ended.
func (v *View) KeepUp(ctx context.Context) error {
	if v.link.InTx() {
		return nil
	}
	began, due := v.schema.Due()
	mayShare := v.unshared != nil && !v.path().temporary
	if !due && !mayShare {
		return nil
	}
	err := v.link.EnsureAlive(ctx)
	if err == nil && mayShare {
		err = v.share(ctx)
	}
	if err == nil && due {
		err = v.look(ctx, began)
	}
	if ctx.Err() == nil && !v.link.Pg.IsClosed() { // a refusal of our question is not the caller's failure
		return nil
	}
	return err
}

// share hands what the holder has learnt apart to the other connections, if it is still true outside any transaction.
// If it is not, statements may have been prepared on the strength of it.
func (v *View) share(ctx context.Context) error {
	learnt := v.unshared
	v.unshared = nil
	if v.unsharedOf != v.schema.Current() {
		return nil
	}
	learnt = learnt.Lasting()
	changed, err := learnt.Changed(ctx, v.link.Pg)
	switch {
	case err != nil:
	case changed:
		v.schema.Advance()
	default:
		v.unsharedOf.Known.catalog.Adopt(learnt)
	}
	return err
}

func (v *View) look(ctx context.Context, began time.Duration) error {
	changed, err := v.schema.Current().Known.catalog.Changed(ctx, v.link.Pg)
	if err != nil {
		return err
	}
	if changed {
		v.schema.Advance()
	}
	v.schema.Looked(began)
	return nil
}
