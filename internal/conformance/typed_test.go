package conformance

import (
	"context"
	"database/sql"
	"iter"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/dblease/dblease/internal/testdb"
	"github.com/dblease/dblease/lease"
	"github.com/dblease/dblease/pool"
)

func gather[T any](rows iter.Seq2[T, error]) (all []T, err error) {
	for row, err := range rows {
		if err != nil {
			return all, err
		}
		all = append(all, row)
	}
	return all, nil
}

// readsAs checks that the three typed reads give a query's rows.
func readsAs[T any](ctx context.Context, f *fixture, want []T, query string, args ...any) {
	f.t.Helper()
	first, err := lease.Get[T](ctx, f.DB, query, args...)
	require.NoError(f.t, err)
	require.Equal(f.t, want[0], first)
	all, err := lease.Select[T](ctx, f.DB, query, args...)
	require.NoError(f.t, err)
	require.Equal(f.t, want, all)
	all, err = gather(lease.Each[T](ctx, f.DB, query, args...))
	require.NoError(f.t, err)
	require.Equal(f.t, want, all)
}

func TestTypedReadsScanAsGetContextDoes(t *testing.T) {
	type person struct {
		ID   int
		Nick string `db:"name"`
	}
	testdb.Each(t, func(t *testing.T, b testdb.Backend) {
		f := open(t, b, pool.Config{})
		const two = "SELECT id, name FROM users WHERE id < $1 ORDER BY id"
		f.request(func(ctx context.Context) {
			readsAs(ctx, f, []person{{1, "ann"}, {2, "bob"}}, two, 3)
			before := f.Totals(ctx).Statements
			readsAs(ctx, f, []*person{{1, "ann"}, {2, "bob"}}, two, 3)
			require.LessOrEqual(t, f.Totals(ctx).Statements, before+1, "they are cached, unless SQLite stopped at the first row")
			readsAs(ctx, f, []string{"ann"}, nameOf, 1)
			readsAs(ctx, f, []sql.NullString{{}}, "SELECT max(name) FROM users WHERE id = 0")
			readsAs(ctx, f, [][]byte{[]byte("ann")}, nameOf, 1)
			if b == testdb.SQLite {
				readsAs(ctx, f, []person{{2, "bob"}}, "SELECT id, name FROM users WHERE id = @id", sql.Named("id", 2))
			}
			readsAs(ctx, f, []*string{nil, new("ann")}, "SELECT nullif(name, 'bob') FROM users WHERE id < 3 ORDER BY id DESC")
			empty, err := gather(lease.Each[person](ctx, f.DB, two, 0))
			require.NoError(t, err)
			require.Empty(t, empty)
			none, err := lease.Get[*person](ctx, f.DB, two, 0)
			require.ErrorIs(t, err, sql.ErrNoRows)
			require.Nil(t, none)
			for _, bad := range []string{"SELECT id, name, 1 AS extra FROM users", "SELECT 1 AS extra WHERE false", "SELECT name AS id FROM users", "SELEC"} {
				want := f.GetContext(ctx, new(person), bad)
				require.Error(t, want)
				_, err = gather(lease.Each[person](ctx, f.DB, bad))
				require.EqualError(t, err, want.Error())
				all, err := lease.Select[person](ctx, f.DB, bad)
				require.Error(t, err)
				require.Nil(t, all)
			}
		})
	})
}

func TestEachStreamsAndClosesItsRows(t *testing.T) {
	testdb.Each(t, func(t *testing.T, b testdb.Backend) {
		f := open(t, b, pool.Config{Size: 1})
		const endless = "WITH RECURSIVE s(n) AS (SELECT 1 UNION ALL SELECT n + 1 FROM s) SELECT n FROM s"
		for _, stopAt := range []int{1, 50_000} {
			last := 0
			for n, err := range lease.Each[int](t.Context(), f.DB, endless) {
				require.NoError(t, err)
				require.Equal(t, last+1, n)
				if last = n; n == stopAt {
					break
				}
			}
			require.Zero(t, f.inUse())
		}
		require.Panics(t, func() {
			for range lease.Each[int](t.Context(), f.DB, endless) {
				panic("in the loop")
			}
		})
		require.Zero(t, f.inUse())

		ctx, cancel := context.WithCancel(t.Context())
		defer cancel()
		var errs []error
		for _, err := range lease.Each[int](ctx, f.DB, endless) {
			cancel()
			errs = append(errs, err)
		}
		require.Equal(t, []error{nil, context.Canceled}, errs)

		f.run(func(ctx context.Context) {
			for id, err := range lease.Each[int](ctx, f.DB, "SELECT id FROM users") {
				require.NoError(t, err)
				f.exec(ctx, "UPDATE users SET name = name || '!' WHERE id = $1", id)
			}
		})
		require.Equal(t, []string{"ann!", "bob!", "cy!"}, f.names())
		require.Empty(t, f.log.String())
	})
}
