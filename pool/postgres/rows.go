package postgres

import (
	"context"
	"database/sql/driver"
	"fmt"
	"io"

	dberrors "github.com/dblease/dblease/errors"
	"github.com/dblease/dblease/internal/native"
	"github.com/dblease/dblease/pool"
)

// rows is a connection's open result. It stays one row ahead of its reader, since pgx reports a statement's failure
// only when asked for a row.
type rows struct {
	conn      *conn
	ctx       context.Context
	statement *statement
	native    reply
	shape     *shape
	tag       *native.Tag // if the rows are wanted in pgx's own form
	primed    bool        // native holds a row that Next has not returned
	done      bool
	err       error // as the caller sees it
}

func (c *conn) open(ctx context.Context, s *statement, args []driver.NamedValue) error {
	r, want := &c.rows, decodedRows
	asked, args := request(args)
	tag, _ := asked.(*native.Tag)
	if tag != nil {
		want = nativeRows
	}
	*r = rows{conn: c, ctx: ctx, statement: s, tag: tag, native: c.send(ctx, s, args, want)}
	k := c.answer.kept
	if k != nil {
		r.shape = k.shapes[want]
	}
	if fields := r.native.FieldDescriptions(); !r.shape.matches(fields) {
		if r.shape != nil && k.Name == "" {
			c.session.remove(c.answer.key) // behind a pooler, nothing else shows that its columns have changed
		}
		if tag != nil {
			r.shape = c.nativeShape(fields)
		} else {
			r.shape = describe(c.pgx.TypeMap(), fields)
		}
		if k != nil {
			k.shapes[want] = r.shape
		}
	}
	r.primed = r.native.Next()
	return r.native.Err()
}

func (r *rows) Columns() *pool.Columns { return &r.shape.Columns }

func (r *rows) Next(dest []driver.Value) error {
	if r.done || !r.primed && !r.native.Next() {
		if err := r.end(); err != nil {
			return err
		}
		return io.EOF
	}
	if r.primed = false; r.tag != nil {
		dest[0] = native.Pack(r.native.RawValues())
		return nil
	}
	for i, src := range r.native.RawValues() {
		var err error
		if dest[i], err = decode(r.conn.pgx.TypeMap(), &r.shape.fields[i], src); err != nil {
			return fmt.Errorf("dblease: cannot decode column %d: %w", i, err)
		}
	}
	return nil
}

// Close reads what is left, as pgx must. If that takes long and cancelling can spoil nothing, it cancels.
func (r *rows) Close(abort bool) error {
	c := r.conn
	if r.done || !abort && (c.wasInTx || r.statement.Class.Has(pool.Write|pool.Doubt|pool.State)) {
		return r.end()
	}
	cancel := &canceller{conn: c.pgx.PgConn()} // pgx may be using the session's, for the context
	cancel.HandleCancel(r.ctx)
	r.native.Close()
	cancel.HandleUnwatchAfterCancel()
	err := r.end()
	if abort || cancel.sent && (dberrors.Code(err) == codeCancelled || c.pgx.IsClosed()) {
		return nil // our own doing
	}
	return err
}

func (r *rows) end() error {
	if !r.done {
		if r.native.Close(); r.tag != nil {
			*r.tag = native.Tag{CommandTag: r.native.CommandTag(), Received: true}
		}
		r.done, r.err = true, r.conn.finish(r.ctx, r.statement, r.native.Err())
	}
	return r.err
}
