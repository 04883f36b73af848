package sqlite

import (
	"context"
	"database/sql/driver"
	"time"

	"github.com/dblease/dblease/internal/classify"
	"github.com/dblease/dblease/internal/sqltext"
	"github.com/dblease/dblease/pool"
)

const (
	keptStatements = 256      // for each connection
	keptLength     = 16 << 10 // a longer statement is compiled anew each time
)

// statement is a text with its verdict and, if it is kept, its compiled form. It belongs to one connection.
type statement struct {
	classify.Verdict
	query    string
	compiled compiledStmt
	columns  *pool.Columns // of its last result
	runs     int           // since it was compiled
	plan
	heard
}

type compiledStmt interface {
	driver.Stmt
	driver.StmtExecContext
	driver.StmtQueryContext
}

// isRead reports whether the statement is a single query that writes nothing.
func (s *statement) isRead() bool { return s.Data && !s.Script && !s.Class.Has(pool.Write) }

func (s *statement) close() {
	_ = s.compiled.Close() // repeats the error of its last run, if any
	s.compiled = nil
}

// Classify implements [pool.Conn].
func (c *conn) Classify(ctx context.Context, query string) (pool.Class, error) {
	c.keepUp()
	s, err := c.statement(ctx, query)
	if s.KeysOff {
		c.pool.keysRefused.Store(true) // until guardKeys lets it through
	}
	return s.Class, err
}

// Check implements [pool.Conn]. Of a script it checks the first statement, on which the rest may depend.
func (c *conn) Check(ctx context.Context, query string) error {
	c.keepUp()
	s, err := c.statement(ctx, query)
	if err != nil || s.compiled != nil || s.Pragma {
		return err
	}
	compiled, err := c.native.PrepareContext(ctx, s.First)
	if err != nil {
		return c.translate(err)
	}
	return compiled.Close()
}

// statement finds or makes the statement for a text. It returns one even with an error.
func (c *conn) statement(ctx context.Context, query string) (*statement, error) {
	c.status = pool.Status{Blocker: -1}
	if c.last != nil && c.last.query == query {
		c.listener = c.last
		return c.last, nil
	}
	s, ok := c.kept.Get(query)
	if !ok {
		s = &statement{query: query, Verdict: classify.Text(sqltext.SQLite, query)}
		if s.Data && !s.Script && len(query) <= keptLength {
			// First has no semicolon, after which modernc would take even a newline for a script.
			c.listener = s
			compiled, err := c.native.PrepareContext(ctx, s.First)
			if err != nil {
				return s, c.translate(err)
			}
			s.compiled = compiled.(compiledStmt)
			c.kept.Add(query, s)
		}
	}
	c.last, c.listener = s, s
	return s, nil
}

// bind turns the arguments into what modernc accepts.
func (c *conn) bind(s *statement, args []driver.NamedValue) {
	var form *timeForm
	for i := range args {
		switch v := args[i].Value.(type) {
		case int:
			args[i].Value = int64(v)
		case time.Time:
			if form == nil {
				form = new(c.pool.times.of(s))
			}
			args[i].Value = form.bind(v)
		}
	}
}
