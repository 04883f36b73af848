package faults

import (
	"context"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"net/http"
	"net/http/httptest"
	"os"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/dblease/dblease/internal/testdb"
	"github.com/dblease/dblease/lease"
)

// serveCounter is the child of the history check. It prints its address, and serves until its input ends. A POST raises a counter and gives
// its new value. A GET reads it once, then from three goroutines, and then once more. It gives the least value that it saw, whether it
// ever read backwards, and how many reads replicas have answered.
func serveCounter(db *lease.DB) {
	server := httptest.NewServer(db.Middleware(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		read := func(query string, args ...any) (n int) {
			check(db.GetContext(r.Context(), &n, query, args...))
			return n
		}
		if r.Method == http.MethodPost {
			fmt.Fprint(w, read("UPDATE counter SET n = n + 1 RETURNING n"), false, 0)
			return
		}
		const query = "SELECT n FROM counter WHERE $1 >= 0" // the argument keeps the cache from answering
		first := read(query, 0)
		var middle [3]int
		var group sync.WaitGroup
		for i := range middle {
			group.Go(func() { middle[i] = read(query, 1+i) })
		}
		group.Wait()
		least, most := min(middle[0], middle[1], middle[2]), max(middle[0], middle[1], middle[2])
		fmt.Fprint(w, first, least < first || read(query, 4) < most, db.LeaseStats().ReplicaReads)
	})))
	defer server.Close()
	fmt.Println(server.URL)
	_, err := io.ReadAll(os.Stdin)
	check(err)
}

// Two processes share a primary and two standbys, which are paused, delayed and killed in turn. No client keeps cookies.
func TestNoReadMissesAWriteThatWasAcknowledgedBeforeItsRequest(t *testing.T) {
	t.Parallel()
	primary := testdb.Own(t)
	connect(t, primary.URL()).exec("CREATE TABLE counter AS SELECT 0 AS n")
	standbys := []*testdb.Server{testdb.StandbyOf(t, primary), testdb.StandbyOf(t, primary)}
	var sites []string
	for _, c := range together(t, 2, "serve", primary.URL(), "DATABASE_POOL_REPLICAS="+standbys[0].URL()+" "+standbys[1].URL()) {
		defer c.in.Close()
		testdb.Until(t, "it serves", func() bool { return strings.Count(c.out.String(), "\n") == 2 })
		sites = append(sites, strings.Fields(c.out.String())[1])
	}
	ctx, stop := context.WithTimeout(t.Context(), soak(10*time.Second, 60*time.Second))
	defer stop()
	var acknowledged, requests, onReplicas atomic.Int64
	var clients sync.WaitGroup
	seed := testdb.Seed(t)
	for id := range uint64(4) {
		clients.Go(func() {
			client, random := &http.Client{Transport: &http.Transport{}}, rand.New(rand.NewPCG(seed, id))
			defer client.CloseIdleConnections()
			ask := func(method string) (n int64, backwards bool) {
				request, _ := http.NewRequestWithContext(t.Context(), method, sites[random.IntN(2)], nil)
				response, err := client.Do(request)
				var replicaReads int64
				if err == nil {
					_, err = fmt.Fscan(response.Body, &n, &backwards, &replicaReads)
					err = errors.Join(err, response.Body.Close())
					assert.Empty(t, response.Cookies())
				}
				assert.NoError(t, err)
				raise(&onReplicas, replicaReads)
				return n, backwards
			}
			for pace := time.Tick(5 * time.Millisecond); ctx.Err() == nil && !t.Failed(); <-pace {
				if random.IntN(4) == 0 {
					n, _ := ask(http.MethodPost)
					raise(&acknowledged, n)
				}
				before := acknowledged.Load()
				seen, backwards := ask(http.MethodGet)
				assert.GreaterOrEqual(t, seen, before, "a read has missed a write")
				assert.False(t, backwards, "a request has read backwards")
				requests.Add(1)
			}
		})
	}
	defer clients.Wait()
	defer stop()
	for random, round := rand.New(rand.NewPCG(seed, 99)), 0; ctx.Err() == nil && !t.Failed(); round++ {
		victim := standbys[random.IntN(2)]
		last := func() { <-time.After(time.Duration(200+random.IntN(800)) * time.Millisecond) }
		last()
		switch round % 3 {
		case 0:
			testdb.Admin(t, victim.URL(), "SELECT pg_wal_replay_pause()")
			last()
			testdb.Admin(t, victim.URL(), "SELECT pg_wal_replay_resume()")
		case 1:
			testdb.Admin(t, victim.URL(), "ALTER SYSTEM SET recovery_min_apply_delay = '15ms'", "SELECT pg_reload_conf()")
			last()
			testdb.Admin(t, victim.URL(), "ALTER SYSTEM RESET recovery_min_apply_delay", "SELECT pg_reload_conf()")
		default:
			victim.Stop(syscall.SIGQUIT)
			last()
			require.NoError(t, victim.Start())
		}
	}
	require.Greater(t, onReplicas.Load(), int64(10), "the check means nothing unless replicas answer")
	t.Logf("%d requests, %d writes; replicas answered %d reads of one process", requests.Load(), acknowledged.Load(), onReplicas.Load())
}

func raise(most *atomic.Int64, n int64) {
	for was := most.Load(); was < n && !most.CompareAndSwap(was, n); was = most.Load() {
	}
}
