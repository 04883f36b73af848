package postgres

import (
	"cmp"
	"context"
	"database/sql/driver"
	"strings"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"

	"github.com/dblease/dblease/internal/native"
	"github.com/dblease/dblease/pool"
)

// This file serves leasepgx.

// request takes leasepgx's request, if there is one, from the end of the arguments.
func request(args []driver.NamedValue) (any, []driver.NamedValue) {
	if n := len(args) - 1; n >= 0 {
		switch r := args[n].Value.(type) {
		case *native.Tag, *native.Batch, *native.Copy, *native.Describe:
			return r, args[:n]
		}
	}
	return nil, args
}

// perform runs a statement whose rows are not wanted, or what a request puts in its place.
func (c *conn) perform(ctx context.Context, s *statement, args []driver.NamedValue) (tag pgconn.CommandTag, err error) {
	r, args := request(args)
	switch r := r.(type) {
	case *native.Batch:
		return tag, c.runBatch(ctx, s, r)
	case *native.Copy:
		return tag, c.copyFrom(ctx, s, r)
	case *native.Describe:
		r.Result, err = c.describe(ctx, "", r.SQL)
		return tag, err
	case *native.Tag:
		defer func() { r.CommandTag = tag }()
	}
	result := c.send(ctx, s, args, noRows)
	result.Close()
	return result.CommandTag(), result.Err()
}

// nativeShape describes a result as pgx does, with one value for each row.
func (c *conn) nativeShape(fields []pgconn.FieldDescription) *shape {
	if c.session.types == nil {
		c.session.types = native.NewTypes(c.pgx.TypeMap())
	}
	described := native.NewShape(fields, c.pgx.TypeMap(), c.session.types)
	return &shape{pool.Columns{Names: []string{""}, Native: described}, described.Fields}
}

// runBatch sends a batch with the riders, as one implicit transaction, and reads all its results.
func (c *conn) runBatch(ctx context.Context, s *statement, b *native.Batch) (err error) {
	tracer, traced := c.pool.tracer.(pgx.BatchTracer)
	if traced {
		ctx = tracer.TraceBatchStart(ctx, c.pgx, pgx.TraceBatchStartData{Batch: b.Batch})
		defer func() { tracer.TraceBatchEnd(ctx, c.pgx, pgx.TraceBatchEndData{Err: err}) }()
	}
	if s.Steps { // it could commit, and go on without its settings
		if err := c.goAhead(ctx); err != nil {
			return err
		}
	}
	// Each goes into the batch as it is prepared, and preparing sends what is pending. So all are prepared first.
	answers := make([]answer, b.Len())
	for i, q := range b.QueuedQueries {
		if answers[i] = c.newAnswer(ctx, s, q.SQL); answers[i].ready(q.Arguments) != nil {
			return answers[i].err
		}
	}
	riders := c.riders()
	batch := board(riders)
	for i := range answers {
		if err := answers[i].enqueue(batch, nativeRows); err != nil {
			return err
		}
	}
	results, err := c.depart(ctx, batch, len(riders))
	if err != nil {
		return err
	}
	b.Results = nil
	for err == nil && results.NextResult() {
		reader, q := results.ResultReader(), b.QueuedQueries[len(b.Results)]
		result := native.Result{Shape: c.nativeShape(reader.FieldDescriptions()).Native.(*native.Shape)}
		for reader.NextRow() {
			result.Rows = append(result.Rows, native.Pack(reader.Values()))
		}
		if result.Tag, err = reader.Close(); err == nil {
			b.Results = append(b.Results, result)
		}
		if traced {
			tracer.TraceBatchQuery(ctx, c.pgx, pgx.TraceBatchQueryData{SQL: q.SQL, Args: q.Arguments, CommandTag: result.Tag, Err: err})
		}
	}
	if err = cmp.Or(err, results.Close()); err != nil && len(b.Results) < len(answers) {
		failed := &answers[len(b.Results)]
		failed.err = err
		failed.Close()
	}
	return err
}

func (c *conn) copyFrom(ctx context.Context, s *statement, r *native.Copy) (err error) {
	if err := c.goAhead(ctx); err != nil {
		return err
	}
	// pgx keeps the types of the columns under this text, and drops them only when a run of it fails. So one is made to
	// fail, unrun, whenever they may be those of another table.
	columns := make([]string, len(r.Columns))
	for i, name := range r.Columns {
		columns[i] = pgx.Identifier{name}.Sanitize()
	}
	key := c.newAnswer(ctx, s, "select "+strings.Join(columns, ", ")+" from "+r.Table.Sanitize()).key
	if last := &c.session.copied; last.key != key || last.version != s.version {
		_, _ = c.pgx.Exec(ctx, key.query, nil) // it takes no argument
		last.key, last.version = key, s.version
	}
	r.Count, err = c.pgx.CopyFrom(ctx, r.Table, r.Columns, r.Source)
	return err
}
