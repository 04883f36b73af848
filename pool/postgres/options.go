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
)

// options holds what pgx lets a caller put before a statement's arguments.
type options struct {
	mode    pgx.QueryExecMode
	formats pgx.QueryResultFormats
	byOID   pgx.QueryResultFormatsByOID
}

// take reads the options at the start of args, and returns the rest.
func (o *options) take(args []any, want wanted) []any {
	for ; len(args) > 0; args = args[1:] {
		mode, isMode := args[0].(pgx.QueryExecMode)
		formats, isList := args[0].(pgx.QueryResultFormats)
		byOID, isMap := args[0].(pgx.QueryResultFormatsByOID)
		switch {
		case isMode:
			o.mode = mode
		case isList && want != noRows:
			o.formats = formats
		case isMap && want != noRows:
			o.byOID = byOID
		default:
			return args
		}
	}
	return args
}

// Rewrite implements [pool.Conn]. It applies a pgx.QueryRewriter, or those of a batch.
func (c *conn) Rewrite(ctx context.Context, query string, args []driver.NamedValue) (*pool.Rewritten, error) {
	asked, given := request(args)
	if batch, ok := asked.(*native.Batch); ok {
		return c.rewriteBatch(ctx, batch, args)
	}
	var rewriter pgx.QueryRewriter
	var kept, rest []any
	for i, arg := range given {
		switch option := arg.Value.(type) {
		case pgx.QueryExecMode, pgx.QueryResultFormats, pgx.QueryResultFormatsByOID:
			kept = append(kept, option)
			continue
		case pgx.QueryRewriter:
			rewriter = option
			continue
		}
		if rewriter != nil {
			rest = appendValues(nil, given[i:])
		}
		break
	}
	if rewriter == nil {
		return nil, nil
	}
	query, rest, err := c.rewrite(ctx, rewriter, query, rest)
	if err != nil {
		return nil, err
	}
	rewritten := &pool.Rewritten{Query: query}
	for i, value := range append(kept, rest...) {
		rewritten.Args = append(rewritten.Args, driver.NamedValue{Ordinal: i + 1, Value: value})
	}
	rewritten.Args = append(rewritten.Args, args[len(given):]...)
	return rewritten, nil
}

// rewriteBatch changes the batch's queries in place, as pgx does.
func (c *conn) rewriteBatch(ctx context.Context, b *native.Batch, args []driver.NamedValue) (*pool.Rewritten, error) {
	changed := false
	for _, q := range b.QueuedQueries {
		var rewriter pgx.QueryRewriter
		rest := q.Arguments
		for ; len(rest) > 0 && isRewriter(rest[0]); rest = rest[1:] {
			rewriter = rest[0].(pgx.QueryRewriter)
		}
		if rewriter == nil {
			continue
		}
		query, rest, err := c.rewrite(ctx, rewriter, q.SQL, rest)
		if err != nil {
			return nil, err
		}
		q.SQL, q.Arguments = query, rest
		changed = true
	}
	if !changed {
		return nil, nil
	}
	return &pool.Rewritten{Query: b.Script(), Args: args}, nil
}

func (c *conn) rewrite(ctx context.Context, rewriter pgx.QueryRewriter, query string, args []any) (string, []any, error) {
	c.unsent = false
	query, args, err := rewriter.RewriteQuery(ctx, c.pgx, query, args)
	if err == nil && slices.ContainsFunc(args, isRewriter) {
		err = errors.New("one of the arguments that it returned is a QueryRewriter too")
	}
	if err != nil {
		return "", nil, fmt.Errorf("rewrite query failed: %w", err)
	}
	return query, args, nil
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
