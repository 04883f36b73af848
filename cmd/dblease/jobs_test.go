package main

import (
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/dblease/dblease/internal/testdb"
)

func TestJobs(t *testing.T) {
	testdb.Each(t, func(t *testing.T, b testdb.Backend) {
		url := b.URL(t)
		db := open(t, url)
		jobs := func(status int, words ...string) string {
			return start(t, append([]string{"DATABASE_URL=" + url, "jobs"}, words...)...).wait(t, status)
		}
		require.Contains(t, jobs(1), "dblease jobs upgrade")
		jobs(0, "upgrade")
		db.MustExec(`INSERT INTO dblease_jobs (kind, args, max_attempts, due, error)
			VALUES ('a', '"secret"', 1, NULL, 'bad secret'), ('a', '2', 1, NULL, ''), ('b', '3', 1, 1700000000000, '')`)
		require.Regexp(t, `"a" +0 +0 +0 +2 +0s\n"b" +1 +0 +0 +0 +\d+h`, jobs(0))
		require.NotContains(t, jobs(0, "failed"), "secret")
		require.Regexp(t, `(?s)secret.*bad secret.*--after 1`, jobs(0, "failed", "--args", "--limit=1"))
		jobs(0, "retry", "1")
		discard := start(t, "DATABASE_URL="+url, "jobs", "discard", "5", "2", "3", "4")
		require.Equal(t, "Job 2 is discarded.\nJob 3 is discarded.\n", discard.wait(t, 1), "a wrong ID does not stop the others")
		require.Regexp(t, `no such job.*\(job 5\).*\(job 4\)`, discard.errors.String())
		require.Regexp(t, `"a" +1 +0 +0 +0`, jobs(0, "--url", url))
	})
}
