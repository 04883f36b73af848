package leasepgx

import (
	"bytes"
	"cmp"
	"database/sql/driver"
	"errors"
	"fmt"
	"io"
	"reflect"
	"slices"
	"strconv"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"
	"github.com/jackc/pgx/v5/pgtype"

	"github.com/dblease/dblease/internal/native"
	"github.com/dblease/dblease/lease/internal/bridge"
)

// rows implements [pgx.Rows]. It belongs to one goroutine.
type rows struct {
	source bridge.Cursor
	shape  *native.Shape
	asked  native.Request

	packed [1]driver.Value
	values [][]byte // of the current row
	room   [8][]byte
	count  int
	types  *native.Map // borrowed from the shape once it is needed
	lent   bool        // the caller has that map, so it cannot go back
	plans  []plan
	fields []pgconn.FieldDescription // a copy, since the caller may change it
	closed bool
	err    error
}

func failedRows(err error) *rows { return &rows{closed: true, err: err} }

// plan is how one column was last scanned.
type plan struct {
	pgtype.ScanPlan
	into reflect.Type
}

func (r *rows) Next() bool {
	if r.closed {
		return false
	}
	if err := r.source.Next(r.packed[:]); err != nil {
		_ = r.fail(err)
		return false
	}
	r.count++
	if r.values == nil {
		r.values = r.room[:0]
	}
	r.values = native.Unpack(r.values[:0], r.packed[0].([]byte))
	return true
}

func (r *rows) fail(err error) error {
	if r.err == nil && err != io.EOF {
		r.err = err
	}
	r.Close()
	return err
}

func (r *rows) Close() {
	if r.closed {
		return
	}
	r.closed = true
	r.err = cmp.Or(r.err, r.source.Close())
	if r.types != nil && !r.lent {
		r.shape.Return(r.types)
		r.types = nil
		r.plans = nil
	}
}

func (r *rows) Err() error          { return r.err }
func (r *rows) RawValues() [][]byte { return r.values }
func (r *rows) Conn() *pgx.Conn     { return nil }

func (r *rows) CommandTag() pgconn.CommandTag {
	switch {
	case !r.closed || r.err != nil:
		return pgconn.CommandTag{}
	case !r.asked.Tagged:
		return pgconn.NewCommandTag("SELECT " + strconv.Itoa(r.count))
	}
	return r.asked.Tag
}

func (r *rows) FieldDescriptions() []pgconn.FieldDescription {
	if r.fields == nil && r.shape != nil {
		r.fields = slices.Clone(r.shape.Fields)
	}
	return r.fields
}

func (r *rows) TypeMap() *pgtype.Map {
	if r.shape == nil {
		return pgtype.NewMap()
	}
	r.lent = true
	return r.typeMap()
}

func (r *rows) typeMap() *pgtype.Map {
	if r.types == nil {
		r.types = r.shape.Borrow()
	}
	r.shape.Ready(r.types, r.values)
	return r.types.Map
}

var errNoRow = errors.New("dblease: the rows are closed, or Next has not been called")

func (r *rows) Scan(dest ...any) error {
	if r.shape == nil || r.count == 0 {
		return r.fail(cmp.Or(r.err, errNoRow))
	}
	if len(dest) == 1 {
		if scanner, ok := dest[0].(pgx.RowScanner); ok {
			if err := scanner.ScanRow(r); err != nil {
				return r.fail(err)
			}
			return nil
		}
	}
	if err := r.scan(dest); err != nil {
		return r.fail(err)
	}
	return nil
}

func (r *rows) scan(dest []any) error {
	fields, types := r.shape.Fields, r.typeMap()
	if len(fields) != len(dest) {
		return fmt.Errorf("number of field descriptions must equal number of destinations, got %d and %d", len(fields), len(dest))
	}
	if r.plans == nil {
		r.plans = make([]plan, len(dest))
	}
	for i, into := range dest {
		if into == nil {
			continue
		}
		p := &r.plans[i]
		if t := reflect.TypeOf(into); p.into != t {
			*p = plan{types.PlanScan(fields[i].DataTypeOID, fields[i].Format, into), t}
		}
		if err := p.Scan(r.values[i], into); err != nil {
			return pgx.ScanArgError{ColumnIndex: i, FieldName: fields[i].Name, Err: err}
		}
	}
	return nil
}

func (r *rows) Values() ([]any, error) {
	if r.closed || r.count == 0 {
		return nil, errNoRow
	}
	values, types := make([]any, len(r.values)), r.typeMap()
	for i, f := range r.shape.Fields {
		var err error
		switch t, known := types.TypeForOID(f.DataTypeOID); {
		case r.values[i] == nil:
		case known:
			values[i], err = t.Codec.DecodeValue(types, f.DataTypeOID, f.Format, r.values[i])
		case f.Format == pgx.TextFormatCode:
			values[i] = string(r.values[i])
		default:
			values[i] = bytes.Clone(r.values[i])
		}
		if err != nil {
			return nil, r.fail(err)
		}
	}
	return values, nil
}

// row implements [pgx.Row].
type row rows

func (one *row) Scan(dest ...any) error {
	r := (*rows)(one)
	defer r.Close() // also when a Scanner panics
	if !r.Next() {
		return cmp.Or(r.err, pgx.ErrNoRows)
	}
	_ = r.Scan(dest...) // the rows keep its error
	r.Close()
	return r.err
}
