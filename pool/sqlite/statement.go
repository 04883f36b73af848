package sqlite

import (
	"context"
	"database/sql/driver"
	"errors"
	"slices"
	"strings"
	"time"

	"github.com/dblease/dblease/internal/classify"
	"github.com/dblease/dblease/internal/sqltext"
	"github.com/dblease/dblease/pool"
)

const (
	keptStatements = 256      // for each connection
	keptLength     = 16 << 10 // a longer statement is compiled anew each time
)

var errNoSettings = errors.New("dblease: this context has settings from WithSettings, which only PostgreSQL supports")

// statement is a text with its verdict and, if it is kept, its compiled form. It belongs to one connection.
type statement struct {
	classify.Verdict
	query    string
	compiled compiledStmt
	columns  *pool.Columns // of its last result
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

// OfBackend implements [pool.Opaque].
func (*statement) OfBackend() {}

// Prepare implements [pool.Conn].
func (c *conn) Prepare(ctx context.Context, r *pool.Request) (pool.Statement, pool.Outcome) {
	c.startCall(nil)
	if r.Settings != "" {
		return pool.Statement{}, c.outcome(errNoSettings)
	}
	c.keepUp()
	s, err := c.statement(ctx, r)
	if s.KeysOff && r.Form != pool.Check {
		c.pool.keysRefused.Store(true) // until guardKeys lets it through
	}
	// For any other write, only its program can tell, and that is rare.
	queues := s.Class.Has(pool.Write) && s.Data && !c.others && r.Form != pool.Check
	return pool.Statement{Class: s.Class, Queues: queues, Portable: c.portable(s), Own: s}, c.outcome(err)
}

// portable reports whether a statement is a read that asks nothing about its own connection.
func (c *conn) portable(s *statement) bool {
	if !s.IsRead() || s.compiled == nil || s.asks != 0 || s.asksTotal {
		return false
	}
	return !slices.ContainsFunc(s.reads, func(t tableName) bool {
		mayBePrivate := t.database != "main" && (c.others || t.database != "") // it may be temporary, or in an attached :memory:
		return mayBePrivate || strings.HasPrefix(t.name, "pragma_") || t.name == "sqlite_stmt"
	})
}

// Skip implements [pool.Conn]. SQLite has no round trips to save, so it sends nothing ahead.
func (c *conn) Skip() pool.Outcome { return c.outcome(nil) }

// statement finds or makes the statement for a request. It returns one even with an error.
func (c *conn) statement(ctx context.Context, r *pool.Request) (*statement, error) {
	if r.Form == pool.Raw {
		return &statement{Verdict: classify.Verdict{
			Class: pool.Write | pool.State | pool.Boundary, Script: true, Opaque: true, Pragmas: []string{"journal_mode"},
		}}, nil
	}
	if s, ok := c.kept.Get(r.SQL); ok {
		return s, nil
	}
	query := r.SQL
	if len(query) <= keptLength {
		query = strings.Clone(query) // it may be a part of a huge string
	}
	s := &statement{query: query, Verdict: classify.Text(sqltext.SQLite, query)}
	if !s.Data || s.Script || len(query) > keptLength {
		return s, nil
	}
	c.listener = s
	compiled, err := c.native.PrepareContext(ctx, s.First) // with a semicolon, modernc would take even a newline for a script
	if err != nil {
		return s, c.translate(err)
	}
	s.compiled = compiled.(compiledStmt)
	c.kept.Add(query, s)
	return s, nil
}

// check compiles a text. Of a script it checks the first statement, on which the rest may depend.
func (c *conn) check(ctx context.Context, s *statement) error {
	if s.compiled != nil || s.Pragma {
		return nil
	}
	c.listener = s
	compiled, err := c.native.PrepareContext(ctx, s.First)
	if err != nil {
		return c.translate(err)
	}
	return compiled.Close()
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
