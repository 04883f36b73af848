package postgres

import (
	"fmt"
	"slices"
	"strings"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"

	dberrors "github.com/dblease/dblease/errors"
	"github.com/dblease/dblease/internal/classify"
	"github.com/dblease/dblease/pool"
	"github.com/dblease/dblease/pool/postgres/internal/kept"
	"github.com/dblease/dblease/pool/postgres/internal/link"
	"github.com/dblease/dblease/pool/postgres/internal/view"
)

// This file prepares and encodes the statements of a pipeline.

// item is one text of a call, with its arguments. Only a batch has more than one.
type item struct {
	kept.Want
	args     []any
	prepared bool // the caller has prepared it, so it is described in every mode
	mode     pgx.QueryExecMode
	formats  pgx.QueryResultFormats
	byOID    pgx.QueryResultFormatsByOID
}

// listItems fills in the call's items.
func (c *conn) listItems(r *pool.Request) {
	call := &c.call
	call.items = call.items[:0]
	b := call.batch()
	if b == nil {
		it := c.newItem(r.SQL, r.Prepared && (len(call.args) > 0 || call.form != pool.Exec || hasParameters(r.SQL)))
		it.takeOptions(call.args, call.form == pool.Query)
		call.items = append(call.items, it)
		return
	}
	for _, q := range b.QueuedQueries {
		it := c.newItem(q.SQL, b.IsPrepared(q))
		it.args = q.Arguments
		call.items = append(call.items, it)
	}
}

func (c *conn) newItem(sql string, prepared bool) item {
	it := item{Want: kept.Want{Key: kept.Key{SQL: sql}}, prepared: prepared}
	it.setMode(c.pool.mode)
	return it
}

func (it *item) setMode(mode pgx.QueryExecMode) {
	it.mode = mode
	if it.prepared && mode >= pgx.QueryExecModeExec {
		it.mode = pgx.QueryExecModeCacheDescribe
	}
}

// takeOptions reads the options at the start of args, and keeps the rest.
func (it *item) takeOptions(args []any, hasRows bool) {
	for it.args = args; len(it.args) > 0; it.args = it.args[1:] {
		mode, isMode := it.args[0].(pgx.QueryExecMode)
		formats, isList := it.args[0].(pgx.QueryResultFormats)
		byOID, isMap := it.args[0].(pgx.QueryResultFormatsByOID)
		switch {
		case isMode:
			it.setMode(mode)
		case isList && hasRows:
			it.formats = formats
		case isMap && hasRows:
			it.byOID = byOID
		default:
			return
		}
	}
}

// prepareItems has the server describe the items whose mode asks for that, unless they are kept. If the server refuses one, it
// returns that one's text with the error.
func (c *conn) prepareItems(keep bool) (refused string, err error) {
	missing := c.findItems(keep)
	if len(missing) == 0 {
		return "", nil
	}
	return c.prepare(missing)
}

// findItems fills in the statements that are kept, and returns those that the server must describe.
func (c *conn) findItems(keep bool) (missing []*kept.Want) {
	call, s := &c.call, c.call.statement
	schema, own := c.view.Epoch()
	c.kept.KeepUp(kept.Epoch{Schema: schema, Own: own})
	scope, isOwn := c.view.Scope(s, c.kept.Named())
	// One item of a batch may change what the names in a later one mean, so the server must read each anew as it runs.
	redefines := s.Script && (s.Schema || s.Replans)
	for i := range call.items {
		it := &call.items[i]
		if it.mode > pgx.QueryExecModeDescribeExec {
			continue
		}
		it.Scope = scope
		it.Own = isOwn
		it.Unnamed = it.mode == pgx.QueryExecModeCacheDescribe || redefines
		it.Keep = keep && !s.Perishable && !s.Found.Perishable && it.mode != pgx.QueryExecModeDescribeExec
		if !c.kept.Find(&it.Want) {
			missing = append(missing, &it.Want)
		}
	}
	if c.sendsSettings() && c.kept.Named() && call.items[0].mode == pgx.QueryExecModeCacheStatement {
		call.settings = kept.Want{Key: kept.Key{SQL: c.view.Settings().Alone.SQL}, Keep: true}
		if !c.kept.Find(&call.settings) && len(missing) > 0 { // it is not worth a round trip of its own
			missing = append(missing, &call.settings)
		}
	}
	return missing
}

func (c *conn) prepare(missing []*kept.Want) (refused string, err error) {
	call, first := &c.call, missing[0]
	ctx := call.ctx
	if tracer, ok := c.pool.tracer.(pgx.PrepareTracer); ok && call.batch() == nil {
		ctx = tracer.TracePrepareStart(ctx, c.pgx, pgx.TracePrepareStartData{Name: c.kept.NameFor(first), SQL: first.SQL})
		defer func() { tracer.TracePrepareEnd(ctx, c.pgx, pgx.TracePrepareEndData{Err: err}) }()
	}
	want, err := c.kept.Prepare(ctx, c.link, c.prelude(), missing)
	if want != nil {
		refused = want.SQL
	}
	return refused, err
}

// describe only has the server parse the call's text.
func (c *conn) describe() error {
	call := &c.call
	want := &call.items[0].Want
	_, err := c.prepare([]*kept.Want{want})
	c.link.Unsent = true // describing has no effect
	if err == nil && call.native != nil {
		call.native.Description = want.Statement.StatementDescription
	}
	return err
}

// encode puts an item's arguments in the call's builder, and returns the formats for its columns.
func (c *conn) encode(it *item) (formats []int16, err error) {
	call, s, types := &c.call, it.Statement, c.pgx.TypeMap()
	switch {
	case s == nil:
		return nil, call.builder.Build(types, nil, it.args)
	case len(it.args) != len(s.ParamOIDs):
		return nil, fmt.Errorf("expected %d arguments, got %d", len(s.ParamOIDs), len(it.args))
	case it.byOID != nil:
		for _, field := range s.Fields {
			formats = append(formats, it.byOID[field.DataTypeOID])
		}
	case call.native != nil && it.formats != nil:
		formats = it.formats
	case call.native != nil: // pgx chooses them
		err = call.builder.Build(types, s.StatementDescription, it.args)
		return call.builder.ResultFormats, err
	case call.form == pool.Query && !c.prefersText():
		formats = s.Formats
	}
	return formats, call.builder.Build(types, &s.Params, it.args)
}

// prefersText reports whether columns that will be decoded should come as text. Behind a transaction pooler the server does not
// notice that a kept description is out of date, and only text is right for any columns. So there binary is asked for only
// where some setting may make the text useless.
func (c *conn) prefersText() bool {
	if !c.pool.preferText || c.view.Drift().Has(classify.BuiltinSettings|view.Unseen) {
		return false
	}
	settings := c.view.Settings().Builtin
	if strings.Contains(settings, "datestyle\x00") || strings.Contains(settings, "extra_float_digits\x00") {
		return false
	}
	return strings.HasPrefix(c.link.Pg.ParameterStatus("DateStyle"), "ISO")
}

// enqueue adds the item that has just been encoded to a batch or a group.
func (c *conn) enqueue(sink link.Sink, it *item, formats []int16) {
	switch b, s := &c.call.builder, it.Statement; {
	case s == nil:
		sink.ExecParams(it.SQL, b.ParamValues, nil, b.ParamFormats, nil)
	case s.Name == "":
		sink.ExecParams(it.SQL, b.ParamValues, s.ParamOIDs, b.ParamFormats, formats)
	default:
		sink.ExecPrepared(s.Name, b.ParamValues, b.ParamFormats, formats)
	}
}

// sendItems sends the prelude and the items in one pipeline. If an item cannot be encoded, it sends nothing, and returns that
// item with the error.
func (c *conn) sendItems(prelude []link.Step) (results *pgconn.MultiResultReader, unencodable *item, err error) {
	call := &c.call
	batch := link.NewBatch(prelude)
	for i := range call.items {
		it := &call.items[i]
		formats, err := c.encode(it)
		if err != nil {
			return nil, it, err
		}
		c.enqueue(batch, it, formats)
	}
	results, err = c.link.Send(call.ctx, batch, len(prelude))
	c.forgetIfOutdated(&call.settings, err)
	return results, nil, err
}

// sendAlone is sendItems for one item with no prelude, which needs no pipeline.
func (c *conn) sendAlone(it *item) (*pgconn.ResultReader, error) {
	formats, err := c.encode(it)
	ctx, pg, b, s := c.call.ctx, c.link.Pg, &c.call.builder, it.Statement
	switch {
	case err != nil:
		return nil, err
	case s == nil:
		return pg.ExecParams(ctx, it.SQL, b.ParamValues, nil, b.ParamFormats, nil), nil
	case s.Name == "":
		return pg.ExecParams(ctx, it.SQL, b.ParamValues, s.ParamOIDs, b.ParamFormats, formats), nil
	}
	return pg.ExecStatement(ctx, s.StatementDescription, b.ParamValues, b.ParamFormats, formats), nil
}

// forgetIfOutdated drops a kept statement whose failure could be due to its age. A broken constraint, a conflict and a
// cancellation cannot.
func (c *conn) forgetIfOutdated(w *kept.Want, err error) {
	if err == nil || w.Statement == nil {
		return
	}
	code := dberrors.Code(err)
	if !slices.Contains([]string{"23", "25", "40", "55", "57", "P0"}, code[:min(len(code), 2)]) {
		c.kept.Remove(w.Key)
	}
}

// maySetIsolation reports whether a statement may be one that fails once its transaction has a snapshot.
func maySetIsolation(s *view.Statement) bool {
	return !s.Queries && (s.Begins || s.Class.Has(pool.Locks))
}
