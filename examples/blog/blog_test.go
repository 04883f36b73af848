package main

import (
	"bufio"
	"context"
	"net/http"
	"net/http/httptest"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"go.uber.org/goleak"

	"github.com/dblease/dblease"
	"github.com/dblease/dblease/internal/testdb"
	"github.com/dblease/dblease/lease"
	"github.com/dblease/dblease/pool"
	"github.com/dblease/dblease/reqcache"
)

func TestMain(m *testing.M) {
	if os.Getenv("BE_THE_BLOG") != "" {
		main()
		return
	}
	goleak.VerifyTestMain(m)
}

func TestPages(t *testing.T) {
	testdb.Each(t, func(t *testing.T, b testdb.Backend) {
		var log testdb.Log
		db, err := dblease.Open(t.Context(), pool.Config{URL: b.URL(t), Size: 1, Timeout: 200 * time.Millisecond},
			lease.WithLogger(log.Logger()), lease.WithCache(reqcache.Config{MaxAge: -1}))
		require.NoError(t, err)
		defer db.Close()
		require.NoError(t, migrate(t.Context(), db))
		require.NoError(t, migrate(t.Context(), db))
		runner, notify, err := setUpJobs(t.Context(), db)
		require.NoError(t, err)
		site := db.Middleware(routes(db, notify))
		call := func(status int, method, path, form string) string {
			w, r := httptest.NewRecorder(), httptest.NewRequest(method, path, strings.NewReader(form))
			r.Header.Set("Content-Type", "application/x-www-form-urlencoded")
			site.ServeHTTP(w, r)
			require.Equal(t, status, w.Code, path)
			return w.Body.String()
		}
		require.Equal(t, 2, strings.Count(call(200, "GET", "/posts", ""), "by Guest writer"))
		require.EqualValues(t, 3, db.LeaseStats().CacheHits)
		call(303, "POST", "/posts/2/comments", "body=<b>it's")
		require.Contains(t, call(200, "GET", "/posts/2", ""), `<li id="comment-2">&lt;b&gt;it&#39;s</li>`)
		call(303, "POST", "/posts/1/comments", "body="+strings.Repeat("a%0D%0A", 999)+"ab") // 2,000 as a browser counts
		call(400, "POST", "/posts/2/comments", "body=%00")
		require.Contains(t, call(400, "POST", "/posts", "title=&body=keep+me"), ">keep me</textarea>")
		for _, text := range []string{"once", "once", "again"} { // the last is the same form after the Back button
			call(303, "POST", "/posts", "token=t&body=b&title="+text)
		}
		require.Regexp(t, `(?s)/7">again<.*/6">once<`, call(200, "GET", "/posts", ""))
		require.Contains(t, call(404, "POST", "/posts/99999999999/comments", "body=keep+me"), ">keep me</textarea>")
		call(404, "GET", "/posts/x", "")

		_, held, err := db.Acquire(t.Context(), "hog")
		require.NoError(t, err)
		call(503, "GET", "/posts", "")
		require.Contains(t, log.String(), "hog")
		require.Contains(t, call(503, "POST", "/posts/2/comments", "body=keep+me"), ">keep me</textarea>")
		call(200, "GET", "/up", "")
		held.Release()

		ctx, stop := context.WithCancel(t.Context())
		stopped := make(chan error)
		go func() { stopped <- runner.Run(ctx) }()
		testdb.Until(t, "both jobs have run", func() bool {
			return strings.Contains(log.String(), `author="Guest writer" post=2`) && strings.Contains(log.String(), "comments=3")
		})
		stop()
		require.NoError(t, <-stopped)
	})
}

func TestStartsWithNoSetUpAndExitsCleanly(t *testing.T) {
	self, err := os.Executable()
	require.NoError(t, err)
	cmd := exec.CommandContext(t.Context(), self)
	cmd.Dir, cmd.Env = t.TempDir(), []string{"BE_THE_BLOG=1", "PORT=0"}
	out, err := cmd.StdoutPipe()
	require.NoError(t, err)
	require.NoError(t, cmd.Start())
	banner, err := bufio.NewReader(out).ReadString('\n')
	require.NoError(t, err)
	reply, err := http.Get(strings.Fields(banner)[2])
	require.NoError(t, err)
	require.NoError(t, reply.Body.Close())
	require.Equal(t, http.StatusOK, reply.StatusCode)
	require.NoError(t, cmd.Process.Signal(syscall.SIGTERM))
	require.NoError(t, cmd.Wait())
	require.FileExists(t, filepath.Join(cmd.Dir, "blog.db"))
	require.NoFileExists(t, filepath.Join(cmd.Dir, "blog.db-wal"))
}
