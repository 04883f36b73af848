// Package native is how leasepgx asks the PostgreSQL backend for pgx's own forms. A request travels as a statement's last
// argument, so that the core between the two need not know of it.
package native

import (
	"database/sql/driver"
	"encoding/binary"
	"slices"
	"strings"
	"sync"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"
	"github.com/jackc/pgx/v5/pgtype"
)

// Tag receives a statement's command tag. As the argument of a query, it also asks for the rows as the server sent them:
// each row is one value, for [Unpack], and the columns' Native is a [*Shape].
type Tag struct {
	pgconn.CommandTag
	Received bool // for a query, from the server and not the cache
}

// Value lets the cache key the request.
func (*Tag) Value() (driver.Value, error) { return nil, nil }

// Batch asks for its queries to be run together, in place of the statement, whose text must be theirs.
type Batch struct {
	*pgx.Batch
	Results []Result // of those that ran
}

// Script returns the batch's texts as one script, in which a text that follows itself stands once.
func (b *Batch) Script() string {
	var texts []string
	for _, q := range b.QueuedQueries {
		if len(texts) == 0 || texts[len(texts)-1] != q.SQL {
			texts = append(texts, q.SQL)
		}
	}
	return strings.Join(texts, "\n;")
}

// Result is one result of a batch.
type Result struct {
	*Shape
	Rows [][]byte // packed
	Tag  pgconn.CommandTag
}

// Copy asks for rows to be copied in, in place of the statement, whose text must be that COPY.
type Copy struct {
	Table   pgx.Identifier
	Columns []string
	Source  pgx.CopyFromSource
	Count   int64
}

// Describe asks for a description of SQL, in place of the statement.
type Describe struct {
	SQL    string
	Result *pgconn.StatementDescription
}

// Shape describes a result. It never changes.
type Shape struct {
	Fields []pgconn.FieldDescription
	Types  *Types
	Enums  bool // some column is scanned by a codec that goroutines cannot share, so scanning needs the lock of Types
}

// Types lends copies of one connection's type map, with which rows are scanned after that connection has moved on.
type Types struct {
	sync.Mutex // see Shape.Enums
	copies     sync.Pool
}

// NewTypes takes a copy of m as it is now.
func NewTypes(m *pgtype.Map) *Types {
	clone := func(m *pgtype.Map) *pgtype.Map {
		c := m.Copy()
		c.TryWrapScanPlanFuncs = slices.Clone(m.TryWrapScanPlanFuncs)
		return c
	}
	template, t := clone(m), new(Types)
	t.copies.New = func() any { return clone(template) }
	return t
}

// Get returns a map that belongs to the caller until Put.
func (t *Types) Get() *pgtype.Map { return t.copies.Get().(*pgtype.Map) }

// Put gives a map back.
func (t *Types) Put(m *pgtype.Map) { t.copies.Put(m) }

// NewShape describes a result that a connection with the map m has received.
func NewShape(fields []pgconn.FieldDescription, m *pgtype.Map, types *Types) *Shape {
	return &Shape{slices.Clone(fields), types, slices.ContainsFunc(fields, func(f pgconn.FieldDescription) bool {
		t, known := m.TypeForOID(f.DataTypeOID)
		return known && hasEnum(t)
	})}
}

func hasEnum(t *pgtype.Type) bool {
	switch codec := t.Codec.(type) {
	case *pgtype.EnumCodec:
		return true
	case *pgtype.ArrayCodec:
		return hasEnum(codec.ElementType)
	case *pgtype.RangeCodec:
		return hasEnum(codec.ElementType)
	case *pgtype.MultirangeCodec:
		return hasEnum(codec.ElementType)
	case *pgtype.CompositeCodec:
		return slices.ContainsFunc(codec.Fields, func(f pgtype.CompositeCodecField) bool { return hasEnum(f.Type) })
	}
	return false
}

// Pack copies a row into one slice. Each value follows its length plus one, and a NULL is a length of 0.
func Pack(row [][]byte) []byte {
	size := 4 * len(row)
	for _, value := range row {
		size += len(value)
	}
	packed := make([]byte, 0, size)
	for _, value := range row {
		length := uint32(len(value)) + 1
		if value == nil {
			length = 0
		}
		packed = append(binary.LittleEndian.AppendUint32(packed, length), value...)
	}
	return packed
}

// Unpack appends the values of a packed row to dest.
func Unpack(dest [][]byte, packed []byte) [][]byte {
	for len(packed) > 0 {
		length := int(binary.LittleEndian.Uint32(packed)) - 1
		if packed = packed[4:]; length < 0 {
			dest = append(dest, nil)
		} else {
			dest, packed = append(dest, packed[:length:length]), packed[length:]
		}
	}
	return dest
}
