// Package decode gives a result's values and column types the forms that pgx's stdlib package gives them.
//
// It guarantees that a value is the same whether it has come as text or in binary, and shares no memory with the connection.
package decode

import (
	"bytes"
	"database/sql/driver"
	"encoding/binary"
	"math"
	"reflect"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"
	"github.com/jackc/pgx/v5/pgtype"

	"github.com/dblease/dblease/pool"
)

// decodedType returns the Go type reported for a PostgreSQL type that is decoded, or nil for one left as text.
func decodedType(oid uint32) reflect.Type {
	switch oid {
	case pgtype.BoolOID:
		return reflect.TypeFor[bool]()
	case pgtype.Int2OID:
		return reflect.TypeFor[int16]()
	case pgtype.Int4OID:
		return reflect.TypeFor[int32]()
	case pgtype.Int8OID:
		return reflect.TypeFor[int64]()
	case pgtype.Float4OID:
		return reflect.TypeFor[float32]()
	case pgtype.Float8OID:
		return reflect.TypeFor[float64]()
	case pgtype.DateOID, pgtype.TimestampOID, pgtype.TimestamptzOID:
		return reflect.TypeFor[time.Time]()
	case pgtype.ByteaOID:
		return reflect.TypeFor[[]byte]()
	case pgtype.OIDOID, pgtype.XIDOID, pgtype.CIDOID:
		return reflect.TypeFor[string]()
	}
	return nil
}

// Value decodes one value.
func Value(types *pgtype.Map, field *pgconn.FieldDescription, src []byte) (driver.Value, error) {
	oid, inBinary := field.DataTypeOID, field.Format == pgx.BinaryFormatCode
	switch {
	case src == nil:
		return nil, nil
	case oid == pgtype.Int8OID && inBinary && len(src) == 8:
		return int64(binary.BigEndian.Uint64(src)), nil
	case oid == pgtype.Int4OID && inBinary && len(src) == 4:
		return int64(int32(binary.BigEndian.Uint32(src))), nil
	case oid == pgtype.Float4OID:
		var f float32
		err := types.Scan(oid, field.Format, src, &f)
		return float64(f), err
	case inBinary:
	case oid == pgtype.JSONOID, oid == pgtype.JSONBOID, oid == pgtype.XMLOID:
		return bytes.Clone(src), nil
	case decodedType(oid) == nil:
		return string(src), nil
	case oid == pgtype.ByteaOID && !bytes.HasPrefix(src, []byte(`\x`)):
		return unescapeBytes(src), nil
	}
	if t, ok := types.TypeForOID(oid); ok {
		value, err := t.Codec.DecodeDatabaseSQLValue(types, oid, field.Format, src)
		if t, ok := value.(time.Time); ok && oid == pgtype.TimestamptzOID && !inBinary {
			value = t.Local() // as from binary
		}
		return value, err
	}
	return bytes.Clone(src), nil
}

// Shape is a result's description in pgx's terms and ours. It never changes.
type Shape struct {
	pool.Columns
	Fields []pgconn.FieldDescription
}

// Matches reports whether the shape, which may be nil, describes a result with these fields.
func (s *Shape) Matches(fields []pgconn.FieldDescription) bool {
	return s != nil && slices.Equal(s.Fields, fields)
}

// Describe returns the shape of a result whose values will be decoded.
func Describe(types *pgtype.Map, fields []pgconn.FieldDescription) *Shape {
	s := &Shape{Fields: slices.Clone(fields)}
	s.Names = make([]string, len(fields))
	s.Types = make([]pool.ColumnType, len(fields))
	for i, f := range fields {
		t := columnType(f.DataTypeOID, int64(f.TypeModifier))
		t.DatabaseType = strconv.Itoa(int(f.DataTypeOID))
		if known, ok := types.TypeForOID(f.DataTypeOID); ok {
			t.DatabaseType = strings.ToUpper(known.Name)
		}
		s.Names[i] = f.Name
		s.Types[i] = t
	}
	return s
}

// columnType unpacks a type modifier, which is -1 if there is none.
func columnType(oid uint32, modifier int64) pool.ColumnType {
	const header, low = 4, 0xffff
	t := pool.ColumnType{ScanType: decodedType(oid)}
	if t.ScanType == nil {
		t.ScanType = reflect.TypeFor[string]()
	}
	switch oid {
	case pgtype.TextOID, pgtype.ByteaOID, pgtype.VarcharOID, pgtype.BPCharOID, pgtype.VarbitOID:
		t.Length = math.MaxInt64
		t.HasLength = true
		if modifier >= 0 && oid == pgtype.VarbitOID {
			t.Length = modifier
		} else if modifier >= 0 {
			t.Length = modifier - header
		}
	case pgtype.NumericOID:
		t.ScanType = reflect.TypeFor[float64]()
		if modifier >= 0 {
			t.Precision = (modifier - header) >> 16 & low
			t.Scale = (modifier - header) & low
			t.HasPrecision = true
		}
	case pgtype.TimestampOID, pgtype.TimestamptzOID, pgtype.TimeOID, pgtype.TimetzOID, pgtype.IntervalOID:
		t.Scale = 6
		t.HasPrecision = true
		if modifier&low != low {
			t.Scale = modifier & low
		}
	}
	return t
}
