package jobs

import (
	"context"
	"errors"
	"fmt"
	"log"
	"os"
	"os/exec"
	ossignal "os/signal"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/dblease/dblease"
	"github.com/dblease/dblease/internal/testdb"
	"github.com/dblease/dblease/pool"
)

const roleVariable = "BE_A_WORKER"

// beWorker is the whole of a worker process. The role is its ClaimTimeout, and perhaps the word recurring.
func beWorker(role string) {
	ctx, stop := ossignal.NotifyContext(context.Background(), syscall.SIGTERM)
	defer stop()
	ctx, cancel := context.WithTimeout(ctx, 10*time.Minute)
	defer cancel()
	db, err := dblease.OpenEnv(ctx)
	if err != nil {
		log.Fatal(err)
	}
	q, err := NewDatabaseQueue(ctx, db)
	if err != nil {
		log.Fatal(err)
	}
	timeout, _ := time.ParseDuration(strings.TrimSuffix(role, " recurring"))
	r := NewRunner(db, q, Config{Concurrency: 4, PollInterval: 20 * time.Millisecond, ClaimTimeout: timeout})
	Register(r, "count", func(_ context.Context, n int) error { _, err := fmt.Println(n); return err })
	Register(r, "die", func(context.Context, int) error { os.Exit(3); return nil })
	if tick := Register(r, "tick", func(context.Context, int) error { return nil }); strings.HasSuffix(role, "recurring") {
		tick.Every(time.Second, 0)
	}
	if err := errors.Join(r.Run(ctx), db.Close()); err != nil {
		log.Fatal(err)
	}
}

type worker struct {
	*exec.Cmd
	out testdb.Log
}

func spawn(t *testing.T, url, role string) *worker {
	self, err := os.Executable()
	require.NoError(t, err)
	w := &worker{Cmd: exec.CommandContext(t.Context(), self)}
	w.Env = []string{roleVariable + "=" + role, "DATABASE_URL=" + url, "GORACE=atexit_sleep_ms=0"}
	w.Stdout, w.Stderr = &w.out, t.Output()
	require.NoError(t, w.Start())
	t.Cleanup(func() { _ = w.Wait() })
	return w
}

func (w *worker) stop(t *testing.T) {
	require.NoError(t, w.Process.Signal(syscall.SIGTERM))
	require.NoError(t, w.Wait())
}

func TestThreeProcessesDrainTheQueue(t *testing.T) {
	total := 2_000
	if testdb.Soaking() {
		total = 10_000
	}
	testdb.Each(t, func(t *testing.T, b testdb.Backend) {
		for _, kill := range []bool{false, true} {
			url, timeout := b.URL(t), "10m"
			f := open(t, pool.Config{URL: url})
			f.MustExec(`INSERT INTO dblease_jobs (kind, args, max_attempts, due) WITH RECURSIVE s(i) AS
				(SELECT 1 UNION ALL SELECT i + 1 FROM s WHERE i < $1) SELECT 'count', CAST(i AS TEXT), 20, 0 FROM s`, total)
			if kill {
				timeout = "2s"
			}
			workers := []*worker{spawn(t, url, timeout)}
			testdb.Until(t, "the first worker is busy", func() bool { return workers[0].out.String() != "" })
			workers = append(workers, spawn(t, url, "10m"), spawn(t, url, "10m"))
			if kill {
				testdb.Until(t, "it is well in", func() bool { return len(workers[0].out.String()) > 500 })
				require.NoError(t, workers[0].Process.Kill())
				require.Error(t, workers[0].Wait())
			}
			for id := 100; id <= total; id += 100 { // the killed worker's jobs come back last
				f.await(fmt.Sprint("dblease_jobs WHERE claim IS NULL AND id = ", id), 0)
			}
			f.await("dblease_jobs", 0)
			runs, all := map[string]int{}, 0
			for _, w := range workers {
				if w.ProcessState == nil {
					require.NoError(t, w.Process.Signal(syscall.SIGTERM))
					_ = w.Wait() // one that is still starting up has no handler yet
				}
				for n := range strings.FieldsSeq(w.out.String()) {
					runs[n]++
					all++
				}
			}
			require.Len(t, runs, total)
			if kill {
				require.LessOrEqual(t, all, total+4)
			} else {
				require.Equal(t, total, all)
			}
		}
	})
}

func TestAJobThatKillsItsProcessEndsAsFailed(t *testing.T) {
	testdb.Each(t, func(t *testing.T, b testdb.Backend) {
		url := b.URL(t)
		f := open(t, pool.Config{URL: url})
		require.NoError(t, Register[int](f.runner(Config{}), "die", nil).Enqueue(t.Context(), 0, MaxAttempts(2)))
		for range 2 {
			require.EqualError(t, spawn(t, url, "50ms").Wait(), "exit status 3")
		}
		survivor := spawn(t, url, "50ms")
		failed := f.awaitFailed(1)[0]
		require.Equal(t, 2, failed.Attempts)
		require.Contains(t, failed.Error, "the process died")
		survivor.stop(t)
	})
}

// It runs alone, since a starved process would rightly skip a window.
func TestEachWindowGivesOneJobAcrossProcesses(t *testing.T) {
	for _, b := range []testdb.Backend{testdb.SQLite, testdb.Postgres} {
		t.Run(string(b), func(t *testing.T) {
			url := b.URL(t)
			f := open(t, pool.Config{URL: url})
			const note = "INSERT INTO fired SELECT started / 1000 FROM dblease_jobs_windows;"
			f.MustExec("CREATE TABLE fired (second BIGINT);" + b.Pick(
				"CREATE TRIGGER note AFTER INSERT ON dblease_jobs BEGIN "+note+" END",
				"CREATE FUNCTION note() RETURNS trigger LANGUAGE plpgsql AS $$BEGIN "+note+" RETURN NULL; END$$;"+
					"CREATE TRIGGER note AFTER INSERT ON dblease_jobs FOR EACH ROW EXECUTE FUNCTION note()"))
			reach := func(n int) { testdb.Until(t, "more windows have passed", func() bool { return f.count("fired") >= n }) }
			workers := []*worker{spawn(t, url, "1m recurring"), spawn(t, url, "1m recurring"), spawn(t, url, "1m recurring")}
			reach(5)
			workers[0].stop(t)
			workers[0] = spawn(t, url, "1m recurring") // it arrives in a window whose job has finished
			reach(10)
			for _, w := range workers {
				w.stop(t)
			}
			var seconds []int64
			require.NoError(t, f.Select(&seconds, "SELECT second FROM fired ORDER BY 1"))
			for i, second := range seconds {
				require.Equal(t, seconds[0]+int64(i), second)
			}
		})
	}
}

func TestMissedWindowsAreNotReplayed(t *testing.T) {
	testdb.Each(t, func(t *testing.T, b testdb.Backend) {
		f := open(t, pool.Config{URL: b.URL(t)})
		r := f.runner(Config{})
		echo(r, "a", nil).Every(1000*24*time.Hour, "")
		for s, want := r.schedules[0], 1; want <= 2; want++ {
			for range 3 {
				_, err := f.queue.beat(t.Context(), f.DB, s)
				require.NoError(t, err)
				f.MustExec("UPDATE dblease_jobs SET was_due = due") // it has started, so another may wait
			}
			require.Equal(t, want, f.count("dblease_jobs"))
			f.MustExec("UPDATE dblease_jobs_windows SET started = 0")
		}
	})
}
