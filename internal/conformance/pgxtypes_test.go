package conformance

import (
	"context"
	"sync"
	"testing"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgtype"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/dblease/dblease/internal/testdb"
	"github.com/dblease/dblease/pool"
)

func TestATypeMayBeRegisteredAfterAConnectionsFirstRead(t *testing.T) {
	t.Parallel()
	f := open(t, testdb.Postgres, pool.Config{Size: 1})
	f.MustExec("CREATE TYPE pair AS (n int, word text)")
	const query = "SELECT ROW($1, 'x')::pair"
	f.run(func(ctx context.Context) {
		require.Equal(t, "(1,x)", one[string](t, f.pgx().QueryRow(ctx, query, 1)))
		require.NoError(t, f.Raw(ctx, func(native any) error {
			conn := native.(*pgx.Conn)
			pair, err := conn.LoadType(ctx, "pair")
			if err == nil {
				conn.TypeMap().RegisterType(pair)
			}
			return err
		}))
	})
	type pair struct {
		N    int
		Word string
	}
	require.Equal(t, pair{2, "x"}, one[pair](t, f.pgx().QueryRow(t.Context(), query, 2)))
	require.Equal(t, []any{map[string]any{"n": int32(3), "word": "x"}}, one[any](t, f.pgx().QueryRow(t.Context(), "SELECT ROW(ROW(3, 'x')::pair)")))
}

// textScanner is a pgtype.TextScanner, which pgx's codec for an enum serves itself.
type textScanner func(pgtype.Text) error

func (s textScanner) ScanText(text pgtype.Text) error { return s(text) }

func withMoods(t *testing.T) *fixture {
	owner := open(t, testdb.Postgres, pool.Config{})
	owner.MustExec("CREATE TYPE mood AS ENUM ('a', 'b', 'c', 'd')")
	return configured(t, owner.url, registerMood)
}

func TestAScannerOfAnEnumMayQueryAnEnum(t *testing.T) {
	t.Parallel()
	db := withMoods(t).pgx()
	var seen string
	require.NoError(t, db.QueryRow(t.Context(), "SELECT 'a'::mood").Scan(textScanner(func(text pgtype.Text) error {
		seen = text.String + one[string](t, db.QueryRow(t.Context(), "SELECT 'b'::mood"))
		return nil
	})))
	require.Equal(t, "ab", seen)
}

func TestGoroutinesMayScanEnumsInsideOtherTypes(t *testing.T) {
	t.Parallel()
	db := withMoods(t).pgx()
	for _, query := range []string{"SELECT ARRAY[$1::mood]", "SELECT ROW($1::mood)", "SELECT ARRAY[ROW($1::mood)]"} {
		var scans []func()
		for _, label := range []string{"a", "b", "c", "d"} {
			row := db.QueryRow(t.Context(), query, label)
			scans = append(scans, func() {
				var value any
				assert.NoError(t, row.Scan(&value))
				for list, ok := value.([]any); ok; list, ok = value.([]any) {
					value = list[0]
				}
				assert.Equal(t, label, value)
			})
		}
		var scanners sync.WaitGroup
		for _, scan := range scans {
			scanners.Go(scan)
		}
		scanners.Wait()
	}
}
