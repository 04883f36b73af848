package conformance

import (
	"cmp"
	"context"
	"database/sql/driver"
	"net/url"
	"testing"

	"github.com/jackc/pgx/v5"
	"github.com/jmoiron/sqlx"
	"github.com/stretchr/testify/require"

	"github.com/dblease/dblease/internal/testdb"
	"github.com/dblease/dblease/lease"
	"github.com/dblease/dblease/pool"
	"github.com/dblease/dblease/pool/postgres"
)

const showMark = "SELECT coalesce(current_setting('app.mark', true), '')"

// withMarkSetUp sets app.mark to the key from as, for as long as the pool allows: behind a pooler, for the transaction.
func withMarkSetUp() lease.Option {
	return lease.WithSetup(func(ctx context.Context) (string, error) {
		tenant, _ := ctx.Value(tenantKey{}).(string)
		return tenant, nil
	}, func(ctx context.Context, conn sqlx.ExecerContext, key string) error {
		_, err := conn.ExecContext(ctx, "SELECT set_config('app.mark', $1, false)", key)
		if err != nil {
			_, err = conn.ExecContext(ctx, "SELECT set_config('app.mark', @key, true)", pgx.NamedArgs{"key": key})
		}
		return err
	})
}

// tenancies are the two ways to give a context the tenant that showMark reads.
func tenancies() map[string]func(context.Context, string) context.Context {
	return map[string]func(context.Context, string) context.Context{
		"WithSettings": func(ctx context.Context, tenant string) context.Context { return with(ctx, "app.mark", tenant) },
		"WithSetup":    as,
	}
}

type explosive struct{}

func (explosive) Value() (driver.Value, error) { panic("boom") }

func survive(fn func()) {
	defer func() { _ = recover() }()
	fn()
}

func TestPromise20APanicLeavesNoTenantBehind(t *testing.T) {
	eachMode(t, func(t *testing.T, f *fixture, _, _ string) {
		for tenancy, enter := range tenancies() {
			for name, read := range f.waysAndOptions() {
				if name == "Raw" && tenancy == "WithSetup" {
					continue // it counts as connection state, after which the key cannot change
				}
				f.run(func(ctx context.Context) {
					survive(func() { _, _ = read(enter(ctx, "a"), "SELECT $1::text", explosive{}) })
					require.Equal(t, "b", f.text(enter(ctx, "b"), showMark), "%s, %s", tenancy, name)
					survive(func() { _ = f.try(enter(ctx, "a"), "SELECT $1::text", explosive{}) })
					require.Empty(t, f.text(ctx, showMark), "%s, %s", tenancy, name)
					f.exec(ctx, "UPDATE users SET name = $1 WHERE id = 1", tenancy+name)
				})
				require.Equal(t, tenancy+name, f.text(t.Context(), nameOf, 1))
			}
		}
	}, withMarkSetUp())
}

// rewriteTo is a pgx.QueryRewriter that replaces a statement by its own text.
type rewriteTo string

func (r rewriteTo) RewriteQuery(_ context.Context, _ *pgx.Conn, _ string, args []any) (string, []any, error) {
	return string(r), args, nil
}

// rewriteByContext replaces a statement by a query for its context's key.
type rewriteByContext int

func (rewriteByContext) RewriteQuery(ctx context.Context, _ *pgx.Conn, _ string, _ []any) (string, []any, error) {
	return "SELECT $1::text", []any{ctx.Value(rewriteByContext(0))}, nil
}

func TestPromise20TheRewrittenTextIsWhatCounts(t *testing.T) {
	eachMode(t, func(t *testing.T, f *fixture, _, _ string) {
		for name, read := range f.waysAndOptions() {
			for _, given := range []string{"", "COMMIT", "SELECT 1"} {
				require.Equal(t, "a", read.must(t, with(t.Context(), "app.mark", "a"), given, rewriteTo(showMark)), name)
			}
			f.request(func(ctx context.Context) {
				before := f.text(ctx, count)
				read.must(t, t.Context(), "SELECT 1", rewriteTo("INSERT INTO users DEFAULT VALUES RETURNING id::text"))
				require.NotEqual(t, before, f.text(ctx, count), name)
				for _, want := range []string{"x", "y"} {
					require.Equal(t, want, read.must(t, context.WithValue(ctx, rewriteByContext(0), want), "SELECT 1", rewriteByContext(0)), name)
				}
			})
			f.run(func(ctx context.Context) {
				_, _ = read(ctx, "SELECT 1", rewriteTo("SELECT set_config('app.mark', 'left', false)")) // refused behind a pooler
			})
			if name != "Raw" || !f.Info().Config.TransactionPooling {
				require.Empty(t, f.text(t.Context(), showMark), name)
			}
			_ = f.Raw(t.Context(), func(native any) error { _, err := native.(*pgx.Conn).Exec(t.Context(), "RESET ALL"); return err })
		}
	})
}

func TestPromise20NothingRunsAfterItsTenantHasEnded(t *testing.T) {
	eachMode(t, func(t *testing.T, f *fixture, _, _ string) {
		f.MustExec("CREATE TABLE marks (mark text DEFAULT current_setting('app.mark', true))")
		const mark = "INSERT INTO marks DEFAULT VALUES"
		raw := func(ctx context.Context, fn func(*pgx.Conn) error) error {
			return f.Raw(ctx, func(native any) error { return fn(native.(*pgx.Conn)) })
		}
		rawExec := func(ctx context.Context, queries ...string) error {
			return raw(ctx, func(conn *pgx.Conn) (err error) {
				for _, query := range queries {
					_, failure := conn.Exec(ctx, query)
					err = cmp.Or(err, failure)
				}
				return err
			})
		}
		for tenancy, enter := range tenancies() {
			for name, work := range map[string]func(context.Context) error{
				"a script":        func(ctx context.Context) error { return f.try(ctx, "BEGIN; COMMIT; "+mark) },
				"a batch":         func(ctx context.Context) error { return f.batch(ctx, "BEGIN", "ROLLBACK", mark) },
				"Raw":             func(ctx context.Context) error { return rawExec(ctx, "BEGIN", "COMMIT", mark) },
				"a script in Raw": func(ctx context.Context) error { return rawExec(ctx, "BEGIN; COMMIT; "+mark) },
				"Raw in InTx": func(ctx context.Context) error {
					return f.InTx(ctx, nil, func(ctx context.Context) error { return rawExec(ctx, "COMMIT", mark) })
				},
				"a batch in Raw": func(ctx context.Context) error {
					return raw(ctx, func(conn *pgx.Conn) error {
						var b pgx.Batch
						b.Queue("BEGIN")
						b.Queue("COMMIT")
						b.Queue(mark)
						return conn.SendBatch(ctx, &b).Close()
					})
				},
				"a chain": func(ctx context.Context) error {
					f.exec(ctx, "BEGIN")
					return cmp.Or(f.try(ctx, "COMMIT AND CHAIN"), f.try(ctx, mark), f.try(ctx, "COMMIT"))
				},
			} {
				err := f.Run(enter(t.Context(), "a"), name, work)
				require.Equal(t, "0", f.text(t.Context(), "SELECT count(*) FROM marks WHERE mark IS DISTINCT FROM 'a'"), "%s, %s", tenancy, name)
				if onSession := tenancy == "WithSetup" && !f.Info().Config.TransactionPooling; !onSession {
					require.ErrorContains(t, err, "after ending a transaction", "%s, %s", tenancy, name)
				}
			}
			require.NoError(t, rawExec(enter(t.Context(), "a"), "BEGIN", mark, "COMMIT"), "one transaction is no problem")
		}
	}, withMarkSetUp())
}

// Before November 2024, PostgreSQL dropped the role whenever the session's authorization was set or restored.
func TestPromise07AResetKeepsTheRoleInTheURL(t *testing.T) {
	t.Parallel()
	role := testdb.Role(t)
	address := testdb.Postgres.URL(t)
	server, err := url.Parse(address)
	require.NoError(t, err)
	p, err := postgres.Open(t.Context(), pool.Config{URL: testdb.With(address, "role="+role), Size: 1})
	require.NoError(t, err)
	f := &fixture{DB: lease.New(p), Backend: testdb.Postgres, t: t}
	defer f.Close()
	for _, script := range []string{
		"SET work_mem = '77kB'", "SET ROLE NONE", "DISCARD ALL", "RESET SESSION AUTHORIZATION",
		"BEGIN; SET LOCAL SESSION AUTHORIZATION " + server.User.Username() + "; ROLLBACK",
		"SELECT set_config('session_authorization', session_user, true)",
	} {
		f.run(func(ctx context.Context) { f.exec(ctx, script) })
		require.Equal(t, role, f.text(t.Context(), "SELECT current_user"), script)
	}
}

func TestATransactionFromRawIsOnlyItself(t *testing.T) {
	t.Parallel()
	f := open(t, testdb.Postgres, pool.Config{Size: 1}, withSettings())
	f.MustExec("CREATE TABLE marks (n int)")
	const first, second = "INSERT INTO marks VALUES (1)", "INSERT INTO marks VALUES (2)"
	stored := func() string {
		return f.text(t.Context(), "WITH gone AS (DELETE FROM marks RETURNING n) SELECT coalesce(string_agg(n::text, ' '), '') FROM gone")
	}
	inRaw := func(ctx context.Context, last func(*pgx.Conn) error, queries ...string) error {
		return f.Raw(ctx, func(native any) error {
			for _, query := range queries {
				if _, err := native.(*pgx.Conn).Exec(ctx, query); err != nil {
					return err
				}
			}
			return last(native.(*pgx.Conn))
		})
	}
	nothing := func(*pgx.Conn) error { return nil }

	f.run(func(ctx context.Context) {
		ctx = with(ctx, "app.mark", "a")
		require.ErrorContains(t, inRaw(ctx, nothing, first, "BEGIN", second, "ROLLBACK"), "after it has written", "or the first is lost")
		require.NoError(t, inRaw(ctx, nothing, "SELECT 1", "BEGIN", second, "COMMIT"))
	})
	require.Equal(t, "2", stored())

	f.run(func(ctx context.Context) {
		ctx = with(ctx, "app.mark", "a")
		require.NoError(t, inRaw(ctx, func(conn *pgx.Conn) error { return conn.PgConn().Exec(ctx, "START TRANSACTION").Close() }))
		f.exec(ctx, first)
		f.exec(ctx, "ROLLBACK")
	})
	require.Empty(t, stored())

	f.run(func(ctx context.Context) {
		require.Panics(t, func() { _ = inRaw(ctx, func(*pgx.Conn) error { panic("on purpose") }, "BEGIN", first) })
		f.exec(ctx, second)
	})
	require.Equal(t, "2", stored())
}

func TestATransactionsOwnConnectionHasItsTenant(t *testing.T) {
	t.Parallel()
	f := open(t, testdb.Postgres, pool.Config{Size: 1}, lease.WithSettings(func(ctx context.Context) (map[string]string, error) {
		if settings, ok := ctx.Value(settingsKey{}).(map[string]string); ok {
			return settings, nil
		}
		return map[string]string{"app.mark": "nobody"}, nil
	}))
	ctx := with(t.Context(), "app.mark", "a")
	require.NoError(t, pgx.BeginFunc(ctx, f.pgx(), func(tx pgx.Tx) error {
		require.NotNil(t, tx.Conn())
		objects := tx.LargeObjects()
		_, err := objects.Create(ctx, 0)
		return err
	}))
}

func TestABatchAppliesItsOptionsOnce(t *testing.T) {
	t.Parallel()
	f := open(t, testdb.Postgres, pool.Config{Size: 1})
	var b pgx.Batch
	var deferrable string
	b.BeginTx(pgx.TxOptions{IsoLevel: pgx.Serializable, AccessMode: pgx.ReadOnly, DeferrableMode: pgx.Deferrable})
	b.Queue("SELECT current_setting('transaction_deferrable') FROM users").QueryRow(func(row pgx.Row) error { return row.Scan(&deferrable) })
	results := f.pgx().SendBatch(t.Context(), &b)
	err := results.Close()
	require.NoError(t, results.Tx().Rollback(t.Context()))
	require.NoError(t, err)
	require.Equal(t, "on", deferrable)
}
