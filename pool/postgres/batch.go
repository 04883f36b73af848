package postgres

import (
	"cmp"

	"github.com/jackc/pgx/v5"

	"github.com/dblease/dblease/internal/native"
	"github.com/dblease/dblease/internal/sqltext"
	"github.com/dblease/dblease/pool"
)

// runBatch sends a batch as one implicit transaction, and reads all its results.
func (c *conn) runBatch(b *native.Batch) (err error) {
	call, s := &c.call, c.call.statement
	b.Results = nil
	b.Partial = nil
	b.Ran = false
	if call.way == byPgx {
		return c.runBatchInPgx(b)
	}
	ctx := call.ctx
	tracer, traced := c.pool.tracer.(pgx.BatchTracer)
	if traced {
		ctx = tracer.TraceBatchStart(ctx, c.pgx, pgx.TraceBatchStartData{Batch: b.Batch})
		defer func() { tracer.TraceBatchEnd(ctx, c.pgx, pgx.TraceBatchEndData{Err: err}) }()
	}
	// Its later statements run under whatever its earlier ones set, so then they may be parsed only once those have run.
	c.view.NoteDrift(s)
	maySet := s.AllSets() != 0 || s.Script && s.Class.Has(pool.Doubt)
	if refused, err := c.prepareItems(!maySet); err != nil {
		b.Unprepared = refused
		return err
	}
	if maySetIsolation(s) {
		c.wrap()
	}
	results, unencodable, err := c.sendItems(c.prelude())
	if unencodable != nil && unencodable.Statement != nil {
		b.Unprepared = unencodable.SQL
	}
	if err != nil {
		return err
	}
	for err == nil && results.NextResult() {
		q := b.QueuedQueries[len(b.Results)]
		result := reply{reader: results.ResultReader()}
		err = c.collect(b, &result)
		if traced {
			tracer.TraceBatchQuery(ctx, c.pgx, pgx.TraceBatchQueryData{SQL: q.SQL, Args: q.Arguments, CommandTag: result.tag, Err: err})
		}
	}
	err = cmp.Or(err, results.Close())
	b.Ran = len(b.Results) == len(call.items)
	if b.Ran {
		return err
	}
	failed := &call.items[len(b.Results)]
	if traced && b.Partial == nil {
		tracer.TraceBatchQuery(ctx, c.pgx, pgx.TraceBatchQueryData{SQL: failed.SQL, Args: failed.args, Err: err})
	}
	if b.Partial != nil && len(b.Partial.Rows) == 0 && failed.Statement != nil && failed.Statement.Name != "" {
		b.Partial = nil // pgx does not ask for such a statement's columns, so its failure is the first that it hears
	}
	c.forgetIfOutdated(&failed.Want, err)
	return err
}

// runBatchInPgx is runBatch for the mode simple_protocol.
func (c *conn) runBatchInPgx(b *native.Batch) error {
	var plain pgx.Batch // without the user's callbacks, which must run outside the lease's turn
	for _, q := range b.QueuedQueries {
		plain.Queue(q.SQL, q.Arguments...)
	}
	expected := 0 // in this mode a query may be a script, or empty
	for _, q := range b.QueuedQueries {
		for range sqltext.Postgres.Statements(q.SQL) {
			expected++
		}
	}
	if expected == 0 && b.Len() > 0 { // the server then answers once, that all is empty
		expected = 1
	}
	results := c.pgx.SendBatch(c.call.ctx, &plain)
	for range expected {
		rows, err := results.Query()
		if err != nil {
			return cmp.Or(results.Close(), err)
		}
		if err := c.collect(b, &reply{viaPgx: rows}); err != nil {
			return cmp.Or(err, results.Close())
		}
	}
	b.Ran = true
	return results.Close()
}

// collect reads the result of a batch's next query.
func (c *conn) collect(b *native.Batch, r *reply) error {
	at := min(len(b.Results), b.Len()-1)
	result := native.Result{Shape: c.shapeOf(&c.call.items[at], r.fields()).Native.(*native.Shape)}
	for r.next() {
		result.Rows = append(result.Rows, native.Pack(r.values()))
	}
	if err := r.close(); err != nil {
		b.Partial = &result
		return err
	}
	if at == 0 || b.QueuedQueries[at].SQL != b.QueuedQueries[at-1].SQL { // as in the batch's script
		c.call.countBoundary(r.tag)
	}
	result.Tag = r.tag
	b.Results = append(b.Results, result)
	return nil
}
