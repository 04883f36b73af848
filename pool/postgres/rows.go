package postgres

import (
	"database/sql/driver"
	"fmt"
	"io"

	"github.com/jackc/pgx/v5/pgconn"

	dberrors "github.com/dblease/dblease/errors"
	"github.com/dblease/dblease/internal/native"
	"github.com/dblease/dblease/pool"
	"github.com/dblease/dblease/pool/postgres/internal/decode"
	"github.com/dblease/dblease/pool/postgres/internal/link"
)

// rows is a call's open result. It stays one row ahead of its reader, since the server may report a statement's failure in
// place of its first row.
type rows struct {
	conn   *conn
	shape  *decode.Shape
	primed bool // the reply holds a row that Next has not returned
}

// openRows reads a query's reply as far as its first row.
func (c *conn) openRows() error {
	call := &c.call
	if call.native != nil {
		call.native.Answered = true
	}
	call.rows = rows{conn: c, shape: c.shapeOf(&call.items[0], call.reply.fields())}
	call.rows.primed = call.reply.next()
	if !call.rows.primed {
		return c.closeReply()
	}
	return nil
}

// shapeOf describes an item's result, in the form that the call wants. It reuses the statement's last description if that still holds.
func (c *conn) shapeOf(it *item, fields []pgconn.FieldDescription) *decode.Shape {
	var unkept *decode.Shape
	last, wantsNative := &unkept, c.call.native != nil
	if it.Statement != nil && wantsNative {
		last = &it.Statement.Native
	} else if it.Statement != nil {
		last = &it.Statement.Decoded
	}
	if wantsNative && !c.types.Covers(c.pgx.TypeMap(), fields) {
		c.types = native.NewTypes(c.pgx.TypeMap())
	}
	shape := *last
	if shape.Matches(fields) && (!wantsNative || shape.Native.(*native.Shape).Types == c.types) {
		return shape
	}
	if shape != nil && !shape.Matches(fields) && it.Statement.Name == "" {
		c.kept.Remove(it.Key) // behind a pooler, nothing else shows that its columns have changed
	}
	if wantsNative {
		described := native.NewShape(fields, c.types)
		*last = &decode.Shape{Columns: pool.Columns{Names: []string{""}, Native: described}, Fields: described.Fields}
	} else {
		*last = decode.Describe(c.pgx.TypeMap(), fields)
	}
	return *last
}

func (r *rows) Columns() *pool.Columns { return &r.shape.Columns }
func (r *rows) Pace() pool.Pace        { return pool.Unasked }

// Next leaves it to Close to report a failure of the statement.
func (r *rows) Next(dest []driver.Value) error {
	c := r.conn
	if !r.primed && !c.call.reply.next() {
		_ = c.closeReply()
		return io.EOF
	}
	r.primed = false
	values := c.call.reply.values()
	if c.call.native != nil {
		dest[0] = native.Pack(values)
		return nil
	}
	for i, src := range values {
		value, err := decode.Value(c.pgx.TypeMap(), &r.shape.Fields[i], src)
		if err != nil {
			return fmt.Errorf("dblease: cannot decode column %d: %w", i, err)
		}
		dest[i] = value
	}
	return nil
}

// Close reads what is left, as pgx must. If that takes long and cancelling can spoil nothing, it cancels.
func (r *rows) Close(abort bool) pool.Outcome {
	c := r.conn
	call := &c.call
	done := call.reply.reader == nil && call.reply.viaPgx == nil
	mayCancel := abort || call.runsIn == noTx && !call.class.Has(pool.Write|pool.Doubt|pool.State)
	if done || !mayCancel {
		return c.finish(c.closeReply())
	}
	cancel := &link.Canceller{Conn: c.link.Pg} // pgx may be using the link's, for the context
	cancel.HandleCancel(call.ctx)
	err := c.closeReply()
	cancel.HandleUnwatchAfterCancel()
	if c.group != nil && cancel.Sent {
		c.group.Cancelled = true
	}
	out := c.finish(err)
	if abort || cancel.Sent && (dberrors.Code(out.Err) == codeCancelled || c.pgx.IsClosed()) {
		out.Err = nil // our own doing
		out.Lost = false
	}
	return out
}
