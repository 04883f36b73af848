package conformance

import (
	"cmp"
	"context"
	"database/sql"
	"errors"
	"sync"
	"testing"

	"github.com/jackc/pgx/v5"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	dberrors "github.com/dblease/dblease/errors"
	"github.com/dblease/dblease/internal/testdb"
	"github.com/dblease/dblease/lease"
	"github.com/dblease/dblease/pool"
)

type settingsKey struct{}

func with(ctx context.Context, pairs ...string) context.Context {
	settings := map[string]string{}
	for i := 0; i < len(pairs); i += 2 {
		settings[pairs[i]] = pairs[i+1]
	}
	return context.WithValue(ctx, settingsKey{}, settings)
}

func withSettings() lease.Option {
	return lease.WithSettings(func(ctx context.Context) (map[string]string, error) {
		settings, _ := ctx.Value(settingsKey{}).(map[string]string)
		return settings, nil
	})
}

const twoSchemas = `CREATE SCHEMA a; CREATE TABLE a.t AS SELECT 1 AS id, 'a' AS v;
	CREATE SCHEMA "B b"; CREATE TABLE "B b".t AS SELECT '1' AS id, 2.5 AS v`

func TestRoundTrips(t *testing.T) {
	t.Parallel()
	for _, pooling := range []bool{false, true} {
		proxy := testdb.Through(t, testdb.Postgres.URL(t))
		f := open(t, testdb.Postgres, pool.Config{URL: proxy.URL, Size: 1, TransactionPooling: pooling}, withSettings())
		f.MustExec(twoSchemas)
		native := f.pgx()
		threeReads := func(ctx context.Context, want string) {
			for range 3 {
				require.Equal(t, want, f.text(lease.Uncached(ctx), "SELECT v FROM t WHERE id = $1", "1"))
			}
		}
		for name, c := range map[string]struct {
			trips int
			work  func(context.Context)
		}{
			"InTx with two statements": {3, func(ctx context.Context) {
				f.tx(with(ctx, "app.mark", "1"), func(ctx context.Context) { f.exec(ctx, "DELETE FROM users WHERE id = 9"); f.text(ctx, count) })
			}},
			"BeginTx with one": {2, func(ctx context.Context) {
				tx := f.MustBeginTx(ctx, nil)
				tx.MustExec(rename, "ann", 1)
				require.NoError(t, tx.Commit())
			}},
			"a savepoint": {3, func(ctx context.Context) {
				f.tx(ctx, func(ctx context.Context) { f.tx(ctx, func(ctx context.Context) { f.exec(ctx, rename, "ann", 1) }) })
			}},
			"an empty transaction": {0, func(ctx context.Context) {
				f.tx(ctx, func(ctx context.Context) { f.tx(ctx, func(context.Context) {}) })
			}},
			"two tenants by search path": {6, func(ctx context.Context) {
				threeReads(with(ctx, "search_path", "a", "app.mark", testdb.Name()), "a")
				threeReads(with(ctx, "search_path", `"B b"`), "2.5")
			}},
			"a batch in a transaction": {2, func(ctx context.Context) {
				require.NoError(t, pgx.BeginFunc(ctx, native, func(tx pgx.Tx) error {
					var b pgx.Batch
					b.Queue(rename, "ann", 1)
					b.Queue(nameOf, 1)
					return tx.SendBatch(ctx, &b).Close()
				}))
			}},
		} {
			f.request(c.work)
			require.Equal(t, c.trips, proxy.Trips(func() { f.request(c.work) }), "%s, pooling %v", name, pooling)
		}
	}
}

func TestATransactionsFirstStatementFailsAsAnyOther(t *testing.T) {
	t.Parallel()
	f := open(t, testdb.Postgres, pool.Config{Size: 1})
	for _, first := range [][]any{{"SELEC"}, {"SELEC $1", 1}, {"SELECT 1; SELEC"}, {"TABLE nowhere"}, {"SELECT 1 / $1", 0}, {"SELECT 1 / $1", 0}} {
		spoil := func(ctx context.Context) error { //nolint:unparam // it hides its errors from InTx on purpose
			require.Error(t, f.try(ctx, first[0].(string), first[1:]...))
			require.Equal(t, "25P02", dberrors.Code(f.try(ctx, addUser, "after")), first)
			return nil
		}
		require.ErrorIs(t, f.InTx(t.Context(), nil, spoil), pgx.ErrTxCommitRollback, first)
		f.tx(t.Context(), func(ctx context.Context) {
			require.Error(t, f.InTx(ctx, nil, spoil))
			require.Equal(t, "3", f.text(ctx, count))
		})
	}
}

func TestPromise20SettingsReachTheirStatementAndNoOther(t *testing.T) {
	t.Parallel()
	role := testdb.Role(t)
	f := open(t, testdb.Postgres, pool.Config{Size: 1}, withSettings())
	f.MustExec(twoSchemas + `; CREATE TABLE marks (mark text DEFAULT current_setting('app.mark'));
		CREATE PROCEDURE commits() LANGUAGE plpgsql AS 'BEGIN COMMIT; INSERT INTO marks DEFAULT VALUES; END'`)
	const odd = `it's "\'; RESET ALL; --`
	f.subtest("a value stays text, and means the same in a transaction", func(t *testing.T, ctx context.Context) {
		for show, c := range map[string][3]string{
			f.getState():                    {"App.Mark", odd, odd},
			"SELECT current_user":           {"role", role, role},
			"SHOW statement_timeout":        {"statement_timeout", "7s", "7s"},
			"SELECT current_schemas(false)": {"search_path", `"B b" , A,"$user"`, `{"B b",a}`},
			"SELECT current_schemas(true)":  {"search_path", "", "{pg_catalog}"},
		} {
			none := f.text(ctx, show)
			require.Equal(t, c[2], f.text(with(ctx, c[0], c[1]), show))
			f.tx(with(ctx, c[0], c[1]), func(ctx context.Context) { require.Equal(t, c[2], f.text(with(ctx), show)) })
			require.Equal(t, none, f.text(ctx, show))
		}
		require.True(t, f.Yield(ctx))
	})
	f.subtest("by every way in", func(t *testing.T, ctx context.Context) {
		const insert = "INSERT INTO marks DEFAULT VALUES"
		ctx = with(ctx, "app.mark", "7")
		for _, query := range []string{insert, insert + "; " + insert, "BEGIN; " + insert + "; COMMIT", "DO $$ BEGIN " + insert + "; END $$", "BEGIN", insert, "COMMIT"} {
			f.exec(ctx, query)
		}
		require.NoError(t, f.Raw(ctx, func(native any) error { _, err := native.(*pgx.Conn).Exec(ctx, insert); return err }))
		f.exec(ctx, insert, pgx.QueryExecModeExec)
		require.Equal(t, "8", f.text(with(ctx), "SELECT count(*) FROM marks WHERE mark = '7'"))
		require.Empty(t, f.text(with(ctx), f.getState()))
	})
	f.subtest("a transaction keeps its own, and its snapshot", func(t *testing.T, ctx context.Context) {
		f.tx(with(ctx, "app.mark", "1"), func(ctx context.Context) {
			f.exec(ctx, "SET TRANSACTION ISOLATION LEVEL SERIALIZABLE")
			require.ErrorIs(t, f.try(with(ctx, "app.mark", "2"), count), dberrors.ErrLeaseOccupied)
		})
	})
	f.subtest("or the statement does not run", func(t *testing.T, ctx context.Context) {
		for _, bad := range [][]string{
			{"default_transaction_read_only", "on"}, {"client_encoding", "LATIN1"}, {"a.b = 1; --", ""}, {"a.b", "\x00"}, {"nonsense", "1"},
			{"search_path", `"a`}, {"role", "nobody"}, {"a.b", "1", "A.B", "2"},
		} {
			write := func(ctx context.Context) error { return f.try(ctx, "DELETE FROM public.users") }
			require.Error(t, write(with(ctx, bad...)), bad)
			require.Error(t, f.InTx(with(ctx, bad...), nil, write), bad)
		}
		for _, query := range []string{"CALL commits()", "VACUUM", "BEGIN; COMMIT; DELETE FROM users"} {
			require.Error(t, f.try(with(ctx, "app.mark", "1"), query), query)
		}
		require.Equal(t, "57014", dberrors.Code(f.try(with(ctx, "statement_timeout", "20"), f.endless())))
		require.Equal(t, "3", f.text(ctx, count))
	})
	f.subtest("a kept statement does not cross", func(t *testing.T, ctx context.Context) {
		const query = "SELECT extract(epoch FROM timestamptz '1970-01-02 00:00')::int"
		require.Equal(t, "86400 54000", f.text(with(ctx, "TimeZone", "UTC"), query)+" "+f.text(with(ctx, "TimeZone", "Asia/Tokyo"), query))
	})
	lite := open(t, testdb.SQLite, pool.Config{}, withSettings())
	require.ErrorContains(t, lite.try(with(t.Context(), "a.b", "1"), count), "only PostgreSQL")
}

func TestRetryTx(t *testing.T) {
	testdb.Each(t, func(t *testing.T, b testdb.Backend) {
		f := open(t, b, pool.Config{})
		f.MustExec("CREATE TABLE c (n INT); INSERT INTO c VALUES (0)")
		t.Run("serializable increments all succeed", func(t *testing.T) {
			var writers sync.WaitGroup
			for range 4 {
				writers.Go(func() {
					for range 10 {
						assert.NoError(t, f.RetryTx(t.Context(), &sql.TxOptions{Isolation: sql.LevelSerializable}, func(ctx context.Context) error {
							var n int
							return cmp.Or(f.GetContext(ctx, &n, "SELECT n FROM c"), f.try(ctx, "UPDATE c SET n = $1", n+1))
						}))
					}
				})
			}
			writers.Wait()
			require.Equal(t, "40", f.text(t.Context(), "SELECT n FROM c"))
		})
		attempts := func(ctx context.Context, first func(context.Context) error) (n, rollbacks int) {
			_ = f.RetryTx(ctx, nil, func(ctx context.Context) error {
				f.AfterRollback(ctx, func() { rollbacks++ })
				n++
				if n == 1 {
					return first(ctx)
				}
				return nil
			})
			return n, rollbacks
		}
		f.subtest("only what may pass is repeated", func(t *testing.T, ctx context.Context) {
			for err, want := range map[error]int{
				&dberrors.Busy{}: 2, dberrors.ErrUnavailable: 2, errUndo: 1, &dberrors.ConnectionTimeout{}: 1,
				errors.Join(dberrors.ErrOutcomeUnknown, dberrors.ErrBusy): 1,
			} {
				n, rollbacks := attempts(ctx, func(context.Context) error { return err })
				require.Equal(t, []int{want, 1}, []int{n, rollbacks}, err)
			}
			f.tx(ctx, func(ctx context.Context) {
				n, _ := attempts(ctx, func(context.Context) error { return &dberrors.Busy{} })
				require.Equal(t, 1, n)
			})
			require.ErrorIs(t, f.RetryTx(shortly(t, ctx), nil, func(context.Context) error { return &dberrors.Busy{} }), context.DeadlineExceeded)
			if b == testdb.Postgres {
				n, _ := attempts(ctx, func(ctx context.Context) error {
					f.outside().MustExec("SELECT pg_terminate_backend($1, 60000)", f.text(ctx, "SELECT pg_backend_pid()"))
					return f.try(ctx, count)
				})
				require.Equal(t, 2, n)
			}
		})
	})
}

func TestAWaitForANotificationEndsWithoutACancelRequest(t *testing.T) {
	t.Parallel()
	proxy := testdb.Through(t, testdb.Postgres.URL(t))
	f := open(t, testdb.Postgres, pool.Config{URL: proxy.URL})
	f.run(func(ctx context.Context) {
		require.ErrorIs(t, f.Raw(ctx, func(native any) error {
			_, err := native.(*pgx.Conn).Exec(ctx, "LISTEN news")
			require.NoError(t, err)
			require.Zero(t, proxy.Trips(func() { _, err = native.(*pgx.Conn).WaitForNotification(shortly(t, ctx)) }))
			return err
		}), context.DeadlineExceeded)
		require.Equal(t, "57014", dberrors.Code(f.Raw(ctx, func(native any) error {
			_, err := native.(*pgx.Conn).Exec(shortly(t, ctx), f.endless())
			return err
		})), "a statement is still cancelled by request")
		require.Equal(t, "news", f.text(ctx, "SELECT pg_listening_channels()"))
	})
}
