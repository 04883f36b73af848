package postgres

import (
	"cmp"
	"context"
	"database/sql/driver"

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
	c.noteDrift(s) // its later statements run under whatever its earlier ones set
	// Each goes into the batch as it is prepared, and preparing sends what is pending. So all are prepared first.
	answers := make([]answer, b.Len())
	for i, q := range b.QueuedQueries {
		a := &answers[i]
		*a = c.newAnswer(ctx, s, q.SQL)
		a.args = q.Arguments
		a.perishable = a.perishable || s.Sets|s.found.Sets != 0 || s.Script && s.Class.Has(pool.Doubt) // so it is parsed only once they have run
		if err := a.ready(); err != nil {
			return err
		}
	}
	if s.maySetIsolation() {
		c.wrap()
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
			if n := len(b.Results); n == 0 || q.SQL != b.QueuedQueries[n-1].SQL { // as in the batch's script
				c.countBoundary(result.Tag)
			}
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
	if err := c.lend(ctx, c.keyOf(s, "").scope); err != nil { // pgx keeps the types of the columns
		return err
	}
	if err := c.goAhead(ctx); err != nil {
		return err
	}
	r.Count, err = c.pgx.CopyFrom(ctx, r.Table, r.Columns, r.Source)
	return err
}
