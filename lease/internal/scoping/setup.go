package scoping

import (
	"cmp"
	"context"
	"database/sql"
	"fmt"

	"github.com/dblease/dblease/lease/internal/values"
	"github.com/dblease/dblease/pool"
)

// setup runs the user's function.
type setup struct {
	apply Apply
	args  values.Converter
}

func (u setup) run(ctx context.Context, way Scoping, s *Session) error {
	if s.key == "" {
		return nil
	}
	conn := &setupConn{way, u.args, s}
	defer func() { conn.session = nil }()
	return u.apply(ctx, conn, s.key)
}

// setupConn is the connection as the user's function sees it.
type setupConn struct {
	way     Scoping
	args    values.Converter
	session *Session // nil once the function has returned
}

func (c *setupConn) ExecContext(ctx context.Context, query string, args ...any) (sql.Result, error) {
	s := c.session
	if s == nil {
		return nil, sql.ErrConnDone
	}
	named, err := c.args.Append(nil, args)
	if err != nil {
		return nil, fmt.Errorf("dblease: WithSetup's %w", err)
	}
	rewritten, err := s.Conn.Rewrite(ctx, query, named)
	if err != nil {
		return nil, err
	}
	if rewritten != nil {
		query, named = rewritten.Query, rewritten.Args
	}
	class, err := s.Conn.Classify(ctx, query)
	if err = cmp.Or(err, c.way.Allow(class)); err != nil {
		return nil, err
	}
	s.Wrote = s.Wrote || class.Has(pool.Write)
	return s.Conn.Exec(ctx, query, named)
}
