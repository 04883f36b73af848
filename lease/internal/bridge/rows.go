package bridge

import (
	"context"
	"database/sql/driver"
	"reflect"
	"slices"

	"github.com/dblease/dblease/pool"
)

// Cursor is a result being read. Its calls are serialised.
type Cursor interface {
	Columns() *pool.Columns
	Next(dest []driver.Value) error
	Close() error
}

// Replay returns a context with which a query is answered by cursor, and reaches no borrow.
func Replay(cursor Cursor) context.Context { return replay{context.Background(), cursor} }

type replay struct {
	context.Context
	cursor Cursor
}

// rows hands a cursor to database/sql.
type rows struct {
	connector *connector
	cursor    Cursor
	columns   *pool.Columns
	names     []string // a copy, since database/sql gives this slice to its caller
}

func newRows(c *connector, cursor Cursor) *rows {
	return &rows{connector: c, cursor: cursor, columns: cursor.Columns()}
}

func (r *rows) Next(dest []driver.Value) (err error) {
	defer r.connector.contain(&err)
	return r.cursor.Next(dest)
}

func (r *rows) Close() (err error) {
	defer r.connector.contain(&err)
	return r.cursor.Close()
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
