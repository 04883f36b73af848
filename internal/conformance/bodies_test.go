package conformance

import (
	"context"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/dblease/dblease/internal/testdb"
	"github.com/dblease/dblease/pool"
)

// A trigger or a function costs only what its body does.

// outdates reports whether some work makes another request ask the database again for a read.
func (f *fixture) outdates(read string, work func()) (outdated bool) {
	f.request(func(ctx context.Context) {
		require.True(f.t, f.cached(ctx, read), read)
		hits := f.Totals(ctx).CacheHits
		work()
		f.text(ctx, read)
		outdated = f.Totals(ctx).CacheHits == hits
	})
	return outdated
}

func TestPromise12BodiesAreJudgedByWhatTheyDo(t *testing.T) {
	t.Parallel()
	f := open(t, testdb.Postgres, pool.Config{})
	f.MustExec(`CREATE EXTENSION moddatetime; CREATE TABLE log (n int);
		CREATE TABLE posts AS SELECT 1 AS n, now() AS updated_at; CREATE TABLE pages AS TABLE posts;
		CREATE FUNCTION touch() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN NEW.updated_at = now(); RETURN NEW; END';
		CREATE TRIGGER touch BEFORE UPDATE ON posts FOR EACH ROW EXECUTE FUNCTION touch();
		CREATE TRIGGER touch BEFORE UPDATE ON pages FOR EACH ROW EXECUTE FUNCTION moddatetime(updated_at);
		CREATE FUNCTION reads() RETURNS int LANGUAGE plpgsql AS 'BEGIN RETURN count(*) FROM users; END';
		CREATE FUNCTION logs() RETURNS int LANGUAGE plpgsql AS 'BEGIN INSERT INTO log VALUES (1); RETURN 1; END';
		CREATE PROCEDURE note() LANGUAGE plpgsql AS 'BEGIN PERFORM logs(); END';
		CREATE FUNCTION lies() RETURNS float8 IMMUTABLE LANGUAGE plpgsql AS 'BEGIN RETURN random(); END';
		CREATE FUNCTION sets() RETURNS text IMMUTABLE LANGUAGE plpgsql AS $$ BEGIN RETURN set_config('a.b', 'c', false); END $$`)
	f.requireVerdicts(map[verdict][]string{
		plain:    {"SELECT reads()", "SELECT timezone('utc', updated_at) FROM posts"},
		uncached: {"SELECT lies()", "SELECT timezone('utc', now())"},
		writes:   {"SELECT logs()"},
		pins:     {"SELECT sets()"},
	})
	for _, write := range []string{"UPDATE posts SET n = 2", "UPDATE pages SET n = 2", "SELECT logs()", "CALL note()", "TRUNCATE log"} {
		require.False(t, f.outdates(count, func() { f.MustExec(write) }), write)
	}
	require.True(t, f.outdates("SELECT count(*) FROM log", func() { f.MustExec("CALL note()") }))
	require.True(t, f.outdates("SELECT reads()", func() { f.MustExec(addUser, "di") }))
}

func TestPromise11ASetOfTablesIsNeverTooSmall(t *testing.T) {
	t.Parallel()
	role := testdb.Role(t)
	f := open(t, testdb.Postgres, pool.Config{}, withSettings())
	f.MustExec(`CREATE SCHEMA private; CREATE TABLE private.members (n int); CREATE TABLE log (n int); CREATE TABLE private.log (n int);
		CREATE FUNCTION members() RETURNS int SECURITY DEFINER LANGUAGE plpgsql STABLE AS 'BEGIN RETURN count(*) FROM members; END';
		CREATE FUNCTION logs() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN INSERT INTO log VALUES (1); RETURN NULL; END';
		CREATE TABLE whole (n int) PARTITION BY LIST (n); CREATE TABLE part PARTITION OF whole DEFAULT;
		CREATE TRIGGER logs AFTER INSERT ON whole FOR EACH ROW EXECUTE FUNCTION logs();
		CREATE TABLE late (n int);
		CREATE CONSTRAINT TRIGGER logs AFTER INSERT ON late INITIALLY DEFERRED FOR EACH ROW EXECUTE FUNCTION logs()`)
	f.subtest("a definer reads a schema that its caller may not use", func(t *testing.T, ctx context.Context) {
		ctx = with(ctx, "role", role, "search_path", "public,private")
		require.True(t, f.cached(ctx, "SELECT members()"))
		f.MustExec("INSERT INTO private.members VALUES (1)")
		require.Equal(t, "1", f.text(ctx, "SELECT members()"))
	})
	require.True(t, f.outdates("SELECT count(*) FROM log", func() { f.MustExec("INSERT INTO part VALUES (1)") }))
	require.True(t, f.outdates("SELECT count(*) FROM private.log", func() {
		f.tx(t.Context(), func(ctx context.Context) {
			f.exec(ctx, "INSERT INTO late VALUES (1)")
			f.exec(ctx, "SET LOCAL search_path = private")
		})
	}))
	f.MustExec("CREATE FUNCTION moves() RETURNS int RETURN length(set_config('search_path', 'private', true))")
	for _, value := range []string{"length(set_config('search_path', 'private', true))", "moves()"} {
		require.True(t, f.outdates("SELECT count(*) FROM private.log", func() { f.MustExec("INSERT INTO part SELECT " + value) }), value)
	}

	f.MustExec(`CREATE FUNCTION watches() RETURNS event_trigger LANGUAGE plpgsql AS 'BEGIN INSERT INTO log VALUES (1); END';
		CREATE EVENT TRIGGER watches ON ddl_command_end EXECUTE FUNCTION watches()`)
	require.True(t, f.outdates("SELECT count(*) FROM log", func() {
		f.tx(t.Context(), func(ctx context.Context) { f.exec(ctx, "CREATE TEMP TABLE scratch () ON COMMIT DROP") })
	}))
}

func TestPromise19AGrantThatChangesTheSearchPathShows(t *testing.T) {
	t.Parallel()
	role, group := testdb.Role(t), testdb.Role(t)
	f := open(t, testdb.Postgres, pool.Config{}, withSettings())
	f.MustExec("CREATE SCHEMA b; CREATE TABLE b.users (n int); GRANT ALL ON users, b.users TO PUBLIC; GRANT USAGE ON SCHEMA b TO " + group)
	seesWriteTo := func(table string) {
		f.request(func(ctx context.Context) {
			ctx = with(ctx, "role", role, "search_path", "b,public")
			before := f.text(ctx, count)
			f.MustExec("INSERT INTO " + table + " DEFAULT VALUES")
			require.NotEqual(t, before, f.text(ctx, count))
		})
	}
	seesWriteTo("public.users")
	f.MustExec("GRANT " + group + " TO " + role)
	seesWriteTo("b.users")
	f.outside().MustExec("REVOKE " + group + " FROM " + role)
	<-time.After(2 * time.Second) // the promise is about this very time
	seesWriteTo("public.users")
}
