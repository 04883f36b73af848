package sqlite

import (
	"cmp"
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
	args      []driver.NamedValue // valid only until the second row is read
	native    nativeRows
	keep      bool // the caller would like to cache the result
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
		t.DatabaseType = r.native.ColumnTypeDatabaseTypeName(i)
		t.ScanType = r.native.ColumnTypeScanType(i)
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

// Pace implements [pool.Rows].
func (r *rows) Pace() pool.Pace {
	s := r.statement
	switch {
	case r.read == 0: // modernc has made the first row already
		return pool.AtOnce
	case s.Class.Has(pool.Write | pool.State | pool.Boundary): // its outcome must be known before its rows are handed out
		return pool.AtOnce
	case s.Script, r.read > 1 && r.read&(r.read-1) == 0: // never more than twice the rows that were asked for
		return pool.OnDemand
	case r.keep && r.read == 1 && !s.examined && s.compiled != nil: // only a result that may be cached is worth an EXPLAIN
		s.examined = true
		s.steady = steady(r.conn.explain(s, r.args))
	}
	if s.steady {
		return pool.AtOnce
	}
	return pool.OnDemand
}

// Close implements [pool.Rows].
func (r *rows) Close(bool) pool.Outcome {
	c, s := r.conn, r.statement
	var err error
	if r.err == nil {
		err = r.end(nil)
	}
	out := c.outcome(err)
	if r.keep && s.Class == 0 && !out.Broken && !out.InTx {
		out.Reach = c.reachOf(s)
	}
	*r = rows{}
	return out
}

// end resets the statement, which is when a write with RETURNING commits.
func (r *rows) end(err error) error {
	err = cmp.Or(err, r.native.Close())
	r.native = nil
	return r.conn.finish(&r.statement.Verdict, err)
}
