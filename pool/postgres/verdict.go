package postgres

import (
	"context"
	"database/sql/driver"
	"errors"

	dberrors "github.com/dblease/dblease/errors"
	"github.com/dblease/dblease/internal/classify"
	"github.com/dblease/dblease/internal/sqltext"
	"github.com/dblease/dblease/pool"
	"github.com/dblease/dblease/pool/postgres/internal/catalog"
)

const (
	keptVerdicts = 2048
	keptLength   = 16 << 10 // a longer statement is classified anew each time
)

var errLocalUnknown = errors.New("dblease: under TransactionPooling the last argument of set_config must be true, " +
	"since any other setting would reach other clients")

// statement is a text with its verdict. It never changes once it is shared.
type statement struct {
	classify.Verdict
	found   catalog.Finding
	query   string
	version *version // of the schema by which it was judged
	scope   string   // the search path by which it was judged
	private bool     // its names may mean temporary objects
}

type statementKey struct{ path, query string }

// reliesOnPath reports whether another search path could make the statement worse than its verdict says.
func (s *statement) reliesOnPath() bool { return len(s.Uses) > 0 && !s.Class.Has(pool.Doubt) }

// maySetIsolation reports whether the statement may be one that fails once its transaction has a snapshot.
func (s *statement) maySetIsolation() bool {
	return !s.Queries && (s.Begins || s.Class.Has(pool.Locks))
}

// Classify implements [pool.Conn].
func (c *conn) Classify(ctx context.Context, query string) (pool.Class, error) {
	c.unsent, c.last, c.guard = false, nil, nil
	if err := c.keepUp(ctx); err != nil {
		return 0, err
	}
	s, err := c.statement(ctx, query)
	return s.Class, err
}

// statement finds or makes the statement for a text. It returns one even with an error.
func (c *conn) statement(ctx context.Context, query string) (*statement, error) {
	if c.last != nil && c.last.query == query && !c.lastRan {
		return c.last, nil
	}
	current := c.pool.schema.Current()
	if path := c.knownPath(current); path != nil && !c.alone(path) {
		if s, ok := current.Known.statements.Get(statementKey{path.text, query}); ok && (!c.pathInDoubt || !s.reliesOnPath()) {
			c.last, c.lastRan = s, false
			return s, nil
		}
	}
	if c.pathInDoubt {
		c.forgetPath()
		return c.statement(ctx, query)
	}
	s := &statement{query: query, version: current, Verdict: classify.Text(sqltext.Postgres, query)}
	shareable, err := c.judge(ctx, s)
	if err != nil {
		c.unsent = true
		return s, c.translate(ctx, err, commitsNothing)
	}
	if path := c.knownPath(current); shareable && path != nil && len(query) <= keptLength {
		current.Known.statements.Add(statementKey{path.text, query}, s)
	}
	c.last, c.lastRan = s, false
	return s, nil
}

// judge completes the verdict from the catalog, and reports whether it holds for other connections too.
func (c *conn) judge(ctx context.Context, s *statement) (shareable bool, err error) {
	pg := c.pgx.PgConn()
	if pg.ParameterStatus("standard_conforming_strings") != "on" {
		s.Class |= pool.Doubt // the lexer may have misread a string
		return false, nil
	}
	if len(s.Alters) > 0 && !s.Script {
		return false, c.judgeDDL(ctx, s)
	}
	if len(s.Uses) == 0 {
		return true, nil
	}
	// A question takes a transaction's snapshot, so there it may only come before a statement that does so anyway.
	mayAsk := pg.TxStatus() == 'I' || pg.TxStatus() == 'T' && s.Queries
	var complete bool
	if s.found, complete, shareable, err = c.consult(ctx, s, mayAsk); err != nil {
		if dberrors.Code(err) == "" || ctx.Err() != nil || pg.TxStatus() != 'I' || pg.IsClosed() {
			return false, err
		}
		// The server will not tell, which is no reason to refuse the statement
	}
	if complete {
		c.pool.cachesIDs.Store(s.found.CachesIDs)
	}
	hidden := s.found.Class
	s.private = !complete || s.found.Temporary
	if hidden.Has(pool.State) && !c.pool.cfg.TransactionPooling {
		hidden = hidden&^pool.State | pool.Doubt // another overload may be meant, and doubt refuses nothing
	}
	switch redefines := s.Script && (s.Schema || s.Replans || s.SetsPath); {
	case !complete && pg.TxStatus() == 'E' && !s.Script:
		hidden |= pool.Volatile // it will fail
	case !complete, redefines && s.found.Own:
		hidden |= pool.Doubt
	case redefines:
		s.Opaque = true
	}
	if s.Class |= hidden; hidden.Has(pool.Write) || s.Script && s.found.Class.Has(pool.Doubt) {
		s.Class &^= pool.NeedsLease
	}
	return shareable && complete, nil
}

// judgeDDL finds out whether a statement changes only a temporary table, which is of no concern to other connections.
func (c *conn) judgeDDL(ctx context.Context, s *statement) (err error) {
	if c.pathSet && c.pgx.PgConn().TxStatus() != 'E' {
		s.Uses = []classify.Use{{Kind: classify.Relation, Name: s.Alters[0]}}
		if s.found, _, _, err = c.consult(ctx, s, true); s.found.Temporary && len(s.found.Reads) == 1 {
			s.Schema, s.Opaque, s.Replans = false, false, true
		}
	}
	return err
}

// checkLocal refuses a set_config that would outlast its transaction behind a pooler.
func (c *conn) checkLocal(s *statement, args []driver.NamedValue) error {
	for _, n := range s.LocalIf {
		if !c.pool.cfg.TransactionPooling {
			break
		}
		if n < 1 || n > len(args) {
			return errLocalUnknown
		}
		if value, _ := driver.DefaultParameterConverter.ConvertValue(args[n-1].Value); value != true && value != "true" {
			return errLocalUnknown
		}
	}
	return nil
}

// Reach implements [pool.Inspector].
func (c *conn) Reach() pool.Reach {
	reach := pool.Reach{Repeatable: true, Tables: c.last.found.Reads, Outdated: &c.last.version.Outdated}
	if c.murky || c.pool.hooked { // its names may have meant other tables
		reach.Tables = pool.AllTables()
	}
	return reach
}

// Changed implements [pool.Inspector].
func (c *conn) Changed() pool.Tables { return c.changes.Take(c.pool.schema, c.inTx()) }

// Suspect implements [pool.Inspector].
func (c *conn) Suspect() string {
	if c.last == nil {
		return ""
	}
	return c.last.found.Suspect
}
