package postgres

import (
	"context"
	"database/sql/driver"
	"errors"
	"fmt"
	"slices"

	"github.com/jackc/pgx/v5"

	"github.com/dblease/dblease/internal/native"
	"github.com/dblease/dblease/pool"
	"github.com/dblease/dblease/pool/postgres/internal/tenant"
	"github.com/dblease/dblease/pool/postgres/internal/view"
)

// This file settles what a request will run, before anything is decided from its text.

// Prepare implements [pool.Conn].
func (c *conn) Prepare(ctx context.Context, r *pool.Request) (pool.Statement, pool.Outcome) {
	c.skipTo(r.Waiter)
	if c.isNext(r) {
		m := c.sent[0]
		r.SQL = m.request.SQL
		r.Args = m.request.Args
		r.Prepared = m.request.Prepared
		r.Keep = m.request.Keep
		return c.explain(m.statement, r), c.outcome(nil, 0)
	}
	c.link.Unsent = false
	if err := c.useSettings(r.Settings); err != nil {
		return pool.Statement{}, c.outcome(err, 0)
	}
	if err := c.resolve(ctx, r); err != nil {
		return pool.Statement{}, c.outcome(err, 0)
	}
	s, err := c.judge(ctx, r)
	if err != nil {
		return pool.Statement{}, c.outcome(err, 0)
	}
	if (s.Restarts || s.Chains) && (r.Settings != "" || r.SetUp != nil) {
		return pool.Statement{}, c.outcome(tenant.ErrOutlasts, 0)
	}
	return c.explain(s, r), c.outcome(nil, 0)
}

// explain tells the core what a request's statement would do.
func (c *conn) explain(s *view.Statement, r *pool.Request) pool.Statement {
	prepared := pool.Statement{Class: s.Class, Portable: s.Portable(), Own: s}
	if r.Form == pool.Raw {
		prepared.Class = pool.Write | pool.State | pool.Boundary
	}
	if c.pool.standby != nil && s.OnStandby() {
		prepared.OnStandby = true
		prepared.Reads = c.view.Reach(s).Tables
	}
	return prepared
}

// useSettings makes later statements and transactions run with the settings.
func (c *conn) useSettings(key pool.Settings) error {
	switch {
	case key == c.view.Settings().Key:
		return nil
	case key == "":
		c.view.UseSettings(&tenant.Settings{})
		return nil
	case c.lastTenant == nil || key != c.lastTenant.Key:
		parsed, err := tenant.Parse(key)
		if err != nil {
			return err
		}
		if c.pool.watch != nil {
			c.pool.watch.NoteText(string(key))
		}
		c.lastTenant = parsed
	}
	c.view.UseSettings(c.lastTenant)
	return nil
}

func (c *conn) judge(ctx context.Context, r *pool.Request) (s *view.Statement, err error) {
	err = c.view.KeepUp(ctx)
	switch {
	case err != nil:
	case r.Form == pool.Raw:
		s = c.view.Anything()
	case r.Form == pool.Check:
		s = c.view.Nothing()
	default:
		s, err = c.view.Judge(ctx, r.SQL)
	}
	if err != nil {
		c.link.Unsent = true // only questions were sent
		return nil, c.translate(ctx, err, commitsNothing)
	}
	return s, nil
}

// resolve applies a request's pgx.QueryRewriter, and puts the text of a prepared statement in place of its name.
func (c *conn) resolve(ctx context.Context, r *pool.Request) error {
	if asked := nativeOf(r); asked != nil && asked.Batch != nil {
		err := c.resolveBatch(ctx, asked.Batch)
		r.SQL = asked.Batch.Script()
		return err
	}
	if err := c.rewriteRequest(ctx, r); err != nil {
		return err
	}
	if text, ok := c.loan.Resolve(r.SQL); ok && r.Form != pool.Check {
		r.Keep = r.Keep && text == r.SQL
		r.SQL = text
		r.Prepared = true
	}
	return nil
}

func nativeOf(r *pool.Request) *native.Request {
	asked, _ := r.Native.(*native.Request)
	return asked
}

func (c *conn) rewriteRequest(ctx context.Context, r *pool.Request) error {
	leading := 0
	for leading < len(r.Args) && isOption(r.Args[leading].Value) {
		leading++
	}
	options := appendValues(nil, r.Args[:leading])
	var rewriter pgx.QueryRewriter
	for _, option := range options {
		if isRewriter(option) {
			rewriter = option.(pgx.QueryRewriter) // the last one counts
		}
	}
	if rewriter == nil {
		return nil
	}
	sql, args, err := c.rewrite(ctx, rewriter, r.SQL, appendValues(nil, r.Args[leading:]))
	if err != nil {
		return err
	}
	r.SQL = sql
	r.Keep = false
	r.Args = nil
	for i, value := range append(slices.DeleteFunc(options, isRewriter), args...) {
		r.Args = append(r.Args, driver.NamedValue{Ordinal: i + 1, Value: value})
	}
	return nil
}

// resolveBatch changes the batch's queries in place, as pgx does.
func (c *conn) resolveBatch(ctx context.Context, b *native.Batch) error {
	for _, q := range b.QueuedQueries {
		leading := 0
		for leading < len(q.Arguments) && isRewriter(q.Arguments[leading]) {
			leading++
		}
		if leading > 0 {
			sql, args, err := c.rewrite(ctx, q.Arguments[leading-1].(pgx.QueryRewriter), q.SQL, q.Arguments[leading:])
			if err != nil {
				return err
			}
			q.SQL = sql
			q.Arguments = args
		}
		if text, ok := c.loan.Resolve(q.SQL); ok && c.pool.mode != pgx.QueryExecModeSimpleProtocol {
			b.UsePrepared(q, text)
		}
	}
	return nil
}

func (c *conn) rewrite(ctx context.Context, rewriter pgx.QueryRewriter, sql string, args []any) (string, []any, error) {
	sql, args, err := rewriter.RewriteQuery(ctx, c.pgx, sql, args)
	if err == nil && slices.ContainsFunc(args, isRewriter) {
		err = errors.New("one of the arguments that it returned is a QueryRewriter too")
	}
	if err != nil {
		return "", nil, fmt.Errorf("rewrite query failed: %w", err)
	}
	return sql, args, nil
}

// isOption reports whether an argument is one of those that pgx lets a caller put before the others.
func isOption(arg any) bool {
	switch arg.(type) {
	case pgx.QueryExecMode, pgx.QueryResultFormats, pgx.QueryResultFormatsByOID, pgx.QueryRewriter:
		return true
	}
	return false
}

func isRewriter(arg any) bool {
	_, ok := arg.(pgx.QueryRewriter)
	return ok
}

func appendValues(values []any, args []driver.NamedValue) []any {
	for _, arg := range args {
		values = append(values, arg.Value)
	}
	return values
}
