package conformance

import (
	"context"
	"database/sql"
	"database/sql/driver"
	"fmt"
	"strings"
	"testing"

	"github.com/jackc/pgx/v5"
	"github.com/stretchr/testify/require"

	"github.com/dblease/dblease"
	dberrors "github.com/dblease/dblease/errors"
	"github.com/dblease/dblease/internal/testdb"
	"github.com/dblease/dblease/pool"
)

// This file is about what a write leaves on its connection, though its text does not show it.

func TestPromise07StateThatAWriteSetsIndirectlyIsReset(t *testing.T) {
	t.Parallel()
	proxy := testdb.Through(t, testdb.Postgres.URL(t))
	f := open(t, testdb.Postgres, pool.Config{URL: proxy.URL, Size: 1})
	f.MustExec(`CREATE FUNCTION mark() RETURNS int LANGUAGE plpgsql AS $$ BEGIN RETURN set_config('app.mark', '1234', false); END $$;
		CREATE FUNCTION marks() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN PERFORM mark(); RETURN NEW; END $$;
		CREATE TABLE triggered (n int); CREATE TRIGGER t AFTER INSERT OR TRUNCATE ON triggered EXECUTE FUNCTION marks();
		CREATE TABLE deferred (n int); CREATE CONSTRAINT TRIGGER t AFTER INSERT ON deferred INITIALLY DEFERRED FOR EACH ROW EXECUTE FUNCTION marks();
		CREATE TABLE defaulted (n int DEFAULT mark());
		CREATE TABLE inline (n text DEFAULT set_config('app.mark', '1234', false));
		CREATE TABLE checked (n int CHECK (mark() > 0));
		CREATE DOMAIN marked AS int CHECK (mark() > 0); CREATE TABLE typed (n marked);
		CREATE TABLE ruled (n int); CREATE RULE r AS ON INSERT TO ruled DO ALSO SELECT mark();
		CREATE VIEW through AS TABLE triggered;
		CREATE TABLE parent AS SELECT 1 AS n; ALTER TABLE parent ADD PRIMARY KEY (n);
		CREATE TABLE child (n int REFERENCES parent ON DELETE CASCADE); INSERT INTO child VALUES (1);
		CREATE TRIGGER t AFTER DELETE ON child FOR EACH ROW EXECUTE FUNCTION marks();
		CREATE TABLE whole (n int) PARTITION BY LIST (n); CREATE TABLE part PARTITION OF whole DEFAULT;
		CREATE TRIGGER t AFTER INSERT ON part FOR EACH ROW EXECUTE FUNCTION marks();
		CREATE FUNCTION adds() RETURNS void LANGUAGE sql AS 'INSERT INTO triggered VALUES (1)'`)
	check := func(name string, write func(context.Context) error) {
		f.run(func(ctx context.Context) {
			require.NoError(t, write(ctx), name)
			require.Equal(t, "1234", f.text(ctx, showMark), name)
			require.True(t, f.Yield(ctx), "%s must not pin", name)
		})
		require.Empty(t, f.text(t.Context(), showMark), name)
	}
	for _, query := range []string{
		"INSERT INTO triggered VALUES (1)", "TRUNCATE triggered", "BEGIN; INSERT INTO deferred VALUES (1); COMMIT",
		"INSERT INTO defaulted DEFAULT VALUES", "UPDATE defaulted SET n = DEFAULT", "INSERT INTO inline DEFAULT VALUES",
		"INSERT INTO checked VALUES (1)", "INSERT INTO typed VALUES (1)", "INSERT INTO ruled VALUES (1)", "INSERT INTO through VALUES (1)",
		"DELETE FROM parent", "INSERT INTO whole VALUES (1)", "SELECT adds()",
		"ALTER TABLE users ADD COLUMN n int DEFAULT mark(); ALTER TABLE users DROP COLUMN n",
	} {
		check(query, func(ctx context.Context) error { return f.try(ctx, query) })
	}
	check("a batch", func(ctx context.Context) error { return f.batch(ctx, count, "INSERT INTO triggered VALUES (1)") })
	check("COPY", func(ctx context.Context) error {
		_, err := f.pgx().CopyFrom(ctx, pgx.Identifier{"triggered"}, []string{"n"}, pgx.CopyFromRows([][]any{{1}}))
		return err
	})
	f.MustExec("INSERT INTO triggered VALUES (1)")
	require.Empty(t, f.text(t.Context(), showMark), "with no lease")

	f.MustExec(addUser, "di")
	require.Equal(t, 1, proxy.Trips(func() { f.MustExec(addUser, "ed") }), "a write that is shown to set nothing costs no reset")
}

func TestPromise07TheLastInsertedIDStaysWithItsLease(t *testing.T) {
	testdb.Each(t, func(t *testing.T, b testdb.Backend) {
		f := open(t, b, pool.Config{Size: 1})
		f.MustExec("CREATE TABLE plain (n INT); CREATE VIEW last AS SELECT " + b.Pick("last_insert_rowid()", "lastval()"))
		asks := []string{b.Pick("SELECT last_insert_rowid()", "SELECT lastval()"), "SELECT * FROM last"}
		asks = append(asks, b.Pick("UPDATE plain SET n = 1; SELECT last_insert_rowid()", "SELECT currval('users_id_seq')"))
		for _, write := range []string{
			"INSERT INTO users VALUES (1, 'ann') ON CONFLICT DO NOTHING", "INSERT INTO users VALUES (1, 'ann') ON CONFLICT (id) DO UPDATE SET name = 'ann'",
			"UPDATE users SET name = name", "DELETE FROM plain; DELETE FROM plain", "CREATE TABLE IF NOT EXISTS plain (n INT)",
		} {
			for _, ask := range asks {
				check := func(ctx context.Context) {
					result, err := f.ExecContext(ctx, write)
					require.NoError(t, err)
					id, _ := result.LastInsertId()
					require.Zero(t, id, write)
					err = f.GetContext(ctx, &id, ask)
					require.Equal(t, b.Pick("0", "055000"), fmt.Sprint(id)+dberrors.Code(err), "%s, then %s", write, ask)
				}
				f.MustExec("INSERT INTO users (name) VALUES (NULL), (NULL)")
				f.run(check)
				f.text(t.Context(), "INSERT INTO users (name) VALUES (NULL) RETURNING id")
				_ = f.InTx(t.Context(), nil, func(ctx context.Context) error { check(ctx); return errUndo })
			}
		}
		f.run(func(ctx context.Context) {
			id := f.text(ctx, addUser+" RETURNING id", "di")
			f.exec(ctx, rename, "ann", 1)
			for _, ask := range asks {
				require.Equal(t, id, f.text(ctx, ask), "a lease's own ID is there")
			}
		})
	})
}

func TestSQLitesCountsAreThoseOfANewConnection(t *testing.T) {
	t.Parallel()
	f := open(t, testdb.SQLite, pool.Config{Size: 1})
	f.MustExec(`CREATE TABLE a (n); CREATE TABLE b (id INTEGER PRIMARY KEY, n); CREATE TABLE keyed (n PRIMARY KEY) WITHOUT ROWID;
		CREATE VIRTUAL TABLE search USING fts5 (n); CREATE TABLE log (n); CREATE TABLE watched (n); INSERT INTO watched VALUES (1);
		CREATE TRIGGER logs AFTER UPDATE ON watched BEGIN INSERT INTO log VALUES (last_insert_rowid()); END`)
	counts := func(result sql.Result) string {
		id, _ := result.LastInsertId()
		rows, _ := result.RowsAffected()
		return fmt.Sprint(id, " ", rows)
	}
	for write, want := range map[string]string{ // each follows a lease that has inserted the rows 1 and 2
		"INSERT INTO b (n) VALUES (1), (1)":                           "2 2",
		"INSERT INTO b VALUES (2, 1) ON CONFLICT DO UPDATE SET n = 2": "2 1",
		"INSERT INTO search (rowid, n) VALUES (2, 'x')":               "2 1",
		"SELECT 1; INSERT INTO b VALUES (2, 1)":                       "2 1",
		"INSERT INTO keyed VALUES (1)":                                "0 1",
		"UPDATE watched SET n = 2":                                    "0 1",
		"UPDATE users SET name = name":                                "0 3",
		"CREATE TABLE made (n)":                                       "0 0",
	} {
		f.MustExec("DELETE FROM a; DELETE FROM b; INSERT INTO a VALUES (1), (1)")
		f.run(func(ctx context.Context) {
			require.Equal(t, want, counts(f.MustExecContext(ctx, write)), write)
			require.Equal(t, want, f.text(ctx, "SELECT last_insert_rowid() || ' ' || changes()"), write)
		})
	}
	require.Equal(t, "0", f.text(t.Context(), "SELECT n FROM log"))
	f.MustExec("INSERT INTO a VALUES (1)")
	f.run(func(ctx context.Context) {
		f.exec(ctx, "PRAGMA query_only = on")
		total := f.text(ctx, "SELECT total_changes()")
		require.NoError(t, f.Raw(ctx, func(any) error { return nil }))
		require.Equal(t, total+" 1", f.text(ctx, "SELECT total_changes() || ' ' || query_only FROM pragma_query_only"))
	})
	f.MustExec("INSERT INTO a VALUES (1)")
	require.Equal(t, "0 0", counts(f.MustExec("SELECT 1")))
	require.NoError(t, f.Raw(t.Context(), func(native any) error {
		result, err := native.(driver.ExecerContext).ExecContext(t.Context(), "SELECT 1", nil)
		require.Equal(t, "0 0", counts(result))
		return err
	}))
}

// Forgetting a session's last ID also drops the IDs that it has set aside, which would use a sequence up.
func TestASequenceThatCachesIDsLosesNone(t *testing.T) {
	t.Parallel()
	f := open(t, testdb.Postgres, pool.Config{Size: 1})
	f.MustExec(`ALTER SEQUENCE users_id_seq CACHE 1000;
		CREATE TRIGGER same BEFORE UPDATE ON users FOR EACH ROW EXECUTE FUNCTION suppress_redundant_updates_trigger()`)
	var ids []string
	for range 3 {
		ids = append(ids, f.text(t.Context(), "INSERT INTO users DEFAULT VALUES RETURNING id"))
	}
	require.Equal(t, "4 5 6", strings.Join(ids, " "))
	ownID := func(ctx context.Context) {
		require.Equal(t, f.text(ctx, "INSERT INTO users DEFAULT VALUES RETURNING id"), f.text(ctx, "SELECT lastval()"))
	}
	noID := func(ctx context.Context) {
		f.exec(ctx, rename, "ann", 1)
		require.Error(t, f.GetContext(ctx, new(int), "SELECT lastval()"))
	}
	for _, leases := range [][]func(context.Context){{ownID, noID}, {noID, ownID}} {
		db, err := dblease.Open(t.Context(), pool.Config{URL: f.url, Size: 1})
		require.NoError(t, err)
		require.NoError(t, f.Close())
		f.DB = db
		f.MustExec("INSERT INTO users DEFAULT VALUES")
		f.run(leases[0])
		f.run(leases[1])
	}
}

func TestPromise19DiscardingNeverTakesASnapshotEarly(t *testing.T) {
	t.Parallel()
	f := open(t, testdb.Postgres, pool.Config{Size: 1})
	const isolate = "SET TRANSACTION ISOLATION LEVEL SERIALIZABLE" // which fails once there is a snapshot
	raw := func(ctx context.Context, query string) {
		require.NoError(t, f.Raw(ctx, func(native any) error { _, err := native.(*pgx.Conn).Exec(ctx, query); return err }))
	}
	for _, work := range []func(context.Context){
		func(ctx context.Context) { raw(ctx, isolate) },
		func(ctx context.Context) { f.exec(ctx, "SET LOCAL app.mark = 1"); raw(ctx, isolate) },
		func(ctx context.Context) { raw(ctx, "LOCK users"); raw(ctx, isolate) },
		func(ctx context.Context) {
			f.exec(ctx, "LOCK users")
			f.exec(ctx, isolate+"; UPDATE users SET name = name")
		},
	} {
		noEarlierID := func(ctx context.Context) {
			work(ctx)
			f.exec(ctx, "UPDATE users SET name = name")
			require.Equal(t, "55000", dberrors.Code(f.try(ctx, "SELECT lastval()")))
		}
		f.MustExec("DO $$ BEGIN INSERT INTO users DEFAULT VALUES; END $$; INSERT INTO users DEFAULT VALUES")
		f.MustExec("INSERT INTO users DEFAULT VALUES")
		_ = f.InTx(t.Context(), nil, func(ctx context.Context) error { noEarlierID(ctx); return errUndo })
		f.MustExec("INSERT INTO users DEFAULT VALUES")
		f.run(func(ctx context.Context) { f.exec(ctx, "BEGIN"); noEarlierID(ctx); f.exec(ctx, "ROLLBACK") })
	}
}
