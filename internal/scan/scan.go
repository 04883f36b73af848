// Package scan puts rows that have been read into Go values, as sqlx's Get and Select would.
//
// It handles only what it can do exactly as they do. For anything else, and for every mismatch between the rows and
// the destination, it reports false without having touched the destination, and the caller lets sqlx do the work.
package scan

import (
	"database/sql"
	"database/sql/driver"
	"fmt"
	"reflect"
	"slices"
	"sync"

	"github.com/jmoiron/sqlx/reflectx"
)

// plansPerType bounds the column lists remembered for one destination type.
const plansPerType = 16

// longestName bounds the memory of a kept plan. SQLite names a column after its whole expression.
const longestName = 1 << 10

// Rows is a result that has been read whole.
type Rows struct {
	Columns []string
	Values  []driver.Value // row after row; never changed, and bytes are copied out
}

// Plans remembers how columns map to fields. The zero value is ready, and goroutines may share it.
type Plans struct {
	byType sync.Map // reflect.Type to []*plan, newest first; a stored slice never changes
}

// plan maps one list of columns to one type.
type plan struct {
	mapper  *reflectx.Mapper
	columns []string
	fields  []field // nil if sqlx must do the work
	// allocates means that sqlx fills in pointers and maps on the way to the fields, before it looks at any row.
	allocates bool
}

// Get scans the first row into dest.
func (ps *Plans) Get(mapper *reflectx.Mapper, dest any, rows Rows) (done bool, err error) {
	v := reflect.ValueOf(dest)
	if v.Kind() != reflect.Pointer || v.IsNil() {
		return false, nil
	}
	v = v.Elem()
	p := ps.plan(mapper, v.Type(), rows.Columns)
	row := rows.Values[:min(len(rows.Values), len(rows.Columns))]
	if !p.fits(row) {
		return false, nil
	}
	if err := p.scan(v, row); err != nil || len(row) > 0 {
		return true, err
	}
	return true, sql.ErrNoRows
}

// Select scans all rows into the slice that dest points to.
func (ps *Plans) Select(mapper *reflectx.Mapper, dest any, rows Rows) (done bool, err error) {
	v := reflect.ValueOf(dest)
	if v.Kind() != reflect.Pointer || v.IsNil() || v.Elem().Kind() != reflect.Slice {
		return false, nil
	}
	slice := v.Elem()
	base := reflectx.Deref(slice.Type().Elem())
	pointers := base != slice.Type().Elem()
	p := ps.plan(mapper, base, rows.Columns)
	if !p.fits(rows.Values) {
		return false, nil
	}
	width := len(p.fields)
	count := len(rows.Values) / width
	wasNil := slice.IsNil()
	slice.SetLen(0)
	slice.Grow(count)
	slice.SetLen(count)
	for i := range count {
		element := slice.Index(i)
		if pointers {
			element.Set(reflect.New(base))
			element = element.Elem()
		} else {
			element.SetZero()
		}
		if err := p.scan(element, rows.Values[i*width:][:width]); err != nil {
			slice.SetLen(i)
			if i == 0 && wasNil {
				slice.SetZero()
			}
			return true, err
		}
	}
	return true, nil
}

func (ps *Plans) plan(mapper *reflectx.Mapper, t reflect.Type, columns []string) *plan {
	stored, _ := ps.byType.Load(t)
	known, _ := stored.([]*plan)
	for _, p := range known {
		if p.mapper == mapper && slices.Equal(p.columns, columns) {
			return p
		}
	}
	p := newPlan(mapper, t, columns)
	if slices.ContainsFunc(columns, func(name string) bool { return len(name) > longestName }) {
		return p
	}
	ps.byType.Store(t, append([]*plan{p}, known[:min(len(known), plansPerType-1)]...))
	return p
}

func newPlan(mapper *reflectx.Mapper, t reflect.Type, columns []string) *plan {
	p := &plan{mapper: mapper, columns: columns}
	if !HasColumns(reflectx.NewMapper("db"), t) {
		if len(columns) == 1 {
			p.fields = []field{newField(t, nil)}
		}
		return p
	}
	var fields []field
	for _, path := range mapper.TraversalsByName(t, columns) {
		if len(path) == 0 {
			return p
		}
		at := t
		for _, i := range path {
			step := reflectx.Deref(at).Field(i)
			at = step.Type
			if !step.IsExported() && at.Kind() != reflect.Struct {
				return p
			}
			p.allocates = p.allocates || at.Kind() == reflect.Pointer || at.Kind() == reflect.Map
		}
		fields = append(fields, newField(at, path))
	}
	p.fields = fields
	return p
}

func (p *plan) fits(values []driver.Value) bool {
	if len(p.fields) == 0 {
		return false
	}
	for len(values) > 0 {
		for i := range p.fields {
			if !p.fields[i].fits(values[i]) {
				return false
			}
		}
		values = values[len(p.fields):]
	}
	return true
}

func (p *plan) scan(dest reflect.Value, row []driver.Value) error {
	if p.allocates {
		for _, f := range p.fields {
			reflectx.FieldByIndexes(dest, f.path)
		}
	}
	for i, value := range row {
		f, v := &p.fields[i], dest
		for _, step := range f.path {
			if p.allocates {
				v = reflect.Indirect(v)
			}
			v = v.Field(step)
		}
		if err := f.set(v, value); err != nil {
			return fmt.Errorf("sql: Scan error on column index %d, name %q: %w", i, p.columns[i], err)
		}
	}
	return nil
}

// HasColumns reports whether sqlx scans a row into the fields of t, and not one column into t itself.
func HasColumns(mapper *reflectx.Mapper, t reflect.Type) bool {
	return t.Kind() == reflect.Struct && !isScanner(t) && len(mapper.TypeMap(t).Index) > 0
}
