package decode

import (
	"bytes"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"
)

// FormatsOf returns the formats in which columns are best decoded: binary for all that are not left as text.
func FormatsOf(fields []pgconn.FieldDescription) []int16 {
	formats := make([]int16, len(fields))
	for i, field := range fields {
		if decodedType(field.DataTypeOID) != nil {
			formats[i] = pgx.BinaryFormatCode
		}
	}
	return formats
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
