package conformance

import (
	"context"
	"fmt"
	"runtime"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	dberrors "github.com/dblease/dblease/errors"
	"github.com/dblease/dblease/internal/testdb"
	"github.com/dblease/dblease/lease"
	"github.com/dblease/dblease/pool"
)

func TestAnObserverSeesALeaseFromEndToEnd(t *testing.T) {
	testdb.Each(t, func(t *testing.T, b testdb.Backend) {
		var seen []string
		f := open(t, b, pool.Config{}, lease.WithObserver(func(_ context.Context, e lease.Event) {
			if e.Label == "test" {
				seen = append(seen, strings.TrimSpace(fmt.Sprint(e.Kind, " ", e.Err != nil, " ", e.SQL())))
			}
			panic("which must cost no connection")
		}))
		f.run(func(ctx context.Context) {
			require.True(t, f.cached(lease.Cached(ctx), "SELECT 'secret'"))
			f.tx(ctx, func(context.Context) {})
			require.Error(t, f.try(ctx, "SELECT last_insert_rowid(), lastval()")) // refused, so never sent
			require.Error(t, f.try(ctx, "SELEC"))
		})
		event := func(kind lease.EventKind, rest string) string { return fmt.Sprint(kind, " ", rest) }
		require.Equal(t, []string{
			event(lease.EventCheckout, "false"), event(lease.EventStatement, "false SELECT ?"),
			event(lease.EventCacheHit, "false SELECT ?"), event(lease.EventBoundary, "false BEGIN"),
			event(lease.EventBoundary, "false COMMIT"), event(lease.EventStatement, "true SELEC"),
			event(lease.EventRelease, "false"), event(lease.EventEnd, "false"),
		}, seen)
	})
}

func TestARequestsTotalsIncludeItsSpares(t *testing.T) {
	testdb.Each(t, func(t *testing.T, b testdb.Backend) {
		f := open(t, b, pool.Config{})
		f.request(func(ctx context.Context) {
			f.cached(ctx, count)
			f.tx(ctx, func(context.Context) { f.text(ctx, nameOf, 1) })
			totals := f.Totals(ctx)
			require.Positive(t, totals.InDatabase)
			require.Equal(t, 2, totals.Checkouts)
			require.Regexp(t, `^db;dur=[\d.]+;desc="2 statements, 1 cache hits", db-wait;dur=[\d.]+$`, totals.ServerTiming())
		})
		require.Zero(t, f.Totals(t.Context()))
	})
}

func TestTheWarningOfRepeats(t *testing.T) {
	testdb.Each(t, func(t *testing.T, b testdb.Backend) {
		f := open(t, b, pool.Config{}, lease.WithWarnings(lease.Warnings{Repeats: 3}))
		f.request(func(ctx context.Context) {
			for i := range 9 {
				f.text(ctx, nameOf, 1+i%2)
			}
			require.Empty(t, f.log.String(), "cache hits do not count")
			f.text(ctx, nameOf, 3)
		})
		require.Regexp(t, `N\+1.*lease="GET /test" times=3 sql="SELECT name FROM users`, f.log.String())
	})
}

func TestTheWarningOfRepeatsNamesTheLoop(t *testing.T) {
	testdb.Each(t, func(t *testing.T, b testdb.Backend) {
		for _, loop := range []func(*fixture, context.Context) (line int, err error){
			func(f *fixture, ctx context.Context) (int, error) { return here(), f.GetContext(ctx, new(int), count) },
			func(f *fixture, ctx context.Context) (int, error) {
				return here(), f.DB.DB.GetContext(ctx, new(int), count)
			},
		} {
			f := open(t, b, pool.Config{}, lease.WithWarnings(lease.Warnings{Repeats: 1}))
			f.run(func(ctx context.Context) {
				line, err := loop(f, ctx)
				require.NoError(t, err)
				require.Regexp(t, fmt.Sprintf(`at=\S*/observe_test.go:%d\b`, line), f.log.String())
			})
		}
	})
}

func here() int {
	_, _, line, _ := runtime.Caller(1)
	return line
}

func TestConstraintViolationsAreKnown(t *testing.T) {
	testdb.Each(t, func(t *testing.T, b testdb.Backend) {
		f := open(t, b, pool.Config{})
		f.MustExec("CREATE TABLE pets (a INT REFERENCES users, b INT REFERENCES users ON DELETE RESTRICT, n INT CHECK (n > 0));" +
			"INSERT INTO pets VALUES (1, 2, 1)")
		for query, want := range map[string][2]bool{
			"INSERT INTO users VALUES (9, 'ann')": {true, false}, "INSERT INTO users VALUES (1, 'new')": {true, false},
			"INSERT INTO pets (a) VALUES (9)": {false, true}, "DELETE FROM users WHERE id = 1": {false, true},
			"DELETE FROM users WHERE id = 2": {false, true}, "UPDATE pets SET n = 0": {false, false},
		} {
			err := fmt.Errorf("wrapped: %w", f.try(t.Context(), query))
			require.Equal(t, want, [2]bool{dberrors.IsUniqueViolation(err), dberrors.IsForeignKeyViolation(err)}, err)
		}
	})
}
