package conformance

import (
	"context"
	"fmt"
	"strings"
	"testing"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/stretchr/testify/require"

	dberrors "github.com/dblease/dblease/errors"
	"github.com/dblease/dblease/internal/testdb"
	"github.com/dblease/dblease/lease"
	"github.com/dblease/dblease/pool"
	"github.com/dblease/dblease/pool/postgres"
)

// This file checks that what PostgreSQL has prepared for one caller never answers for another.

// setLocally is a function that dblease cannot look into.
const setLocally = `CREATE FUNCTION set_locally(name text, value text) RETURNS void LANGUAGE plpgsql AS
	$$ BEGIN EXECUTE format('SET LOCAL %I = %L', name, value); END $$;`

// underSetting returns every way to run some work with a setting.
func (f *fixture) underSetting() map[string]func(name, value string, work func(context.Context)) {
	inTx := func(format string) func(name, value string, work func(context.Context)) {
		return func(name, value string, work func(context.Context)) {
			_ = f.InTx(context.Background(), nil, func(ctx context.Context) error {
				f.exec(ctx, fmt.Sprintf(format, name, value))
				work(ctx)
				return errUndo
			})
		}
	}
	all := map[string]func(name, value string, work func(context.Context)){
		"WithSettings": func(name, value string, work func(context.Context)) { work(with(context.Background(), name, value)) },
		"SET LOCAL":    inTx("SET LOCAL %s = '%s'"),
		"set_config":   inTx("SELECT set_config('%s', '%s', true)"),
		"a function":   inTx("SELECT set_locally('%s', '%s')"),
	}
	if !f.Info().Config.TransactionPooling {
		all["SET"] = func(name, value string, work func(context.Context)) {
			f.run(func(ctx context.Context) {
				f.exec(ctx, fmt.Sprintf("SET %s = '%s'", name, value))
				work(ctx)
			})
		}
	}
	return all
}

func TestAKeptStatementStaysWithItsSettings(t *testing.T) {
	eachMode(t, func(t *testing.T, f *fixture, a, b string) {
		f.MustExec(setLocally + strings.NewReplacer("<a>", a, "<b>", b).Replace(`
			CREATE SCHEMA a; CREATE TABLE a.notes AS SELECT 'secret' AS body; GRANT USAGE ON SCHEMA a TO <a>; GRANT SELECT ON a.notes TO PUBLIC;
			CREATE TABLE events AS SELECT timestamptz '2023-12-31 20:00Z' AS at;
			CREATE FUNCTION tenant() RETURNS text IMMUTABLE LANGUAGE sql AS $$ SELECT current_setting('app.tenant') $$;
			CREATE FUNCTION outer_tenant() RETURNS text IMMUTABLE LANGUAGE plpgsql AS $$ BEGIN RETURN tenant(); END $$;
			CREATE VIEW mine AS SELECT outer_tenant() AS tenant;
			CREATE TABLE marks (tenant text DEFAULT tenant());
			CREATE FUNCTION unread() RETURNS text LANGUAGE plpgsql AS $$ BEGIN RETURN tenant(); END $$;
			CREATE FUNCTION stamp() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN NEW.tenant := tenant(); RETURN NEW; END $$;
			CREATE TABLE stamped (tenant text); CREATE TRIGGER stamp BEFORE INSERT ON stamped FOR EACH ROW EXECUTE FUNCTION stamp();
			CREATE SCHEMA b; CREATE TABLE a.m (v int8); CREATE TABLE b.m (v float8)`))
		for how, under := range f.underSetting() {
			for name, read := range f.waysAndOptions() {
				expect := func(setting, value, want, query string, args ...any) {
					t.Helper()
					under(setting, value, func(ctx context.Context) {
						got, err := read(ctx, query, args...)
						require.Equal(t, want, got+dberrors.Code(err), "%s, %s: %s: %v", how, name, query, err)
					})
				}
				expect("role", a, "secret", "SELECT body FROM a.notes")
				expect("role", b, "42501", "SELECT body FROM a.notes")
				const since = "SELECT count(*)::text FROM events WHERE at >= '2024-01-01'"
				expect("timezone", "Asia/Tokyo", "1", since)
				expect("timezone", "UTC", "0", since)
				for _, query := range []string{
					"SELECT tenant()", "TABLE mine", "SELECT unread()", "INSERT INTO marks DEFAULT VALUES RETURNING tenant", "INSERT INTO stamped DEFAULT VALUES RETURNING tenant",
				} {
					expect("app.tenant", "a", "a", query)
					expect("app.tenant", "b", "b", query)
				}
				expect("search_path", "a", "2", "INSERT INTO m VALUES ($1) RETURNING v::text", 2)
				expect("search_path", "b", "2.5", "INSERT INTO m VALUES ($1) RETURNING v::text", 2.5)
			}
		}
	})
}

func TestALeasesSettingsDoNotShapeTheNextLeasesStatements(t *testing.T) {
	t.Parallel()
	f := open(t, testdb.Postgres, pool.Config{URL: testdb.With(testdb.Postgres.URL(t), "timezone=UTC"), Size: 1})
	f.MustExec(`CREATE TABLE events AS SELECT timestamptz '2023-12-31 20:00Z' AS at;
		CREATE TABLE moves (zone text);
		CREATE FUNCTION move() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN PERFORM set_config('timezone', NEW.zone, false); RETURN NEW; END $$;
		CREATE TRIGGER move BEFORE INSERT ON moves FOR EACH ROW EXECUTE FUNCTION move()`)
	for i, script := range []string{
		"SET TIME ZONE 'Asia/Tokyo'", "BEGIN; SET LOCAL TIME ZONE 'Asia/Tokyo'", "INSERT INTO moves VALUES ('Asia/Tokyo')",
		"UPDATE pg_settings SET setting = 'Asia/Tokyo' WHERE name = 'TimeZone'", "DO $$ BEGIN SET timezone = 'Asia/Tokyo'; END $$",
	} {
		since := fmt.Sprintf("SELECT count(*) AS n%d FROM events WHERE at >= '2024-01-01'", i)
		f.MustExec(fmt.Sprintf("CREATE FUNCTION since%d() RETURNS int STABLE LANGUAGE plpgsql AS $$ BEGIN RETURN (%s); END $$", i, since))
		for _, query := range []string{since, fmt.Sprintf("SELECT since%d()", i)} {
			f.run(func(ctx context.Context) {
				f.exec(ctx, script)
				require.Equal(t, "1", f.text(ctx, query), script)
				f.exec(ctx, "COMMIT")
			})
			require.Equal(t, "0", f.text(t.Context(), query), "%s, then %s", script, query)
		}
	}
	f.MustExec(`CREATE FUNCTION since() RETURNS int STABLE LANGUAGE plpgsql AS $$ BEGIN RETURN count(*) FROM events WHERE at >= '2024-01-01'; END $$`)
	f.MustExec("DO $$ BEGIN SET LOCAL timezone = 'Asia/Tokyo'; PERFORM since(); END $$")
	require.Equal(t, "0", f.text(t.Context(), "SELECT since()"))
	const since = "SELECT count(*) FROM events WHERE at >= '2024-01-01'"
	require.NoError(t, f.batch(t.Context(), "SET LOCAL timezone = 'Asia/Tokyo'", "ALTER TABLE events ALTER at SET STATISTICS 5", since))
	require.Equal(t, "0", f.text(t.Context(), since))
}

func TestNowIsNeverFrozen(t *testing.T) {
	eachMode(t, func(t *testing.T, f *fixture, _, _ string) {
		for name, read := range f.waysAndOptions() {
			const now = "SELECT 'now'::timestamptz::text"
			require.NotEqual(t, read.must(t, t.Context(), now), read.must(t, t.Context(), now), name)
		}
	})
}

func TestCopyUsesTheTypesOfItsOwnTable(t *testing.T) {
	eachMode(t, func(t *testing.T, f *fixture, _, _ string) {
		f.MustExec(setLocally + "CREATE SCHEMA a; CREATE TABLE a.m (v int8); CREATE SCHEMA b; CREATE TABLE b.m (v float8)")
		type copier interface {
			CopyFrom(context.Context, pgx.Identifier, []string, pgx.CopyFromSource) (int64, error)
		}
		load := func(ctx context.Context, on copier) error {
			_, err := on.CopyFrom(ctx, pgx.Identifier{"m"}, []string{"v"}, pgx.CopyFromRows([][]any{{42}}))
			return err
		}
		for name, send := range map[string]func(context.Context) error{
			"leasepgx": func(ctx context.Context) error { return load(ctx, f.pgx()) },
			"Raw": func(ctx context.Context) error {
				return f.Raw(ctx, func(c any) error { return load(ctx, c.(*pgx.Conn)) })
			},
		} {
			check := func(ctx context.Context) {
				require.NoError(t, send(ctx), name)
				require.Equal(t, "42", f.text(ctx, "WITH gone AS (DELETE FROM m RETURNING v) SELECT v::text FROM gone"), name)
			}
			f.run(func(ctx context.Context) {
				for _, path := range []string{"a", "a", "b", "a"} {
					check(with(ctx, "search_path", path))
				}
			})
			for _, under := range f.underSetting() {
				for _, path := range []string{"a", "a", "b"} {
					under("search_path", path, check)
				}
			}
		}
	})
}

func TestStatementsAreSharedWhereTheyMeanTheSame(t *testing.T) {
	t.Parallel()
	proxy := testdb.Through(t, testdb.Postgres.URL(t))
	f := open(t, testdb.Postgres, pool.Config{URL: proxy.URL, Size: 1}, withSettings())
	f.MustExec(`CREATE FUNCTION twice(n int) RETURNS int IMMUTABLE LANGUAGE plpgsql AS $$ BEGIN RETURN 2 * n; END $$;
		CREATE FUNCTION tenant() RETURNS text STABLE LANGUAGE sql AS $$ SELECT current_setting('app.tenant') $$`)
	const query = "SELECT tenant() || twice(id) FROM users WHERE id = $1"
	f.text(with(t.Context(), "app.tenant", "a"), query, 1)
	require.Equal(t, 1, proxy.Trips(func() {
		require.Equal(t, "b2", f.text(with(t.Context(), "app.tenant", "b", "statement_timeout", "9s"), query, 1))
	}))
	work := func(ctx context.Context) {
		f.exec(ctx, "SET LOCAL app.tenant = 'c'; SET LOCAL lock_timeout = '9s'")
		require.Equal(t, 1, proxy.Trips(func() { require.Equal(t, "c2", f.text(ctx, query, 1)) }))
		f.exec(ctx, "SET LOCAL timezone = 'Asia/Tokyo'")
		f.text(ctx, query, 1)
		require.Equal(t, 1, proxy.Trips(func() { f.text(ctx, query, 1) }), "a lease keeps statements of its own")
	}
	f.tx(t.Context(), work)
	f.tx(t.Context(), work)
	f.MustExec("CREATE FUNCTION unread(int) RETURNS int LANGUAGE plpgsql AS 'BEGIN RETURN 1; END'")
	f.run(func(ctx context.Context) {
		call := func() { f.text(ctx, "SELECT unread($1)", 1) }
		call()
		call()
		require.Equal(t, 1, proxy.Trips(call), "a loop of calls that are in doubt")
	})
}

func TestAHookThatSetsTheRoleSharesNoStatement(t *testing.T) {
	t.Parallel()
	a, b := testdb.Role(t), testdb.Role(t)
	owner := open(t, testdb.Postgres, pool.Config{})
	owner.MustExec("CREATE SCHEMA a; CREATE TABLE a.notes AS SELECT 1; GRANT SELECT ON a.notes TO PUBLIC; GRANT USAGE ON SCHEMA a TO " + a)
	p, err := postgres.Open(t.Context(), pool.Config{URL: owner.url, Size: 1}, postgres.Configure(func(c *pgxpool.Config) {
		c.PrepareConn = func(ctx context.Context, conn *pgx.Conn) (bool, error) {
			role, set := ctx.Value(tenantKey{}).(string)
			if !set {
				return true, nil
			}
			_, err := conn.Exec(ctx, "SET ROLE "+role)
			return true, err
		}
	}))
	require.NoError(t, err)
	db := lease.New(p)
	defer db.Close()
	require.NoError(t, db.GetContext(as(t.Context(), a), new(int), "TABLE a.notes"))
	require.Equal(t, "42501", dberrors.Code(db.GetContext(as(t.Context(), b), new(int), "TABLE a.notes")))
}
