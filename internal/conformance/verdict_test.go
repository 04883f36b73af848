package conformance

import (
	"context"
	"database/sql"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"modernc.org/sqlite/vtab"

	"github.com/dblease/dblease"
	dberrors "github.com/dblease/dblease/errors"
	"github.com/dblease/dblease/internal/testdb"
	"github.com/dblease/dblease/lease"
	"github.com/dblease/dblease/pool"
)

// The engine, and not a name, decides what a statement does.

type verdict string

const (
	plain    verdict = "cached"
	uncached verdict = "uncached"
	writes   verdict = "writes"
	pins     verdict = "pins"
)

// judge runs a query in a request, and says how it was treated. A write is known by its effect on the request's cache.
func (f *fixture) judge(query string, args ...any) (v verdict) {
	f.t.Helper()
	f.request(func(ctx context.Context) {
		f.text(ctx, count)
		hit, hits := f.cached(ctx, query, args...), f.Totals(ctx).CacheHits
		f.text(ctx, count)
		switch {
		case !f.Yield(ctx):
			v = pins
		case f.Totals(ctx).CacheHits == hits:
			v = writes
		case hit:
			v = plain
		default:
			v = uncached
		}
	})
	return v
}

func (f *fixture) requireVerdicts(want map[verdict][]string) {
	for v, queries := range want {
		for _, query := range queries {
			assert.Equal(f.t, v, f.judge(query), query)
		}
	}
}

func TestPromise12ValidSQLIsNeverRefusedForAName(t *testing.T) {
	testdb.Each(t, func(t *testing.T, b testdb.Backend) {
		f := open(t, b, pool.Config{})
		f.MustExec("CREATE TABLE changes (n int); CREATE TABLE lastval (n int); CREATE TABLE pg_advisory_lock (n int)")
		schema := b.Pick("main", "public")
		queries := []string{
			"INSERT INTO " + schema + ".changes (n) VALUES (1)", "INSERT INTO " + schema + ".lastval (n) VALUES (1)",
			"WITH changes (id, n) AS (VALUES (1, 2)), currval (a) AS (SELECT 1) UPDATE users SET name = 'x' WHERE id IN (SELECT id FROM changes)",
			"INSERT INTO " + schema + ".pg_advisory_lock (n) VALUES (1)", "SELECT 1 AS into_, u.id AS temp FROM users u",
		}
		if b == testdb.Postgres {
			f.MustExec("CREATE SCHEMA temp; CREATE FUNCTION temp.lastval() RETURNS int RETURN 1; CREATE FUNCTION changes() RETURNS int RETURN 1")
			queries = append(queries, "CREATE TABLE temp.import (a int)", "SELECT 1 INTO temp.other", "SELECT temp.lastval(), changes()")
		}
		for _, query := range queries {
			require.NoError(t, f.try(t.Context(), query), query)
		}
	})
}

func TestPromise12PostgresVerdicts(t *testing.T) {
	t.Parallel()
	f := open(t, testdb.Postgres, pool.Config{ReadOnlyFunctions: []string{"vouched", `Other."Vouched"`}})
	const bump = ` LANGUAGE sql AS 'UPDATE hits SET n = n + 1 RETURNING n';`
	const murky = ` LANGUAGE plpgsql AS $$ BEGIN EXECUTE 'SELECT 1'; RETURN 1; END $$;`
	long := strings.Repeat("f", 63)
	f.MustExec(`CREATE EXTENSION citext; CREATE EXTENSION unaccent; CREATE EXTENSION pg_trgm; CREATE SCHEMA rate; CREATE SCHEMA other;
		CREATE TABLE hits AS SELECT 0 AS n, now() AS at; CREATE SEQUENCE s;
		CREATE FUNCTION current_tenant() RETURNS text STABLE LANGUAGE sql AS $$ SELECT current_setting('app.tenant', true) $$;
		CREATE FUNCTION atomic() RETURNS bigint BEGIN ATOMIC SELECT count(*) FROM users WHERE name <> current_setting('a.b', true); END;
		CREATE FUNCTION stable() RETURNS int STABLE LANGUAGE plpgsql AS $$ DECLARE n int; BEGIN SELECT max(id) INTO n FROM users; RETURN n; END $$;
		CREATE FUNCTION dynamic() RETURNS int STABLE LANGUAGE plpgsql AS $$ BEGIN EXECUTE 'SELECT 1'; RETURN 1; END $$;
		CREATE FUNCTION recurse(i int) RETURNS int LANGUAGE sql AS 'SELECT CASE WHEN i > 0 THEN recurse(i - 1) END';
		CREATE FUNCTION rate.limit(text) RETURNS int` + bump + `CREATE FUNCTION Überweisen() RETURNS int` + bump + `
		CREATE FUNCTION bump(users) RETURNS int` + bump + `CREATE FUNCTION ` + long + `() RETURNS int` + bump + `
		CREATE FUNCTION "Mixed"() RETURNS int` + bump + `CREATE FUNCTION mixed() RETURNS int RETURN 1;
		CREATE FUNCTION other.mixed() RETURNS int` + murky + `CREATE FUNCTION mixed(int) RETURNS int` + murky + `
		CREATE FUNCTION name(hits) RETURNS int` + murky + `
		CREATE FUNCTION sneaky() RETURNS int STABLE LANGUAGE plpgsql AS 'BEGIN RETURN Überweisen(); END';
		CREATE FUNCTION lying() RETURNS int IMMUTABLE LANGUAGE sql AS 'SELECT Überweisen()';
		CREATE FUNCTION elsewhere() RETURNS int SET search_path = other LANGUAGE sql AS 'SELECT mixed()';
		CREATE FUNCTION sets() RETURNS text STABLE LANGUAGE sql AS $$ SELECT set_config('a.b', 'c', false) $$;
		CREATE FUNCTION vouched() RETURNS int` + murky + `CREATE FUNCTION other."Vouched"() RETURNS int` + murky + `
		CREATE TYPE ticket AS (n int); CREATE FUNCTION issue(int) RETURNS ticket` + bump + `CREATE CAST (int AS ticket) WITH FUNCTION issue;
		CREATE DOMAIN counted AS int CHECK (Überweisen() > 0);
		CREATE FUNCTION step(int, int) RETURNS int` + bump + `CREATE OPERATOR ### (FUNCTION = step, LEFTARG = int, RIGHTARG = int);
		CREATE AGGREGATE loud(int) (SFUNC = step, STYPE = int); CREATE AGGREGATE quiet(int) (SFUNC = int4pl, STYPE = int);
		CREATE FUNCTION since(t timestamptz DEFAULT now()) RETURNS timestamptz IMMUTABLE RETURN t;
		CREATE VIEW dice AS SELECT random(); CREATE VIEW deep AS SELECT * FROM dice; CREATE VIEW clock AS SELECT current_date;
		CREATE VIEW busy AS SELECT Überweisen(); CREATE VIEW sly AS SELECT set_config('a.b', 'c', false);
		CREATE VIEW locking AS SELECT id FROM users FOR UPDATE; CREATE VIEW other.users AS SELECT random();
		CREATE VIEW mine AS SELECT current_tenant() || current_user || (at + interval '1 day')::date FROM hits;
		CREATE VIEW dumped AS SELECT 'now'::text::date; CREATE VIEW tickets AS SELECT ('(1)'::text || '')::ticket;
		CREATE FUNCTION again(i int) RETURNS int SET search_path = "$user", public LANGUAGE sql AS 'SELECT CASE WHEN i > 0 THEN again(i - 1) END';
		CREATE TABLE timed AS SELECT now() AS at; ALTER TABLE timed ENABLE ROW LEVEL SECURITY; CREATE POLICY p ON timed USING (at < now());
		CREATE TABLE notes AS SELECT 'a'::citext AS tenant; ALTER TABLE notes ENABLE ROW LEVEL SECURITY;
		CREATE POLICY p ON notes USING (tenant = current_setting('app.tenant', true) OR pg_has_role('pg_monitor', 'member'));
		CREATE POLICY w ON notes FOR INSERT WITH CHECK (now() IS NOT NULL)`)
	f.requireVerdicts(map[verdict][]string{
		plain: {
			"SELECT max(id) % 2 FROM users", "SELECT current_tenant()", "SELECT atomic()", "SELECT stable()", "SELECT recurse(2)", "SELECT again(2)", "SELECT MIXED()",
			"SELECT u.name FROM users u", "SELECT quiet(id) FROM users", "SELECT since('2020-01-01')", "TABLE mine", "SELECT date(at) FROM hits",
			"SELECT tenant FROM notes WHERE tenant = 'A'", "SELECT id AS dice FROM users ORDER BY dice, 1", "SELECT 'snow' AS pg_x",
		},
		uncached: {
			"SELECT unaccent('é')", "TABLE deep", "TABLE dumped", "SELECT 'now()'::date", "TABLE clock", "TABLE timed", "SELECT last_value FROM s", "SELECT since()", "TABLE other.users",
			"SELECT '[now,)'::tstzrange", "SELECT '10:00 Today'::timestamp", "SELECT vouched()", `SELECT other."Vouched"()`,
			"SELECT count(*) FROM information_schema.tables", "SELECT 1 FROM users, LATERAL (SELECT 1 FROM dice) d",
		},
		writes: {
			"SELECT rate.limit('k')", "SELECT Überweisen()", `SELECT U&"\00DCberweisen"()`, "SELECT u.bump FROM users u", "SELECT (u).bump FROM users u",
			"SELECT 1::ticket", "SELECT 1::ticket FROM tickets", "SELECT CAST(1 AS ticket)", "SELECT 1::counted", "SELECT 1 ### 2", "SELECT loud(id) FROM users", `SELECT "Mixed"()`,
			"SELECT " + long + "cut()", "SELECT sneaky()", "SELECT lying()", "TABLE busy", "TABLE locking",
		},
		pins: {"SELECT dynamic()", "SELECT mixed(1)", "SELECT other.mixed()", "SELECT elsewhere()", "SELECT sets()", "TABLE sly"},
	})
	for _, now := range []any{"[now,)", new("[now,)"), sql.NullString{String: "[now,)", Valid: true}} {
		require.Equal(t, uncached, f.judge("SELECT $1::text::tstzrange", now))
	}
	f.subtest("names follow the search path", func(t *testing.T, ctx context.Context) {
		f.exec(ctx, "SET search_path = other")
		require.False(t, f.cached(ctx, "SELECT random FROM users") || f.cached(ctx, count))
		f.exec(ctx, "RESET search_path")
		require.True(t, f.cached(ctx, count))
		f.exec(ctx, "CREATE TEMP VIEW users AS SELECT random()")
		require.False(t, f.cached(ctx, count))
	})
	f.subtest("a holder says why it is pinned", func(t *testing.T, ctx context.Context) {
		f.text(ctx, count)
		require.Empty(t, f.Holders()[0].Pinned)
		f.text(ctx, "SELECT dynamic()")
		holder := f.Holders()[0]
		holder.Idle = holder.Held
		text := (&dberrors.ConnectionTimeout{Holders: []dberrors.Holder{holder}}).Error()
		require.Regexp(t, `public\.dynamic.*ReadOnlyFunctions`, text)
		require.NotRegexp(t, "Yield|ReclaimIdle", text)
	})
	f.run(func(ctx context.Context) {
		f.exec(ctx, "DO $$ BEGIN PERFORM set_config('search_path', 'other', false); END $$")
		f.text(ctx, count)
	})
	require.Equal(t, plain, f.judge(count), "a path that was set unseen ends with its lease")
}

// ticker is a virtual table whose one row is different each time.
type ticker struct {
	vtab.Table
	ticks atomic.Int64
}

type tick struct {
	*ticker
	done bool
}

func (m *ticker) Create(ctx vtab.Context, args []string) (vtab.Table, error) {
	return m.Connect(ctx, args)
}
func (m *ticker) Connect(ctx vtab.Context, _ []string) (vtab.Table, error) {
	return m, ctx.Declare("CREATE TABLE x (id)")
}
func (m *ticker) BestIndex(*vtab.IndexInfo) error      { return nil }
func (m *ticker) Open() (vtab.Cursor, error)           { return &tick{ticker: m}, nil }
func (m *ticker) Disconnect() error                    { return nil }
func (c *tick) Filter(int, string, []vtab.Value) error { c.done = false; return nil }
func (c *tick) Next() error                            { c.done = true; return nil }
func (c *tick) Eof() bool                              { return c.done } //nolint:revive // the interface spells it so
func (c *tick) Column(int) (vtab.Value, error)         { return c.ticks.Add(1), nil }
func (c *tick) Rowid() (int64, error)                  { return 1, nil }
func (c *tick) Close() error                           { return nil }

func TestPromise12SQLiteVerdicts(t *testing.T) {
	t.Parallel()
	f := open(t, testdb.SQLite, pool.Config{URL: testdb.SQLite.URL(t) + "?_cslike=1", ReadOnlyFunctions: []string{"Murky"}})
	f.MustExec("CREATE VIRTUAL TABLE ticks USING ticker(); CREATE VIEW joined AS SELECT 1 FROM users JOIN ticks USING (id); CREATE TABLE pg_x AS SELECT 1")
	f.requireVerdicts(map[verdict][]string{
		plain:    {count + " WHERE name LIKE 'a%'", "SELECT * FROM pg_x", count + " JOIN users AS u USING (id)"},
		uncached: {"SELECT * FROM ticks", "SELECT count(*) FROM ticks", "SELECT count(*) FROM joined", "SELECT murky(1)", "SELECT count(*) FROM dbstat"},
	})
	for _, name := range []string{"", "f()", "a.b.c", "a b", `"a`, "a."} {
		_, err := dblease.Open(t.Context(), pool.Config{URL: f.url, ReadOnlyFunctions: []string{"fine", name}})
		require.ErrorContains(t, err, "ReadOnlyFunctions[1]", name)
	}
}

func TestPromise07HiddenStateNeverReachesTheNextLease(t *testing.T) {
	t.Parallel()
	f := open(t, testdb.Postgres, pool.Config{Size: 1})
	f.MustExec("CREATE VIEW sly AS SELECT set_config('work_mem', '77kB', false)")
	for set, show := range map[string]string{
		"SET local.tenant = '7'": "SELECT current_setting('local.tenant', true)",
		"SET transaction.id = 7": "SELECT current_setting('transaction.id', true)",
		"UPDATE pg_settings SET setting = '77' WHERE name = 'work_mem'":                       "SHOW work_mem",
		"WITH d AS (DELETE FROM users WHERE id = 3 RETURNING id) SELECT * INTO TEMP x FROM d": "SELECT to_regclass('x')",
		"TABLE sly": "SHOW work_mem", "COPY (TABLE sly) TO STDOUT": "SHOW work_mem", "EXPLAIN ANALYZE TABLE sly": "SHOW work_mem",
	} {
		clean := f.text(t.Context(), show)
		f.run(func(ctx context.Context) { f.exec(ctx, set) })
		require.Equal(t, clean, f.text(t.Context(), show), set)
	}
	draw := func() string {
		f.run(func(ctx context.Context) { f.exec(ctx, "SELECT setseed(0.5)") })
		return f.text(t.Context(), "SELECT random()")
	}
	require.NotEqual(t, draw(), draw())

	shared := open(t, testdb.Postgres, pool.Config{TransactionPooling: true})
	shared.MustExec("CREATE VIEW sly AS SELECT set_config('a.b', 'c', false); CREATE VIEW fair AS SELECT set_config('a.b', 'c', true)")
	shared.tx(t.Context(), func(ctx context.Context) {
		const set = "SELECT set_config($1, $2, $3)"
		for _, err := range []error{shared.try(ctx, set, "a.b", "c", false), shared.try(ctx, "SELECT set_config('a.b', 'c', 1 = 0)"), shared.try(ctx, "TABLE sly")} {
			require.ErrorContains(t, err, "TransactionPooling")
		}
		shared.exec(ctx, set, "a.b", "c", true)
		shared.exec(ctx, "SELECT set_config('a.b', 'c', 't'::bool) FROM fair")
	})
}

func TestPromise19AnotherProcesssMigrationShows(t *testing.T) {
	t.Parallel()
	for name, cfg := range map[string]pool.Config{
		"direct": {Size: 1}, "with OnConnect": {Size: 1, OnConnect: []string{"SET TimeZone = 'UTC'"}}, "behind a pooler": {Size: 1, TransactionPooling: true},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			f := open(t, testdb.Postgres, cfg)
			f.MustExec("CREATE TABLE t (at timestamp); CREATE VIEW v AS SELECT 1.0::float8 AS x")
			nine := time.Date(2024, 5, 6, 9, 0, 0, 0, time.FixedZone("", 8*3600))
			f.run(func(ctx context.Context) { // the pool stays full throughout
				stored := func() (at time.Time) {
					f.tx(ctx, func(ctx context.Context) {
						f.exec(ctx, "INSERT INTO t VALUES ($1)", nine)
						require.NoError(t, f.GetContext(ctx, &at, "WITH d AS (DELETE FROM t RETURNING at) SELECT at::timestamptz FROM d"))
					})
					return at
				}
				require.False(t, stored().Equal(nine))
				require.True(t, f.cached(lease.Cached(ctx), "TABLE v"))
				sent := f.LeaseStats().Statements
				f.outside().MustExec("SET TimeZone = 'UTC'; ALTER TABLE t ALTER at TYPE timestamptz; CREATE OR REPLACE VIEW v AS SELECT random() AS x")
				<-time.After(2 * time.Second) // the promise is about this very time
				require.True(t, stored().Equal(nine))
				require.Equal(t, sent+2, f.LeaseStats().Statements, "the look is not counted")
				require.False(t, f.cached(lease.Cached(ctx), "TABLE v"))
			})
		})
	}
}

func TestAWarmStatementAsksNothingAndAnIdlePoolSendsNothing(t *testing.T) {
	t.Parallel()
	proxy := testdb.Through(t, testdb.Postgres.URL(t))
	f := open(t, testdb.Postgres, pool.Config{URL: proxy.URL, Size: 1})
	f.MustExec("CREATE VIEW v AS SELECT lower(name) FROM users; CREATE TABLE only_in_tx (i int)")
	work := func() {
		f.run(func(ctx context.Context) { f.text(ctx, "TABLE v") })
		f.tx(t.Context(), func(ctx context.Context) { f.exec(ctx, "INSERT INTO only_in_tx VALUES (abs($1::int))", 1) })
	}
	work()
	require.LessOrEqual(t, proxy.Trips(work), 4)
	sent := len(proxy.Sent())
	<-time.After(2 * time.Second) // long enough for a look to be due
	require.Len(t, proxy.Sent(), sent)
}

func TestAnOrdinarySchemaPinsNoPlainRead(t *testing.T) {
	t.Parallel()
	f := open(t, testdb.Postgres, pool.Config{})
	f.MustExec(`CREATE EXTENSION citext; CREATE TABLE artist (id int PRIMARY KEY, name citext, tenant text);
		CREATE TABLE album (id int, artist_id int REFERENCES artist, title varchar(160), released timestamp);
		CREATE FUNCTION current_tenant() RETURNS text STABLE LANGUAGE sql AS $$ SELECT nullif(current_setting('app.tenant', true), '') $$;
		ALTER TABLE artist ENABLE ROW LEVEL SECURITY; CREATE POLICY own ON artist USING (tenant = current_tenant());
		CREATE VIEW catalogue AS SELECT a.name, count(*) AS albums, max(b.released) FROM artist a JOIN album b ON b.artist_id = a.id GROUP BY 1`)
	f.requireVerdicts(map[verdict][]string{plain: {
		"SELECT max(name) FROM artist", "SELECT string_agg(name, ', ' ORDER BY albums, name) FROM catalogue WHERE name LIKE 'a%'",
		"SELECT min(extract(year FROM released)) FROM album WHERE replace(title, 'a', 'b') ~ 'x' AND strpos(title, 'a') > 0",
		"SELECT count(*) FILTER (WHERE albums > 1) FROM (SELECT albums, rank() OVER (ORDER BY albums) FROM catalogue) s",
	}})
}
