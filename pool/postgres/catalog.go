package postgres

import (
	"context"
	"sync/atomic"
	"time"

	lru "github.com/hashicorp/golang-lru/v2"
	"github.com/jackc/pgx/v5"

	"github.com/dblease/dblease/internal/classify"
	"github.com/dblease/dblease/internal/sqltext"
	"github.com/dblease/dblease/pool"
)

const (
	keptVerdicts = 2048
	keptLength   = 16 << 10 // a longer statement is classified anew each time

	// functionAge is how long it takes to notice that another process has redefined a function.
	functionAge = time.Minute

	// functionsQuery looks in every schema, so that its answer holds whatever the search path is.
	functionsQuery = `SELECT pg_catalog.lower(p.proname::text), p.provolatile::text, p.oid < 16384,
		l.lanname IN ('c', 'internal'), p.prokind = 'a'
		FROM pg_catalog.pg_proc p JOIN pg_catalog.pg_language l ON l.oid = p.prolang
		WHERE pg_catalog.lower(p.proname::text) = ANY ($1::text[])`
)

// catalog remembers what statements and functions are. Goroutines may share it; each cache has its own lock.
type catalog struct {
	statements *lru.Cache[string, *statement]
	functions  *lru.Cache[string, function]
}

// statement is a text with its verdict. Only shape changes once it is shared.
type statement struct {
	classify.Verdict
	query  string
	schema uint64
	expiry time.Time // zero if the verdict does not depend on the server
	shape  atomic.Pointer[shape]
}

type function struct {
	class  pool.Class
	schema uint64
	expiry time.Time
}

func newCatalog() *catalog {
	statements, _ := lru.New[string, *statement](keptVerdicts) // these fail only for size 0
	functions, _ := lru.New[string, function](keptVerdicts)
	return &catalog{statements, functions}
}

// Classify implements [pool.Conn].
func (c *conn) Classify(ctx context.Context, query string) (pool.Class, error) {
	c.unsent, c.last = false, nil
	s, err := c.statement(ctx, query)
	return s.Class, err
}

// statement finds or makes the statement for a text. It returns one even with an error.
func (c *conn) statement(ctx context.Context, query string) (*statement, error) {
	if c.last != nil && c.last.query == query {
		return c.last, nil
	}
	schema := c.pool.schema.Load()
	s, ok := c.pool.catalog.statements.Get(query)
	if ok && (s.expiry.IsZero() || s.schema == schema && time.Until(s.expiry) > 0) {
		c.last = s
		return s, nil
	}
	s = &statement{query: query, schema: schema, Verdict: classify.Text(sqltext.Postgres, query)}
	keep := len(query) <= keptLength
	switch pg := c.pgx.PgConn(); {
	case pg.ParameterStatus("standard_conforming_strings") != "on":
		s.Class, keep = s.Class|pool.Doubt, false // the lexer may have misread a string
	case len(s.Calls) == 0:
	case s.Script:
		s.Class |= pool.Doubt // it may define what it calls
	case pg.TxStatus() == 'E':
		s.Class, keep = s.Class|pool.Volatile, false // the statement will fail, and so would asking
	default:
		if err := c.judgeCalls(ctx, s); err != nil {
			c.unsent = true
			return s, c.translate(ctx, err, commitsNothing)
		}
	}
	if keep {
		c.pool.catalog.statements.Add(query, s)
	}
	c.last = s
	return s, nil
}

// judgeCalls adds the classes of the functions that s may call. A name that pg_proc lacks is syntax or an alias, or
// else the statement fails and forget is called.
func (c *conn) judgeCalls(ctx context.Context, s *statement) error {
	known := c.pool.catalog.functions
	fresh := time.Now().Add(functionAge)
	s.expiry = fresh
	var missing []string
	for _, name := range s.Calls {
		f, ok := known.Get(name)
		if !ok || f.schema != s.schema || time.Until(f.expiry) <= 0 {
			missing = append(missing, name)
			continue
		}
		s.Class |= f.class
		if f.expiry.Before(s.expiry) {
			s.expiry = f.expiry
		}
	}
	if len(missing) == 0 {
		return nil
	}
	if err := c.ensureAlive(ctx); err != nil {
		return err
	}
	var name, volatility string
	var builtin, compiled, aggregate bool
	classes := map[string]pool.Class{}
	rows, _ := c.pgx.Query(ctx, functionsQuery, pgx.QueryExecModeExec, missing) // the error comes with the rows
	_, err := pgx.ForEachRow(rows, []any{&name, &volatility, &builtin, &compiled, &aggregate}, func() error {
		classes[name] |= classify.PostgresFunction(name, volatility[0], builtin, compiled, aggregate)
		return nil
	})
	if err != nil {
		return err
	}
	for _, name := range missing {
		known.Add(name, function{classes[name], s.schema, fresh})
		s.Class |= classes[name]
	}
	return nil
}

// forget drops what was known of a statement whose function does not exist yet.
func (k *catalog) forget(s *statement) {
	k.statements.Remove(s.query)
	for _, name := range s.Calls {
		k.functions.Remove(name)
	}
}
