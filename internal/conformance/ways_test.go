package conformance

import (
	"cmp"
	"context"
	"database/sql"
	"testing"

	"github.com/jackc/pgx/v5"
	"github.com/stretchr/testify/require"

	"github.com/dblease/dblease/internal/testdb"
	"github.com/dblease/dblease/lease"
	"github.com/dblease/dblease/pool"
)

// A way sends a statement through one of dblease's APIs, and returns the first value of its first row as text.
type way func(ctx context.Context, query string, args ...any) (string, error)

// ways returns every way in which the fixture's backend can run a query.
func (f *fixture) ways() map[string]way {
	scanned := func(scan func(ctx context.Context, dest *sql.NullString, query string, args []any) error) way {
		return func(ctx context.Context, query string, args ...any) (string, error) {
			var value sql.NullString
			err := scan(ctx, &value, query, args)
			return value.String, err
		}
	}
	ways := map[string]way{
		"direct": scanned(func(ctx context.Context, dest *sql.NullString, query string, args []any) error {
			return f.GetContext(ctx, dest, query, args...)
		}),
		"database/sql": scanned(func(ctx context.Context, dest *sql.NullString, query string, args []any) error {
			return f.SQL().QueryRowContext(ctx, query, args...).Scan(dest)
		}),
	}
	if f.Backend == testdb.SQLite {
		return ways
	}
	ways["leasepgx"] = scanned(func(ctx context.Context, dest *sql.NullString, query string, args []any) error {
		return f.pgx().QueryRow(ctx, query, args...).Scan(dest)
	})
	ways["batch"] = scanned(func(ctx context.Context, dest *sql.NullString, query string, args []any) error {
		var b pgx.Batch
		b.Queue(query, args...)
		results := f.pgx().SendBatch(ctx, &b)
		return cmp.Or(results.QueryRow().Scan(dest), results.Close())
	})
	ways["Raw"] = scanned(func(ctx context.Context, dest *sql.NullString, query string, args []any) error {
		return f.Raw(ctx, func(native any) error { return native.(*pgx.Conn).QueryRow(ctx, query, args...).Scan(dest) })
	})
	return ways
}

// waysAndOptions adds to the ways one for each of pgx's query options.
func (f *fixture) waysAndOptions() map[string]way {
	ways := f.ways()
	if f.Backend == testdb.SQLite {
		return ways
	}
	native := ways["leasepgx"]
	for name, option := range map[string]any{
		"cache_statement option": pgx.QueryExecModeCacheStatement, "cache_describe option": pgx.QueryExecModeCacheDescribe,
		"describe_exec option": pgx.QueryExecModeDescribeExec, "exec option": pgx.QueryExecModeExec,
		"simple_protocol option": pgx.QueryExecModeSimpleProtocol, "formats option": pgx.QueryResultFormats{pgx.TextFormatCode},
		"formats by OID option": pgx.QueryResultFormatsByOID{},
	} {
		ways[name] = func(ctx context.Context, query string, args ...any) (string, error) {
			return native(ctx, query, append([]any{option}, args...)...)
		}
	}
	return ways
}

// eachMode runs a test on a PostgreSQL pool of one, in each of pgx's exec modes and as it would be behind PgBouncer. The
// roles that it is given are dropped after its database.
func eachMode(t *testing.T, test func(t *testing.T, f *fixture, a, b string), opts ...lease.Option) {
	t.Parallel()
	a, b := testdb.Role(t), testdb.Role(t)
	for _, param := range []string{
		"default_query_exec_mode=cache_statement", "default_query_exec_mode=cache_describe", "default_query_exec_mode=describe_exec",
		"default_query_exec_mode=exec", "default_query_exec_mode=simple_protocol", "pgbouncer=true",
	} {
		t.Run(param, func(t *testing.T) {
			t.Parallel()
			url := testdb.With(testdb.Postgres.URL(t), param)
			test(t, open(t, testdb.Postgres, pool.Config{URL: url, Size: 1}, append([]lease.Option{withSettings()}, opts...)...), a, b)
		})
	}
}

// must returns what a way has read.
func (w way) must(t *testing.T, ctx context.Context, query string, args ...any) string {
	t.Helper()
	value, err := w(ctx, query, args...)
	require.NoError(t, err, query)
	return value
}

// batch sends statements together.
func (f *fixture) batch(ctx context.Context, queries ...string) error {
	var b pgx.Batch
	for _, query := range queries {
		b.Queue(query)
	}
	return f.pgx().SendBatch(ctx, &b).Close()
}
