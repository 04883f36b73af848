package faults

import (
	"bufio"
	"context"
	"errors"
	"fmt"
	"net/http"
	"net/url"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"

	"github.com/jackc/pgx/v5"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/dblease/dblease"
	dberrors "github.com/dblease/dblease/errors"
	"github.com/dblease/dblease/internal/testdb"
	"github.com/dblease/dblease/lease"
	"github.com/dblease/dblease/lease/jobs"
	"github.com/dblease/dblease/pool"
)

// eachMode runs a test behind PgBouncer. In transaction mode it has only two connections to the server.
func eachMode(t *testing.T, test func(t *testing.T, url string, shared bool)) {
	t.Parallel()
	for mode, size := range map[string]int{"session": 40, "transaction": 2} {
		t.Run(mode, func(t *testing.T) {
			t.Parallel()
			shared := mode == "transaction"
			test(t, fmt.Sprint(bouncer(t, mode, size), "&pgbouncer=", shared), shared)
		})
	}
}

// bouncer starts PgBouncer in front of a new database. Further settings are lines of its configuration.
func bouncer(t *testing.T, mode string, size int, settings ...string) string {
	return testdb.Bouncer(t, testdb.Postgres.URL(t), mode, size, settings...)
}

func TestTenantsAndTheCacheBehindPgBouncer(t *testing.T) {
	eachMode(t, func(t *testing.T, url string, shared bool) {
		f := open(t, pool.Config{URL: url}, withTenants(fmt.Sprint(shared)))
		const who = "SELECT tenant FROM me WHERE 1 = $1"
		f.MustExec("CREATE VIEW me AS SELECT coalesce(current_setting('app.tenant', true), '') AS tenant")
		var clients sync.WaitGroup
		for client := range 16 {
			clients.Go(func() {
				for i := range 20 {
					tenant := strings.Repeat("t", (client+i)%4) // one of them is no tenant
					check := func(ctx context.Context) error {
						for range 2 {
							var seen string
							assert.NoError(t, f.GetContext(ctx, &seen, who, 1))
							assert.Equal(t, tenant, seen)
						}
						return nil
					}
					ctx := lease.Cached(context.WithValue(t.Context(), tenantKey{}, tenant))
					assert.NoError(t, f.Run(ctx, "request", check))
					assert.NoError(t, f.InTx(ctx, nil, check))
				}
			})
		}
		clients.Wait()
		require.Positive(t, f.LeaseStats().CacheHits)

		f.run(func(ctx context.Context) {
			for _, state := range []string{"SELECT pg_advisory_lock(1)", "SET ROLE pg_monitor"} {
				if err := f.try(ctx, state); shared {
					require.ErrorContains(t, err, "TransactionPooling")
				} else {
					require.NoError(t, err)
				}
			}
		})
		f.onEveryConnection(func(ctx context.Context) {
			require.Equal(t, 1, f.number(ctx, "SELECT 1 WHERE current_user = session_user AND NOT EXISTS "+
				"(SELECT FROM pg_locks WHERE locktype = 'advisory' AND pid = pg_backend_pid())"))
		})
	})
}

func TestJobsBehindPgBouncer(t *testing.T) {
	eachMode(t, func(t *testing.T, url string, _ bool) {
		f := open(t, pool.Config{URL: url})
		queue, err := jobs.NewDatabaseQueue(t.Context(), f.DB)
		require.NoError(t, err)
		runner := jobs.NewRunner(f.DB, queue, jobs.Config{Concurrency: 4})
		kind := jobs.Register(runner, "enter", func(ctx context.Context, n int) error { return f.try(ctx, enter, n) })
		for n := range 100 {
			require.NoError(t, kind.Enqueue(t.Context(), n))
		}
		ctx, stop := context.WithCancel(t.Context())
		var running sync.WaitGroup
		running.Go(func() { assert.NoError(t, runner.Run(ctx)) })
		testdb.Until(t, "the queue is empty", func() bool { return f.number(ctx, "SELECT count(*) FROM dblease_jobs") == 0 })
		stop()
		running.Wait()
		require.Len(t, f.stored(), 100)
		require.Empty(t, f.log.String())
	})
}

func build(t *testing.T, path string) string {
	program := filepath.Join(t.TempDir(), "program")
	cmd := exec.Command("go", "build", "-o", program, path)
	cmd.Dir = "../../.."
	out, err := cmd.CombinedOutput()
	require.NoError(t, err, "%s", out)
	return program
}

func TestThreeBlogsBehindPgBouncer(t *testing.T) {
	blog := build(t, "./examples/blog")
	eachMode(t, func(t *testing.T, address string, _ bool) {
		var log testdb.Log
		var sites sync.WaitGroup
		var posted atomic.Int32
		for range 3 {
			cmd := exec.CommandContext(t.Context(), blog)
			cmd.Env, cmd.Stderr = []string{"PORT=0", "DATABASE_POOL_TIMEOUT_MS=60000", "DATABASE_URL=" + address}, &log
			out, err := cmd.StdoutPipe()
			require.NoError(t, err)
			require.NoError(t, cmd.Start())
			defer func() { require.NoError(t, cmd.Process.Signal(syscall.SIGTERM)); require.NoError(t, cmd.Wait()) }()
			sites.Go(func() {
				banner, err := bufio.NewReader(out).ReadString('\n')
				for i := 0; i < 20 && assert.NoError(t, err, log.String()); i++ {
					var reply *http.Response
					reply, err = http.PostForm(strings.Fields(banner)[2]+"/posts/2/comments", url.Values{"body": {"hi"}})
					if err == nil {
						assert.Equal(t, http.StatusOK, reply.StatusCode)
						posted.Add(1)
						err = reply.Body.Close()
					}
				}
			})
		}
		sites.Wait()
		require.EqualValues(t, 60, posted.Load())
		f := open(t, pool.Config{URL: address})
		testdb.Until(t, "all are notified", func() bool { return strings.Count(log.String(), "new comment") >= 60 })
		testdb.Until(t, "the queue is empty", func() bool { return f.number(t.Context(), "SELECT count(*) FROM dblease_jobs") == 0 })
		require.Equal(t, 60, f.number(t.Context(), "SELECT count(*) FROM comments WHERE post_id = 2"))
		require.Equal(t, 5, f.number(t.Context(), "SELECT count(*) FROM posts"))
		require.Equal(t, 60, strings.Count(log.String(), "new comment"))
		require.NotRegexp(t, "WARN|ERROR", log.String())
	})
}

func TestDoctorNamesAMissingTransactionPooling(t *testing.T) {
	t.Parallel()
	command, url := build(t, "./cmd/dblease"), bouncer(t, "transaction", 1)
	for params, advised := range map[string]bool{"": true, "&pgbouncer=true": false} {
		out, err := exec.Command(command, "doctor", "--url", url+params).CombinedOutput()
		require.NoError(t, err, "%s", out)
		require.Equal(t, advised, strings.Contains(string(out), "set TransactionPooling"), "%s", out)
	}
}

func TestABenchScriptLeavesNoSettingBehindPgBouncer(t *testing.T) {
	t.Parallel()
	url, script := bouncer(t, "transaction", 1), filepath.Join(t.TempDir(), "script.sql")
	require.NoError(t, os.WriteFile(script, []byte("SET app.mark = 'bench'; SELECT 1"), 0o600))
	out, err := exec.Command(build(t, "./cmd/dblease"), "bench", "--url", url+"&default_query_exec_mode=exec",
		"--script", script, "--sizes", "1", "--duration", "30ms").CombinedOutput()
	require.NoError(t, err, "%s", out)
	f := open(t, pool.Config{URL: url + "&pgbouncer=true"})
	require.NoError(t, f.try(t.Context(), "CREATE TABLE written ()"))
	require.Zero(t, f.number(t.Context(), "SELECT length(coalesce(current_setting('app.mark', true), ''))"))
}

func TestPgBouncersRefusalsAreToldFromItsOutages(t *testing.T) {
	t.Parallel()
	dir, err := testdb.ServerDir()
	require.NoError(t, err)
	defer os.RemoveAll(dir)
	users := filepath.Join(dir, "users")
	require.NoError(t, os.WriteFile(users, []byte(`"app" "hunter2"`), 0o644))
	for _, method := range []string{"md5", "scram-sha-256"} {
		bare := bouncer(t, "transaction", 1, "auth_type = "+method, "auth_file = "+users) + "&pgbouncer=true"
		good := strings.Replace(bare, "app@", "app:hunter2@", 1)
		for _, url := range []string{
			strings.Replace(good, "hunter2", "wrong", 1), strings.Replace(good, "app:", "nobody:", 1),
			strings.Replace(good, "/app?", "/nowhere?", 1), good + "&work_mem=1MB",
		} {
			_, err := dblease.Open(t.Context(), pool.Config{URL: url})
			require.True(t, err != nil && !dberrors.Retryable(err), err)
		}
	}
	f := open(t, pool.Config{URL: bouncer(t, "session", 2, "max_client_conn = 2")})
	defer connect(t, f.url).exec("SELECT 1")
	_, held, err := f.Acquire(t.Context(), "holder")
	require.NoError(t, err)
	defer held.Release()
	require.ErrorIs(t, f.Ping(), dberrors.ErrUnavailable)
}

func TestAnUndeclaredPoolerNeverRunsAnotherClientsStatement(t *testing.T) {
	t.Parallel()
	url := bouncer(t, "transaction", 2)
	reader, deleter := open(t, pool.Config{URL: url, Size: 1}), open(t, pool.Config{URL: url, Size: 1})
	reader.MustExec("INSERT INTO entries VALUES (1), (2), (3)")
	const read = "SELECT n FROM entries WHERE n = $1"
	// A transaction keeps the first server connection, so that the other statements move to the second.
	require.Equal(t, 1, reader.number(t.Context(), read, 1))
	blocker := connect(t, url+"&default_query_exec_mode=exec")
	blocker.exec("BEGIN; SELECT 1")
	deleter.MustExec("DELETE FROM entries WHERE n = $1 RETURNING n", 3)
	var n int
	if err := reader.Get(&n, read, 2); err != nil {
		require.ErrorContains(t, err, "pgbouncer=true")
	}
	require.ErrorContains(t, errors.Join(deleter.Get(&n, read, 2), reader.Get(&n, read, 2)), "pgbouncer=true")
	for _, client := range []*fixture{reader, deleter} {
		require.Equal(t, 2, client.number(t.Context(), read, pgx.QueryExecModeCacheDescribe, 2), "this mode names no statement")
	}
	blocker.exec("COMMIT")
	require.Equal(t, 2, blocker.number("SELECT count(*) FROM entries"))
}
