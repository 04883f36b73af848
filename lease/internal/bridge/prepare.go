package bridge

import (
	"context"
	"database/sql/driver"
	"errors"
	"sync"
)

var errNoContext = errors.New("dblease: database/sql calls only the methods that take a context")

// preparedSet counts the open prepared statements of each text. database/sql prepares a statement again on every
// connection that it meets, and only the first of those needs the engine's check.
type preparedSet struct {
	mu   sync.Mutex // guards open
	open map[string]int
}

// add changes the count for a text, and returns the new count.
func (p *preparedSet) add(query string, delta int) int {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.open == nil {
		p.open = map[string]int{}
	}
	n := p.open[query] + delta
	p.open[query] = n
	if n == 0 {
		delete(p.open, query)
	}
	return n
}

func (c *conn) PrepareContext(ctx context.Context, query string) (_ driver.Stmt, err error) {
	defer c.connector.contain(&err)
	if c.connector.prepared.add(query, 0) == 0 {
		if err := c.borrow.Check(ctx, query); err != nil {
			return nil, err
		}
	}
	c.connector.prepared.add(query, 1)
	return &stmt{c, query}, nil
}

func (c *conn) Prepare(query string) (driver.Stmt, error) {
	return c.PrepareContext(context.Background(), query)
}

// stmt is only a text. The backends keep compiled statements for each real connection.
type stmt struct {
	conn  *conn
	query string
}

func (s *stmt) ExecContext(ctx context.Context, args []driver.NamedValue) (driver.Result, error) {
	return s.conn.exec(ctx, Statement{SQL: s.query, Args: args, Prepared: true})
}

func (s *stmt) QueryContext(ctx context.Context, args []driver.NamedValue) (driver.Rows, error) {
	return s.conn.query(ctx, Statement{SQL: s.query, Args: args, Prepared: true})
}

func (s *stmt) Close() error {
	s.conn.connector.prepared.add(s.query, -1)
	return nil
}

func (s *stmt) NumInput() int                              { return -1 }
func (s *stmt) Exec([]driver.Value) (driver.Result, error) { return nil, errNoContext }
func (s *stmt) Query([]driver.Value) (driver.Rows, error)  { return nil, errNoContext }
