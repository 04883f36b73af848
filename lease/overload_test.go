package lease_test

import (
	"context"
	"errors"
	"log/slog"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	dberrors "github.com/dblease/dblease/errors"
	"github.com/dblease/dblease/internal/fakepool"
	"github.com/dblease/dblease/lease"
	"github.com/dblease/dblease/lease/jobs"
	"github.com/dblease/dblease/pool"
)

// These tests run simulated load on the clock of testing/synctest. A pool of 8 serves 400 usual requests a second.

const (
	capacity      = 400
	statementTime = 5 * time.Millisecond
)

// visit is one kind of request.
type visit struct {
	statements int
	patience   time.Duration // after which its client hangs up; 0 means never
}

// simulation counts what becomes of the requests that start after a warm-up.
type simulation struct {
	*lease.DB
	start                               time.Time
	warmUp                              time.Duration
	stalled                             sync.Map // while it has an entry, statements wait for that channel
	requests                            sync.WaitGroup
	served, work, refused, shed, midway atomic.Int64
	hungUp                              atomic.Int64
}

func simulate(t *testing.T, name string, cfg pool.Config, warmUp time.Duration, test func(*testing.T, *simulation)) {
	t.Run(name, func(t *testing.T) {
		synctest.Test(t, func(t *testing.T) {
			p, s := fakepool.New(cfg), &simulation{start: time.Now(), warmUp: warmUp}
			p.OnExec = func(ctx context.Context, _ string) error {
				done := time.After(statementTime)
				if until, ok := s.stalled.Load(0); ok {
					done = time.After(max(time.Until(until.(time.Time)), statementTime))
				}
				select {
				case <-done:
				case <-ctx.Done():
				}
				return ctx.Err()
			}
			s.DB = lease.New(p, lease.WithLogger(slog.New(slog.DiscardHandler)))
			defer s.Close()
			test(t, s)
			t.Logf("served %d, refused %d (%d shed), hung up %d", s.served.Load(), s.refused.Load(), s.shed.Load(), s.hungUp.Load())
		})
	})
}

func (s *simulation) visit(v visit) {
	counted := time.Since(s.start) >= s.warmUp
	s.requests.Go(func() {
		ctx, hangUp := context.WithCancel(context.Background())
		defer hangUp()
		if v.patience > 0 {
			defer time.AfterFunc(v.patience, hangUp).Stop()
		}
		done := 0
		err := s.Run(ctx, "request", func(ctx context.Context) error {
			for ; done < v.statements; done++ {
				if _, err := s.ExecContext(ctx, "read"); err != nil {
					return err
				}
			}
			return nil
		})
		switch {
		case !counted:
		case err == nil:
			s.served.Add(1)
			s.work.Add(int64(v.statements))
		case !errors.Is(err, dberrors.ErrConnectionTimeout):
			s.hungUp.Add(1)
		case done > 0:
			s.midway.Add(1)
		case strings.Contains(err.Error(), "shed"):
			s.shed.Add(1)
			fallthrough
		default:
			s.refused.Add(1)
		}
	})
}

// load sends the visits in turn, at a rate a second, and waits for them. It returns the share of the pool's time after the
// warm-up that went to requests which succeeded.
func (s *simulation) load(rate int, length time.Duration, visits ...visit) (goodput float64) {
	for n := 0; n < rate*int(length/time.Second); n++ {
		s.visit(visits[n%len(visits)])
		<-time.After(time.Second / time.Duration(rate))
	}
	s.requests.Wait()
	return float64(s.work.Load()) * statementTime.Seconds() / 8 / (length - s.warmUp).Seconds()
}

func TestPromise18OverloadCostsOnlyTheExcess(t *testing.T) {
	usual := visit{4, time.Second}
	for name, c := range map[string]struct {
		rate   int
		visits []visit
	}{
		"twice capacity":       {2 * capacity, []visit{usual}},
		"ten times capacity":   {10 * capacity, []visit{usual}},
		"mixed patience":       {3 * capacity, []visit{usual, {4, 300 * time.Millisecond}, {4, 2 * time.Second}, {4, 0}}},
		"slow and fast routes": {capacity, []visit{{1, time.Second}, usual, usual, {60, time.Second}}},
	} {
		simulate(t, name, pool.Config{}, 4*time.Second, func(t *testing.T, s *simulation) {
			require.Greater(t, s.load(c.rate, 7*time.Second, c.visits...), 0.85)
			if len(c.visits) == 1 {
				require.Greater(t, s.shed.Load(), 9*s.hungUp.Load())
				require.GreaterOrEqual(t, s.LeaseStats().Shed, uint64(s.shed.Load()))
			}
			shed := s.LeaseStats().Shed
			for range 2 * capacity { // afterwards, a burst is waited out again
				s.visit(visit{4, 0})
			}
			s.requests.Wait()
			require.Equal(t, shed, s.LeaseStats().Shed)
		})
	}
}

func TestPromise18NobodyIsRefusedEarlyWhileCallersWait(t *testing.T) {
	simulate(t, "a burst", pool.Config{}, 0, func(t *testing.T, s *simulation) {
		for n := range 3 * capacity {
			s.visit(visit{4, 0})
			if n%10 == 0 {
				s.visit(visit{4, time.Millisecond})
			}
		}
		s.load(20, 3*time.Second, visit{4, time.Millisecond})
		require.EqualValues(t, 3*capacity, s.served.Load())
	})
	simulate(t, "the database stalls for a moment", pool.Config{}, 0, func(t *testing.T, s *simulation) {
		time.AfterFunc(time.Second, func() { s.stalled.Store(0, time.Now().Add(600*time.Millisecond)) })
		s.load(capacity/2, 4*time.Second, visit{4, time.Second})
		require.EqualValues(t, 2*capacity, s.served.Load())
	})
	simulate(t, "and recovers from a long stall", pool.Config{}, 4*time.Second, func(t *testing.T, s *simulation) {
		time.AfterFunc(time.Second, func() { s.stalled.Store(0, time.Now().Add(2*time.Second)) })
		s.load(capacity/2, 6*time.Second, visit{4, time.Second})
		require.EqualValues(t, capacity, s.served.Load())
	})
}

func TestPromise18ABurstIsNotRefusedForWhatOthersCancel(t *testing.T) {
	statements := func(ctx context.Context, s *simulation, n int) (err error) {
		for ; n > 0 && err == nil; n-- {
			_, err = s.ExecContext(ctx, "read")
		}
		return err
	}
	for name, handle := range map[string]func(ctx context.Context, s *simulation, n int, hangUp func()){
		"a handler cancels its second query": func(ctx context.Context, s *simulation, n int, _ func()) {
			if child, cancel := context.WithCancel(ctx); n%3 == 0 {
				time.AfterFunc(time.Millisecond, cancel)
				_ = statements(child, s, 1)
			} else {
				cancel()
			}
		},
		"a handler works on after its client has gone": func(ctx context.Context, s *simulation, _ int, hangUp func()) {
			hangUp()
			_ = statements(context.WithoutCancel(ctx), s, 1)
		},
		"it does so with the client's context": func(ctx context.Context, s *simulation, _ int, hangUp func()) {
			hangUp()
			_ = statements(ctx, s, 1)
		},
		"some clients leave a slow page": func(ctx context.Context, s *simulation, n int, hangUp func()) {
			if n%20 == 0 {
				time.AfterFunc(400*time.Millisecond, hangUp)
				_ = statements(ctx, s, 1000)
			}
		},
	} {
		simulate(t, name, pool.Config{}, 0, func(t *testing.T, s *simulation) {
			for n := range 900 {
				s.requests.Go(func() {
					ctx, hangUp := context.WithCancel(context.Background())
					defer hangUp()
					assert.NoError(t, s.Run(ctx, "request", func(ctx context.Context) error {
						defer handle(ctx, s, n, hangUp)
						return statements(ctx, s, 2)
					}))
				})
				<-time.After(300 * time.Microsecond)
			}
			s.requests.Wait()
		})
	}
}

func TestPromise18ABusyServiceStarvesNobody(t *testing.T) {
	for name, after := range map[string]func(ctx context.Context, s *simulation, hangUp func()){
		"a last query runs out of its own time": func(ctx context.Context, s *simulation, _ func()) {
			child, cancel := context.WithTimeout(ctx, time.Millisecond)
			defer cancel()
			_, _ = s.ExecContext(child, "read")
		},
		"each client leaves with its reply": func(_ context.Context, _ *simulation, hangUp func()) { hangUp() },
	} {
		simulate(t, name, pool.Config{}, 0, func(t *testing.T, s *simulation) {
			for range 500 { // in order, each waits for over 3 s of the 5 s that it may
				s.requests.Go(func() {
					for range 4 {
						ctx, hangUp := context.WithCancel(context.Background())
						assert.NoError(t, s.Run(ctx, "request", func(ctx context.Context) error {
							defer after(ctx, s, hangUp)
							defer time.Sleep(9 * statementTime)
							_, err := s.ExecContext(ctx, "read")
							return err
						}))
						hangUp()
					}
				})
			}
			s.requests.Wait()
		})
	}
}

func TestPromise18WorkThatHasBegunComesFirst(t *testing.T) {
	simulate(t, "calls with no lease", pool.Config{Timeout: 500 * time.Millisecond}, 0, func(t *testing.T, s *simulation) {
		for i := range 8 {
			time.AfterFunc(time.Duration(i)*500*time.Millisecond, func() { assert.NoError(t, s.Ping()) })
		}
		s.load(capacity*17/10, 5*time.Second, visit{4, time.Second})
		require.Zero(t, s.midway.Load())
		require.Less(t, float64(s.LeaseStats().Checkouts), 1.05*float64(s.served.Load()))
	})
	simulate(t, "a job runner", pool.Config{Timeout: 500 * time.Millisecond}, 0, func(t *testing.T, s *simulation) {
		runner := jobs.NewRunner(s.DB, jobs.NewProcessQueue(), jobs.Config{Concurrency: 6})
		var ran atomic.Int64
		kind := jobs.Register(runner, "work", func(ctx context.Context, _ int) error {
			_, err := s.ExecContext(ctx, "read")
			ran.Add(1)
			<-time.After(3 * statementTime)
			assert.True(t, err == nil || ctx.Err() != nil || errors.Is(err, dberrors.ErrConnectionTimeout), err)
			return err
		})
		ctx, stop := context.WithCancel(t.Context())
		stopped := make(chan error)
		go func() { <-time.After(time.Second); stopped <- runner.Run(ctx) }()
		for n := range 500 {
			require.NoError(t, kind.Enqueue(ctx, n))
		}
		s.load(2*capacity, 4*time.Second, visit{4, time.Second})
		stop()
		require.NoError(t, <-stopped)
		require.Greater(t, ran.Load(), int64(250))
		require.Greater(t, s.served.Load(), int64(3*capacity), "the runner takes only its quarter")
	})
}
