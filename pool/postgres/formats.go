package postgres

import (
	"bytes"
	"context"
	"strings"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"
	"github.com/jackc/pgx/v5/pgtype"
)

// formats says which columns travel in binary. It is fixed once Open returns.
//
// On a direct connection, those are all the columns that will be decoded. Behind a transaction pooler the server does
// not notice that a kept description is out of date, and only text is right for any columns. So there binary is asked
// for only where the server's settings make the text useless.
type formats struct {
	preferText bool
	byOID      pgx.QueryResultFormatsByOID
}

func newFormats() formats {
	f := formats{byOID: pgx.QueryResultFormatsByOID{}}
	for oid := range uint32(pgtype.TimestamptzOID + 1) {
		f.byOID[oid] = binaryFormat(oid)
	}
	return f
}

// tryText prefers text, unless the server rounds floats in it.
func (f *formats) tryText(ctx context.Context, conn *pgx.Conn) error {
	results, err := conn.PgConn().Exec(ctx, "SELECT WHERE pg_catalog.current_setting('extra_float_digits')::int < 1").ReadAll()
	f.preferText = err == nil && results[0].CommandTag.RowsAffected() == 0
	return err
}

// binaryFormat returns the format for a type, where binary may be used.
func binaryFormat(oid uint32) int16 {
	if decodedType(oid) != nil {
		return pgx.BinaryFormatCode
	}
	return pgx.TextFormatCode
}

func (f formats) binary(pg *pgconn.PgConn) bool {
	return !f.preferText || !strings.HasPrefix(pg.ParameterStatus("DateStyle"), "ISO")
}

// option returns the same choice as an option of pgx's Query.
func (f formats) option(pg *pgconn.PgConn) any {
	if f.binary(pg) {
		return f.byOID
	}
	return pgx.QueryResultFormats{pgx.TextFormatCode}
}

// unescapeBytes decodes the text that bytea_output=escape gives, which pgx cannot.
func unescapeBytes(src []byte) []byte {
	out := make([]byte, 0, len(src))
	for len(src) > 0 {
		switch {
		case bytes.HasPrefix(src, []byte(`\\`)):
			out, src = append(out, '\\'), src[2:]
		case src[0] == '\\' && len(src) >= 4: // three octal digits
			out, src = append(out, (src[1]-'0')<<6|(src[2]-'0')<<3|(src[3]-'0')), src[4:]
		default:
			out, src = append(out, src[0]), src[1:]
		}
	}
	return out
}
