package postgres

import (
	"cmp"
	"context"
	"database/sql/driver"
	"fmt"
	"slices"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"

	dberrors "github.com/dblease/dblease/errors"
	"github.com/dblease/dblease/pool"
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

// wanted says in which formats a statement's rows must come.
type wanted uint8

const (
	noRows      wanted = iota
	decodedRows        // those that decode expects
	nativeRows         // those that pgx would choose
)

// answer is a statement that this package sends itself, and the reply to it.
type answer struct {
	conn *conn
	ctx  context.Context
	key  keptKey
	args []any
	options
	perishable bool  // it must not be kept
	kept       *kept // nil if it goes with no description
	traced     bool

	reader *pgconn.ResultReader      // nil if nothing was sent, and once it is closed
	batch  *pgconn.MultiResultReader // that the reader is part of, if there were riders
	tag    pgconn.CommandTag
	err    error
}

func (c *conn) newAnswer(ctx context.Context, s *statement, query string) answer {
	a := answer{conn: c, ctx: ctx, key: c.keyOf(s, query), perishable: s.Perishable || s.found.Perishable}
	a.mode = c.pool.mode
	return a
}

// send sends a statement, through pgx where that must interpret the text.
func (c *conn) send(ctx context.Context, s *statement, named []driver.NamedValue, want wanted) reply {
	c.args = appendValues(c.args[:0], named)
	a := &c.answer
	*a = c.newAnswer(ctx, s, s.query)
	a.args = a.take(c.args, want)
	simple := want == noRows && len(a.args) == 0 // pgx sends such a statement as it is, and so it may be a script
	extended := a.mode >= pgx.QueryExecModeCacheStatement && a.mode <= pgx.QueryExecModeExec
	switch {
	case s.First == "", s.Foreign, !s.Script && s.Class.Has(pool.Boundary), !extended && !simple:
		return c.sendThroughPgx(ctx, s, want) // a text that is not known here may be the name of a statement of pgx's
	case simple && (s.Script || s.Steps || !c.hasRiders()):
		return c.sendThroughPgx(ctx, s, want)
	case s.Steps: // it could commit, and go on without its settings
		if a.err = c.goAhead(ctx); a.err != nil {
			return a
		}
	}
	if tracer := c.pool.tracer; tracer != nil {
		a.ctx, a.traced = tracer.TraceQueryStart(ctx, c.pgx, pgx.TraceQueryStartData{SQL: s.query, Args: c.args}), true
	}
	if s.maySetIsolation() {
		c.wrap()
	}
	if simple || a.ready() == nil {
		a.err = a.execute(want)
	}
	return a
}

func (c *conn) sendThroughPgx(ctx context.Context, s *statement, want wanted) reply {
	a := &c.answer
	if s.First == "" || !s.Script && s.Class.Has(pool.Boundary) { // settings mean nothing to it
		a.err = c.flush(ctx)
	} else {
		a.err = c.goAhead(ctx)
	}
	if a.err != nil {
		return a
	}
	if want == noRows && len(a.args) == 0 && s.Script && s.Class.Has(pool.Boundary) {
		a.tag, a.err = c.runScript(ctx, s.query)
		return a
	}
	if a.mode >= pgx.QueryExecModeCacheStatement && a.mode <= pgx.QueryExecModeDescribeExec {
		// What pgx cached would answer for every tenant, and what it only described might be gone behind a pooler.
		c.args = slices.Insert(c.args, len(c.args)-len(a.args), any(pgx.QueryExecModeExec))
	}
	switch want {
	case noRows:
		a.tag, a.err = c.pgx.Exec(ctx, s.query, c.args...)
		return a
	case decodedRows:
		c.args = slices.Insert(c.args, 0, c.pool.formats.option(c.pgx.PgConn()))
	}
	rows, err := c.pgx.Query(ctx, s.query, c.args...)
	if err != nil { // such rows have no reader, and panic when asked for their columns
		rows.Close()
		a.err = err
		return a
	}
	return rows
}

// runScript is pgx's Exec for a script, and also counts the boundaries that it gets past.
func (c *conn) runScript(ctx context.Context, script string) (tag pgconn.CommandTag, err error) {
	if tracer := c.pool.tracer; tracer != nil {
		ctx = tracer.TraceQueryStart(ctx, c.pgx, pgx.TraceQueryStartData{SQL: script})
		defer func() { tracer.TraceQueryEnd(ctx, c.pgx, pgx.TraceQueryEndData{CommandTag: tag, Err: err}) }()
	}
	results := c.pgx.PgConn().Exec(ctx, script)
	for results.NextResult() {
		tag, _ = results.ResultReader().Close() // Close below repeats any error
		c.countBoundary(tag)
	}
	return tag, results.Close()
}

func (c *conn) countBoundary(tag pgconn.CommandTag) {
	switch tag.String() {
	case "BEGIN", "START TRANSACTION", "SAVEPOINT", "RELEASE", "COMMIT", "ROLLBACK", "PREPARE TRANSACTION":
		c.boundaries++
	}
}

// ready prepares the statement, if its mode needs a description.
func (a *answer) ready() error {
	if a.mode <= pgx.QueryExecModeDescribeExec {
		a.key.unnamed = a.mode == pgx.QueryExecModeCacheDescribe
		a.kept, a.err = a.conn.prepare(a.ctx, a.key, !a.perishable && a.mode != pgx.QueryExecModeDescribeExec)
	}
	return a.err
}

// encode puts the arguments in the connection's builder, and returns the formats for the columns.
func (a *answer) encode(want wanted) (formats []int16, err error) {
	c, s := a.conn, a.kept
	switch {
	case s == nil:
		return nil, c.builder.Build(c.pgx.TypeMap(), nil, a.args)
	case len(a.args) != len(s.ParamOIDs):
		return nil, fmt.Errorf("expected %d arguments, got %d", len(s.ParamOIDs), len(a.args))
	case a.byOID != nil:
		for _, field := range s.Fields {
			formats = append(formats, a.byOID[field.DataTypeOID])
		}
	case want == nativeRows && a.formats != nil:
		formats = a.formats
	case want == nativeRows || c.pool.formats.binary(c.pgx.PgConn()):
		formats = s.formats[want]
	}
	return formats, c.builder.Build(c.pgx.TypeMap(), &s.params, a.args)
}

func (a *answer) enqueue(batch *pgconn.Batch, want wanted) error {
	formats, err := a.encode(want)
	switch b, s := &a.conn.builder, a.kept; {
	case err != nil:
	case s == nil:
		batch.ExecParams(a.key.query, b.ParamValues, nil, b.ParamFormats, nil)
	case s.Name == "":
		batch.ExecParams(s.SQL, b.ParamValues, s.ParamOIDs, b.ParamFormats, formats)
	default:
		batch.ExecPrepared(s.Name, b.ParamValues, b.ParamFormats, formats)
	}
	return err
}

func (a *answer) execute(want wanted) (err error) {
	c, s, b := a.conn, a.kept, &a.conn.builder
	defer func() { _ = b.Build(nil, nil, nil) }() // lets go of large arguments
	if riders := c.riders(); len(riders) > 0 {
		batch := board(riders)
		if err = a.enqueue(batch, want); err == nil {
			a.batch, err = c.depart(a.ctx, batch, len(riders))
		}
		if err == nil && a.batch.NextResult() {
			a.reader = a.batch.ResultReader()
		}
		return err
	}
	formats, err := a.encode(want)
	switch pg := c.pgx.PgConn(); {
	case err != nil:
	case s == nil:
		a.reader = pg.ExecParams(a.ctx, a.key.query, b.ParamValues, nil, b.ParamFormats, nil)
	case s.Name == "":
		a.reader = pg.ExecParams(a.ctx, s.SQL, b.ParamValues, s.ParamOIDs, b.ParamFormats, formats)
	default:
		a.reader = pg.ExecStatement(a.ctx, s.StatementDescription, b.ParamValues, b.ParamFormats, formats)
	}
	return err
}

func (a *answer) Next() bool {
	if a.reader != nil && a.reader.NextRow() {
		return true
	}
	a.Close()
	return false
}

func (a *answer) RawValues() [][]byte           { return a.reader.Values() }
func (a *answer) Err() error                    { return a.err }
func (a *answer) CommandTag() pgconn.CommandTag { return a.tag }

func (a *answer) FieldDescriptions() []pgconn.FieldDescription {
	if a.reader == nil {
		return nil
	}
	return a.reader.FieldDescriptions()
}

func (a *answer) Close() {
	if a.reader != nil {
		a.tag, a.err = a.reader.Close()
	}
	if a.batch != nil {
		a.err = cmp.Or(a.err, a.batch.Close())
	}
	if a.reader, a.batch = nil, nil; a.err != nil && a.kept != nil && mayBeOutdated(a.err) {
		a.conn.session.remove(a.key)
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
