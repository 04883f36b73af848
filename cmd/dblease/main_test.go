package main

import (
	"bytes"
	"cmp"
	"encoding/json"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
	"go.uber.org/goleak"

	"github.com/dblease/dblease"
	"github.com/dblease/dblease/internal/testdb"
	"github.com/dblease/dblease/lease"
	"github.com/dblease/dblease/pool"
)

func TestMain(m *testing.M) {
	if os.Getenv("BE_THE_COMMAND") != "" {
		main()
		return
	}
	goleak.VerifyTestMain(m)
}

// process is the command, in a process of its own.
type process struct {
	*exec.Cmd
	out, errors bytes.Buffer
}

// start takes leading NAME=value words for variables, as a shell does.
func start(t *testing.T, words ...string) *process {
	self, err := os.Executable()
	require.NoError(t, err)
	env := []string{"BE_THE_COMMAND=1", "GORACE=atexit_sleep_ms=0"}
	for strings.Contains(words[0], "=") {
		env, words = append(env, words[0]), words[1:]
	}
	p := &process{Cmd: exec.CommandContext(t.Context(), self, words...)}
	p.Env, p.Stdout, p.Stderr = env, &p.out, &p.errors
	require.NoError(t, p.Start())
	return p
}

func (p *process) wait(t *testing.T, status int) string {
	t.Helper()
	_ = p.Wait()
	require.Equal(t, status, p.ProcessState.ExitCode(), "%v\n%s%s", p.Args[1:], &p.out, &p.errors)
	return cmp.Or(p.out.String(), p.errors.String())
}

func file(t *testing.T, text string) string {
	path := filepath.Join(t.TempDir(), "script.sql")
	require.NoError(t, os.WriteFile(path, []byte(text), 0o600))
	return path
}

func open(t *testing.T, url string) *lease.DB {
	db, err := dblease.Open(t.Context(), pool.Config{URL: url})
	require.NoError(t, err)
	t.Cleanup(func() { require.NoError(t, db.Close()) })
	return db
}

func TestBenchOutputs(t *testing.T) {
	t.Parallel()
	dir := t.TempDir()
	page := filepath.Join(dir, "report.html")
	text := start(t, "TMPDIR="+dir, "bench", "--sizes=1,2", "--duration=600ms", "--clients=2", "--html", page).wait(t, 0)
	require.Regexp(t, `(?s)p99 ms.*\nDATABASE_POOL_SIZE=[12]\n$`, text)
	require.Contains(t, start(t, "bench", "--html", dir).wait(t, 1), "is a folder")
	html, err := os.ReadFile(page)
	require.NoError(t, err)
	require.Regexp(t, `(?s)<svg.*>recommended<.*<polyline points="\d+,\d+ \d+,\d+ "`, string(html))
	require.NotRegexp(t, `src=|href=|ZgotmplZ|NaN`, string(html))
	left, err := filepath.Glob(dir + "/*")
	require.NoError(t, err)
	require.Equal(t, []string{page}, left)

	p := start(t, "bench", "--sizes=2", "--duration=600ms", "--rate=100", "--json")
	var report struct {
		Results     []map[string]float64
		Recommended int
	}
	require.NoError(t, json.Unmarshal([]byte(p.wait(t, 0)), &report))
	require.Empty(t, p.errors.String())
	require.Equal(t, 2, report.Recommended)
	for _, key := range []string{"size", "rps", "p50_ms", "p99_ms", "timeouts", "busy", "errors"} {
		require.Contains(t, report.Results[0], key)
	}
}

func TestTheReportRecordsItsCommandAndSettingsButNoPassword(t *testing.T) {
	t.Parallel()
	url, page := testdb.With(testdb.Postgres.URL(t), "sslpassword=hunter2"), filepath.Join(t.TempDir(), "my report.html")
	for _, flag := range [][]string{{"--url=" + url}, {"--url", url}} {
		words := []string{"DATABASE_POOL_TIMEOUT_MS=7000", "bench", "--sizes=1", "--duration=30ms", "--think=1ms", "--json", "--html", page}
		text := start(t, append(words, flag...)...).wait(t, 0)
		var report struct{ Command string }
		require.NoError(t, json.Unmarshal([]byte(text), &report))
		require.Regexp(t, `^dblease bench --sizes=1 .* '/.*/my report.html' .*--url.*postgres.*sslpassword=xxxxx'$`, report.Command)
		html, err := os.ReadFile(page)
		require.NoError(t, err)
		require.Regexp(t, "(?s)dblease bench --sizes=1.*think 1ms.*clients 64.*each for 30ms.*Timeout 7s", string(html))
		require.NotContains(t, text+string(html), "hunter2")
	}
}

func TestCtrlCPrintsWhatItHasAndDropsTheTable(t *testing.T) {
	testdb.Each(t, func(t *testing.T, b testdb.Backend) {
		url := b.URL(t)
		db := open(t, url)
		tables := func() (names []string) {
			require.NoError(t, db.Select(&names, b.Pick("SELECT name FROM sqlite_schema",
				"SELECT tablename FROM pg_tables WHERE schemaname = 'public'")))
			return names
		}
		page := file(t, "a good report")
		p := start(t, "DATABASE_URL="+url, "bench", "--duration=3s", "--writes=0.1", "--clients=4", "--html", page)
		seen := map[string]bool{}
		testdb.Until(t, "the second size has begun", func() bool {
			for _, name := range tables() {
				seen[name] = true
			}
			return len(seen) > 1
		})
		require.NoError(t, p.Process.Signal(os.Interrupt))
		require.Regexp(t, `(?s)\n +1 +\d+ .*partial`, p.wait(t, exitInterrupted))
		require.Empty(t, tables())
		kept, err := os.ReadFile(page)
		require.NoError(t, err)
		require.Equal(t, "a good report", string(kept))
	})
}

func TestScriptsAsEditorsSaveThem(t *testing.T) {
	t.Parallel()
	url := testdb.SQLite.URL(t)
	db := open(t, url)
	db.MustExec("CREATE TABLE seen (text TEXT PRIMARY KEY)")
	const clean = "SELECT 1;\nINSERT OR IGNORE INTO seen VALUES ('é;\n--');\n"
	for _, script := range []string{
		clean, "\ufeff" + strings.ReplaceAll(clean, "\n", "\r\n"), "-- it's a note;\n/* ; */" + strings.TrimSuffix(clean, ";\n"),
	} {
		start(t, "bench", "--url", url, "--sizes=1", "--clients=1", "--duration=10ms", "--allow-writes", "--script", file(t, script)).wait(t, 0)
		var seen []string
		require.NoError(t, db.Select(&seen, "DELETE FROM seen RETURNING text"))
		require.Equal(t, []string{"é;\n--"}, seen)
	}
}

func TestBadInputGetsOneLineThatNamesTheCause(t *testing.T) {
	t.Parallel()
	const server = "postgres://app:hunter2@127.0.0.1:1/app"
	for want, words := range map[string][]string{
		"unknown flag --size":            {"bench", "--size=1"},
		"--sizes":                        {"bench", "--sizes=1,x"},
		"sizes is 0; want 1 to 1000":     {"bench", "--sizes=0,1"},
		"sizes is 1001":                  {"bench", "--sizes=1001"},
		"clients is 10001":               {"bench", "--clients=10001"},
		"clients is -1":                  {"bench", "--clients", "-1"},
		"clients is 0":                   {"bench", "--clients=0"},
		"duration is 0":                  {"bench", "--duration=0"},
		"rate is NaN":                    {"bench", "--rate=NaN"},
		"writes is 10; want 0 to 1":      {"bench", "--writes=10"},
		"cannot write /missing/x":        {"bench", "--html=/missing/x"},
		"unknown scheme":                 {"bench", "--url=mysql://app:hunter2@127.0.0.1/app"},
		"unexpected argument":            {"bench", server},
		"connection refused":             {"doctor", "--url", server},
		"missing.sql: no such file":      {"bench", "--script=missing.sql"},
		"has no statement":               {"bench", "--script", file(t, "-- nothing\n;")},
		"limit of 1 MiB":                 {"bench", "--script", file(t, strings.Repeat("SELECT 1;", 120_000))},
		"invalid UTF-8":                  {"bench", "--script", file(t, "SELECT 'caf\xe9'")},
		"statement 2.*syntax error":      {"bench", "--script", file(t, "SELECT 1; SELEC 2")},
		"no such table.*empty temporary": {"bench", "--script", file(t, "SELECT * FROM users")},
		"does not end it":                {"bench", "--script", file(t, "BEGIN; SELECT 1")},
		"--allow-writes":                 {"bench", "--script", file(t, "DELETE FROM t WHERE p = 'hunter2'")},
		"DATABASE_URL .* is empty":       {"doctor"},
		"file is not a database":         {"doctor", "--url", file(t, strings.Repeat("text ", 200))},
		"doctor creates none":            {"doctor", "--url=sqlite:missing.db"},
		`WORKER_CONCURRENCY is "two"`:    {"WORKER_CONCURRENCY=two", "doctor", "--url=:memory:"},
	} {
		p := start(t, words...)
		text := p.wait(t, 1)
		require.Empty(t, p.out.String())
		require.Regexp(t, "^dblease: .*"+want+".*\n$", text)
		require.NotContains(t, text, "hunter2")
	}
}

func TestDoctorLeavesSQLiteAsItWas(t *testing.T) {
	t.Parallel()
	for params, want := range map[string]string{"": "journal mode +wal\nWAL size +0.0 MiB", "?_journal=delete": "not in WAL mode"} {
		dir := t.TempDir()
		db := open(t, dir+"/app.db"+params)
		db.MustExec("CREATE TABLE t (x)")
		require.NoError(t, db.Close())
		before, err := os.ReadFile(dir + "/app.db")
		require.NoError(t, err)
		text := start(t, "WORKER_CONCURRENCY=8", "doctor", "--url", "sqlite:"+dir+"/app.db?_journal_mode=WAL&mode=rwc").wait(t, 0)
		require.Regexp(t, want, text)
		require.Regexp(t, "(?s)DATABASE_POOL_SIZE +8\n.*round-trip time.*workers alone can fill", text)
		after, err := os.ReadFile(dir + "/app.db")
		require.NoError(t, err)
		require.Equal(t, before, after)
		files, err := os.ReadDir(dir)
		require.NoError(t, err)
		require.Len(t, files, 1)
	}
}

func TestDoctorOnPostgres(t *testing.T) {
	t.Parallel()
	url := testdb.With(testdb.Postgres.URL(t), "lock_timeout=2000&sslpassword=hunter2")
	testdb.Admin(t, url, `CREATE EXTENSION pgcrypto; CREATE FUNCTION harmless() RETURNS int LANGUAGE plpgsql AS 'BEGIN RETURN 1; END';
		CREATE FUNCTION murky(int, text) RETURNS int LANGUAGE plpgsql AS 'BEGIN EXECUTE $2; RETURN 1; END';
		CREATE FUNCTION lost() RETURNS int LANGUAGE plpgsql AS 'BEGIN RETURN count(*) FROM nowhere; END';
		CREATE FUNCTION harmless_trigger() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN RETURN NEW; END';
		CREATE FUNCTION audit() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN PERFORM murky(1, NULL); RETURN NEW; END';
		CREATE FUNCTION mark() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN SET a.b = 1; RETURN NEW; END';
		CREATE TABLE t (n int); CREATE FUNCTION wipes() RETURNS void LANGUAGE sql AS 'TRUNCATE t CASCADE';
		CREATE TRIGGER harmless BEFORE UPDATE ON t FOR EACH ROW EXECUTE FUNCTION harmless_trigger();
		CREATE TRIGGER first AFTER UPDATE OF n ON t FOR EACH ROW EXECUTE FUNCTION audit();
		CREATE TRIGGER second AFTER TRUNCATE ON t EXECUTE FUNCTION audit();
		CREATE TRIGGER marks AFTER DELETE ON t FOR EACH ROW EXECUTE FUNCTION mark()`)
	text := start(t, "DATABASE_URL="+url, "doctor", "--processes=1000").wait(t, 0)
	for _, advice := range []string{
		`A call of public.murky .*empties every cache.* runs dynamic SQL.*ReadOnlyFunctions`, `A call of public.lost .* names nowhere`,
		`trigger first on public.t empties every cache.* public.murky runs dynamic SQL`, `trigger second on public.t`,
		`trigger marks on public.t costs a reset.* public.mark sets connection state`, `A call of public.wipes empties`,
	} {
		require.Regexp(t, advice, text)
	}
	require.NotContains(t, text, "harmless")
	require.Regexp(t, "(?s)lock_timeout +2s.*need 8000 connections, but max_connections.*statement_timeout is 0", text)
	require.NotRegexp(t, "hunter2|lock_timeout is|stands in front", text)
}

func TestDoctorSaysWhenTheRoleSkipsRowSecurity(t *testing.T) {
	t.Parallel()
	owner, other := testdb.Role(t), testdb.Role(t)
	url := testdb.Postgres.URL(t)
	testdb.Admin(t, url, "CREATE TABLE notes (); ALTER TABLE notes ENABLE ROW LEVEL SECURITY; ALTER TABLE notes OWNER TO "+owner)
	doctor := func(url string) string { return start(t, "DATABASE_URL="+url, "doctor").wait(t, 0) }
	require.Regexp(t, `skips row-level security on 1 .*"notes", because it is a superuser`, doctor(url))
	require.Regexp(t, "skips row-level security .* because it owns them", doctor(testdb.With(url, "role="+owner)))
	require.NotContains(t, doctor(testdb.With(url, "role="+other)), "skip")
}

func TestDoctorOnReplicas(t *testing.T) {
	t.Parallel()
	primary := testdb.Own(t)
	current, paused := testdb.StandbyOf(t, primary), testdb.StandbyOf(t, primary)
	testdb.Admin(t, paused.URL(), "SELECT pg_wal_replay_pause()")
	testdb.Admin(t, primary.URL(), "CREATE TABLE later ()")
	replicas := current.URL() + " " + paused.URL() + " " + strings.Replace(current.URL(), "/postgres?", "/template1?", 1)
	var text string
	testdb.Until(t, "the current one is seen to be so", func() bool {
		text = start(t, "DATABASE_URL="+primary.URL(), "DATABASE_POOL_REPLICAS="+replicas, "doctor").wait(t, 0)
		return regexp.MustCompile("replica " + current.Addr + " +usable, behind by ").MatchString(text)
	})
	require.Regexp(t, "replica "+paused.Addr+" +not usable", text)
	require.Contains(t, text, paused.Addr+" would answer no reads, because it is further behind the primary than ReplicaLag allows.")
	require.Contains(t, text, "would answer no reads, because its URL names another database")
}
