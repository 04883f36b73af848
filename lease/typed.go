package lease

import (
	"cmp"
	"context"
	"database/sql"
	"database/sql/driver"
	"io"
	"iter"
	"reflect"

	"github.com/jmoiron/sqlx"

	"github.com/dblease/dblease/internal/scan"
	"github.com/dblease/dblease/lease/internal/bridge"
	"github.com/dblease/dblease/lease/internal/core"
	"github.com/dblease/dblease/lease/internal/values"
	"github.com/dblease/dblease/pool"
)

// Get is [DB.GetContext] with a typed result. T is a struct, a pointer to one, or the type of a single column. If there is no row, the
// error is [sql.ErrNoRows]. With any error the result is the zero value.
func Get[T any](ctx context.Context, db *DB, query string, args ...any) (T, error) {
	return scanNew[T](db, func(dest any) error { return db.GetContext(ctx, dest, query, args...) })
}

// Select is [DB.SelectContext] with a typed result, whose elements are as [Get] would return them. With any error the result is nil.
func Select[T any](ctx context.Context, db *DB, query string, args ...any) (all []T, err error) {
	// In a slice, sqlx cannot scan NULL into a pointer, and lets one row's RawBytes overwrite another's.
	t := reflect.TypeFor[T]()
	pointsToColumn := t.Kind() == reflect.Pointer && !scan.HasColumns(db.Mapper, t.Elem())
	if pointsToColumn || t == reflect.TypeFor[sql.RawBytes]() {
		return collect(Each[T](ctx, db, query, args...))
	}
	if err := db.SelectContext(ctx, &all, query, args...); err != nil {
		return nil, err
	}
	return all, nil
}

func collect[T any](rows iter.Seq2[T, error]) (all []T, err error) {
	for row, err := range rows {
		if err != nil {
			return nil, err
		}
		all = append(all, row)
	}
	return all, nil
}

// Each runs a query when a loop ranges over it, and yields each row as [Get] would return it. It holds only a part of a large result in
// memory, and closes the rows however the loop ends. An error is the last thing that it yields.
func Each[T any](ctx context.Context, db *DB, query string, args ...any) iter.Seq2[T, error] {
	return func(yield func(T, error) bool) {
		stopped := false
		err := db.eachRow(ctx, query, args, func(row *values.Result) bool {
			value, err := scanNew[T](db, func(dest any) error { return db.scan(row, dest, (*scan.Plans).Get, (*sqlx.DB).GetContext) })
			if row.Rows == 0 && err == sql.ErrNoRows {
				return false
			}
			stopped = !yield(value, err) || err != nil
			return !stopped
		})
		if err != nil && !stopped {
			yield(*new(T), err)
		}
	}
}

// scanNew has fill scan into a new T. If T points to a struct of columns, it makes that struct, as sqlx does for the elements of a slice.
func scanNew[T any](db *DB, fill func(dest any) error) (T, error) {
	var value, zero T
	var dest any = &value
	if t := reflect.TypeFor[T](); t.Kind() == reflect.Pointer && scan.HasColumns(db.Mapper, t.Elem()) {
		reflect.ValueOf(&value).Elem().Set(reflect.New(t.Elem()))
		dest = value
	}
	if err := fill(dest); err != nil {
		return zero, err
	}
	return value, nil
}

// eachRow passes each row of a query to visit as a result of its own, until that returns false. If there is none, it passes an empty result,
// so that columns which do not fit are found out all the same.
func (db *DB) eachRow(ctx context.Context, query string, args []any, visit func(*values.Result) bool) (err error) {
	rows, err := db.openRows(ctx, query, args)
	if err != nil {
		return err
	}
	defer func() { err = cmp.Or(err, rows.Close()) }()
	row := &values.Result{Columns: rows.Columns(), Rows: 1, Done: true}
	row.Values = make([]driver.Value, len(row.Columns.Names))
	for first := true; ; first = false {
		if err := ctx.Err(); err != nil {
			return err
		}
		switch err := rows.Next(row.Values); {
		case err == io.EOF && first:
			visit(&values.Result{Columns: row.Columns, Done: true})
			return nil
		case err == io.EOF:
			return nil
		case err != nil:
			return err
		case !visit(row):
			return nil
		}
	}
}

func (db *DB) openRows(ctx context.Context, query string, args []any) (bridge.Cursor, error) {
	c := db.direct(ctx, core.Rows, query, args)
	if c == nil {
		return querySQL(ctx, db.DB, query, args)
	}
	defer c.recycle()
	r, err := c.run()
	if err != nil {
		return nil, err
	}
	return c.newCursor(r), nil
}

// sqlCursor is a [bridge.Cursor] for a query that had to go through database/sql.
type sqlCursor struct {
	*sqlx.Rows
	columns pool.Columns
}

func querySQL(ctx context.Context, db *sqlx.DB, query string, args []any) (bridge.Cursor, error) {
	rows, err := db.QueryxContext(ctx, query, args...)
	if err != nil {
		return nil, err
	}
	names, _ := rows.Columns() // Next repeats any failure
	return &sqlCursor{rows, pool.Columns{Names: names}}, nil
}

func (c *sqlCursor) Columns() *pool.Columns { return &c.columns }

func (c *sqlCursor) Next(dest []driver.Value) error {
	if !c.Rows.Next() {
		return cmp.Or(c.Err(), io.EOF)
	}
	row, err := c.SliceScan()
	for i, value := range row {
		dest[i] = value
	}
	return err
}
