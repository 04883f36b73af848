package catalog

import (
	"context"
	"strings"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"
	"github.com/stretchr/testify/require"
	"go.uber.org/goleak"

	"github.com/dblease/dblease/internal/classify"
	"github.com/dblease/dblease/internal/sqltext"
	"github.com/dblease/dblease/internal/testdb"
	"github.com/dblease/dblease/pool"
	"github.com/dblease/dblease/pool/postgres/internal/link"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

// fixture is a connection to a new database, and what a catalog has learnt of it.
type fixture struct {
	*Catalog
	t    *testing.T
	conn *pgx.Conn

	trips int // that the catalog has made
}

func open(t *testing.T, schema string) *fixture {
	t.Parallel()
	conn, err := pgx.Connect(t.Context(), testdb.Postgres.URL(t))
	require.NoError(t, err)
	t.Cleanup(func() { require.NoError(t, conn.Close(context.Background())) })
	d := &fixture{Catalog: New(nil), t: t, conn: conn}
	d.exec(schema)
	return d
}

func (d *fixture) exec(script string) {
	_, err := d.conn.Exec(d.t.Context(), script)
	require.NoError(d.t, err)
}

func caseOf(query string, path ...string) Case {
	path = append(path, "public")
	return Case{
		Uses: classify.Text(sqltext.Postgres, query).Uses,
		Path: Path{Role: "postgres", Setting: strings.Join(path, ",")},
	}
}

func (d *fixture) ask(queries []link.Step) ([]*pgconn.Result, error) {
	d.trips++
	return link.Of(d.conn.PgConn()).Ask(d.t.Context(), link.Question{Queries: queries, Limit: time.Minute})
}

func (d *fixture) changed() bool {
	check := d.Check()
	require.NoError(d.t, check.Finish(d.ask))
	return check.Changed
}

func (d *fixture) judge(query string, path ...string) Finding {
	require.NoError(d.t, d.Learn(d.ask, caseOf(query, path...)))
	found, complete := d.Judge(caseOf(query, path...))
	require.True(d.t, complete)
	return found
}

// names returns the tables of a set in order, with * for all of them.
func (d *fixture) names(tables pool.Tables) (names string) {
	const query = `SELECT CASE WHEN 0 = ANY ($1::oid[]) THEN '*' ELSE
		(SELECT coalesce(string_agg(t::regclass::text, ' ' ORDER BY t::regclass::text), '') FROM unnest($1) t) END`
	oids := []uint32{}
	for _, table := range tables {
		oids = append(oids, uint32(table))
	}
	require.NoError(d.t, d.conn.QueryRow(d.t.Context(), query, oids).Scan(&names))
	return names
}

func TestTablesAreFollowedThroughTheSchema(t *testing.T) {
	d := open(t, `CREATE TABLE a (id int PRIMARY KEY); CREATE TABLE b (id int REFERENCES a ON DELETE CASCADE); CREATE VIEW v AS TABLE a;
		CREATE TABLE whole (id int) PARTITION BY LIST (id); CREATE TABLE part PARTITION OF whole DEFAULT;
		CREATE TABLE guarded (id int); ALTER TABLE guarded ENABLE ROW LEVEL SECURITY; CREATE POLICY p ON guarded USING (id IN (TABLE b));
		CREATE FUNCTION counts() RETURNS int8 LANGUAGE sql AS 'SELECT count(*) FROM b';
		CREATE TABLE hooked (id int); CREATE TRIGGER t BEFORE UPDATE ON hooked FOR EACH ROW EXECUTE FUNCTION suppress_redundant_updates_trigger();
		CREATE SCHEMA other; CREATE TABLE other.a (); CREATE EXTENSION unaccent`)
	for query, want := range map[string][2]string{ // what it reads, and what it writes
		"TABLE v": {"a v", ""}, "TABLE whole": {"part whole", ""}, "TABLE guarded": {"b guarded", ""}, "SELECT counts()": {"b", ""},
		"INSERT INTO a VALUES (1)": {"", "a"}, "DELETE FROM a": {"", "a b"},
		"UPDATE hooked SET id = 1": {"", "hooked"}, "TABLE nowhere": {"*", ""},
		"SELECT unaccent('a')": {"*", ""}, // it is STABLE and in C, so it may read any table
	} {
		found := d.judge(query)
		require.Equal(t, want, [2]string{d.names(found.Reads), d.names(found.Writes)}, query)
	}
	require.Equal(t, "a b v", d.names(d.judge("DELETE FROM v").Writes))
	require.Equal(t, "other.a", d.names(d.judge("TABLE a", "other").Reads))
}

func TestFunctionsAreJudgedByWhatCanBeRead(t *testing.T) {
	d := open(t, `CREATE TABLE t (id int); CREATE UNLOGGED TABLE scratch ();
		CREATE FUNCTION reads() RETURNS int STABLE LANGUAGE plpgsql AS 'BEGIN RETURN 1; END';
		CREATE FUNCTION unread() RETURNS int LANGUAGE plpgsql AS 'BEGIN EXECUTE $$SELECT 1$$; RETURN 1; END';
		CREATE FUNCTION writes() RETURNS void LANGUAGE sql AS 'DELETE FROM t';
		CREATE FUNCTION tenant() RETURNS text IMMUTABLE LANGUAGE sql AS $$ SELECT current_setting('app.tenant') $$;
		CREATE FUNCTION twice(int) RETURNS int IMMUTABLE LANGUAGE sql AS 'SELECT 2 * $1';
		CREATE VIEW clock AS SELECT now(); CREATE VIEW hides AS SELECT unread(); CREATE TABLE defaulted (id int DEFAULT unread())`)
	type traits struct {
		class                  pool.Class
		suspect                string
		folds, state, ofServer bool
	}
	for query, want := range map[string]traits{
		"SELECT reads(), twice(1)":             {},
		"TABLE clock":                          {class: pool.Volatile},
		"SELECT writes()":                      {class: pool.Write},
		"TABLE hides":                          {class: pool.Doubt, suspect: "public.unread"},
		"SELECT tenant()":                      {folds: true},
		"INSERT INTO defaulted DEFAULT VALUES": {state: true},
		"TABLE scratch":                        {ofServer: true},
	} {
		f := d.judge(query)
		require.Equal(t, want, traits{f.Class, f.Suspect, f.FoldsSettings, f.MaySetState, f.OfServer || f.Unlogged}, query)
	}
}

func TestWhatIsKnownNeedsNoConnection(t *testing.T) {
	d := open(t, `CREATE TABLE "odd ""name"" \" (); CREATE TEMP TABLE scratch ()`)
	const query = `TABLE "odd ""name"" \"`
	knows := func(c *Catalog, query string) bool {
		_, complete := c.Judge(caseOf(query))
		return complete
	}
	require.False(t, knows(d.Catalog, query))
	require.Len(t, d.judge(query).Reads, 1)
	require.True(t, knows(New(d.Catalog), query))

	var temporary string
	require.NoError(t, d.conn.QueryRow(t.Context(), "SELECT pg_my_temp_schema()::regnamespace::text").Scan(&temporary))
	require.True(t, d.judge("TABLE "+temporary+".scratch").Temporary)
	shared := New(nil)
	shared.Adopt(d.Lasting())
	require.True(t, knows(shared, query))
	require.False(t, knows(shared, "TABLE "+temporary+".scratch"))
}
