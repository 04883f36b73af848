package conformance

import (
	"context"
	"database/sql"
	"encoding/json"
	"errors"
	"fmt"
	"reflect"
	"strings"
	"testing"
	"time"

	"github.com/jmoiron/sqlx/reflectx"
	"github.com/stretchr/testify/require"
	"pgregory.net/rapid"

	"github.com/dblease/dblease/internal/testdb"
	"github.com/dblease/dblease/pool"
)

// tally shows how often it was scanned into, and refuses floats.
type tally []string

func (t *tally) Scan(src any) error {
	*t = append(*t, fmt.Sprint(src))
	if reflect.TypeOf(src) == reflect.TypeFor[float64]() {
		return errors.New("no floats")
	}
	return nil
}

type (
	label string
	flagT bool
	Inner struct{ B string }
)

func TestTheDirectPathCannotBeToldFromTheBridge(t *testing.T) {
	var leaves []reflect.Type
	for _, v := range []any{
		0, int8(0), uint16(0), int64(0), 0.0, float32(0), "", label(""), false, flagT(false), []byte{}, json.RawMessage{},
		time.Time{}, time.Second, sql.NullString{}, sql.NullInt32{}, sql.NullTime{}, sql.Null[float64]{}, tally{},
	} {
		leaves = append(leaves, reflect.TypeOf(v), reflect.PointerTo(reflect.TypeOf(v)))
	}
	leaves = append(leaves, reflect.TypeFor[any]())
	types := rapid.Custom(func(t *rapid.T) reflect.Type {
		leaf := rapid.SampledFrom(leaves).Draw(t, "leaf")
		first := reflect.StructField{Name: "A", Type: leaf, Tag: `json:"b"`}
		return rapid.SampledFrom([]reflect.Type{
			leaf,
			reflect.StructOf([]reflect.StructField{first, {Name: "B", Type: rapid.SampledFrom(leaves).Draw(t, "b"), Tag: `json:"a"`}}),
			reflect.StructOf([]reflect.StructField{first, {Name: "Inner", Type: reflect.TypeFor[Inner](), Anonymous: true}}),
			reflect.StructOf([]reflect.StructField{first, {Name: "Inner", Type: reflect.TypeFor[*Inner](), Anonymous: true}}),
		}).Draw(t, "shape")
	})
	testdb.Each(t, func(t *testing.T, b testdb.Backend) {
		f := open(t, b, pool.Config{})
		f.MustExec(fmt.Sprintf(`CREATE TABLE v (id INT, i BIGINT, f FLOAT8, s TEXT, y %s, t TIMESTAMP, o BOOLEAN);
			INSERT INTO v VALUES (1, 1, 1.5, '7', %s, '2024-01-02 03:04:05', true), (2, -300, 2, '', %s, NULL, false),
			(3, NULL, NULL, NULL, NULL, NULL, NULL)`, b.Pick("BLOB", "BYTEA"), b.Pick("x'31'", "'1'"), b.Pick("x''", "''")))
		safe := f.DB.DB
		column := rapid.SampledFrom([]string{"i", "f", "s", "y", "t", "o", "id", "missing"})
		mappers := []*reflectx.Mapper{safe.Mapper, safe.Mapper, reflectx.NewMapperFunc("json", strings.ToLower)}
		f.request(func(ctx context.Context) {
			rapid.Check(t, func(t *rapid.T) {
				for range 30 {
					f.DB.DB = safe
					if rapid.Bool().Draw(t, "unsafe") {
						f.DB.DB = safe.Unsafe()
					}
					f.Mapper = rapid.SampledFrom(mappers).Draw(t, "mapper")
					query := "SELECT " + column.Draw(t, "a") + " AS a" +
						rapid.SampledFrom([]string{"", "", ", s AS b", ", i AS b", ", 1 AS extra"}).Draw(t, "more") +
						" FROM v WHERE id BETWEEN $1 AND $2 ORDER BY id"
					args := []any{rapid.SampledFrom([]any{1, 1, int8(2), 3, 4, struct{}{}}).Draw(t, "from"), rapid.IntRange(1, 3).Draw(t, "to")}
					typ, direct, bridge := types.Draw(t, "type"), f.GetContext, f.DB.DB.GetContext
					if rapid.Bool().Draw(t, "select") {
						typ, direct, bridge = reflect.SliceOf(typ), f.SelectContext, f.DB.DB.SelectContext
					}
					got, want := reflect.New(typ).Interface(), reflect.New(typ).Interface()
					for range 2 { // the second time into a destination that is not empty
						require.Equal(t, fmt.Sprint(bridge(ctx, want, query, args...)), fmt.Sprint(direct(ctx, got, query, args...)))
						require.Equal(t, want, got)
					}
				}
			})
		})
	})
}
