package conformance

import (
	"context"
	"fmt"
	"testing"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"
	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/stretchr/testify/require"

	dberrors "github.com/dblease/dblease/errors"
	"github.com/dblease/dblease/internal/testdb"
	"github.com/dblease/dblease/lease"
	"github.com/dblease/dblease/pool"
	"github.com/dblease/dblease/pool/postgres"
)

// configured is a fixture with one connection, whose pgxpool has been adjusted.
func configured(t *testing.T, url string, configure func(*pgxpool.Config), opts ...lease.Option) *fixture {
	p, err := postgres.Open(t.Context(), pool.Config{URL: url, Size: 1}, postgres.Configure(configure))
	require.NoError(t, err)
	f := &fixture{DB: lease.New(p, opts...), Backend: testdb.Postgres, t: t, url: url}
	t.Cleanup(func() { require.NoError(t, f.Close()) })
	return f
}

// likePgxpool runs a test on a plain pgxpool, which shows that it expects the right thing. It then runs it on leasepgx, with no
// lease, in a request and for a tenant. Each run has a new database.
func likePgxpool(t *testing.T, configure func(*pgxpool.Config), test func(t *testing.T, ctx context.Context, db pgxPool)) {
	t.Parallel()
	t.Run("pgxpool", func(t *testing.T) {
		config, err := pgxpool.ParseConfig(open(t, testdb.Postgres, pool.Config{}).url)
		require.NoError(t, err)
		configure(config)
		plain, err := pgxpool.NewWithConfig(t.Context(), config)
		require.NoError(t, err)
		defer plain.Close()
		test(t, t.Context(), plain)
	})
	for _, name := range []string{"no lease", "request", "tenant"} {
		t.Run(name, func(t *testing.T) {
			f := configured(t, open(t, testdb.Postgres, pool.Config{}).url, configure, withSettings())
			switch name {
			case "no lease":
				test(t, t.Context(), f.pgx())
			case "request":
				f.request(func(ctx context.Context) { test(t, ctx, f.pgx()) })
			default:
				f.request(func(ctx context.Context) { test(t, with(ctx, "app.tenant", "a"), f.pgx()) })
			}
		})
	}
}

func asUsual(*pgxpool.Config) {}

func one[T any](t *testing.T, row pgx.Row) (value T) {
	t.Helper()
	require.NoError(t, row.Scan(&value))
	return value
}

func TestABatchMayHaveMoreTextsThanAreKept(t *testing.T) {
	small := func(c *pgxpool.Config) { c.ConnConfig.StatementCacheCapacity = 8 }
	likePgxpool(t, small, func(t *testing.T, ctx context.Context, db pgxPool) {
		for round := range 3 {
			var b pgx.Batch
			for i := range 30 {
				b.Queue(fmt.Sprintf("SELECT $1::int + %d", i), round).QueryRow(func(row pgx.Row) error {
					require.Equal(t, round+i, one[int](t, row))
					return nil
				})
			}
			require.NoError(t, db.SendBatch(ctx, &b).Close())
		}
	})
}

func TestStatementsThatAHookHasPreparedRunByName(t *testing.T) {
	for _, mode := range []pgx.QueryExecMode{pgx.QueryExecModeCacheStatement, pgx.QueryExecModeExec} {
		prepare := func(c *pgxpool.Config) {
			c.ConnConfig.DefaultQueryExecMode = mode
			c.AfterConnect = func(ctx context.Context, conn *pgx.Conn) error {
				for name, sql := range map[string]string{
					"addRow": addUser, "insert-row": addUser, "select": "SELECT count(*) FROM users WHERE $1::jsonb ? 'k'",
				} {
					if _, err := conn.Prepare(ctx, name, sql); err != nil {
						return err
					}
				}
				return nil
			}
		}
		t.Run(mode.String(), func(t *testing.T) {
			likePgxpool(t, prepare, func(t *testing.T, ctx context.Context, db pgxPool) {
				needsItsType := struct {
					K int `json:"k"`
				}{}
				require.Equal(t, 3, one[int](t, db.QueryRow(ctx, count)))
				var b pgx.Batch
				b.Queue("addRow", "dee")
				b.Queue("select", needsItsType)
				require.NoError(t, db.SendBatch(ctx, &b).Close())
				_, err := db.Exec(ctx, "insert-row", "eve")
				require.NoError(t, err)
				require.Equal(t, 5, one[int](t, db.QueryRow(ctx, "select", needsItsType)))
				require.Equal(t, 5, one[int](t, db.QueryRow(ctx, count)))
			})
		})
	}
}

func TestATransactionKeepsItsOptions(t *testing.T) {
	likePgxpool(t, asUsual, func(t *testing.T, ctx context.Context, db pgxPool) {
		var b pgx.Batch
		b.BeginTx(pgx.TxOptions{IsoLevel: pgx.Serializable, CommitQuery: "ROLLBACK"})
		b.Queue(addUser, "dee")
		results := db.SendBatch(ctx, &b)
		require.NoError(t, results.Close())
		tx := results.Tx()
		require.Equal(t, "serializable", one[string](t, tx.QueryRow(ctx, "SHOW transaction_isolation")))

		var inner pgx.Batch
		inner.BeginTx(pgx.TxOptions{})
		inner.Queue(addUser, "eve")
		require.ErrorContains(t, tx.SendBatch(ctx, &inner).Close(), "within a transaction")
		require.ErrorIs(t, tx.Commit(ctx), pgx.ErrTxCommitRollback)
		require.ErrorIs(t, tx.Commit(ctx), pgx.ErrTxClosed)
		require.Equal(t, 3, one[int](t, db.QueryRow(ctx, count)))

		tx, err := db.BeginTx(ctx, pgx.TxOptions{CommitQuery: "INSERT INTO users (name) VALUES ('fay'); COMMIT"})
		require.NoError(t, err)
		require.NoError(t, tx.Commit(ctx))
		require.Equal(t, 4, one[int](t, db.QueryRow(ctx, count)))
	})
}

func TestAnOuterTransactionRunsStatementsInsideANestedOne(t *testing.T) {
	likePgxpool(t, asUsual, func(t *testing.T, ctx context.Context, db pgxPool) {
		outer, err := db.Begin(ctx)
		require.NoError(t, err)
		defer func() { _ = outer.Rollback(ctx) }()
		inner, err := outer.Begin(ctx)
		require.NoError(t, err)
		_, err = outer.Exec(ctx, addUser, "undone")
		require.NoError(t, err)
		require.NoError(t, inner.Rollback(ctx))
		unfinished, err := outer.Begin(ctx)
		require.NoError(t, err)
		_, err = unfinished.Exec(ctx, addUser, "kept")
		require.NoError(t, err)
		require.NoError(t, outer.Commit(ctx))
		require.Equal(t, "kept", one[string](t, db.QueryRow(ctx, "SELECT string_agg(name, ',') FROM users WHERE id > 3")))
	})
}

func TestFailuresComeWherePgxReportsThem(t *testing.T) {
	likePgxpool(t, asUsual, func(t *testing.T, ctx context.Context, db pgxPool) {
		const divide = "SELECT 1 / n FROM generate_series($1::int, 0, -1) AS n"
		rows, err := db.Query(ctx, divide, 0)
		require.NoError(t, err)
		require.False(t, rows.Next())
		require.Equal(t, "22012", dberrors.Code(rows.Err()))
		_, err = db.Query(ctx, "SELEC 1")
		require.Equal(t, "42601", dberrors.Code(err))

		var midway pgx.Batch
		midway.Queue(divide, 1)
		results := db.SendBatch(ctx, &midway)
		rows, err = results.Query()
		require.NoError(t, err)
		require.True(t, rows.Next())
		require.False(t, rows.Next())
		require.Equal(t, "22012", dberrors.Code(rows.Err()))
		require.Equal(t, "22012", dberrors.Code(results.Close()))

		tx, err := db.Begin(ctx)
		require.NoError(t, err)
		defer func() { _ = tx.Rollback(ctx) }()
		var unprepared pgx.Batch
		unprepared.Queue(count)
		unprepared.Queue("SELECT FROM nowhere")
		var preprocessing pgx.ErrPreprocessingBatch
		require.ErrorAs(t, tx.SendBatch(ctx, &unprepared).Close(), &preprocessing)
		require.Equal(t, "SELECT FROM nowhere", preprocessing.SQL())
		var cause *pgconn.PgError
		require.ErrorAs(t, preprocessing.Unwrap(), &cause)
		require.Equal(t, "42P01", cause.Code)
	})
}

func TestABatchsOwnBeginSetsItsLevelForEveryKindOfTenant(t *testing.T) {
	t.Parallel()
	for _, pooled := range []bool{false, true} {
		f := open(t, testdb.Postgres, pool.Config{TransactionPooling: pooled}, withSettings(), withLocalSetup())
		f.run(func(ctx context.Context) {
			var b pgx.Batch
			b.Queue("BEGIN ISOLATION LEVEL SERIALIZABLE")
			b.Queue("SELECT current_setting('transaction_isolation') || current_setting('app.tenant')").QueryRow(func(row pgx.Row) error {
				require.Equal(t, "serializablea", one[string](t, row))
				return nil
			})
			b.Queue("COMMIT")
			require.NoError(t, f.pgx().SendBatch(with(ctx, "app.tenant", "a"), &b).Close())
		})
	}
}

func TestTransactionOptionsComeBeforeATenantsSetup(t *testing.T) {
	t.Parallel()
	f := open(t, testdb.Postgres, pool.Config{TransactionPooling: true}, withLocalSetup())
	const modes = "SELECT current_setting('transaction_isolation') || current_setting('transaction_deferrable') || current_setting('app.key')"
	check := func(tx pgx.Tx, err error) {
		require.NoError(t, err)
		require.Equal(t, "serializableonkey", one[string](t, tx.QueryRow(t.Context(), modes)))
		require.NoError(t, tx.Commit(t.Context()))
	}
	options := pgx.TxOptions{IsoLevel: pgx.Serializable, DeferrableMode: pgx.Deferrable}
	check(f.pgx().BeginTx(t.Context(), options))
	check(f.pgx().BeginTx(t.Context(), pgx.TxOptions{BeginQuery: "begin isolation level serializable, deferrable; set local app.other = 1"}))
	var b pgx.Batch
	b.BeginTx(options)
	b.Queue(count)
	results := f.pgx().SendBatch(t.Context(), &b)
	check(results.Tx(), results.Close())
	_, err := f.pgx().BeginTx(t.Context(), pgx.TxOptions{IsoLevel: "none"})
	require.Equal(t, "42601", dberrors.Code(err))
}

func TestABatchCannotCommitTheTransactionOfItsContext(t *testing.T) {
	t.Parallel()
	f := open(t, testdb.Postgres, pool.Config{})
	require.Equal(t, errUndo, f.InTx(t.Context(), nil, func(ctx context.Context) error {
		f.exec(ctx, addUser, "dee")
		var b pgx.Batch
		b.BeginTx(pgx.TxOptions{})
		b.Queue("commit")
		require.ErrorContains(t, f.pgx().SendBatch(ctx, &b).Close(), "within a transaction")
		return errUndo
	}))
	require.NotContains(t, f.names(), "dee")
}

func TestABatchFailsWherePgxsDoes(t *testing.T) {
	likePgxpool(t, asUsual, func(t *testing.T, ctx context.Context, db pgxPool) {
		var duplicate, misread, locking pgx.Batch
		duplicate.Queue(addUser+" RETURNING id", "ann")
		results := db.SendBatch(ctx, &duplicate)
		_, err := results.Query()
		require.Equal(t, "23505", dberrors.Code(err))
		require.Error(t, results.Close())

		misread.Queue(nameOf, 1)
		misread.Queue(count)
		results = db.SendBatch(ctx, &misread)
		require.Error(t, results.QueryRow().Scan(new(int)))
		require.Error(t, results.Close())

		for _, sql := range []string{"begin", "lock table users", "commit"} {
			locking.Queue(sql)
		}
		require.NoError(t, db.SendBatch(ctx, &locking).Close())

		tx, err := db.Begin(ctx)
		require.NoError(t, err)
		require.NoError(t, tx.Rollback(ctx))
		objects := tx.LargeObjects()
		_, err = objects.Create(ctx, 0)
		require.ErrorIs(t, err, pgx.ErrTxClosed)
	})
}

func TestABatchNeedsNoSettingThatItsPoolDidNot(t *testing.T) {
	f := open(t, testdb.Postgres, pool.Config{})
	t.Setenv("PGSERVICE", "unknown")
	var b pgx.Batch
	b.BeginTx(pgx.TxOptions{})
	b.Queue("SELEC 1")
	results := f.pgx().SendBatch(t.Context(), &b)
	require.ErrorAs(t, results.Close(), new(pgx.ErrPreprocessingBatch))
	require.NoError(t, results.Tx().Rollback(t.Context()))
	require.NotContains(t, fmt.Sprintf("%+v %#[1]v", f.Info()), "Password")
}
