package postgres

import (
	"context"
	"database/sql/driver"
	"fmt"
	"slices"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"

	dberrors "github.com/dblease/dblease/errors"
)

// reply is the server's answer to one statement. pgx's own rows are one.
type reply interface {
	Next() bool
	RawValues() [][]byte
	FieldDescriptions() []pgconn.FieldDescription
	Close()
	Err() error
	CommandTag() pgconn.CommandTag
}

// answer is the reply to a statement that this package has sent itself.
type answer struct {
	*pgconn.ResultReader // nil if nothing was sent, and once it is closed
	conn                 *conn
	ctx                  context.Context
	kept                 *kept
	key                  keptKey
	tag                  pgconn.CommandTag
	err                  error
	traced               bool
}

// send sends a statement, through pgx where that must interpret the text or an option. With wantRows, its columns come
// in the formats that decode expects.
func (c *conn) send(ctx context.Context, s *statement, named []driver.NamedValue, wantRows bool) reply {
	c.args = c.args[:0]
	for _, arg := range named {
		c.args = append(c.args, arg.Value)
	}
	a, args := &c.answer, c.args
	*a = answer{conn: c, ctx: ctx, key: keptKey{s.scope, s.query}}
	if s.private {
		a.key.scope += c.session.nonce
	}
	if !wantRows && len(args) == 0 || !c.sendsItself(s, args) {
		return c.sendThroughPgx(ctx, s, wantRows)
	}
	if tracer := c.pool.tracer; tracer != nil {
		a.ctx, a.traced = tracer.TraceQueryStart(ctx, c.pgx, pgx.TraceQueryStartData{SQL: s.query, Args: args}), true
	}
	if len(args) > 0 {
		if rewriter, ok := args[0].(pgx.QueryRewriter); ok {
			if a.key.query, args, a.err = rewriter.RewriteQuery(a.ctx, c.pgx, s.query, args[1:]); a.err != nil {
				a.err = fmt.Errorf("rewrite query failed: %w", a.err)
				return a
			}
		}
	}
	if a.kept, a.err = c.prepare(a.ctx, a.key); a.err == nil {
		a.err = a.execute(args)
	}
	return a
}

func (c *conn) sendsItself(s *statement, args []any) bool {
	for _, arg := range args[:min(len(args), 2)] {
		switch arg.(type) {
		case pgx.QueryExecMode, pgx.QueryResultFormats, pgx.QueryResultFormatsByOID:
			return false
		}
	}
	return c.session.statements != nil && s.First != "" && !s.Foreign // that may be the name of a statement of pgx's
}

func (c *conn) sendThroughPgx(ctx context.Context, s *statement, wantRows bool) reply {
	a, pg := &c.answer, c.pgx.PgConn()
	if s.Foreign && c.session.named && (wantRows || len(c.args) > 0) {
		c.args = slices.Insert(c.args, 0, any(pgx.QueryExecModeDescribeExec)) // nothing would outdate what pgx kept
	}
	if !wantRows {
		a.tag, a.err = c.pgx.Exec(ctx, s.query, c.args...)
		return a
	}
	c.args = slices.Insert(c.args, 0, c.pool.formats.option(pg))
	rows, _ := c.pgx.Query(ctx, s.query, c.args...) // the error comes with the rows
	return rows
}

func (a *answer) execute(args []any) error {
	c, s, pg := a.conn, a.kept, a.conn.pgx.PgConn()
	if len(args) != len(s.ParamOIDs) {
		return fmt.Errorf("expected %d arguments, got %d", len(s.ParamOIDs), len(args))
	}
	b := &c.builder
	if err := b.Build(c.pgx.TypeMap(), &s.params, args); err != nil {
		return err
	}
	formats := s.formats
	if !c.pool.formats.binary(pg) {
		formats = nil
	}
	if s.Name == "" {
		a.ResultReader = pg.ExecParams(a.ctx, s.SQL, b.ParamValues, s.ParamOIDs, b.ParamFormats, formats)
	} else {
		a.ResultReader = pg.ExecStatement(a.ctx, s.StatementDescription, b.ParamValues, b.ParamFormats, formats)
	}
	return b.Build(c.pgx.TypeMap(), nil, nil) // lets go of large arguments
}

func (a *answer) Next() bool {
	if a.ResultReader != nil && a.NextRow() {
		return true
	}
	a.Close()
	return false
}

func (a *answer) RawValues() [][]byte           { return a.Values() }
func (a *answer) Err() error                    { return a.err }
func (a *answer) CommandTag() pgconn.CommandTag { return a.tag }

func (a *answer) FieldDescriptions() []pgconn.FieldDescription {
	if a.ResultReader == nil {
		return nil
	}
	return a.ResultReader.FieldDescriptions()
}

func (a *answer) Close() {
	if a.ResultReader != nil {
		a.tag, a.err = a.ResultReader.Close()
		a.ResultReader = nil
	}
	if a.err != nil && a.kept != nil && mayBeOutdated(a.err) {
		a.conn.session.statements.Remove(a.key)
	}
	if a.traced {
		a.traced = false
		a.conn.pool.tracer.TraceQueryEnd(a.ctx, a.conn.pgx, pgx.TraceQueryEndData{CommandTag: a.tag, Err: a.err})
	}
}

// mayBeOutdated reports whether a kept statement's failure could be due to its age. A broken constraint, a conflict and a
// cancellation cannot.
func mayBeOutdated(err error) bool {
	code := dberrors.Code(err)
	return code == "" || !slices.Contains([]string{"23", "25", "40", "55", "57", "P0"}, code[:min(len(code), 2)])
}
