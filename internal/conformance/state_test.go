package conformance

import (
	"context"
	"database/sql"
	"errors"
	"fmt"
	"math/rand/v2"
	"strconv"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/jmoiron/sqlx"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	dberrors "github.com/dblease/dblease/errors"
	"github.com/dblease/dblease/internal/testdb"
	"github.com/dblease/dblease/lease"
	"github.com/dblease/dblease/pool"
)

func TestPromise07StateLastsForTheLeaseAndNoLonger(t *testing.T) {
	testdb.Each(t, func(t *testing.T, b testdb.Backend) {
		temp := b.Pick("SELECT count(*) FROM sqlite_temp_schema", "SELECT to_regclass('scratch')")
		cases := map[string]string{ // a statement that sets state, and a query that shows it
			"CREATE TEMP TABLE scratch (i INT)":                              temp,
			"CREATE TABLE " + b.Pick("temp", "pg_temp") + ".scratch (i INT)": temp,
		}
		if b == testdb.SQLite {
			cases["pragma main.CACHE_SIZE(77)"] = "PRAGMA cache_size"
			cases["ATTACH ':memory:' AS extra"] = "SELECT count(*) FROM pragma_database_list WHERE name = 'extra'"
		} else {
			cases["SET ROLE "+testdb.Role(t)] = "SELECT current_user"
			cases["/* x */ set search_path = elsewhere"] = "SHOW search_path"
			cases["SELECT set_config('work_mem', '77kB', false)"] = "SHOW work_mem"
			cases["SELECT pg_advisory_lock(7)"] = "SELECT count(*) FROM pg_locks WHERE locktype = 'advisory' AND pid = pg_backend_pid()"
			cases["LISTEN news"] = "SELECT count(*) FROM pg_listening_channels()"
			cases["PREPARE mine AS SELECT 1"] = "SELECT count(*) FROM pg_prepared_statements WHERE from_sql"
			cases["DECLARE c CURSOR WITH HOLD FOR SELECT 1"] = "SELECT count(*) FROM pg_cursors WHERE name = 'c'"
			cases["SELECT 1 AS i INTO TEMP scratch"] = temp
		}
		f := open(t, b, pool.Config{Size: 1, OnConnect: []string{b.Pick("PRAGMA cache_size = 1234", "SET app.mark = '1234'")}})
		for set, show := range cases {
			f.subtest(set, func(t *testing.T, _ context.Context) {
				clean := f.text(t.Context(), show)
				err := f.try(t.Context(), set)
				require.ErrorIs(t, err, dberrors.ErrNoLease, set)
				require.Regexp(t, "Run.*OnConnect", err.Error())
				f.request(func(ctx context.Context) {
					f.text(ctx, show)
					f.exec(ctx, set)
					require.NotEqual(t, clean, f.text(ctx, show), set)
				})
				require.Equal(t, clean, f.text(t.Context(), show), set)
				require.Equal(t, "1234", f.text(t.Context(), f.getState()), "OnConnect runs after a reset")
			})
		}
	})
}

func TestPromise07RawTransactions(t *testing.T) {
	testdb.Each(t, func(t *testing.T, b testdb.Backend) {
		f := open(t, b, pool.Config{Size: 1})
		require.ErrorIs(t, f.try(t.Context(), "BEGIN"), dberrors.ErrNoLease)
		require.ErrorIs(t, f.try(t.Context(), "BEGIN; DELETE FROM users"), dberrors.ErrNoLease)
		f.exec(t.Context(), "BEGIN; INSERT INTO users (name) VALUES ('di'); COMMIT")
		f.request(func(ctx context.Context) {
			f.exec(ctx, "BEGIN")
			f.exec(ctx, "DELETE FROM users")
			require.False(t, f.cached(ctx, count) || f.Yield(ctx))
			require.ErrorIs(t, f.InTx(ctx, nil, nil), dberrors.ErrLeaseOccupied)
		})
		require.Len(t, f.names(), 4)
		require.Contains(t, f.log.String(), "transaction=true")
	})
}

func TestForeignKeysOffNeverDeletesChildrenSilently(t *testing.T) {
	t.Parallel()
	f := open(t, testdb.SQLite, pool.Config{Size: 2})
	f.MustExec("CREATE TABLE pets (owner INT REFERENCES users ON DELETE CASCADE); INSERT INTO pets VALUES (1)")
	steps := []string{
		"PRAGMA foreign_keys=OFF", "CREATE TABLE copy (id INTEGER PRIMARY KEY, name TEXT)",
		"INSERT INTO copy SELECT * FROM users", "DROP TABLE users", "ALTER TABLE copy RENAME TO users",
	}
	migrate := func(ctx context.Context, on sqlx.ExecerContext) error {
		for _, step := range steps {
			if _, err := on.ExecContext(ctx, step); err != nil {
				return err
			}
		}
		return nil
	}
	f.run(func(ctx context.Context) { require.NoError(t, migrate(ctx, f)) })
	conn, err := f.Conn(t.Context())
	require.NoError(t, err)
	require.NoError(t, errors.Join(migrate(t.Context(), conn), conn.Close()))
	require.ErrorIs(t, migrate(t.Context(), f), dberrors.ErrNoLease)
	require.ErrorContains(t, f.InTx(t.Context(), nil, func(ctx context.Context) error { return migrate(ctx, f) }),
		"inside a transaction")
	require.ErrorContains(t, f.try(t.Context(), "BEGIN; PRAGMA foreign_keys=OFF; DROP TABLE users; COMMIT"),
		"inside a transaction")
	careless := func(ctx context.Context) error {
		require.Error(t, f.try(ctx, steps[0]))
		return f.try(ctx, `DROP TABLE IF EXISTS main."Users";`)
	}
	require.ErrorContains(t, careless(t.Context()), `would change rows of "pets"`)
	require.ErrorContains(t, f.InTx(t.Context(), nil, careless), `would change rows of "pets"`)
	require.Equal(t, "1", f.text(t.Context(), "SELECT count(*) FROM pets"))
	f.exec(t.Context(), "CREATE TABLE childless (id INT); DROP TABLE childless")

	for _, habit := range []string{"PRAGMA foreign_keys = ON", "PRAGMA journal_mode=WAL", "PRAGMA busy_timeout = 1"} {
		f.exec(t.Context(), habit)
	}
	require.Equal(t, "30000", f.text(t.Context(), "PRAGMA busy_timeout"))
	f.exec(t.Context(), "DROP TABLE users") // with keys on by request, the cascade is meant
	require.Equal(t, "0", f.text(t.Context(), "SELECT count(*) FROM pets"))
}

type tenantKey struct{}

func as(ctx context.Context, tenant string) context.Context {
	return context.WithValue(ctx, tenantKey{}, tenant)
}

// withTenants makes getState read the tenant, which is a number.
func withTenants(b testdb.Backend, applied *atomic.Int64) lease.Option {
	return lease.WithSetup(func(ctx context.Context) (string, error) {
		tenant, _ := ctx.Value(tenantKey{}).(string)
		return tenant, nil
	}, func(ctx context.Context, conn sqlx.ExecerContext, key string) error {
		applied.Add(1)
		n, err := strconv.Atoi(key)
		if _, execErr := conn.ExecContext(ctx, fmt.Sprintf(b.Pick("PRAGMA cache_size = %d", "SET app.mark = '%d'"), n)); err == nil {
			err = execErr
		}
		return err
	})
}

func TestPromise07WithSetup(t *testing.T) {
	testdb.Each(t, func(t *testing.T, b testdb.Backend) {
		var applied atomic.Int64
		f := open(t, b, pool.Config{Size: 1}, withTenants(b, &applied))
		none := f.text(t.Context(), f.getState())
		require.Equal(t, "5", f.text(as(t.Context(), "5"), f.getState()), "with no lease")
		f.request(func(ctx context.Context) {
			one, two := as(ctx, "1"), as(ctx, "2")
			applied.Store(0)
			require.ErrorIs(t, f.InTx(one, nil, func(ctx context.Context) error {
				require.Equal(t, "1", f.text(as(ctx, ""), f.getState()))
				require.ErrorIs(t, f.try(as(ctx, "2"), count), dberrors.ErrLeaseOccupied)
				return errUndo
			}), errUndo)
			require.Equal(t, "1", f.text(one, f.getState()), "the setup came before the BEGIN")
			require.EqualValues(t, 1, applied.Load())
			require.Equal(t, none, f.text(t.Context(), f.getState()), "a reclaimed connection is reset")

			require.True(t, f.cached(one, count))
			hits := f.LeaseStats().CacheHits
			f.text(two, count)
			require.Equal(t, hits, f.LeaseStats().CacheHits)
			require.Equal(t, "2", f.text(two, f.getState()))
			require.ErrorIs(t, f.try(as(ctx, "bad"), addUser, "di"), strconv.ErrSyntax)
			require.Equal(t, none, f.text(ctx, f.getState()))

			f.exec(one, "CREATE TEMP TABLE scratch (i INT)")
			require.ErrorIs(t, f.try(two, count), dberrors.ErrLeaseOccupied)
			require.ErrorIs(t, f.try(ctx, count), dberrors.ErrLeaseOccupied)
		})
		require.Len(t, f.names(), 3)
	})
}

func TestTenantsNeverSeeEachOthersRows(t *testing.T) {
	t.Parallel()
	role := testdb.Role(t)
	t.Run("WithSettings", func(t *testing.T) {
		checkTenants(t, role, lease.WithSettings(func(ctx context.Context) (map[string]string, error) {
			if tenant, ok := ctx.Value(tenantKey{}).(string); ok {
				return map[string]string{"role": role, "app.tenant": tenant}, nil
			}
			return nil, nil
		}))
	})
	checkTenants(t, role, lease.WithSetup(
		func(ctx context.Context) (string, error) {
			tenant, _ := ctx.Value(tenantKey{}).(string)
			return tenant, nil
		},
		func(ctx context.Context, conn sqlx.ExecerContext, key string) error {
			_, err := conn.ExecContext(ctx, "SELECT set_config('role', $1, false), set_config('app.tenant', $2, false)", role, key)
			return err
		}))
}

func wasShed(err error) bool {
	timeout, ok := errors.AsType[*dberrors.ConnectionTimeout](err)
	return ok && timeout.Shed
}

func checkTenants(t *testing.T, role string, scoping lease.Option) {
	f := open(t, testdb.Postgres, pool.Config{Size: 4, ReclaimIdle: time.Millisecond}, scoping)
	f.MustExec(`CREATE TABLE notes AS SELECT (i % 50)::text AS tenant FROM generate_series(1, 150) i;
		ALTER TABLE notes ENABLE ROW LEVEL SECURITY; GRANT SELECT ON notes TO ` + role + `;
		CREATE POLICY own ON notes USING (tenant = current_setting('app.tenant'))`)
	var answers atomic.Int64
	look := func(ctx context.Context) error {
		var seen []string
		err := f.SelectContext(ctx, &seen, "SELECT tenant FROM notes")
		for wasShed(err) { // some of these clients hang up, so a long queue may refuse others early
			err = f.SelectContext(ctx, &seen, "SELECT tenant FROM notes")
		}
		if tenant := ctx.Value(tenantKey{}).(string); err == nil {
			answers.Add(1)
			assert.Equal(t, []string{tenant, tenant, tenant}, seen)
		} else if ctx.Err() == nil && !errors.Is(err, sql.ErrTxDone) {
			t.Error(err)
		}
		return err
	}
	var clients sync.WaitGroup
	seed := testdb.Seed(t)
	for client := range uint64(64) {
		clients.Go(func() {
			random := rand.New(rand.NewPCG(seed, client))
			for range 10 {
				f.request(func(ctx context.Context) {
					defer func() { assert.Contains(t, []any{nil, "boom"}, recover()) }()
					ctx, cancel := context.WithCancel(as(ctx, strconv.Itoa(random.IntN(50))))
					defer cancel()
					for range 5 {
						switch random.IntN(10) {
						case 0:
							time.AfterFunc(time.Duration(random.IntN(500))*time.Microsecond, cancel)
						case 1:
							_ = f.InTx(ctx, nil, func(ctx context.Context) error { _ = look(ctx); panic("boom") })
						case 2:
							_ = f.InTx(ctx, nil, look)
						case 3:
							_ = look(lease.Detach(ctx))
						case 4:
							ctx = as(ctx, strconv.Itoa(random.IntN(50)))
						case 5:
							f.Yield(ctx)
						}
						_ = look(ctx)
					}
				})
			}
		})
	}
	clients.Wait()
	require.Greater(t, answers.Load(), int64(1000))
}

func TestPromise06AnEndedLeaseRemembersThatItHadState(t *testing.T) {
	testdb.Each(t, func(t *testing.T, b testdb.Backend) {
		f := open(t, b, pool.Config{})
		var late context.Context
		var rows *sql.Rows
		f.run(func(ctx context.Context) {
			f.exec(ctx, f.setState())
			late, rows = ctx, f.query(ctx, count)
		})
		require.NoError(t, rows.Close())
		require.ErrorIs(t, f.try(late, addUser, "late"), dberrors.ErrLeaseEnded)
	})
}

func TestPromise07ReadOnlyEndsWithItsTransaction(t *testing.T) {
	testdb.Each(t, func(t *testing.T, b testdb.Backend) {
		f := open(t, b, pool.Config{Size: 1})
		require.ErrorIs(t, f.InTx(t.Context(), &sql.TxOptions{ReadOnly: true}, func(ctx context.Context) error {
			return f.try(ctx, "COMMIT")
		}), sql.ErrTxDone)
		f.exec(t.Context(), addUser, "dee")
	})
}

func TestKeptStatementsStayWithTheirSearchPath(t *testing.T) {
	t.Parallel()
	roles := []string{testdb.Role(t), testdb.Role(t)}
	f := open(t, testdb.Postgres, pool.Config{Size: 1})
	for _, role := range roles { // the default search path starts with the schema named after the role
		f.MustExec(fmt.Sprintf(`CREATE SCHEMA %s AUTHORIZATION %[1]s; CREATE TYPE %[1]s.mood AS ENUM ('ok');
			CREATE TABLE %[1]s.moods (m %[1]s.mood); GRANT ALL ON %[1]s.moods TO %[1]s`, role))
	}
	for _, set := range []string{
		"SET search_path = %s", "SET LOCAL SCHEMA '%s'", "SET ROLE %s", "SET SESSION AUTHORIZATION %s",
		"SELECT set_config('search_path', '%s', true)", "SELECT set_config('search' || '_path', '%s', false)",
	} {
		for _, role := range roles {
			f.tx(t.Context(), func(ctx context.Context) {
				f.exec(ctx, fmt.Sprintf(set, role))
				require.Equal(t, "ok", f.text(ctx, "INSERT INTO moods VALUES ($1) RETURNING m", "ok"), set)
			})
		}
	}
}
