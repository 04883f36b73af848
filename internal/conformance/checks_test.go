package conformance

import (
	"context"
	"fmt"
	"net/url"
	"strings"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/stretchr/testify/require"

	"github.com/dblease/dblease/internal/testdb"
	"github.com/dblease/dblease/lease"
	"github.com/dblease/dblease/pool"
	"github.com/dblease/dblease/pool/postgres"
)

// What dblease asks about the schema never hurts a user's statement.

// questions counts the round trips in which the pool has asked about its schema.
func questions(proxy *testdb.Proxy) int { return strings.Count(proxy.Sent(), "SET LOCAL jit") }

// awaitCached waits until the pool caches a read.
func (f *fixture) awaitCached(wrap func(context.Context) context.Context, query string) {
	testdb.Until(f.t, query+" is cached", func() (cached bool) {
		f.request(func(ctx context.Context) { cached = f.cached(wrap(ctx), query) })
		return cached
	})
}

func unchanged(ctx context.Context) context.Context { return ctx }

func TestPromise19AServerThatRefusesQuestionsWorksAsAPlainPool(t *testing.T) {
	t.Parallel()
	for _, what := range []string{"SELECT ON pg_proc", "EXECUTE ON FUNCTION current_schemas"} {
		t.Run(what, func(t *testing.T) {
			t.Parallel()
			role := testdb.Role(t)
			proxy := testdb.Through(t, testdb.Postgres.URL(t))
			testdb.Admin(t, proxy.URL, "GRANT ALL ON SCHEMA public TO PUBLIC; REVOKE "+what+" FROM PUBLIC")
			f := open(t, testdb.Postgres, pool.Config{URL: testdb.With(proxy.URL, "role="+url.QueryEscape(role)), Size: 1})
			began := time.Now()
			for i := range 30 {
				f.request(func(ctx context.Context) {
					f.tx(ctx, func(ctx context.Context) {
						f.exec(ctx, addUser, fmt.Sprint("user", i))
						require.Equal(t, fmt.Sprint(4+i), f.text(ctx, count))
					})
					require.False(t, f.cached(ctx, count))
					require.True(t, f.Yield(ctx))
				})
			}
			require.LessOrEqual(t, questions(proxy), 6+3*int(time.Since(began).Seconds()))
			require.Equal(t, 1, strings.Count(f.log.String(), "refused to say"))

			testdb.Admin(t, proxy.URL, "GRANT "+what+" TO PUBLIC")
			f.awaitCached(unchanged, count)
		})
	}
}

func TestPromise19AQuestionThatFailsSpoilsNoTransaction(t *testing.T) {
	t.Parallel()
	role := testdb.Role(t)
	f := open(t, testdb.Postgres, pool.Config{Size: 1}, withSettings())
	f.MustExec("GRANT ALL ON users TO PUBLIC; REVOKE SELECT ON pg_proc FROM PUBLIC")
	f.tx(with(t.Context(), "role", role, "statement_timeout", "77s"), func(ctx context.Context) {
		f.exec(ctx, "DELETE FROM users WHERE id = 1")
		require.Equal(t, "77s 2", f.text(ctx, "SELECT current_setting('statement_timeout') || ' ' || count(*) FROM users"))
	})
	require.Equal(t, []string{"bob", "cy"}, f.names())
}

func TestPromise19ACheckThatCannotEndHoldsNothingUp(t *testing.T) {
	t.Parallel()
	f := open(t, testdb.Postgres, pool.Config{Size: 2})
	f.MustExec("CREATE TABLE log (n int)")
	f.awaitCached(unchanged, count)
	blocker := f.outside().MustBegin()
	blocker.MustExec("LOCK pg_catalog.pg_policy")
	testdb.Until(t, "nothing is cached", func() (stopped bool) {
		f.request(func(ctx context.Context) { stopped = !f.cached(ctx, count) })
		return stopped
	})
	f.exec(t.Context(), addUser, "di")
	require.Equal(t, "4", f.text(t.Context(), count))
	require.NoError(t, blocker.Rollback())
	f.awaitCached(unchanged, count)
	require.Empty(t, f.log.String())
}

// hurried is a context that always has a moment left, and never ends.
type hurried struct{ context.Context } //nolint:containedctx // it is a context

func (hurried) Deadline() (time.Time, bool) { return time.Now().Add(50 * time.Millisecond), true }

func hurry(ctx context.Context) context.Context { return hurried{ctx} }

func TestPromise19ACallWithLittleTimeLeavesQuestionsToTheBackground(t *testing.T) {
	t.Parallel()
	type requestKey struct{}
	p, err := postgres.Open(context.WithValue(t.Context(), requestKey{}, true), pool.Config{URL: testdb.Postgres.URL(t), Size: 1},
		postgres.Configure(func(config *pgxpool.Config) {
			config.PrepareConn = func(ctx context.Context, _ *pgx.Conn) (bool, error) { return ctx.Value(requestKey{}).(bool), nil }
		}))
	require.NoError(t, err)
	f := &fixture{DB: lease.New(p), Backend: testdb.Postgres, t: t}
	defer f.Close()
	ofRequest := func(ctx context.Context) context.Context { return hurry(context.WithValue(ctx, requestKey{}, true)) }
	f.exec(ofRequest(t.Context()), "CREATE TABLE t (n int); CREATE VIEW v AS SELECT count(*)::float8 AS n FROM t")
	f.text(ofRequest(t.Context()), "SELECT 1") // the connection is made, so that no later dial meets the deadline
	f.request(func(ctx context.Context) { require.False(t, f.cached(ofRequest(ctx), "TABLE v")) })
	f.awaitCached(ofRequest, "TABLE v")

	f.url = p.Info().Config.URL
	f.outside().MustExec("CREATE OR REPLACE VIEW v AS SELECT random() AS n")
	<-time.After(2 * time.Second) // the promise is about this very time
	checkouts := f.LeaseStats().Checkouts
	for range 20 {
		f.request(func(ctx context.Context) { require.False(t, f.cached(ofRequest(ctx), "TABLE v")) })
	}
	f.awaitInUse(0)
	require.Equal(t, checkouts+20, f.LeaseStats().Checkouts, "the pool's own work is not counted")
}

func TestManyTenantsWarmUpAndStayWarm(t *testing.T) {
	t.Parallel()
	const tenants, width = 450, 41
	proxy := testdb.Through(t, testdb.Postgres.URL(t))
	f := open(t, testdb.Postgres, pool.Config{URL: proxy.URL, Size: 1}, withSettings())
	var columns []string
	for i := range width {
		columns = append(columns, fmt.Sprint("c", i))
	}
	f.MustExec(fmt.Sprintf(`DO $$ BEGIN FOR i IN 1..%d LOOP
		EXECUTE format('CREATE SCHEMA t%%s CREATE TABLE wide (%s int)', i); END LOOP; END $$`, tenants, strings.Join(columns, " int, ")))
	query := "SELECT count(u." + strings.Join(columns, " + u.") + ") FROM wide u"
	round := func() {
		for i := range tenants {
			f.text(with(t.Context(), "search_path", fmt.Sprint("t", i+1)), query)
		}
	}
	round()
	round()
	learnt := strings.Count(proxy.Sent(), "json_build_object")
	round()
	require.Equal(t, learnt, strings.Count(proxy.Sent(), "json_build_object"))
}

func TestNeitherACommentNorAMissingTableCausesChecks(t *testing.T) {
	t.Parallel()
	proxy := testdb.Through(t, testdb.Postgres.URL(t))
	f := open(t, testdb.Postgres, pool.Config{URL: proxy.URL, Size: 1})
	f.MustExec("CREATE FUNCTION f() RETURNS int LANGUAGE plpgsql AS 'BEGIN /* create a row */ RETURN 1; END'")
	work := func() {
		f.text(t.Context(), "SELECT f()")
		require.Error(t, f.try(t.Context(), "TABLE later"))
	}
	work()
	work()
	checks := func() int { return strings.Count(proxy.Sent(), "pg_sequence") } // each one asks about that table
	began, checked := time.Now(), checks()
	for range 20 {
		work()
	}
	require.LessOrEqual(t, checks()-checked, 1+int(time.Since(began).Seconds()))

	f.outside().MustExec("CREATE VIEW later AS SELECT random()")
	f.request(func(ctx context.Context) { require.False(t, f.cached(ctx, "TABLE later")) })
}

func TestPromise19TablesThatSwapNamesAreNoticed(t *testing.T) {
	t.Parallel()
	f := open(t, testdb.Postgres, pool.Config{})
	f.MustExec("CREATE TABLE a (n int); CREATE TABLE b (n int); CREATE VIEW v AS SELECT count(*) FROM a")
	f.MustExec("INSERT INTO a VALUES (1)")
	f.MustExec("INSERT INTO b VALUES (1)")
	f.outside().MustExec("ALTER TABLE a RENAME TO c; ALTER TABLE b RENAME TO a; ALTER TABLE c RENAME TO b")
	<-time.After(2 * time.Second) // the promise is about this very time
	require.True(t, f.outdates("TABLE v", func() { f.MustExec("INSERT INTO b VALUES (1)") }))
}
