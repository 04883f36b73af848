package lease_test

import (
	"context"
	"fmt"
	"log/slog"
	"math/rand/v2"
	"strconv"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"

	"github.com/dblease/dblease/internal/fakepool"
	"github.com/dblease/dblease/internal/testdb"
	"github.com/dblease/dblease/lease"
	"github.com/dblease/dblease/pool"
)

// These tests run random loads on the clock of testing/synctest, each with shedding and without. Goodput is the share of the pool's
// time that goes to requests which succeed.

// route is one kind of request.
type route struct {
	Statements int
	Each       time.Duration // the time of one statement
	Pause      time.Duration // after the first
	Patience   time.Duration // 0 means that its client never hangs up
}

// load is a stream of requests, with its mishaps.
type load struct {
	Size        int
	ReclaimIdle time.Duration
	Routes      []route
	Rate        float64       // as a multiple of capacity
	Burst       time.Duration // the work that comes all at once, halfway through, as a time of the whole pool
	Stall       time.Duration // for which no statement ends, halfway through
	Leavers     float64       // the share of clients who leave during their first statement, however long they have waited
	Children    float64       // the share of handlers that cancel a query of their own
	Quiet       bool          // handlers look at their context themselves, as database/sql does, so that few statements fail
	Optional    bool          // handlers end with a query of their own that always runs out of time
	Deadlines   bool          // clients give up by a deadline, and not by a cancel
}

const (
	loadLength = 16 * time.Second
	loadWarmUp = 6 * time.Second
)

func oneOf[T any](random *rand.Rand, values ...T) T { return values[random.IntN(len(values))] }

func drawLoad(random *rand.Rand) load {
	const ms = time.Millisecond
	l := load{
		Size: oneOf(random, 1, 4, 8), ReclaimIdle: oneOf(random, 0, ms), Deadlines: oneOf(random, false, true),
		Rate:  oneOf(random, 0.1, 0.5, 0.8, 0.95, 1.1, 1.5, 2, 4, 10),
		Burst: oneOf(random, 0, 0, 700*ms, 2000*ms), Stall: oneOf(random, 0, 0, 0, 600*ms, 2500*ms),
		Leavers: oneOf(random, 0, 0, 0.05, 0.3), Children: oneOf(random, 0, 0, 0.33),
	}
	l.Quiet = oneOf(random, false, false, true)
	l.Optional = oneOf(random, false, false, true)
	for range 1 + random.IntN(3) {
		l.Routes = append(l.Routes, route{
			Statements: oneOf(random, 1, 2, 4), Each: oneOf(random, 2*ms, 4*ms, 8*ms) * time.Duration(l.Size+1) / 2,
			Pause: oneOf(random, 0, 0, 5*ms, 30*ms), Patience: oneOf(random, 300*ms, 1000*ms, 1000*ms, 2000*ms, 0),
		})
	}
	return l
}

// cost returns the time for which a request holds a connection while others wait.
func (l load) cost(r route) time.Duration {
	pause := r.Pause
	if l.ReclaimIdle > 0 {
		pause = min(pause, l.ReclaimIdle+l.ReclaimIdle/8)
	}
	return time.Duration(r.Statements)*r.Each + pause
}

// steady reports whether the load is nothing but too much work, all of which is wanted.
func (l load) steady() bool { return l.Rate >= 1.5 && l.Stall == 0 && l.Leavers == 0 }

func sleep(ctx context.Context, d time.Duration) error {
	timer := time.NewTimer(d)
	defer timer.Stop()
	select {
	case <-timer.C:
	case <-ctx.Done():
	}
	return ctx.Err()
}

// player plays one load.
type player struct {
	load
	db       *lease.DB
	sheds    bool
	start    time.Time
	requests sync.WaitGroup
	useful   atomic.Int64 // the cost of the requests that have succeeded after the warm-up
}

// play returns the goodput, and how many requests were shed.
func (l load) play(t *testing.T, seed uint64, sheds bool) (goodput float64, shed uint64) {
	synctest.Test(t, func(*testing.T) {
		p := &player{load: l, sheds: sheds, start: time.Now()}
		fake := fakepool.New(pool.Config{Size: l.Size, ReclaimIdle: l.ReclaimIdle})
		fake.OnExec = p.execute
		p.db = lease.New(fake, lease.WithLogger(slog.New(slog.DiscardHandler)))
		defer p.db.Close()
		p.arrive(rand.New(rand.NewPCG(seed, 1)))
		p.requests.Wait()
		goodput = float64(p.useful.Load()) / float64(l.Size) / float64(loadLength-loadWarmUp)
		shed = p.db.LeaseStats().Shed
	})
	return goodput, shed
}

type leaveKey struct{}

// execute takes as many nanoseconds as the query says.
func (p *player) execute(ctx context.Context, query string) error {
	nanoseconds, _ := strconv.Atoi(query)
	took := time.Duration(nanoseconds)
	if since := time.Since(p.start) - loadLength/2; since > 0 {
		took = max(took, p.Stall-since)
	}
	if leave, ok := ctx.Value(leaveKey{}).(context.CancelFunc); ok {
		time.AfterFunc(took*9/10, leave)
	}
	return sleep(ctx, took)
}

func (p *player) arrive(random *rand.Rand) {
	var cost time.Duration
	for _, r := range p.Routes {
		cost += p.cost(r) / time.Duration(len(p.Routes))
	}
	gap := float64(cost) / float64(p.Size)
	burst := int(float64(p.Burst) / gap)
	for time.Since(p.start) < loadLength {
		r, leaves, cancels := oneOf(random, p.Routes...), random.Float64() < p.Leavers, random.Float64() < p.Children
		p.requests.Go(func() { p.request(r, leaves, cancels) })
		if time.Since(p.start) > loadLength/2 && burst > 0 {
			burst--
			time.Sleep(time.Microsecond)
		} else {
			time.Sleep(time.Duration(random.ExpFloat64() * gap / p.Rate))
		}
	}
}

func (p *player) request(r route, leaves, cancels bool) {
	client, hangUp := context.WithCancel(context.Background())
	defer hangUp()
	if r.Patience > 0 && p.Deadlines && p.sheds {
		var stop func()
		client, stop = context.WithTimeout(client, r.Patience)
		defer stop()
	} else if r.Patience > 0 {
		defer time.AfterFunc(r.Patience, hangUp).Stop()
	}
	if leaves {
		client = context.WithValue(client, leaveKey{}, hangUp)
	}
	outer := client
	if !p.sheds { // a lease learns nothing from a context that is cancelled inside it
		outer = context.WithoutCancel(client)
	}
	err := p.db.Run(outer, "request", func(ctx context.Context) error {
		if !p.sheds {
			var cancel func()
			ctx, cancel = context.WithCancel(ctx)
			defer cancel()
			defer context.AfterFunc(client, cancel)()
		}
		return p.handle(ctx, r, cancels)
	})
	if now := time.Since(p.start); err == nil && now > loadWarmUp && now <= loadLength {
		p.useful.Add(int64(p.cost(r)))
	}
}

func (p *player) handle(ctx context.Context, r route, cancels bool) error {
	statementCtx := ctx
	for i := range r.Statements {
		if p.Quiet && i > 0 { // the first one waits for a connection, which must end with its context
			statementCtx = context.WithoutCancel(ctx)
		}
		if ctx.Err() != nil {
			return ctx.Err()
		}
		if _, err := p.db.ExecContext(statementCtx, fmt.Sprint(int64(r.Each))); err != nil {
			return err
		}
		if i == 0 {
			time.Sleep(r.Pause)
		}
	}
	if p.Optional {
		child, cancel := context.WithTimeout(ctx, time.Microsecond)
		defer cancel()
		_, _ = p.db.ExecContext(child, fmt.Sprint(int64(time.Second)))
	}
	if cancels {
		child, cancel := context.WithCancel(ctx)
		defer time.AfterFunc(time.Microsecond, cancel).Stop()
		_, _ = p.db.ExecContext(child, fmt.Sprint(int64(time.Second)))
	}
	return ctx.Err()
}

func TestPromise18SheddingHelpsAndNeverHurts(t *testing.T) {
	first, loads := testdb.Seed(t), 6
	if testdb.Soaking() {
		loads = 400
	}
	for i := range uint64(loads) {
		seed := first + i
		l := drawLoad(rand.New(rand.NewPCG(seed, 0)))
		with, shed := l.play(t, seed, true)
		without, none := l.play(t, seed, false)
		about := fmt.Sprintf("seed %d: goodput %.3f, and %.3f with no shedding; %d shed; %+v", seed, with, without, shed, l)
		t.Log(about)
		assert.Zero(t, none, about)
		assert.GreaterOrEqual(t, with, 0.95*without, about)
		if l.steady() {
			assert.GreaterOrEqual(t, with, 0.85, about)
		}
	}
}

func TestPromise18ALeaseIsJudgedOverAllItsCheckouts(t *testing.T) {
	const ms = time.Millisecond
	for _, rate := range []float64{1.5, 2} {
		l := load{Size: 8, ReclaimIdle: ms, Rate: rate, Routes: []route{{Statements: 4, Each: 10 * ms, Pause: 5 * ms, Patience: time.Second}}}
		goodput, shed := l.play(t, 1, true)
		assert.Greater(t, goodput, 0.85)
		assert.Positive(t, shed)
	}
}
