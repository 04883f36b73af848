package lease

import (
	"context"
	"database/sql/driver"
	"errors"
	"sync"
)

var errNoContext = errors.New("dblease: database/sql calls only the methods that take a context")

// preparedSet counts the open prepared statements of each text. database/sql prepares a statement again on every
// virtual connection that it meets, and only the first of those needs the engine's check.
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
	if p.open[query] = n; n == 0 {
		delete(p.open, query)
	}
	return n
}

func (v *virtualConn) PrepareContext(ctx context.Context, query string) (_ driver.Stmt, err error) {
	defer v.db.contain(&err)
	if v.db.prepared.add(query, 0) == 0 {
		c, err := v.newCall(ctx, query, nil)
		if err != nil {
			return nil, err
		}
		defer c.recycle()
		if err := c.check(); err != nil {
			return nil, err
		}
	}
	v.db.prepared.add(query, 1)
	return &virtualStmt{v, query}, nil
}

func (v *virtualConn) Prepare(query string) (driver.Stmt, error) {
	return v.PrepareContext(context.Background(), query)
}

// virtualStmt is only a text. The backends keep compiled statements for each real connection.
type virtualStmt struct {
	conn  *virtualConn
	query string
}

func (s *virtualStmt) ExecContext(ctx context.Context, args []driver.NamedValue) (driver.Result, error) {
	return s.conn.ExecContext(ctx, s.query, args)
}

func (s *virtualStmt) QueryContext(ctx context.Context, args []driver.NamedValue) (driver.Rows, error) {
	return s.conn.QueryContext(ctx, s.query, args)
}

func (s *virtualStmt) Close() error {
	s.conn.db.prepared.add(s.query, -1)
	return nil
}

func (s *virtualStmt) NumInput() int                              { return -1 }
func (s *virtualStmt) Exec([]driver.Value) (driver.Result, error) { return nil, errNoContext }
func (s *virtualStmt) Query([]driver.Value) (driver.Rows, error)  { return nil, errNoContext }
