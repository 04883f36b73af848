package postgres

import (
	"cmp"
	"context"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"

	"github.com/dblease/dblease/pool"
	"github.com/dblease/dblease/pool/postgres/internal/link"
)

// reply is the server's answer to a call of one text. Its rows come from reader or from viaPgx.
type reply struct {
	reader   *pgconn.ResultReader
	pipeline *pgconn.MultiResultReader // that reader is a part of, if there was a prelude
	group    *link.Group               // or that it is an answer of
	viaPgx   pgx.Rows
	traced   context.Context // with which the user's tracer must hear of its end, if it has yet to

	tag pgconn.CommandTag
	err error
}

// runStatement sends a call of one text. It leaves the reply open only for a query that has not failed.
func (c *conn) runStatement() error {
	call := &c.call
	call.reply = reply{}
	if call.way == byPgx {
		c.askPgx()
	} else {
		c.askServer()
	}
	if call.form == pool.Query && call.reply.err == nil {
		return c.openRows()
	}
	if call.way == inGroup && call.native != nil {
		call.native.Answered = true // a lone read's reader would have held this failure
	}
	return c.closeReply()
}

func (c *conn) askServer() {
	call, r := &c.call, &c.call.reply
	if tracer := c.pool.tracer; tracer != nil {
		r.traced = tracer.TraceQueryStart(call.ctx, c.pgx, pgx.TraceQueryStartData{SQL: call.statement.SQL, Args: call.args})
	}
	if call.way == inGroup {
		r.group = c.group
		r.reader, r.err = c.group.OpenAnswer(call.ctx)
		return
	}
	if call.way == byScript {
		results := c.link.Pg.Exec(call.ctx, call.statement.SQL)
		for results.NextResult() {
			r.tag, _ = results.ResultReader().Close() // Close below repeats any error
			call.countBoundary(r.tag)
		}
		r.err = results.Close()
		return
	}
	if maySetIsolation(call.statement) && !call.tenantless() {
		c.wrap()
	}
	_, r.err = c.prepareItems(true)
	if r.err != nil {
		return
	}
	prelude := c.prelude()
	if len(prelude) == 0 {
		r.reader, r.err = c.sendAlone(&call.items[0])
		return
	}
	r.pipeline, _, r.err = c.sendItems(prelude)
	if r.err == nil && r.pipeline.NextResult() {
		r.reader = r.pipeline.ResultReader()
	}
}

func (c *conn) askPgx() {
	call, r, it := &c.call, &c.call.reply, &c.call.items[0]
	args := append([]any{it.mode}, it.args...)
	if call.form == pool.Exec {
		r.tag, r.err = c.pgx.Exec(call.ctx, it.SQL, args...)
		return
	}
	r.viaPgx, r.err = c.pgx.Query(call.ctx, it.SQL, args...)
}

func (r *reply) fields() []pgconn.FieldDescription {
	switch {
	case r.reader != nil:
		return r.reader.FieldDescriptions()
	case r.viaPgx != nil:
		return r.viaPgx.FieldDescriptions()
	}
	return nil
}

// next moves to the next row, and reports whether there is one.
func (r *reply) next() bool {
	if r.reader != nil {
		return r.reader.NextRow()
	}
	return r.viaPgx != nil && r.viaPgx.Next()
}

func (r *reply) values() [][]byte {
	if r.reader != nil {
		return r.reader.Values()
	}
	return r.viaPgx.RawValues()
}

// close reads what is left, and returns the statement's error.
func (r *reply) close() error {
	if r.reader != nil {
		r.tag, r.err = r.reader.Close()
	}
	if r.pipeline != nil {
		r.err = cmp.Or(r.err, r.pipeline.Close())
	}
	if r.group != nil {
		r.err = cmp.Or(r.err, r.group.CloseAnswer())
	}
	if r.viaPgx != nil {
		r.viaPgx.Close()
		r.tag = r.viaPgx.CommandTag()
		r.err = cmp.Or(r.err, r.viaPgx.Err())
	}
	return r.err
}

// closeReply closes the call's reply, and returns the statement's error. It is safe to repeat.
func (c *conn) closeReply() error {
	r := &c.call.reply
	c.forgetIfOutdated(&c.call.items[0].Want, r.close())
	traced := r.traced
	*r = reply{tag: r.tag, err: r.err}
	if traced != nil {
		c.pool.tracer.TraceQueryEnd(traced, c.pgx, pgx.TraceQueryEndData{CommandTag: r.tag, Err: r.err})
	}
	return r.err
}
