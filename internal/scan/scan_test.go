package scan

import (
	"database/sql"
	"database/sql/driver"
	"strings"
	"testing"

	"github.com/jmoiron/sqlx/reflectx"
	"github.com/stretchr/testify/require"
)

type row struct {
	ID   int8
	Data []byte
	Note *string
}

func TestRowsAreScannedExactlyOrLeftToSqlx(t *testing.T) {
	var plans Plans
	mapper, columns, data := reflectx.NewMapperFunc("db", strings.ToLower), []string{"id", "data", "note"}, []byte("a")
	t.Run("values fit", func(t *testing.T) {
		got := []row{{ID: 9}, {}, {}}
		done, err := plans.Select(mapper, &got, Rows{columns, []driver.Value{int64(1), data, "n", int64(2), nil, nil}})
		require.True(t, done && err == nil)
		require.Equal(t, []row{{1, []byte("a"), new("n")}, {ID: 2}}, got)
		got[0].Data[0] = 'z'
		require.Equal(t, "a", string(data), "bytes are copied out")
	})
	t.Run("no rows", func(t *testing.T) {
		_, err := plans.Get(mapper, new(row), Rows{Columns: columns})
		require.Equal(t, sql.ErrNoRows, err)
	})
	t.Run("a mismatch leaves the destination alone", func(t *testing.T) {
		for _, rows := range []Rows{
			{columns, []driver.Value{int64(300), data, nil}}, {columns, []driver.Value{nil, data, nil}},
			{[]string{"id", "unknown"}, []driver.Value{int64(1), nil}},
		} {
			got := row{ID: 9}
			done, err := plans.Get(mapper, &got, rows)
			require.True(t, !done && err == nil)
			require.Equal(t, row{ID: 9}, got)
		}
	})
}
