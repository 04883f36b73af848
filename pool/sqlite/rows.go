package sqlite

import (
	"context"
	"database/sql/driver"
	"io"
	"slices"
	"time"

	"github.com/dblease/dblease/pool"
)

type nativeRows interface {
	driver.RowsColumnTypeDatabaseTypeName
	driver.RowsColumnTypeScanType
	driver.RowsColumnTypeLength
}

// rows is a connection's open result.
type rows struct {
	conn      *conn
	ctx       context.Context
	statement *statement
	args      []driver.NamedValue // valid only during the call that ran the statement
	native    nativeRows
	read      int
	err       error // what Next failed with, as the caller saw it
}

// describe reuses the statement's last description if it still holds. SQLite's types follow the first row.
func (r *rows) describe() {
	names, known := r.native.Columns(), r.statement.columns
	same := known != nil && slices.Equal(known.Names, names)
	for i := 0; same && i < len(names); i++ {
		same = known.Types[i].ScanType == r.native.ColumnTypeScanType(i) &&
			known.Types[i].DatabaseType == r.native.ColumnTypeDatabaseTypeName(i)
	}
	if same {
		return
	}
	types := make([]pool.ColumnType, len(names))
	for i := range types {
		t := &types[i]
		t.DatabaseType, t.ScanType = r.native.ColumnTypeDatabaseTypeName(i), r.native.ColumnTypeScanType(i)
		t.Length, t.HasLength = r.native.ColumnTypeLength(i)
		t.MayHoldNull = true
	}
	r.statement.columns = &pool.Columns{Names: names, Types: types}
}

func (r *rows) Columns() *pool.Columns { return r.statement.columns }

func (r *rows) Next(dest []driver.Value) error {
	c := r.conn
	var err error
	// modernc watches the context only up to the first row. A write has happened by then, so it is read to its end.
	if !r.statement.Class.Has(pool.Write) {
		err = r.ctx.Err()
	}
	if err == nil {
		c.inEngine = true
		err = r.native.Next(dest)
		c.inEngine = false
	}
	if err != nil && err != io.EOF {
		r.err = r.end(err)
		return r.err
	}
	r.read++
	if loc := c.pool.target.location; loc != nil {
		for i, v := range dest {
			if t, ok := v.(time.Time); ok {
				dest[i] = t.In(loc)
			}
		}
	}
	return err
}

// Ready implements [pool.LazyRows].
func (r *rows) Ready(examine bool) bool {
	s := r.statement
	switch {
	case r.read == 0, s.Class.Has(pool.Write | pool.State | pool.Boundary):
		return true
	case s.Script, r.read > 1 && r.read&(r.read-1) == 0: // never more than twice the rows that were asked for
		return false
	case examine && !s.examined && s.compiled != nil:
		r.conn.examineOrGuess(s, r.args)
	}
	return s.steady
}

func (r *rows) Close(bool) error {
	if r.err != nil {
		return nil
	}
	return r.end(nil)
}

// end resets the statement, which is when a write with RETURNING commits.
func (r *rows) end(err error) error {
	if closeErr := r.native.Close(); err == nil {
		err = closeErr
	}
	r.native, r.ctx, r.args = nil, nil, nil
	return r.conn.finish(&r.statement.Verdict, err)
}
