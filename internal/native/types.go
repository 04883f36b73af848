package native

import (
	"slices"
	"sync"

	"github.com/jackc/pgx/v5/pgconn"
	"github.com/jackc/pgx/v5/pgtype"
)

// Rows are scanned after their connection has moved on, and perhaps by several goroutines at once. So each reader gets a copy of
// the connection's type map. A copy shares its codecs with the original, and pgx's codec for an enum writes to itself as it scans.
// So a reader also gets enum codecs of its own.

// Shape describes a result. It never changes.
type Shape struct {
	Fields []pgconn.FieldDescription
	Types  *Types

	enums   bool // the type of some column has an enum in it
	records bool // some column holds anonymous records, whose types only its values tell
}

// OfBackend implements [pool.Opaque].
func (*Shape) OfBackend() {}

// NewShape describes a result.
func NewShape(fields []pgconn.FieldDescription, types *Types) *Shape {
	s := &Shape{Fields: slices.Clone(fields), Types: types}
	for _, f := range fields {
		t, known := types.template.TypeForOID(f.DataTypeOID)
		s.enums = s.enums || known && withOwnEnums(t, func(*pgtype.Type) {}) != t
		s.records = s.records || isRecord(f.DataTypeOID)
	}
	return s
}

func isRecord(oid uint32) bool { return oid == pgtype.RecordOID || oid == pgtype.RecordArrayOID }

// Types lends copies of one connection's type map, as it was at one moment. Goroutines may share it.
type Types struct {
	template *pgtype.Map // only read
	copies   sync.Pool   // of *Map
}

// NewTypes takes a copy of m as it is now.
func NewTypes(m *pgtype.Map) *Types {
	t := &Types{template: clone(m)}
	t.copies.New = func() any { return &Map{Map: clone(t.template), owned: map[uint32]bool{}} }
	return t
}

func clone(m *pgtype.Map) *pgtype.Map {
	c := m.Copy()
	c.TryWrapScanPlanFuncs = slices.Clone(m.TryWrapScanPlanFuncs)
	return c
}

// Covers reports whether t, which may be nil, still scans the fields as the connection's own map would.
func (t *Types) Covers(live *pgtype.Map, fields []pgconn.FieldDescription) bool {
	if t == nil || len(t.template.TryWrapScanPlanFuncs) != len(live.TryWrapScanPlanFuncs) {
		return false
	}
	for i := range fields {
		oid := fields[i].DataTypeOID
		was, _ := t.template.TypeForOID(oid)
		now, _ := live.TypeForOID(oid)
		if was != now || isRecord(oid) { // a record may hold any type
			return false
		}
	}
	return true
}

// Map is one reader's copy of a type map.
type Map struct {
	*pgtype.Map
	owned map[uint32]bool // the types that share no enum codec with another copy
}

// Borrow returns a map for the shape's columns, which belongs to the caller until Return.
func (s *Shape) Borrow() *Map {
	m := s.Types.copies.Get().(*Map)
	for i := 0; s.enums && i < len(s.Fields); i++ {
		m.own(s.Fields[i].DataTypeOID)
	}
	return m
}

// Return gives a map back.
func (s *Shape) Return(m *Map) { s.Types.copies.Put(m) }

// Ready must be called for each row before it is scanned with the map.
func (s *Shape) Ready(m *Map, row [][]byte) {
	for i := 0; s.records && i < len(row); i++ {
		if s.Fields[i].Format == pgtype.BinaryFormatCode { // pgx does not decode a record's text
			m.ownValue(s.Fields[i].DataTypeOID, row[i])
		}
	}
}

func (m *Map) ownValue(oid uint32, value []byte) {
	switch {
	case value == nil:
	case oid == pgtype.RecordOID:
		for fields := pgtype.NewCompositeBinaryScanner(m.Map, value); fields.Next(); {
			m.ownValue(fields.OID(), fields.Bytes())
		}
	case oid == pgtype.RecordArrayOID:
		var records pgtype.FlatArray[pgtype.UndecodedBytes]
		_ = m.Scan(oid, pgtype.BinaryFormatCode, value, &records) // the reader's own scan meets any failure again
		for _, record := range records {
			m.ownValue(pgtype.RecordOID, record)
		}
	default:
		m.own(oid)
	}
}

func (m *Map) own(oid uint32) {
	if m.owned[oid] {
		return
	}
	m.owned[oid] = true
	if t, known := m.TypeForOID(oid); known {
		withOwnEnums(t, m.RegisterType)
	}
}

// withOwnEnums returns t if it has no enum in it. Otherwise it returns a copy with new enum codecs, and passes each type that it
// has had to copy to made.
func withOwnEnums(t *pgtype.Type, made func(*pgtype.Type)) *pgtype.Type {
	if t == nil {
		return nil
	}
	changed := false
	inner := func(t *pgtype.Type) *pgtype.Type {
		own := withOwnEnums(t, made)
		changed = changed || own != t
		return own
	}
	own := *t
	switch codec := t.Codec.(type) {
	case *pgtype.EnumCodec:
		own.Codec = &pgtype.EnumCodec{}
		changed = true
	case *pgtype.ArrayCodec:
		array := *codec
		array.ElementType = inner(codec.ElementType)
		own.Codec = &array
	case *pgtype.RangeCodec:
		own.Codec = &pgtype.RangeCodec{ElementType: inner(codec.ElementType)}
	case *pgtype.MultirangeCodec:
		own.Codec = &pgtype.MultirangeCodec{ElementType: inner(codec.ElementType)}
	case *pgtype.CompositeCodec:
		fields := slices.Clone(codec.Fields)
		for i := range fields {
			fields[i].Type = inner(fields[i].Type)
		}
		own.Codec = &pgtype.CompositeCodec{Fields: fields}
	}
	if !changed {
		return t
	}
	made(&own)
	return &own
}
