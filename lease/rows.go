package lease

import (
	"bytes"
	"context"
	"database/sql/driver"
	"io"
	"reflect"
	"slices"

	"github.com/dblease/dblease/pool"
)

// rows hands a result to database/sql, which serialises its calls.
type rows struct {
	columns *pool.Columns
	names   []string // a copy, since database/sql gives this slice to its caller
	chunk   *result
	next    int // the row of chunk
	handed  int // rows so far
	stream  *stream
	home    *lease       // the lease with which the rows close, or nil
	conn    *virtualConn // nil for a replay
	ctx     context.Context
	query   string
}

func newRows(r *result, s *stream) *rows {
	return &rows{columns: r.columns, chunk: r, stream: s}
}

func (r *rows) Next(dest []driver.Value) (err error) {
	if r.conn != nil {
		defer r.conn.db.contain(&err)
	}
	if r.home != nil && r.home.ended.Load() {
		return errRowsEnded
	}
	for r.next == r.chunk.rows {
		switch {
		case r.chunk.err != nil:
			return r.chunk.err
		case r.chunk.done:
			return io.EOF
		}
		r.chunk, r.next = r.stream.next(), 0
	}
	copy(dest, r.chunk.values[r.next*len(dest):])
	r.next++
	r.handed++
	if r.chunk.shared {
		for i, value := range dest {
			if b, ok := value.([]byte); ok {
				dest[i] = bytes.Clone(b) // RawBytes and Scanners get this very slice
			}
		}
	}
	return nil
}

func (r *rows) Close() (err error) {
	if r.conn != nil {
		defer r.conn.db.contain(&err)
	}
	err = r.chunk.closeErr
	if r.stream != nil && (!r.chunk.done || err == nil) {
		err = r.stream.close(r.handed)
	}
	if l := r.home; l != nil {
		l.mu.Lock()
		l.openRows--
		l.mu.Unlock()
	}
	if r.conn != nil {
		r.conn.hold()
		r.conn.noteAbandoned(r.ctx, r.query)
	}
	return err
}

func (r *rows) Columns() []string {
	if r.names == nil {
		r.names = slices.Clone(r.columns.Names)
	}
	return r.names
}

func (r *rows) ColumnTypeDatabaseTypeName(i int) string { return r.columns.Types[i].DatabaseType }

func (r *rows) ColumnTypeScanType(i int) reflect.Type { return r.columns.Types[i].ScanType }

func (r *rows) ColumnTypeLength(i int) (int64, bool) {
	return r.columns.Types[i].Length, r.columns.Types[i].HasLength
}

func (r *rows) ColumnTypeNullable(i int) (nullable, known bool) {
	return r.columns.Types[i].MayHoldNull, r.columns.Types[i].MayHoldNull
}

func (r *rows) ColumnTypePrecisionScale(i int) (precision, scale int64, known bool) {
	t := &r.columns.Types[i]
	return t.Precision, t.Scale, t.HasPrecision
}
