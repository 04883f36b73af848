package scan

import (
	"bytes"
	"database/sql"
	"database/sql/driver"
	"math"
	"reflect"
	"time"
)

// kind is the sort of destination that a field is. For each, fits says which values set converts as database/sql does.
type kind uint8

const (
	other kind = iota
	scanner
	signed
	unsigned
	float
	boolean
	text
	blob
	instant
)

type field struct {
	path     []int
	typ      reflect.Type // behind the pointer, if there is one
	kind     kind
	pointer  bool  // NULL makes it nil
	min, max int64 // the integers that it can hold, if it takes any
}

func isScanner(t reflect.Type) bool {
	return reflect.PointerTo(t).Implements(reflect.TypeFor[sql.Scanner]())
}

func newField(t reflect.Type, path []int) field {
	f := field{path: path, pointer: t.Kind() == reflect.Pointer && t.Name() == ""}
	if f.pointer {
		t = t.Elem()
	}
	f.typ = t
	switch {
	case isScanner(t):
		f.kind = scanner
	case reflect.Zero(t).CanInt():
		f.kind = signed
		f.min = math.MinInt64 >> (64 - t.Bits())
		f.max = math.MaxInt64 >> (64 - t.Bits())
	case reflect.Zero(t).CanUint() && t.Kind() != reflect.Uintptr:
		f.kind = unsigned
		f.max = math.MaxInt64 >> max(63-t.Bits(), 0)
	case t.Kind() == reflect.Float64:
		f.kind = float
		f.min = math.MinInt64
		f.max = math.MaxInt64
	case t.Kind() == reflect.String:
		f.kind = text
	case t == reflect.TypeFor[bool]():
		f.kind = boolean
		f.max = 1
	case t == reflect.TypeFor[[]byte]():
		f.kind = blob
	case t == reflect.TypeFor[time.Time]():
		f.kind = instant
	}
	return f
}

func (f *field) fits(value driver.Value) bool {
	if f.kind == scanner {
		return true
	}
	switch v := value.(type) {
	case nil:
		return f.pointer || f.kind == blob
	case int64:
		return f.min <= v && v <= f.max && f.max > 0
	case string, []byte:
		return f.kind == text || f.kind == blob
	case float64:
		return f.kind == float
	case bool:
		return f.kind == boolean
	case time.Time:
		return f.kind == instant
	}
	return false
}

// set stores a value that fits. Only a Scanner can fail.
func (f *field) set(dest reflect.Value, value driver.Value) error {
	if f.pointer && value != nil {
		dest.Set(reflect.New(f.typ))
		dest = dest.Elem()
	}
	if f.kind == scanner && (value != nil || !f.pointer) {
		if b, ok := value.([]byte); ok {
			value = bytes.Clone(b)
		}
		return dest.Addr().Interface().(sql.Scanner).Scan(value)
	}
	switch v := value.(type) {
	case nil:
		dest.SetZero()
	case int64:
		switch f.kind {
		case signed:
			dest.SetInt(v)
		case unsigned:
			dest.SetUint(uint64(v))
		case float:
			dest.SetFloat(float64(v))
		default:
			dest.SetBool(v == 1)
		}
	case string:
		if f.kind == text {
			dest.SetString(v)
		} else {
			dest.SetBytes([]byte(v))
		}
	case []byte:
		if f.kind == text {
			dest.SetString(string(v))
		} else {
			dest.SetBytes(bytes.Clone(v))
		}
	case float64:
		dest.SetFloat(v)
	case bool:
		dest.SetBool(v)
	case time.Time:
		dest.Set(reflect.ValueOf(value))
	}
	return nil
}
