package oracle

import (
	"slices"
	"time"
)

// This file has the schemas, and the statements that programs are made of. In a text, <a> and <b> are the tenants' roles, and
// <app> is a role that is subject to row-level security. In an argument, | separates the values to choose from.
//
// A statement's words say only what the manual needs to know of it:
//
//	plain      a read whose answer is the same on every connection
//	write      it changes stored rows
//	ddl        it changes the schema
//	state      it sets connection state, as its text shows
//	hidden     it sets state through a function or a trigger
//	role, path it changes that setting
//	who        it shows the state that a trigger sets
//	last       it asks about the connection's last write
//	alone      it cannot run in a transaction
//	name       it is the name of a statement that AfterConnect has prepared
//	unclosed   it has a quote that would swallow the rest of a script
//	misfit     its arguments may not fit its parameters
//	midway     it fails after its first row, which database/sql then scans, so that a Scanner's panic would hang it
//	empty      it has no statement
//	begin, end, rollback, savepoint

const postgresSchema = `
	DROP SCHEMA IF EXISTS public, a, b CASCADE;
	CREATE SCHEMA public; CREATE SCHEMA a; CREATE SCHEMA b;
	GRANT ALL ON SCHEMA public TO PUBLIC; GRANT USAGE ON SCHEMA a TO <a>, <app>; GRANT USAGE ON SCHEMA b TO <b>, <app>;
	CREATE TABLE items (id serial PRIMARY KEY, name text UNIQUE, n int CHECK (n >= 0));
	CREATE TABLE parts (item int REFERENCES items ON DELETE CASCADE DEFERRABLE INITIALLY DEFERRED);
	CREATE VIEW totals AS SELECT count(*) AS n FROM items;
	CREATE TABLE events (at timestamptz);
	CREATE TABLE m (v int4); CREATE TABLE a.m (v int8); CREATE TABLE b.m (v float8);
	CREATE FUNCTION tenant() RETURNS text IMMUTABLE LANGUAGE sql AS $$ SELECT coalesce(current_setting('app.tenant', true), '') $$;
	CREATE TABLE notes (tenant text DEFAULT tenant(), body text);
	ALTER TABLE notes ENABLE ROW LEVEL SECURITY;
	CREATE POLICY own ON notes USING (tenant = tenant());
	CREATE FUNCTION recent() RETURNS int8 STABLE LANGUAGE plpgsql AS
		$$ BEGIN RETURN (SELECT count(*) FROM public.events WHERE at >= '2024-01-01'); END $$;
	CREATE FUNCTION configure(text, text) RETURNS text LANGUAGE plpgsql AS $$ BEGIN RETURN set_config($1, $2, false); END $$;
	CREATE FUNCTION bump() RETURNS int LANGUAGE plpgsql AS $$ BEGIN UPDATE public.items SET n = n + 1; RETURN 1; END $$;
	CREATE TABLE visits (name text);
	CREATE FUNCTION sign() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN PERFORM set_config('app.who', NEW.name, false); RETURN NEW; END $$;
	CREATE TRIGGER sign BEFORE INSERT ON visits FOR EACH ROW EXECUTE FUNCTION sign();
	CREATE FUNCTION total() RETURNS int LANGUAGE plpgsql AS $$ DECLARE s int; BEGIN SELECT sum(n) INTO s FROM public.items; RETURN s; END $$;
	CREATE FUNCTION measured() RETURNS text SECURITY DEFINER LANGUAGE plpgsql AS $$ BEGIN RETURN sum(v) FROM m; END $$;
	CREATE FUNCTION run(text) RETURNS int LANGUAGE plpgsql AS $$ BEGIN EXECUTE $1; RETURN 1; END $$;
	CREATE PROCEDURE place(int) LANGUAGE plpgsql AS $$ BEGIN INSERT INTO public.orders VALUES ($1); END $$;
	CREATE TABLE orders (item int);
	CREATE FUNCTION takes() RETURNS trigger LANGUAGE plpgsql AS
		$$ BEGIN UPDATE public.items SET n = n - 1 WHERE id = NEW.item; RETURN NEW; END $$;
	CREATE TRIGGER takes BEFORE INSERT ON orders FOR EACH ROW EXECUTE FUNCTION takes();
	CREATE FUNCTION measures() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN INSERT INTO m VALUES (1); RETURN NULL; END $$;
	CREATE CONSTRAINT TRIGGER measures AFTER UPDATE ON orders INITIALLY DEFERRED FOR EACH ROW EXECUTE FUNCTION measures();
	GRANT ALL ON ALL TABLES IN SCHEMA public, a, b TO PUBLIC; GRANT ALL ON ALL SEQUENCES IN SCHEMA public TO PUBLIC;`

const postgresRows = `
	DELETE FROM items; DELETE FROM events; DELETE FROM m; DELETE FROM a.m; DELETE FROM b.m; DELETE FROM notes; DELETE FROM visits;
	DELETE FROM orders; INSERT INTO orders VALUES (9);
	INSERT INTO items VALUES (1, 'ann', 1), (2, 'bob', 0); SELECT setval('items_id_seq', 2);
	INSERT INTO events VALUES ('2023-12-31 20:00Z');
	INSERT INTO a.m VALUES (1); INSERT INTO b.m VALUES (0.5);
	INSERT INTO notes VALUES ('a', 'of a'), ('b', 'of b')`

// sqliteSchema runs on plain modernc, with storedTime as its argument.
const sqliteSchema = `
	CREATE TABLE items (id INTEGER PRIMARY KEY, name TEXT UNIQUE, n INT CHECK (n >= 0));
	CREATE TABLE parts (item INT REFERENCES items ON DELETE CASCADE DEFERRABLE INITIALLY DEFERRED);
	CREATE VIEW totals AS SELECT count(*) AS n FROM items;
	CREATE TABLE events (at DATETIME UNIQUE);
	CREATE TABLE visits (name TEXT);
	CREATE TRIGGER counts AFTER INSERT ON visits BEGIN UPDATE items SET n = n + 1; END;
	CREATE TABLE tags (name TEXT PRIMARY KEY) WITHOUT ROWID;
	CREATE VIRTUAL TABLE search USING fts5 (body);
	INSERT INTO items VALUES (1, 'ann', 1), (2, 'bob', 0);
	INSERT INTO events VALUES (?)`

func storedTime() time.Time { return time.Date(2026, 3, 1, 9, 0, 0, 0, time.UTC) }

// preparedNames are the statements that each connection to PostgreSQL prepares as it opens.
func preparedNames() map[string]string {
	return map[string]string{
		"addRow":   "INSERT INTO public.items (name, n) VALUES ($1, 0)",
		"get-item": "SELECT name FROM public.items WHERE id = $1",
	}
}

const (
	names = "'ann'|'cy'|'di'|'ed'|NULL"
	ids   = "1|2|3|4"

	showTenant = "SELECT current_user || current_setting('search_path') || coalesce(current_setting('app.tenant', true), '')"
)

func of(is, text string, args ...string) statement { return statement{text, args, is} }

// A topic is statements that bear on each other. Each program is made of a few topics, so that its statements meet.
type topic []statement

func commonTopics() []topic {
	return []topic{{
		of("plain", "SELECT name FROM items WHERE id = $1", ids),
		of("plain", "SELECT * FROM items ORDER BY id"),
		of("plain", "SELECT n FROM totals"),
		of("write", "INSERT INTO items (name, n) VALUES ($1, 1)", names),
		of("write", "INSERT INTO items (name, n) VALUES ($1, 2) RETURNING id", names),
		of("write", "UPDATE items SET n = n + 1 WHERE id = $1", ids),
		of("write", "DELETE FROM items WHERE id = $1", ids),
	}, {
		of("plain", "SELECT count(*) FROM parts JOIN items ON id = item"),
		of("plain", "SELECT count(*) FROM parts"),
		of("write", "INSERT INTO parts VALUES ($1)", ids),
		of("write", "DELETE FROM items WHERE id = $1 RETURNING name", ids),
	}, {
		of("begin", "BEGIN"), of("end", "COMMIT"), of("end rollback", "ROLLBACK"),
		of("write", "INSERT INTO items (name) VALUES ($1)", names),
		of("plain", "SELECT count(*) FROM items"),
	}, {
		of("begin", "BEGIN"), of("end", "END"),
		of("savepoint", "SAVEPOINT s"), of("savepoint", "ROLLBACK TO s"), of("savepoint", "RELEASE s"),
		of("write", "UPDATE items SET n = n + 1"),
		of("plain", "SELECT sum(n) FROM items"),
	}, {
		of("ddl", "ALTER TABLE items ADD COLUMN note TEXT"), of("ddl", "ALTER TABLE items DROP COLUMN note"),
		of("ddl", "CREATE TABLE extra (v INT)"), of("ddl", "DROP TABLE extra"),
		of("write", "INSERT INTO extra VALUES ($1)", ids),
		of("plain", "SELECT count(*) FROM extra"),
		of("plain", "SELECT * FROM items WHERE id = $1", ids),
	}, {
		of("state", "CREATE TEMP TABLE scratch (v INT)"), of("state", "CREATE TEMP TABLE parts (item INT)"),
		of("write", "INSERT INTO scratch VALUES ($1)", ids), of("write", "INSERT INTO parts VALUES ($1)", "1|2"),
		of("", "SELECT count(*) FROM scratch"), of("", "SELECT count(*) FROM parts"),
	}, {
		of("empty", ""), of("empty", "-- nothing"), of("empty", ";"), of("write alone", "VACUUM"),
		of("plain", "VALUES (1, 'x', NULL, 2.5)"), of("plain", "SELECT id FROM items WHERE id > 99"),
	}}
}

func postgresTopics() []topic {
	const since = "SELECT count(*) FROM events WHERE at >= '2024-01-01'"
	return slices.Concat(commonTopics(), []topic{{
		of("", "SELECT body FROM notes ORDER BY body"),
		of("", "SELECT count(*) FROM notes WHERE body <> $1", names),
		of("", "SELECT coalesce(current_setting('app.tenant', true), '') || $1", "'!'"),
		of("write", "INSERT INTO notes (body) VALUES ($1) RETURNING tenant", names),
	}, {
		of("", "SELECT v::text FROM m ORDER BY v"), of("", "SELECT sum(v)::text FROM a.m"), of("", "SELECT current_user::text"),
		of("write", "INSERT INTO m VALUES ($1)", "7|2.5"),
		of("state role", "SET ROLE <a>"), of("role", "SET LOCAL ROLE <b>"), of("state role", "RESET ROLE"),
		of("state path", "SET search_path = b, public"), of("path", "SELECT set_config('search_path', 'a, public', true)"),
		of("hidden path", "SELECT public.configure('search_path', 'b, public')"),
	}, {
		of("", since), of("", "SELECT recent()"), of("plain", "SELECT 'now'::timestamptz >= $1", "began"),
		of("state", "SET TIME ZONE 'Asia/Tokyo'"), of("", "SET LOCAL timezone = 'Asia/Tokyo'"),
		of("hidden", "SELECT configure('timezone', 'Asia/Tokyo')"),
	}, {
		of("", "SELECT coalesce(current_setting('app.mark', true), '')"), of("", "SHOW work_mem"),
		of("state", "SET app.mark = 'set'"), of("state", "SELECT set_config('app.mark', $1, false)", names),
		of("", "SELECT set_config('app.mark', 'local', true)"), of("state", "SET work_mem = '77kB'"),
		of("hidden", "SELECT configure('app.mark', 'hidden')"), of("", "SELECT current_user::text"),
	}, {
		of("write hidden", "INSERT INTO visits VALUES ($1)", "'ann'|'cy'"),
		of("who", "SELECT coalesce(current_setting('app.who', true), '')"),
		of("write", "SELECT bump()"), of("write", "DO $$ BEGIN PERFORM bump(); END $$"),
		of("plain", "SELECT sum(n) FROM items"), of("", "SELECT n FROM items WHERE id = 1 FOR UPDATE"),
	}, {
		of("write", "INSERT INTO orders VALUES ($1)", ids), of("write", "CALL place($1)", ids), of("write", "UPDATE orders SET item = 1"),
		of("write", "SELECT run('UPDATE public.items SET n = 7')"), of("path", "SET LOCAL search_path = a, public"),
		of("plain", "SELECT total()"), of("", "SELECT measured()"), of("", "SELECT count(*) FROM m"),
	}, {
		of("last", "SELECT lastval()"), of("last", "SELECT currval('items_id_seq')"),
		of("write", "INSERT INTO items (n) VALUES (1)"), of("write", "UPDATE items SET n = 1"),
	}, {
		of("state", "PREPARE mine AS SELECT count(*) FROM items"), of("", "EXECUTE mine"), of("state", "DEALLOCATE mine"),
		of("state", "SELECT pg_try_advisory_lock(pg_backend_pid())"), of("state", "LISTEN news"),
		of("", "SELECT count(*) FROM pg_locks WHERE locktype = 'advisory' AND pid = pg_backend_pid()"),
		of("", "SELECT count(*) FROM pg_listening_channels()"),
	}, {
		of("name write", "addRow", names), of("name", "get-item", ids), of("plain", "SELECT count(*) FROM items"),
	}, {
		of("begin", "BEGIN ISOLATION LEVEL SERIALIZABLE"), of("begin", "START TRANSACTION READ ONLY"), of("end", "COMMIT"),
		of("", "SET TRANSACTION READ WRITE"), of("", "SET TRANSACTION ISOLATION LEVEL REPEATABLE READ"), of("", "SHOW transaction_isolation"),
		of("write", "UPDATE items SET n = n + 1"), of("plain", "SELECT sum(n) FROM items"),
	}})
}

func sqliteTopics() []topic {
	return slices.Concat(commonTopics(), []topic{{
		of("state", "PRAGMA cache_size = 77"), of("", "PRAGMA cache_size"), of("", "SELECT count(*) FROM sqlite_temp_schema"),
		of("state", "ATTACH ':memory:' AS extra"), of("", "SELECT count(*) FROM pragma_database_list WHERE name = 'extra'"),
		of("", "SELECT tenant FROM me"),
	}, {
		of("last", "SELECT last_insert_rowid()"), of("last", "SELECT changes()"),
		of("write", "INSERT INTO items (name) VALUES ($1) ON CONFLICT DO NOTHING", names),
		of("write", "INSERT INTO items (name) VALUES ($1) ON CONFLICT (name) DO UPDATE SET n = 5", names),
		of("write", "INSERT INTO visits VALUES ('x'), ('y'), ('z')"), of("write", "INSERT OR IGNORE INTO tags VALUES ($1)", names),
	}, {
		of("write", "INSERT INTO search VALUES ($1)", names), of("plain", "SELECT count(*) FROM search WHERE search MATCH 'ann'"),
		of("write", "INSERT INTO visits VALUES ($1)", names), of("plain", "SELECT sum(n) FROM items"),
		of("write ddl", "PRAGMA user_version = 7"), of("plain", "PRAGMA user_version"),
	}, {
		of("plain", "SELECT count(*) FROM events WHERE at = $1", "stored"), of("write", "INSERT INTO events VALUES ($1)", "stored"),
		of("write", "DELETE FROM events"),
	}, {
		of("begin", "BEGIN IMMEDIATE"), of("end", "COMMIT"), of("end rollback", "ROLLBACK"),
		of("write", "INSERT OR ROLLBACK INTO items (name) VALUES ($1)", names), of("plain", "SELECT count(*) FROM items"),
	}})
}

// failures are statements that fail, on one backend at least.
func failures() topic {
	return topic{
		of("", "SELEC 1"), of("", "SELECT FROM WHERE $1", "1"), of("unclosed", "SELECT 'unclosed"),
		of("plain", "SELECT * FROM nowhere"), of("write", "UPDATE nowhere SET n = $1", ids),
		of("write", "INSERT INTO items (name) VALUES ('twice'), ('twice')"),
		of("write", "INSERT INTO items (name, n) VALUES ($1, -1) RETURNING id", names),
		of("write", "INSERT INTO parts VALUES (99)"),
		of("plain misfit", "SELECT name FROM items WHERE id = $1", "unencodable|99999999999|'x'"),
		of("write misfit", "UPDATE items SET n = $1", "unencodable"),
		of("plain misfit", "SELECT name FROM items WHERE id = $1"),
		of("plain midway", "SELECT abs(-9223372036854775807 - column1) FROM (VALUES (0), (1)) AS v"),
	}
}

// migrations are what another process may do to the schema.
func migrations() topic {
	return topic{
		of("ddl", "ALTER TABLE items ADD COLUMN added INT"),
		of("ddl", "DROP VIEW totals; CREATE VIEW totals AS SELECT 'none' AS n"),
	}
}
