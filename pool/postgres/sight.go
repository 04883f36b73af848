package postgres

import (
	"context"
	"strings"

	lru "github.com/hashicorp/golang-lru/v2"

	"github.com/dblease/dblease/internal/schema"
	"github.com/dblease/dblease/pool"
	"github.com/dblease/dblease/pool/postgres/internal/catalog"
)

// This file keeps a connection's view of the schema true: its search path, and what it may share with the others.

// mostObjects bounds what is known of a schema. At the bound, all is forgotten and learnt again as it is needed.
const mostObjects = 16 << 10

// knowledge is what the pool has learnt of one version of the schema. Each field has its own lock.
type knowledge struct {
	catalog    catalog.Catalog
	statements *lru.Cache[statementKey, *statement]
	paths      *lru.Cache[string, searchPath] // by the settings that lead to them
}

type version = schema.Version[knowledge]

func newKnowledge(k *knowledge) {
	k.statements, _ = lru.New[statementKey, *statement](keptVerdicts) // these fail only for size 0
	k.paths, _ = lru.New[string, searchPath](keptVerdicts)
}

// searchPath is the schemas in which a session looks names up.
type searchPath struct {
	schemas   []string
	text      string   // the same, to compare
	temporary bool     // one of them is the session's own
	version   *version // under which it was asked; nil if it is not known
}

// sight is the part of a checkout that concerns the schema.
type sight struct {
	lastRan      bool       // the last statement has run, and may have changed what its own text means
	pathSet      bool       // the holder may have changed the search path, or made temporary objects
	ownPath      searchPath // which is then this
	settingsPath searchPath // otherwise, the one that the settings give
	pathInDoubt  bool       // a function may have changed it, and the next statement that relies on it must ask
	localPath    bool       // and the change may end with the transaction

	// What a transaction learns may be of an old snapshot or of its own DDL, so it is kept apart until it is checked.
	unshared   *catalog.Catalog
	unsharedOf *version
}

// knownPath returns the search path, or nil if the server must be asked.
func (c *conn) knownPath(current *version) *searchPath {
	path := c.path()
	if path == &c.settingsPath && path.version != current {
		*path, _ = current.Known.paths.Get(c.settings.path)
	}
	if path.version == current {
		return path
	}
	return nil
}

func (c *conn) path() *searchPath {
	if c.pathSet || c.changes.Altered() {
		return &c.ownPath
	}
	usual := &c.session.path
	if c.settings.path != "" {
		usual = &c.settingsPath
	}
	if c.murky && usual.version != c.pool.schema.Current() { // what it would learn now may be its own doing
		return &c.ownPath
	}
	return usual
}

// alone reports whether the connection sees objects that no other does.
func (c *conn) alone(path *searchPath) bool { return path.temporary || c.changes.Altered() }

func (c *conn) askPath(ctx context.Context, current *version) (*searchPath, error) {
	const query = "SELECT pg_catalog.unnest(pg_catalog.current_schemas(true))"
	var riders []rider
	if c.settings.path != "" && c.pgx.PgConn().TxStatus() == 'I' {
		riders = append(riders, c.settings.alone)
	}
	results, err := c.pgx.PgConn().ExecBatch(ctx, board(append(riders, rider{sql: query}))).ReadAll()
	if err != nil {
		return nil, err
	}
	path := c.path()
	*path = searchPath{version: current}
	for _, row := range results[len(riders)].Rows {
		name := string(row[0])
		if own := strings.HasPrefix(name, "pg_temp_"); !own {
			path.text += name + "\x00"
		} else if path.temporary = c.pathSet || c.pool.setsUp(); !path.temporary {
			continue // an earlier holder made it, and the reset has emptied it
		}
		path.schemas = append(path.schemas, name)
	}
	if path == &c.settingsPath && !path.temporary {
		current.Known.paths.Add(c.settings.path, *path)
	}
	return path, nil
}

// setsUp reports whether the user's code runs on each new connection.
func (p *Pool) setsUp() bool { return p.afterConnect != nil || len(p.cfg.OnConnect) > 0 }

// consult judges a statement by the catalog. It reports whether it had all that it needed, and all of that was shared.
func (c *conn) consult(ctx context.Context, s *statement, mayAsk bool) (f catalog.Finding, complete, shared bool, err error) {
	path := c.knownPath(s.version)
	if path == nil && mayAsk {
		if err = c.beforeAsking(ctx); err == nil {
			path, err = c.askPath(ctx, s.version)
		}
	}
	if path == nil {
		return f, false, false, err
	}
	s.scope = path.text
	known, question := &s.version.Known.catalog, catalog.Case{Uses: s.Uses, Path: path.schemas, ReadOnly: c.pool.readOnly}
	if !c.alone(path) {
		if f, complete, _ = known.Judge(ctx, nil, question); complete {
			return f, true, true, nil
		}
	}
	if !mayAsk {
		return f, false, false, nil
	}
	if shared = c.pgx.PgConn().TxStatus() == 'I' && !path.temporary; !shared {
		if c.unshared == nil || c.unsharedOf != s.version {
			if c.unshared, c.unsharedOf = new(catalog.Catalog), s.version; !c.changes.Altered() {
				c.unshared.Parent = known
			}
		}
		known = c.unshared
	}
	if err = c.beforeAsking(ctx); err == nil {
		f, complete, err = known.Judge(ctx, c.pgx.PgConn(), question)
	}
	if known.Len() > mostObjects {
		c.pool.schema.Advance()
	}
	return f, complete, shared, err
}

// beforeAsking sends what is pending of a transaction that has begun, so that a question has its settings, and its failure
// spoils only the innermost level.
func (c *conn) beforeAsking(ctx context.Context) error {
	if err := c.ensureAlive(ctx); err != nil || c.unbegun() {
		return err
	}
	return c.flush(ctx)
}

func (c *conn) forgetUnshared() { c.unshared, c.unsharedOf = nil, nil }

// share hands what the holder has learnt apart to the other connections, if it is still true outside any transaction.
// If it is not, statements may have been prepared on the strength of it.
func (c *conn) share(ctx context.Context) error {
	learnt, of := c.unshared, c.unsharedOf
	if c.forgetUnshared(); of != c.pool.schema.Current() {
		return nil
	}
	learnt = learnt.Lasting()
	changed, err := learnt.Changed(ctx, c.pgx.PgConn())
	if err == nil && changed {
		c.pool.schema.Advance()
	} else if err == nil {
		of.Known.catalog.Adopt(learnt)
	}
	return err
}

// keepUp looks for another process's schema changes, if that is due. It never does so inside a transaction.
func (c *conn) keepUp(ctx context.Context) error {
	watch := c.pool.schema
	began, due := watch.Due()
	if due = due && !c.inTx(); !due && (c.unshared == nil || c.inTx() || c.path().temporary) {
		return nil
	}
	err := c.ensureAlive(ctx)
	if err == nil && c.unshared != nil && !c.path().temporary {
		err = c.share(ctx)
	}
	if err == nil && due {
		var changed bool
		if changed, err = watch.Current().Known.catalog.Changed(ctx, c.pgx.PgConn()); err == nil {
			if changed {
				watch.Advance()
			}
			watch.Looked(began)
		}
	}
	if err == nil || ctx.Err() == nil && !c.pgx.IsClosed() { // a refusal of our question is not the caller's failure
		return nil
	}
	c.unsent = true
	return c.translate(ctx, err, commitsNothing)
}

// follow notes what a statement that has run may have changed.
func (c *conn) follow(s *statement) {
	c.ran, c.lastRan = s.Class, true
	switch {
	case s.Opaque, s.Class.Has(pool.Doubt), s.Class.Has(pool.Write) && (c.murky || c.pool.hooked):
		c.changes.Add(s.version, pool.AllTables())
	case s.Class.Has(pool.Write):
		c.changes.Add(s.version, s.found.Writes)
	}
	c.noteDrift(s)
	c.murky = c.murky || c.drift.lasting.Has(unseenSettings)
	c.pathInDoubt = c.pathInDoubt || s.Class.Has(pool.Doubt)
	if s.found.MayAlter {
		c.changes.MayHaveAltered(c.pool.schema, c.inTx())
	}
	if s.Replans {
		c.session.renew()
		c.forgetUnshared()
	}
	if s.Replans && s.Prepares {
		c.session.forget()
		c.deallocated = true
	}
	if s.SetsPath || s.Replans {
		c.forgetPath()
	}
	if s.Schema || s.Class.Has(pool.Boundary) {
		c.crossBoundary()
	} else if !c.inTx() {
		c.settleDrift()
	}
}

// forgetPath follows anything that may have changed the search path.
func (c *conn) forgetPath() {
	c.pathSet, c.localPath = true, c.inTx()
	c.pathInDoubt, c.ownPath.version = false, nil
}

// crossBoundary follows DDL, and anything that may commit or undo it or a change of the search path.
func (c *conn) crossBoundary() {
	c.settleDrift()
	if c.changes.Settle(c.pool.schema, c.inTx()); c.localPath {
		c.ownPath.version, c.localPath = nil, c.inTx()
		c.session.renew()
	}
}
