package reqcache

import (
	"database/sql/driver"
	"encoding/binary"
	"math"
	"reflect"
	"time"
)

// maxDepth stops at values that refer to themselves.
const maxDepth = 4

// AppendText adds text to a key, so that no other sequence of parts gives the same bytes.
func AppendText[T string | []byte](key []byte, text T) []byte {
	return append(binary.AppendUvarint(key, uint64(len(text))), text...)
}

// AppendValue adds a copy of an argument's type and contents to a key. It reports false for an argument that it cannot
// capture exactly, such as a map or a struct.
func AppendValue(key []byte, value any) ([]byte, bool) { return appendValue(key, value, 0) }

func appendValue(key []byte, value any, depth int) ([]byte, bool) {
	switch v := value.(type) {
	case nil:
		return append(key, '0'), true
	case int:
		return binary.AppendVarint(append(key, 'i'), int64(v)), true
	case int64:
		return binary.AppendVarint(append(key, 'i'), v), true
	case string:
		return AppendText(append(key, 's'), v), true
	case time.Time:
		zone, offset := v.Zone()
		key = binary.AppendVarint(append(key, 't'), v.Unix())
		key = binary.AppendVarint(key, int64(v.Nanosecond()))
		return AppendText(binary.AppendVarint(key, int64(offset)), zone), true
	}
	if depth == maxDepth {
		return key, false
	}
	// A driver may encode two types with equal contents differently, so the type's identity is part of the key.
	v := reflect.ValueOf(value)
	key = binary.AppendUvarint(append(key, 'T'), uint64(reflect.ValueOf(v.Type()).Pointer()))
	if (v.Kind() == reflect.Pointer || v.Kind() == reflect.Slice) && v.IsNil() {
		return append(key, '0'), true
	}
	if valuer, ok := value.(driver.Valuer); ok {
		inner, err := valuer.Value()
		if err != nil {
			return key, false
		}
		return appendValue(append(key, 'v'), inner, depth+1)
	}
	return appendContents(append(key, 'c'), v, depth)
}

func appendContents(key []byte, v reflect.Value, depth int) ([]byte, bool) {
	switch kind := v.Kind(); {
	case v.CanInt():
		return binary.AppendVarint(key, v.Int()), true
	case v.CanUint():
		return binary.AppendUvarint(key, v.Uint()), true
	case v.CanFloat():
		return binary.AppendUvarint(key, math.Float64bits(v.Float())), true
	case kind == reflect.Bool && v.Bool():
		return append(key, 1), true
	case kind == reflect.Bool:
		return append(key, 0), true
	case kind == reflect.String:
		return AppendText(key, v.String()), true
	case kind == reflect.Pointer:
		return appendValue(key, v.Elem().Interface(), depth+1)
	case kind == reflect.Slice && v.Type().Elem().Kind() == reflect.Uint8:
		return AppendText(key, v.Bytes()), true
	case kind == reflect.Slice, kind == reflect.Array:
		key, ok := binary.AppendUvarint(key, uint64(v.Len())), true
		for i := 0; ok && i < v.Len(); i++ {
			key, ok = appendValue(key, v.Index(i).Interface(), depth+1)
		}
		return key, ok
	}
	return key, false
}
