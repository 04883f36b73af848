package postgres

import (
	"bytes"
	"context"
	"strings"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"
	"github.com/jackc/pgx/v5/pgtype"
)

// formats holds the query options that say which columns travel in binary. It never changes.
//
// On a direct connection, those are all the columns that will be decoded. Behind a transaction pooler the server does
// not notice that a kept description is out of date, and only text is right for any columns. So there binary is asked
// for only where the server's settings make the text useless.
type formats struct {
	usual    any
	oddDates any // for a DateStyle other than ISO; nil on a direct connection
}

func chooseFormats(ctx context.Context, conn *pgx.Conn, transactionPooling bool) (formats, error) {
	decoded := pgx.QueryResultFormatsByOID{}
	for oid := range uint32(pgtype.TimestamptzOID + 1) {
		if decodedType(oid) != nil {
			decoded[oid] = pgx.BinaryFormatCode
		}
	}
	if !transactionPooling {
		return formats{usual: decoded}, nil
	}
	results, err := conn.PgConn().Exec(ctx, "SELECT WHERE pg_catalog.current_setting('extra_float_digits')::int < 1").ReadAll()
	if err != nil || results[0].CommandTag.RowsAffected() > 0 { // floats are rounded in text
		return formats{usual: decoded}, err
	}
	return formats{pgx.QueryResultFormats{pgx.TextFormatCode}, decoded}, nil
}

func (f formats) option(pg *pgconn.PgConn) any {
	if f.oddDates != nil && !strings.HasPrefix(pg.ParameterStatus("DateStyle"), "ISO") {
		return f.oddDates
	}
	return f.usual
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
