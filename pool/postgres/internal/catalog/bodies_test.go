package catalog

import (
	"fmt"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/dblease/dblease/internal/testdb"
	"github.com/dblease/dblease/pool"
)

// effects describes a finding in a few words: the tables that are read, those that are written after a +, and the rest.
func (d *fixture) effects(query string, path ...string) string {
	f := d.judge(query, path...)
	if f.Class.Has(pool.Doubt) {
		return "doubt"
	}
	words := strings.Fields(d.names(f.Reads))
	for name := range strings.FieldsSeq(d.names(f.Writes)) {
		words = append(words, "+"+name)
	}
	for i, has := range []bool{f.Class.Has(pool.Volatile), f.Class.Has(pool.Locks), f.Class.Has(pool.State), f.MaySetState} {
		if has {
			words = append(words, []string{"volatile", "locks", "state", "reset"}[i])
		}
	}
	return strings.Join(words, " ")
}

func TestEveryPartOfABodyIsRead(t *testing.T) {
	d := open(t, `CREATE TABLE a (n int); CREATE TABLE b (n int, at date); CREATE PROCEDURE p(INOUT n int) LANGUAGE sql AS 'DELETE FROM b RETURNING n';
		CREATE FUNCTION w() RETURNS int LANGUAGE sql AS 'DELETE FROM a RETURNING n';
		CREATE DOMAIN loud AS int CHECK (w() > 0); CREATE TABLE typed (n loud); CREATE TABLE nested (t typed);
		CREATE FUNCTION likes(date, date) RETURNS bool LANGUAGE sql AS 'SELECT w() > 0';
		CREATE OPERATOR ~~* (FUNCTION = likes, LEFTARG = date, RIGHTARG = date);
		CREATE FUNCTION at(typed) RETURNS int LANGUAGE sql AS 'SELECT w()'`)
	for want, bodies := range map[string][]string{
		"": {
			"BEGIN /* DELETE FROM a; CREATE TABLE */ RAISE 'EXECUTE w(); %', 1 USING HINT = 'a', DETAIL = 'b'; END",
			"DECLARE perform int; v date; s varchar(9); BEGIN perform := extract(year FROM v); s := trim(both FROM s); END",
			"DECLARE x int; y int; BEGIN IF x IS DISTINCT FROM y THEN NULL; END IF; GET DIAGNOSTICS x = ROW_COUNT; END",
			"BEGIN RETURN QUERY WITH RECURSIVE q AS (SELECT 1 FROM r), r (n) AS (VALUES (1)) SELECT 1 FROM q JOIN r USING (n); END",
			"DECLARE x int; BEGIN PERFORM 1 FROM (VALUES (x), (x)) v (n), ROWS FROM (abs(1)) WITH ORDINALITY o (i, j) WHERE 'a' LIKE ('b'); END",
		},
		"a": {
			"DECLARE x int; y int; BEGIN SELECT n, n FROM a INTO STRICT x, y; END", "DECLARE x int := count(*) FROM a; BEGIN END",
			"DECLARE c NO SCROLL CURSOR (k int) FOR TABLE a; BEGIN FOR r IN c(1) LOOP END LOOP; END",
			"BEGIN IF count(*) > 0 FROM a THEN RETURN; END IF; END", "BEGIN RETURN QUERY (TABLE a); END",
		},
		"+a": {
			"#variable_conflict use_column\n<<top>> DECLARE x int DEFAULT w(); BEGIN END top", "BEGIN FOR i IN 1..w() LOOP END LOOP; END",
			"BEGIN IF false THEN NULL; ELSIF w() > 0 THEN NULL; END IF; END", "BEGIN IF false THEN ELSE UPDATE a SET n = 1; END IF; END",
			"BEGIN IF (CASE WHEN true THEN true END) THEN DELETE FROM a; END IF; END", "BEGIN CASE w() WHEN 1 THEN NULL; END CASE; END",
			"BEGIN CASE WHEN true THEN UPDATE a SET n = 1; END CASE; END", "BEGIN <<l>> WHILE w() > 0 LOOP END LOOP l; END",
			"BEGIN LOOP EXIT WHEN w() > 0; END LOOP; END", "DECLARE x int; BEGIN FOREACH x IN ARRAY ARRAY[w()] LOOP END LOOP; END",
			"DECLARE r record; BEGIN FOR r IN UPDATE a SET n = 1 RETURNING n LOOP END LOOP; END", "BEGIN ASSERT true, w(); END",
			"BEGIN NULL; EXCEPTION WHEN division_by_zero OR SQLSTATE '22012' THEN INSERT INTO a VALUES (1); END",
			"DECLARE x int; BEGIN INSERT INTO a VALUES (1) RETURNING n INTO x; END", "DECLARE x int[]; BEGIN x[w()] = 1; END",
			"BEGIN RAISE USING MESSAGE = w(); END", "BEGIN RAISE EXCEPTION '%', w(); END", "BEGIN RETURN NEXT w(); END", "BEGIN TRUNCATE a; END",
			"BEGIN DECLARE x int; BEGIN END; DELETE FROM a; END", "DECLARE x CONSTANT loud = 1; BEGIN END", "DECLARE x typed.n%TYPE; BEGIN END",
			"DECLARE r typed; BEGIN r.n := 1; END", "DECLARE d date; BEGIN PERFORM d ILIKE d; END",
			"BEGIN INSERT INTO a SELECT 1 FROM abs(1) ON CONFLICT (n) DO UPDATE SET n = 1, m = 2; END",
		},
		"+a +nested": {"BEGIN INSERT INTO nested VALUES (ROW(1)); END"},
		"b +a":       {"DECLARE x record; BEGIN PERFORM x.at FROM b; END"},
		"+b":         {"DECLARE x int; BEGIN CALL p(x); END"},
		"volatile":   {"BEGIN RAISE NOTICE 'hello'; END", "BEGIN PERFORM random(); END", "BEGIN PERFORM CURRENT_DATE; END"},
		"locks": {
			"BEGIN SET LOCAL a.b = 1; END", "BEGIN LOCK a; END", "DECLARE c refcursor; x int; BEGIN FETCH NEXT FROM c INTO x; END",
			"BEGIN SET CONSTRAINTS ALL DEFERRED; END", "BEGIN PERFORM set_config('app.' || 'x', '', true); END",
		},
		"a locks":  {"DECLARE c refcursor; BEGIN OPEN c FOR TABLE a; END", "BEGIN PERFORM FROM a x FOR UPDATE OF x, x; END"},
		"state":    {"BEGIN SET a.b = 1; END", "BEGIN PERFORM pg_advisory_lock(1); END", "BEGIN LISTEN x; END"},
		"+* reset": {"BEGIN TRUNCATE a CASCADE; END"},
		"doubt": {
			"BEGIN EXECUTE 'SELECT 1'; END", "BEGIN RETURN QUERY EXECUTE 'SELECT 1'; END", "DECLARE c refcursor; BEGIN OPEN c FOR EXECUTE ''; END",
			"DECLARE r record; BEGIN FOR r IN EXECUTE '' LOOP END LOOP; END", "BEGIN COMMIT; END", "BEGIN CREATE TEMP TABLE t (); END",
			"BEGIN DROP TABLE a; END", "BEGIN SET LOCAL ROLE x; END", "BEGIN PERFORM FROM nowhere; END", "BEGIN PERFORM FROM a, (b JOIN nowhere ON true); END",
			"BEGIN DELETE FROM a USING nowhere; END", "BEGIN DELETE FROM nowhere; END", "BEGIN PERFORM nothing(1); END", "BEGIN DO 'BEGIN END'; END",
			"BEGIN SET CONSTRAINTS ALL IMMEDIATE; END",
		},
	} {
		for _, body := range bodies {
			d.Catalog = New(nil)
			d.exec("CREATE OR REPLACE FUNCTION f() RETURNS SETOF int IMMUTABLE LANGUAGE plpgsql AS $body$" + body + "$body$")
			assert.Equal(t, want, d.effects("SELECT f()"), body)
		}
	}
}

func TestOnlyABodyThatCouldRunDDLMayAlter(t *testing.T) {
	d := open(t, "CREATE FUNCTION run(text) RETURNS void LANGUAGE plpgsql AS 'BEGIN EXECUTE $1; END'")
	for body, want := range map[string]bool{
		"-- create a row\nRAISE 'cannot drop it'": false, "/* create it */ EXECUTE 'SELECT 1'": false,
		"EXECUTE 'CREATE TABLE t ()'": true, "ALTER TABLE t ADD n int": true, `PERFORM run(E'CREATE\nTABLE t ()')`: true,
	} {
		d.Catalog = New(nil)
		d.exec("CREATE OR REPLACE FUNCTION f() RETURNS void LANGUAGE plpgsql AS $$ BEGIN " + body + "; END $$")
		require.Equal(t, want, d.judge("SELECT f()").MayAlter, body)
	}
}

// logs returns DDL for a table, and for a trigger that writes to it.
func logs(table, when, rest string) string {
	return fmt.Sprintf(`CREATE TABLE %[1]s (n int);
		CREATE FUNCTION %[1]s() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN INSERT INTO %[1]s VALUES (1); RETURN NEW; END';
		CREATE TRIGGER %[1]s %[2]s %[3]s EXECUTE FUNCTION %[1]s();`, table, when, rest)
}

func TestATriggerCountsOnlyForWhatCanFireIt(t *testing.T) {
	const row = "FOR EACH ROW"
	d := open(t, `CREATE EXTENSION moddatetime; CREATE EXTENSION lo;
		CREATE TABLE t (id int PRIMARY KEY, n int, m int); CREATE VIEW v AS SELECT id, n AS other FROM t; CREATE VIEW front AS TABLE t;
		CREATE TABLE kid (id int REFERENCES t ON DELETE SET NULL ON UPDATE CASCADE);
		CREATE TABLE whole (id int) PARTITION BY LIST (id); CREATE TABLE part PARTITION OF whole DEFAULT;`+
		logs("ins", "AFTER INSERT ON t", row)+logs("del", "BEFORE DELETE ON t", "")+logs("upd", "AFTER UPDATE OF n ON t", row)+
		logs("cut", "AFTER TRUNCATE ON t", "")+logs("chain", "AFTER INSERT ON ins", row)+logs("orphan", "AFTER UPDATE OF id ON kid", row)+
		logs("moved", "AFTER DELETE ON whole", row)+logs("stand_in", "INSTEAD OF DELETE ON front", row)+
		logs("off", "AFTER INSERT ON kid", row)+logs("replica", "AFTER INSERT ON kid", row)+`
		ALTER TABLE kid DISABLE TRIGGER off, ENABLE REPLICA TRIGGER replica;
		CREATE TABLE page (slug text UNIQUE, title text, hits int, at timestamp, words tsvector);
		CREATE TABLE link (slug text REFERENCES page (slug) ON UPDATE CASCADE);
		CREATE TRIGGER a BEFORE UPDATE ON page FOR EACH ROW EXECUTE FUNCTION moddatetime(at);
		CREATE TRIGGER b BEFORE UPDATE ON page FOR EACH ROW EXECUTE FUNCTION tsvector_update_trigger(words, 'pg_catalog.simple', title);
		CREATE TABLE post (slug text UNIQUE, title text); CREATE TABLE cite (slug text REFERENCES post (slug) ON UPDATE CASCADE);
		CREATE FUNCTION slug() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN SELECT lower(NEW.title) INTO NEW.slug; RETURN NEW; END';
		CREATE TRIGGER slug BEFORE UPDATE ON post FOR EACH ROW EXECUTE FUNCTION slug();
		CREATE TABLE sum (n int, twice int GENERATED ALWAYS AS (2 * n) STORED UNIQUE); CREATE TABLE half (n int REFERENCES sum (twice) ON UPDATE CASCADE);
		CREATE TABLE blobs (o oid); CREATE TRIGGER g BEFORE DELETE ON blobs FOR EACH ROW EXECUTE FUNCTION lo_manage(o);
		CREATE TABLE bulk (n int); CREATE TABLE ruled (n int); CREATE RULE r AS ON DELETE TO ruled DO ALSO INSERT INTO bulk SELECT n FROM cut;
		CREATE FUNCTION copies() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN INSERT INTO bulk TABLE added; RETURN NULL; END';
		CREATE TRIGGER g AFTER INSERT ON bulk REFERENCING NEW TABLE AS added EXECUTE FUNCTION copies()`)
	for query, want := range map[string]string{
		"INSERT INTO t VALUES (1)":                                "+chain +ins +t",
		"COPY t FROM STDIN":                                       "+chain +ins +t",
		"UPDATE t SET m = n WHERE id = 1 RETURNING m, n, id":      "+t",
		"UPDATE t SET m = 1, n = 2":                               "+t +upd",
		"UPDATE t SET (m, id) = (1, 2)":                           "+kid +orphan +t",
		"DELETE FROM t":                                           "+del +kid +orphan +t",
		"TRUNCATE TABLE kid, ONLY t":                              "+cut +kid +t",
		"INSERT INTO t TABLE t ON CONFLICT DO UPDATE SET n = 1":   "+chain +ins +t +upd",
		"MERGE INTO t USING cut ON true WHEN MATCHED THEN DELETE": "+del +kid +orphan +t",
		"UPDATE v SET other = 1":                                  "+kid +orphan +t +upd +v",
		"DELETE FROM front":                                       "+front +stand_in",
		"INSERT INTO whole VALUES (1)":                            "+part +whole",
		"UPDATE whole SET id = 2":                                 "+moved +part +whole",
		"DELETE FROM part":                                        "+moved +part",
		"INSERT INTO kid VALUES (1)":                              "+kid +replica",
		"UPDATE page SET hits = 1":                                "+page",
		"UPDATE post SET title = 'x'":                             "+cite +post",
		"UPDATE sum SET n = 1":                                    "+half +sum",
		"DELETE FROM blobs":                                       "+* reset",
		"INSERT INTO ruled VALUES (1)":                            "+ruled",
		"DELETE FROM ruled":                                       "+bulk +ruled",
	} {
		effects := d.effects(query)
		assert.Equal(t, want, effects[strings.Index(effects, "+"):], query)
	}
}

func TestAFunctionHidesALaterOneOnlyIfItCanTakeTheCall(t *testing.T) {
	const harmless, writes = " RETURNS int LANGUAGE sql AS 'SELECT 1';", " RETURNS int LANGUAGE sql AS 'DELETE FROM log RETURNING 1';"
	d := open(t, "CREATE SCHEMA a; CREATE TABLE log ();"+
		"CREATE FUNCTION a.f(y int)"+harmless+"CREATE FUNCTION f(x int DEFAULT 1)"+writes+
		"CREATE FUNCTION a.v(int[])"+harmless+"CREATE FUNCTION v(VARIADIC int[])"+writes)
	for call, want := range map[string]string{"f(1)": "", "f()": "+log", "f(x => 1)": "+log", "v(1)": "+log"} {
		assert.Equal(t, want, d.effects("SELECT "+call, "a"), call)
	}
}

func TestNamesInABodyAreFoundAsTheServerFindsThem(t *testing.T) {
	role := testdb.Role(t)
	fill := strings.NewReplacer("BODY", "LANGUAGE plpgsql AS 'BEGIN RETURN count(*) FROM m; END'", "ROLE", role)
	d := open(t, fill.Replace(`CREATE SCHEMA private; CREATE SCHEMA ROLE AUTHORIZATION ROLE;
		CREATE TABLE m (); CREATE TABLE private.m (); CREATE TABLE ROLE.m ();
		CREATE FUNCTION own() RETURNS int SET search_path = private, public BODY;
		CREATE FUNCTION barred() RETURNS int SECURITY DEFINER SET search_path = private, public BODY;
		CREATE FUNCTION mine() RETURNS int SECURITY DEFINER SET search_path = "$user", public BODY;
		CREATE FUNCTION inherits() RETURNS int SECURITY DEFINER BODY;
		CREATE FUNCTION nowhere() RETURNS int SET search_path = '' BODY;
		ALTER FUNCTION barred OWNER TO ROLE; ALTER FUNCTION mine OWNER TO ROLE; ALTER FUNCTION inherits OWNER TO ROLE;
		CREATE TABLE t ();
		CREATE FUNCTION late() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN DELETE FROM m; RETURN NULL; END';
		CREATE CONSTRAINT TRIGGER late AFTER DELETE ON t INITIALLY DEFERRED FOR EACH ROW EXECUTE FUNCTION late();
		CREATE FUNCTION empties() RETURNS void SET search_path = private LANGUAGE sql AS 'DELETE FROM public.t'`))
	for call, want := range map[string]string{
		"own": "private.m", "barred": "m", "mine": role + ".m", "nowhere": "doubt", "empties": "+m +private.m +t",
	} {
		assert.Equal(t, want, d.effects("SELECT "+call+"()"), call)
	}
	require.Equal(t, "m", d.effects("SELECT inherits()", "private"))
}
