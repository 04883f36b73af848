package catalog

import (
	"context"
	"testing"

	"github.com/jackc/pgx/v5"
	"github.com/stretchr/testify/require"
	"go.uber.org/goleak"

	"github.com/dblease/dblease/internal/classify"
	"github.com/dblease/dblease/internal/sqltext"
	"github.com/dblease/dblease/internal/testdb"
	"github.com/dblease/dblease/pool"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

// database is a connection to a new database, and what a catalog has learnt of it.
type database struct {
	*Catalog
	t    *testing.T
	conn *pgx.Conn
}

func open(t *testing.T, schema string) *database {
	t.Parallel()
	conn, err := pgx.Connect(t.Context(), testdb.Postgres.URL(t))
	require.NoError(t, err)
	t.Cleanup(func() { require.NoError(t, conn.Close(context.Background())) })
	d := &database{new(Catalog), t, conn}
	d.exec(schema)
	return d
}

func (d *database) exec(script string) {
	_, err := d.conn.Exec(d.t.Context(), script)
	require.NoError(d.t, err)
}

func caseOf(query string, path ...string) Case {
	return Case{Uses: classify.Text(sqltext.Postgres, query).Uses, Path: append(append([]string{"pg_catalog"}, path...), "public")}
}

func (d *database) judge(query string, path ...string) Finding {
	found, complete, err := d.Judge(d.t.Context(), d.conn.PgConn(), caseOf(query, path...))
	require.NoError(d.t, err)
	require.True(d.t, complete)
	return found
}

// names returns the tables of a set in order, with * for all of them.
func (d *database) names(tables pool.Tables) (names string) {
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
		CREATE SCHEMA other; CREATE TABLE other.a ()`)
	for query, want := range map[string][2]string{ // what it reads, and what it writes
		"TABLE v": {"a v", ""}, "TABLE whole": {"part whole", ""}, "TABLE guarded": {"b guarded", ""}, "SELECT counts()": {"b", ""},
		"INSERT INTO a VALUES (1)": {"", "a"}, "DELETE FROM a": {"", "a b"},
		"UPDATE hooked SET id = 1": {"", "*"}, "DELETE FROM nowhere": {"", "*"},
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
		require.Equal(t, want, traits{f.Class, f.Suspect, f.FoldsSettings, f.MaySetState, f.OfServer}, query)
	}
}

func TestOnlyAChangeToWhatWasLearntIsNoticed(t *testing.T) {
	d := open(t, "CREATE TABLE t (id int); CREATE TABLE unused (); CREATE FUNCTION f() RETURNS int LANGUAGE sql AS 'SELECT 1'")
	const query = "SELECT f() FROM t, later"
	for _, c := range []struct {
		script  string
		noticed bool
	}{
		{"INSERT INTO t VALUES (1); ANALYZE t; ALTER TABLE unused ADD COLUMN n int", false},
		{"ALTER TABLE t ADD COLUMN n int", true},
		{"ALTER TABLE t ALTER n SET DEFAULT 1", true},
		{"ALTER TABLE t ENABLE ROW LEVEL SECURITY", true},
		{"CREATE OR REPLACE FUNCTION f() RETURNS int LANGUAGE sql AS 'SELECT 2'", true},
		{"CREATE TABLE later ()", true},
		{"DROP TABLE later", true},
		{"CREATE SCHEMA fresh", true},
	} {
		d.Catalog = new(Catalog)
		d.judge(query)
		d.exec(c.script)
		changed, err := d.Changed(t.Context(), d.conn.PgConn())
		require.NoError(t, err)
		require.Equal(t, c.noticed, changed, c.script)
	}
}

func TestWhatIsKnownNeedsNoConnection(t *testing.T) {
	d := open(t, `CREATE TABLE "odd ""name"" \" (); CREATE TEMP TABLE scratch ()`)
	const query = `TABLE "odd ""name"" \"`
	knows := func(c *Catalog, query string) bool {
		_, complete, err := c.Judge(t.Context(), nil, caseOf(query))
		require.NoError(t, err)
		return complete
	}
	require.False(t, knows(d.Catalog, query))
	require.Len(t, d.judge(query).Reads, 1)
	require.True(t, knows(&Catalog{Parent: d.Catalog}, query))

	var temporary string
	require.NoError(t, d.conn.QueryRow(t.Context(), "SELECT pg_my_temp_schema()::regnamespace::text").Scan(&temporary))
	require.True(t, d.judge("TABLE "+temporary+".scratch").Temporary)
	shared := new(Catalog)
	shared.Adopt(d.Lasting())
	require.True(t, knows(shared, query))
	require.False(t, knows(shared, "TABLE "+temporary+".scratch"))
}
