package dblease_test

import (
	"net/url"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/dblease/dblease"
	dberrors "github.com/dblease/dblease/errors"
	"github.com/dblease/dblease/internal/testdb"
	"github.com/dblease/dblease/lease"
	"github.com/dblease/dblease/lease/jobs"
	"github.com/dblease/dblease/pool"
	"github.com/dblease/dblease/pool/postgres"
	"github.com/dblease/dblease/reqcache"
)

func open(t *testing.T, address string) *lease.DB {
	t.Helper()
	db, err := dblease.Open(t.Context(), pool.Config{URL: address})
	require.NoError(t, err, address)
	t.Cleanup(func() { require.NoError(t, db.Close()) })
	return db
}

func ask(t *testing.T, db *lease.DB, query string) (answer string) {
	t.Helper()
	require.NoError(t, db.Get(&answer, query))
	return answer
}

func TestVariables(t *testing.T) {
	t.Setenv("DATABASE_URL", " sqlite::memory: ")
	t.Setenv("DATABASE_POOL_SIZE", " 3 ")
	t.Setenv("DATABASE_POOL_TIMEOUT_MS", "0")
	t.Setenv("DATABASE_BUSY_TIMEOUT_MS", "")
	t.Setenv("DATABASE_POOL_RECLAIM_MS", "20")
	db, err := dblease.OpenEnv(t.Context())
	require.NoError(t, err)
	defer db.Close()
	cfg := db.Info().Config
	require.Equal(t, pool.Config{
		URL: "sqlite::memory:", Size: 3, Timeout: -1, BusyTimeout: 5 * time.Second, ReclaimIdle: 20 * time.Millisecond, Shards: 1,
	}, cfg)
}

func TestABadSettingNamesItsCauseAndNoPassword(t *testing.T) {
	const server = "postgres://app:hunter2@127.0.0.1:1/app"
	dir := t.TempDir()
	require.NoError(t, os.WriteFile(filepath.Join(dir, "text"), []byte(strings.Repeat("no database ", 100)), 0o600))
	for _, c := range []struct{ variable, value, want string }{
		{"DATABASE_URL", "", "DATABASE_URL .* is empty"},
		{"DATABASE_URL", "mysql://app:hunter2@localhost/app", `unknown scheme "mysql"; want sqlite:`},
		{"DATABASE_URL", "sqlite:x.db?synchronus=FULL", `unknown SQLite parameter "synchronus"`},
		{"DATABASE_URL", "sqlite:x.db?_auth_pass=hunter2", `unknown SQLite parameter "_auth_pass"`},
		{"DATABASE_URL", "sqlite::memory:?_pragma=synchronus(1)", `unknown SQLite pragma "synchronus"`},
		{"DATABASE_URL", "sqlite:x.db?_sync=fulll", `synchronous is "fulll"; want one of`},
		{"DATABASE_URL", "sqlite:" + dir + "/missing/x.db", "its folder does not exist"},
		{"DATABASE_URL", "sqlite:" + dir, "it is a folder"},
		{"DATABASE_URL", "sqlite:" + dir + "/text", "file is not a database"},
		{"DATABASE_URL", server + "?pool_max_conns=9", "pool_max_conns=9, but DATABASE_POOL_SIZE .* is 2"},
		{"DATABASE_URL", server + "?sslmode=maybe", "bad sslmode"},
		{"DATABASE_URL", server + "?pgbouncer=perhaps", `pgbouncer="perhaps"`},
		{"DATABASE_URL", "postgres://app:x@hunter2@127.0.0.1:1/app", "write @ as %40"},
		{"DATABASE_URL", "postgres://app:x/hunter2@127.0.0.1:1/app", "/ as %2F"},
		{"DATABASE_URL", "postgres://app:hunter2%@127.0.0.1:1/app", "malformed"},
		{"DATABASE_URL", "host=127.0.0.1 port=x password = hunter2", "bad port"},
		{"DATABASE_URL", server, "(?s)unavailable.*refused"},
		{"DATABASE_POOL_SIZE", "0", `DATABASE_POOL_SIZE is "0"; want a whole number from 1 to 10000`},
		{"DATABASE_POOL_SIZE", server, `DATABASE_POOL_SIZE is "postgres://app:xxxxx@`},
		{"DATABASE_POOL_TIMEOUT_MS", "5s", `DATABASE_POOL_TIMEOUT_MS is "5s"; want a whole number of milliseconds`},
		{"DATABASE_BUSY_TIMEOUT_MS", "-1", `DATABASE_BUSY_TIMEOUT_MS is "-1"`},
		{"DATABASE_POOL_RECLAIM_MS", "1.5", `DATABASE_POOL_RECLAIM_MS is "1.5"`},
	} {
		t.Run(c.want, func(t *testing.T) {
			t.Chdir(dir)
			t.Setenv("DATABASE_URL", ":memory:")
			t.Setenv("DATABASE_POOL_SIZE", "2")
			t.Setenv(c.variable, c.value)
			_, err := dblease.OpenEnv(t.Context())
			require.Regexp(t, c.want, err)
			require.NotContains(t, err.Error(), "hunter2")
			require.NoFileExists(t, "x.db")
		})
	}
}

func TestAPastedMistakeIsRefusedAndCreatesNothing(t *testing.T) {
	const server = "postgres://app:hunter2@127.0.0.1:1/app"
	t.Setenv("PGHOST", "127.0.0.1")
	t.Setenv("PGPORT", "1")
	for cause, texts := range map[string][]string{
		"variable that was not": {
			"${DATABASE_URL}", "$DATABASE_URL", "%DATABASE_URL%", "${{Postgres.DATABASE_URL}}", "{{ .Values.url }}", "$(cat url)", "sqlite:${NAME}.db",
			"sqlite:$HOME/app.db", "%DB%", "%database_url%", "postgres://app:hunter2@127.0.0.1:1/${DB}", "host=$PGHOST",
		},
		"placeholder":      {"<your database url>", "[YOUR-URL]", "sqlite:<name>.db", "host=<host>"},
		"server's address": {"127.0.0.1:5432", "localhost:5432", "localhost", "[::1]:5432", "db.example.com", "app@db.example.com/app", "app:hunter2@db:5432/app"},
		"comment":          {"sqlite:app.db # local", "app.db #local", "app.db # was old.db", ":memory: # tests", server + " # local", "host=127.0.0.1 # port=2"},
		"command":          {"psql '" + server + "?sslmode=require'", "export DATABASE_URL=app.db", "sqlite3 app.db", "$ psql " + server},
		"before its URL":   {"--url " + server, "host=db dbname=" + server},
		"setting's name":   {"DB_DSN=" + server, "DB=host=db password=hunter2", "Data Source=app.db", "DATABASE_URL: app.db", "DATABASE_URL: " + server},
		"does not know":    {"PGPASSWORD=hunter2 PGHOST=db", "hostname=db password=hunter2", "DB_PATH=app.db", "Host=db Password=hunter2", "Server=db;Password=hunter2", "Filename=app.db"},
		"inside the value": {"host=127.0.0.1;port=1;password=hunter2", "postgres://127.0.0.1:1/app;password=hunter2", "host=127.0.0.1,port=1,password=hunter2"},
		"no value":         {"host=127.0.0.1 user= password=hunter2", "password= dbname=app"},
		"mixes a URL":      {"postgres://127.0.0.1:1/app password=hunter2"},
		"empty user":       {"postgres://:@:/", "postgres://@:/"},
		"%3A in its user":  {"postgres://app%3Ahunter2@127.0.0.1:1/app"},
		"more than one":    {server + "," + server},
		"quotation mark":   {"“app.db”", `sqlite:app.db"`},
		"invisible":        {"\ufeffapp.db", "app.db\nPORT=8080", "sqlite: app.db"},
		"more text":        {"app.db;", "sqlite:app.db&mode=ro", `sqlite:app.db\n`, "sqlite:app.db)", "sqlite:app.db."},
		"word or a phrase": {"undefined", "null", "changeme", "DATABASE_URL", "your database url", "process.env.DATABASE_URL", "DB_CONNECTION_STRING"},
		"look like":        {"sqlite::memory", "sqlite:memory", "app@db", "env(DATABASE_URL)", "••••••", "(null)", "5432", "~", "__DB__", "cG9zdGdyZXM6Ly9hcHBAZGIvYXBwCg=="},
	} {
		for _, text := range texts {
			t.Chdir(t.TempDir())
			db, err := dblease.Open(t.Context(), pool.Config{URL: text})
			if err == nil {
				require.NoError(t, db.Close())
			}
			if assert.ErrorContains(t, err, cause, text) {
				assert.NotContains(t, err.Error(), "hunter2")
			}
			made, _ := filepath.Glob("*")
			assert.Empty(t, made, text)
		}
	}
}

func TestAFileThatExistsOpensWhateverItsName(t *testing.T) {
	t.Chdir(t.TempDir())
	for _, name := range []string{"${DATABASE_URL}", "127.0.0.1:5432", "app.db # local", "<x>", "null"} {
		require.NoError(t, os.WriteFile(name, nil, 0o600))
		open(t, name).MustExec("CREATE TABLE t (x)")
	}
}

func TestADurationWithNoUnitIsRefused(t *testing.T) {
	for _, cfg := range []pool.Config{{Timeout: 500}, {BusyTimeout: 500}, {ReclaimIdle: 500}, {ReplicaLag: 500}} {
		cfg.URL = ":memory:"
		_, err := dblease.Open(t.Context(), cfg)
		require.ErrorContains(t, err, "500 * time.Millisecond")
	}
	var log testdb.Log
	db, err := dblease.Open(t.Context(), pool.Config{URL: ":memory:"}, lease.WithLogger(log.Logger()), lease.WithCache(reqcache.Config{MaxAge: 500}))
	require.NoError(t, err)
	defer db.Close()
	require.Contains(t, log.String(), "500 * time.Millisecond")
	for _, cfg := range []jobs.Config{{PollInterval: 500}, {Grace: 500}, {Backoff: 500}} {
		require.ErrorContains(t, jobs.NewRunner(db, jobs.NewProcessQueue(), cfg).Drain(t.Context()), "500 * time.Millisecond")
	}
}

func TestListsOfReplicas(t *testing.T) {
	const a, b = "postgres://a1,a2/app", "postgresql://app:hunter2@b/app"
	for text, want := range map[string][]string{
		"": nil, a + " " + b: {a, b}, a + "," + b + ",": {a, b}, a + ";\n " + b: {a, b},
		"host=a1,a2 dbname=app":                {"host=a1,a2 dbname=app"},
		"host=a dbname=app, host=b dbname=app": {"host=a dbname=app", "host=b dbname=app"},
		"host=a port=1, port=2 host=b":         {"host=a port=1", "port=2 host=b"},
		"host=a dbname=app " + b:               {"host=a dbname=app", b},
	} {
		t.Setenv("DATABASE_POOL_REPLICAS", text)
		cfg, err := pool.ConfigFromEnv()
		require.NoError(t, err)
		require.Equal(t, want, cfg.Replicas)
	}
	for _, text := range []string{b + " host=a", "dbname=app host=a host=b"} {
		t.Setenv("DATABASE_POOL_REPLICAS", text)
		_, err := pool.ConfigFromEnv()
		require.ErrorContains(t, err, "not clear where one server ends")
	}
}

func TestSQLiteURLsOpenTheFileTheyName(t *testing.T) {
	for address, file := range map[string]string{
		"sqlite:app.db": "app.db", "sqlite://app.db": "app.db", " SQLite3:./app.db\n": "app.db", "file:app.db": "app.db",
		"app.db": "app.db", "DIR/app.db": "app.db", "sqlite:DIR/app.db": "app.db", "sqlite://DIR/app.db": "app.db",
		"sqlite:///DIR/app.db": "app.db", "file://localhostDIR/app.db?mode=rwc": "app.db",
		"sqlite:café déjà.db": "café déjà.db", "file:a%20b%3F.db": "a b?.db", "100% #1.db": "100% #1.db",
		"mydb": "mydb", "./localhost": "localhost", "sqlite:null": "null", "me@example.com.db": "me@example.com.db", "DIR/10:30.sqlite": "10:30.sqlite",
		"sqlite:%C3%A9t%C3%A9.data": "été.data", "ann's.db": "ann's.db",
		"DIR/tenant_id=5.db": "tenant_id=5.db", "DIR/export 2027.db": "export 2027.db", "O’Brien.db": "O’Brien.db", "{3F25}.db": "{3F25}.db",
		"a$b.db": "a$b.db", "app.dev": "app.dev", "yourapp.data": "yourapp.data", "DIR/me@example.com": "me@example.com",
	} {
		t.Run(address, func(t *testing.T) {
			dir, err := os.MkdirTemp("", "dblease-") // the name of TempDir would hold the test's
			require.NoError(t, err)
			t.Cleanup(func() { require.NoError(t, os.RemoveAll(dir)) })
			t.Chdir(dir)
			db := open(t, strings.Replace(address, "DIR", dir, 1))
			db.MustExec("CREATE TABLE t (x)")
			require.NoError(t, db.Close())
			made, err := filepath.Glob("*")
			require.NoError(t, err)
			require.Equal(t, []string{file}, made)
		})
	}
}

func TestSQLitePragmasInEitherSpelling(t *testing.T) {
	const settings = "SELECT timeout || ' ' || foreign_keys || ' ' || journal_mode " +
		"FROM pragma_busy_timeout, pragma_foreign_keys, pragma_journal_mode"
	for params, want := range map[string]string{
		"":                                    "5000 1 wal",
		"_busy_timeout=100&_foreign_keys=off": "100 0 wal",
		"_pragma=foreign_keys(0)&_pragma=busy_timeout%3D7&_txlock=immediate": "7 0 wal",
		"_journal=DELETE&cache=shared":                                       "5000 1 delete",
	} {
		require.Equal(t, want, ask(t, open(t, testdb.With(testdb.SQLite.URL(t), params)), settings))
	}
}

func TestMemoryIsOneDatabaseForAllLeases(t *testing.T) {
	db := open(t, "sqlite::memory:")
	db.MustExec("CREATE TABLE t AS SELECT 'seen' AS x")
	held := make([]*lease.Lease, 8)
	for i := range 20 {
		held[i%8].Release()
		ctx, l, err := db.Acquire(t.Context(), "reader")
		require.NoError(t, err)
		defer l.Release()
		held[i%8] = l
		require.NoError(t, db.GetContext(ctx, new(string), "SELECT x FROM t"))
	}
	require.Equal(t, 8, db.LeaseStats().Open)
	require.Equal(t, "0", ask(t, open(t, ":memory:"), "SELECT count(*) FROM sqlite_schema"))
}

func TestPostgresAddresses(t *testing.T) {
	server := testdb.Own(t)
	host, port, _ := strings.Cut(server.Addr, ":")
	testdb.Admin(t, server.URL(), `CREATE DATABASE "my app"`)
	for _, address := range []string{
		"postgres://postgres@" + server.Addr + "/my%20app",
		"  PostgreSQL://postgres@" + server.Addr + "/my%20app ",
		"host=" + host + " port = " + port + " user=postgres dbname='my app'",
		"postgres:///my%20app?user=postgres&port=" + port + "&host=" + url.QueryEscape(server.Dir),
		"host=" + server.Dir + " port=" + port + " user=postgres dbname='my app'",
	} {
		require.Equal(t, "my app", ask(t, open(t, address), "SELECT current_database()"), address)
	}
	for name, value := range map[string]string{"PGHOST": host, "PGPORT": port, "PGUSER": "postgres", "PGDATABASE": "my app"} {
		t.Setenv(name, value)
	}
	db := open(t, "postgres://?pool_max_conns=3")
	require.Equal(t, "my app", ask(t, db, "SELECT current_database()"))
	require.Equal(t, 3, db.LeaseStats().Size)

	p, err := postgres.Open(t.Context(), pool.Config{})
	require.NoError(t, err)
	db = lease.New(p)
	defer db.Close()
	require.Equal(t, "my app", ask(t, db, "SELECT current_database()"))

	_, err = dblease.Open(t.Context(), pool.Config{URL: "postgres:///other"})
	require.ErrorContains(t, err, `"other" does not exist`)
	require.False(t, dberrors.Retryable(err))
}
