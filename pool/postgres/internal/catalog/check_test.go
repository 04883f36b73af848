package catalog

import (
	"fmt"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/dblease/dblease/internal/testdb"
)

// manyNames is a statement that makes a catalog too large to be small.
func manyNames() string {
	var columns []string
	for i := range smallCatalog {
		columns = append(columns, fmt.Sprint("t.c", i))
	}
	return "SELECT " + strings.Join(columns, ", ")
}

func TestOnlyAChangeToWhatWasLearntIsNoticed(t *testing.T) {
	role := testdb.Role(t)
	for size, filler := range map[string]string{"small": "", "large": manyNames()} {
		t.Run(size, func(t *testing.T) {
			d := open(t, `CREATE TABLE t (id int); CREATE TABLE u (id int); CREATE TABLE unused (); CREATE DOMAIN d AS int; CREATE SCHEMA private;
				CREATE FUNCTION f() RETURNS int SET search_path = private, public SECURITY DEFINER LANGUAGE sql AS 'SELECT abs(1)';
				CREATE FUNCTION pass() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN RETURN NEW; END'`)
			for _, c := range []struct {
				script  string
				noticed bool
			}{
				{"INSERT INTO t VALUES (1); ANALYZE t; TRUNCATE t; ALTER TABLE unused ADD COLUMN n int; CREATE INDEX ON t (id)", false},
				{"ALTER TABLE t ADD COLUMN n d", true},
				{"ALTER TABLE t RENAME n TO m", true},
				{"ALTER TABLE t ALTER m SET DEFAULT 1", true},
				{"ALTER DOMAIN d ADD CHECK (true)", true},
				{"ALTER TABLE t ENABLE ROW LEVEL SECURITY", true},
				{"CREATE INDEX ON t (abs(id))", true},
				{"CREATE TRIGGER g AFTER INSERT ON t EXECUTE FUNCTION pass()", true},
				{"ALTER TABLE t DISABLE TRIGGER g", true},
				{"ALTER TABLE t RENAME TO x; ALTER TABLE u RENAME TO t; ALTER TABLE x RENAME TO u", true},
				{"ALTER FUNCTION f OWNER TO " + role, true},
				{"GRANT postgres TO " + role, true}, // which lets it use the schema private
				{"REVOKE postgres FROM " + role, true},
				{"CREATE FUNCTION private.abs(text) RETURNS int LANGUAGE sql AS 'SELECT 2'", true},
				{"CREATE OR REPLACE FUNCTION f() RETURNS int LANGUAGE sql AS 'SELECT 2'", true},
				{"CREATE TABLE later ()", true},
				{"DROP TABLE later", true},
				{"CREATE SCHEMA fresh", true},
			} {
				d.Catalog = New(nil)
				d.judge("SELECT f() FROM t, u, later")
				d.judge(filler)
				require.False(t, d.changed())
				d.exec(c.script)
				require.Equal(t, c.noticed, d.changed(), c.script)
			}
		})
	}
}

func TestALargeCatalogIsCheckedByItsSummary(t *testing.T) {
	d := open(t, "CREATE TABLE t (id int)")
	d.judge(manyNames())
	trips := func() int {
		d.trips = 0
		require.False(t, d.changed())
		return d.trips
	}
	require.Greater(t, trips(), 2, "what is new is checked once")
	require.Equal(t, 2, trips())
	d.exec("CREATE TEMP TABLE scratch (id serial PRIMARY KEY, body text)")
	require.Equal(t, 2, trips())

	d.exec("CREATE TABLE brief ()")
	d.judge("TABLE brief")
	d.exec("DROP TABLE brief")
	require.True(t, d.changed(), "the summary is as it was")
}

func TestAFullCatalogForgetsWhatIsLeastUsedAndStillNoticesChanges(t *testing.T) {
	d := open(t, "CREATE TABLE hot (); CREATE TABLE cold ()")
	d.Catalog = newBounded(nil, 20)
	d.judge("TABLE cold")
	for i := range 30 {
		d.judge("TABLE hot")
		d.judge(fmt.Sprint("TABLE absent", i))
	}
	require.Equal(t, 20, d.Len())
	_, knowsHot := d.Judge(caseOf("TABLE hot"))
	_, knowsCold := d.Judge(caseOf("TABLE cold"))
	require.True(t, knowsHot)
	require.False(t, knowsCold)

	check := d.Check()
	require.NoError(t, check.step(d.ask))
	d.summary.Store(check.summary) // as an earlier check would have left it
	require.False(t, d.changed())
	d.exec("ALTER TABLE cold ADD n int")
	require.True(t, d.changed())
}

func TestATenantsSchemaTakesNoEntryForEachColumn(t *testing.T) {
	d := open(t, "CREATE SCHEMA a; CREATE SCHEMA b; CREATE TABLE a.users (x int, y int); CREATE TABLE b.users (x int, y int)")
	const query = "SELECT lower(u.x || u.y) FROM users u WHERE u.x = 1"
	d.judge(query, "a")
	known := d.Len()
	d.judge(query, "b")
	require.Equal(t, known+2, d.Len(), "the schema and the table")
}
