package lease

import (
	"context"
	"database/sql/driver"

	"github.com/dblease/dblease/lease/internal/core"
	"github.com/dblease/dblease/lease/internal/values"
	"github.com/dblease/dblease/pool"
)

// cursor implements [bridge.Cursor]. It hands out a result, and any stream that follows it, row by row.
type cursor struct {
	first        values.Result
	chunk        *values.Result
	next, handed int // the row of chunk, and the rows so far
	stream       *core.Stream
	home         *core.Lease // the lease with which the rows close, or nil

	borrow *borrow // nil for rows that the direct path has read
	ctx    context.Context
	query  string
}

// newCursor takes over what run has returned.
func (c *call) newCursor(r *values.Result) *cursor {
	rows := &cursor{first: *r, stream: c.Stream}
	rows.chunk = &rows.first
	if r == &c.Result {
		rows.first = r.Copy()
	}
	// A write's rows tell its outcome, which the end of the lease must not hide.
	if c.home != nil && !c.Class.Has(pool.Write) && c.home.OpenRows() {
		rows.home = c.home
	}
	return rows
}

func (r *cursor) Columns() *pool.Columns { return r.first.Columns }

func (r *cursor) Next(dest []driver.Value) error {
	if r.home != nil && r.home.Ended() {
		return core.ErrRowsEnded
	}
	for r.next >= r.chunk.Rows && !r.chunk.Done {
		r.chunk = r.stream.Next(r.chunk)
		r.next = 0
	}
	r.next++
	r.handed++
	return r.chunk.Row(r.next-1, dest)
}

func (r *cursor) Close() error {
	if r.home != nil {
		r.home.CloseRows()
	}
	err := r.chunk.CloseErr
	if r.stream != nil && (!r.chunk.Done || err == nil) {
		err = r.stream.Close(r.handed == 1) // this may be QueryRow, whose caller wants to hear of a later failure
	}
	if r.borrow != nil {
		r.borrow.pin()
		r.borrow.noteAbandoned(r.ctx, r.query)
	}
	return err
}
