package bench

import (
	"context"
	"runtime"
	"sync"
	"sync/atomic"
	"time"

	"github.com/HdrHistogram/hdrhistogram-go"

	"github.com/dblease/dblease/lease"
)

// phase is how far a measurement has come.
type phase = int32

const (
	warming   phase = iota
	measuring       // a request that ends now counts in every figure
	draining        // no more start; one that ends now counts in all but throughput, so the slowest are not left out
)

// load is one measurement of one DB.
type load struct {
	Config
	db      *lease.DB
	request func(context.Context, int) error
	phase   atomic.Int32
	stripes []stripe // so that clients seldom wait for each other to record
	group   sync.WaitGroup
}

type stripe struct {
	mu sync.Mutex // guards counts
	counts
}

// counts is what the requests themselves show.
type counts struct {
	latency      *hdrhistogram.Histogram // in microseconds
	done, failed int64
	firstErr     error
}

func newHistogram() *hdrhistogram.Histogram {
	return hdrhistogram.New(1, maxDuration.Microseconds(), 3)
}

func newLoad(cfg Config, db *lease.DB, request func(context.Context, int) error) *load {
	l := &load{Config: cfg, db: db, request: request, stripes: make([]stripe, runtime.GOMAXPROCS(0))}
	for i := range l.stripes {
		l.stripes[i].latency = newHistogram()
	}
	return l
}

// run warms up, measures for the window or until ctx ends, and adds what it saw to t.
func (l *load) run(ctx context.Context, window time.Duration, t *tally) {
	starting, stop := context.WithCancel(ctx)
	defer stop()
	for range l.Workers {
		l.group.Go(func() { l.work(ctx) })
	}
	if l.Rate > 0 {
		l.group.Go(func() { l.openLoop(ctx, starting) })
	} else {
		for client := range l.Clients {
			l.group.Go(func() { l.closedLoop(ctx, client) })
		}
	}
	warm := pause(ctx, min(max(window/4, 100*time.Millisecond), 5*time.Second))
	first, start := l.db.LeaseStats(), time.Now()
	l.phase.Store(measuring)
	pause(ctx, window)
	l.phase.Store(draining)
	last, elapsed := l.db.LeaseStats(), time.Since(start)
	stop()
	l.group.Wait()
	if warm {
		t.add(l.stripes, elapsed, first, last, l.db.LeaseStats())
	}
}

func (l *load) closedLoop(ctx context.Context, client int) {
	ctx, cancel := context.WithCancel(ctx) // each its own, as in a server
	defer cancel()
	for n := client; l.phase.Load() != draining && ctx.Err() == nil; n++ {
		l.send(ctx, client, n, time.Now())
	}
}

// openLoop keeps to its timetable until starting ends. A request that had to wait for a client is late from its
// intended start, so a stall shows in the latency of all that it delayed.
func (l *load) openLoop(ctx, starting context.Context) {
	inFlight := make(chan struct{}, l.Clients)
	start := time.Now()
	for n := 0; ; n++ {
		intended := start.Add(time.Duration(min(float64(n)/l.Rate, 2*maxDuration.Seconds()) * float64(time.Second)))
		if !pause(starting, time.Until(intended)) {
			return
		}
		select {
		case inFlight <- struct{}{}:
		case <-starting.Done():
			return
		}
		l.group.Go(func() {
			l.send(ctx, n, n, intended)
			<-inFlight
		})
	}
}

func (l *load) send(ctx context.Context, client, n int, intended time.Time) {
	err := l.request(ctx, n)
	took, now := time.Since(intended), l.phase.Load()
	if now == warming || ctx.Err() != nil {
		return
	}
	s := &l.stripes[client%len(l.stripes)]
	s.mu.Lock()
	defer s.mu.Unlock()
	_ = s.latency.RecordValue(min(took, maxDuration).Microseconds()) // it is in range
	if err != nil {
		s.failLocked(err)
	} else if now == measuring {
		s.done++
	}
}

func (l *load) work(ctx context.Context) {
	for n := 0; l.phase.Load() != draining && ctx.Err() == nil; n++ {
		err := l.db.Run(ctx, "bench worker", func(ctx context.Context) error {
			if l.Job != nil {
				return l.Job(ctx, l.db)
			}
			return l.request(ctx, n)
		})
		if s := &l.stripes[0]; err != nil && l.phase.Load() != warming && ctx.Err() == nil {
			s.mu.Lock()
			s.failLocked(err)
			s.mu.Unlock()
		}
	}
}

func (s *stripe) failLocked(err error) {
	s.failed++
	if s.firstErr == nil {
		s.firstErr = err
	}
}
