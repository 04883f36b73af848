package faults

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"net/http"
	"net/http/cookiejar"
	"net/http/httptest"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	dberrors "github.com/dblease/dblease/errors"
	"github.com/dblease/dblease/internal/testdb"
	"github.com/dblease/dblease/lease"
	"github.com/dblease/dblease/pool"
)

// readAside makes a read that a replica may answer, and reports whether one did.
func (f *fixture) readAside() (onReplica bool, err error) {
	before := f.LeaseStats().ReplicaReads
	err = f.Run(lease.Replica(f.t.Context()), "reader", func(ctx context.Context) error {
		return f.GetContext(ctx, new(int), "SELECT count(*) FROM entries")
	})
	return f.LeaseStats().ReplicaReads > before, err
}

func (f *fixture) awaitReplica() {
	testdb.Until(f.t, "a replica answers", func() bool {
		onReplica, err := f.readAside()
		require.NoError(f.t, err)
		return onReplica
	})
}

func TestASilentReplicaAndThenNoPrimary(t *testing.T) {
	t.Parallel()
	primary := testdb.Own(t)
	link := newLink(t, testdb.StandbyOf(t, primary).URL())
	f := open(t, pool.Config{URL: primary.URL(), Replicas: []string{link.url}, Timeout: 2 * time.Second})
	f.awaitReplica()
	link.goSilent()
	onReplica, err := f.readAside()
	require.NoError(t, err)
	require.False(t, onReplica)
	link.mend()
	f.awaitReplica()

	primary.Stop(syscall.SIGQUIT)
	testdb.Until(t, "reads fail", func() bool { _, err = f.readAside(); return err != nil })
	_, err = f.readAside()
	require.ErrorIs(t, err, dberrors.ErrUnavailable)
}

// site serves each client's count of its own writes. A GET also checks that its lease never reads backwards.
func site(f *fixture) http.Handler {
	return f.Middleware(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		ctx, client := r.Context(), r.FormValue("client")
		if r.Method == http.MethodPost {
			assert.NoError(f.t, f.try(ctx, "INSERT INTO writes VALUES ($1)", client))
		}
		var own, last, tick int
		assert.NoError(f.t, f.GetContext(ctx, &own, "SELECT count(*) FROM writes WHERE client = $1", client))
		for i := range 3 { // the argument keeps the cache from answering
			assert.NoError(f.t, f.GetContext(ctx, &tick, "SELECT n FROM clock WHERE $1 >= 0", i))
			assert.GreaterOrEqual(f.t, tick, last, "a lease read backwards")
			last = tick
		}
		fmt.Fprint(w, own)
	}))
}

// Two DBs that share nothing stand for two processes, with ReplicaLag set. Each client goes on reading until after its cookie has expired.
func TestNoClientWithACookieMissesItsOwnWrite(t *testing.T) {
	t.Parallel()
	primary := testdb.Own(t)
	outside := connect(t, primary.URL())
	outside.exec("CREATE TABLE writes (client text); CREATE TABLE clock AS SELECT 0 AS n")
	standbys := []*testdb.Server{testdb.StandbyOf(t, primary), testdb.StandbyOf(t, primary)}
	cfg := pool.Config{URL: primary.URL(), Replicas: []string{standbys[0].URL(), standbys[1].URL()}, ReplicaLag: 500 * time.Millisecond}
	processes := []*fixture{open(t, cfg), open(t, cfg)}
	var sites []*httptest.Server
	for _, f := range processes {
		f.awaitReplica()
		server := httptest.NewServer(site(f))
		defer server.Close()
		sites = append(sites, server)
	}
	ctx, stop := context.WithTimeout(t.Context(), soak(8*time.Second, 45*time.Second))
	var clients sync.WaitGroup
	defer clients.Wait()
	defer stop()
	for id := range 6 {
		clients.Go(func() {
			jar, _ := cookiejar.New(nil)
			client, random := &http.Client{Jar: jar}, rand.New(rand.NewPCG(21, uint64(id)))
			defer client.CloseIdleConnections()
			written, nextWrite := 0, time.Now().Add(time.Duration(id)*time.Second)
			for pace := time.Tick(20 * time.Millisecond); ctx.Err() == nil; <-pace {
				method, seen := http.MethodGet, 0
				if time.Now().After(nextWrite) {
					method, written, nextWrite = http.MethodPost, written+1, time.Now().Add(time.Duration(3+random.IntN(4))*time.Second)
				}
				request, _ := http.NewRequestWithContext(t.Context(), method, fmt.Sprint(sites[random.IntN(2)].URL, "/?client=", id), nil)
				response, err := client.Do(request)
				if !assert.NoError(t, err) {
					return
				}
				_, err = fmt.Fscan(response.Body, &seen)
				if !assert.NoError(t, errors.Join(err, response.Body.Close())) || !assert.Equal(t, written, seen, "a client missed its write") {
					return
				}
			}
		})
	}
	tickFor := func(d time.Duration) {
		for pace, start := time.Tick(5*time.Millisecond), time.Now(); time.Since(start) < d; <-pace {
			outside.exec("UPDATE clock SET n = n + 1")
		}
	}
	for random, round := rand.New(rand.NewPCG(21, 99)), 0; ctx.Err() == nil; round++ {
		victim := standbys[random.IntN(2)]
		tickFor(500 * time.Millisecond)
		if round%2 == 0 {
			testdb.Admin(t, victim.URL(), "SELECT pg_wal_replay_pause()")
			tickFor(time.Duration(3000+random.IntN(1000)) * time.Millisecond)
			testdb.Admin(t, victim.URL(), "SELECT pg_wal_replay_resume()")
		} else {
			victim.Stop(syscall.SIGQUIT)
			tickFor(time.Duration(random.IntN(1000)) * time.Millisecond)
			require.NoError(t, victim.Start())
		}
	}
	onReplicas := processes[0].LeaseStats().ReplicaReads + processes[1].LeaseStats().ReplicaReads
	require.Greater(t, onReplicas, uint64(10), "the check means nothing unless replicas answer")
	t.Logf("replicas answered %d reads", onReplicas)
}
