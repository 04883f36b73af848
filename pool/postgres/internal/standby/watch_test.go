package standby

import (
	"context"
	"errors"
	"testing"
	"testing/synctest"
	"time"

	"github.com/jackc/pgx/v5/pgconn"
	"github.com/stretchr/testify/require"

	dberrors "github.com/dblease/dblease/errors"
	"github.com/dblease/dblease/internal/testdb"
	"github.com/dblease/dblease/pool"
	"github.com/dblease/dblease/pool/postgres/internal/link"
)

type noSchema struct{}

func (noSchema) Number() uint64 { return 0 }
func (noSchema) Advance()       {}

// watching returns a watch that asks no server. Its primary was at the positions 100 and 200 one minute and one second ago.
func watching(lag time.Duration) (*Watch, *Standby) {
	w := NewWatch(Server{Full: func() bool { return false }}, lag)
	w.warn = func(string, string) {}
	w.identity = identity{cluster: "7"}
	w.history.add(sample{at: time.Now().Add(-time.Minute), mark: 1, lineage: "7/1", position: 100})
	w.history.add(sample{at: time.Now().Add(-time.Second), mark: 2, lineage: "7/1", position: 200})
	return w, w.Add("standby", Server{Schema: noSchema{}})
}

func (s *Standby) tell(position uint64, change func(*report)) {
	seen := report{at: time.Now(), inRecovery: true, position: position, identity: identity{cluster: "7", timeline: "1"}}
	if change != nil {
		change(&seen)
	}
	s.watch.update(context.Background(), func() { s.seen = seen })
}

func TestProgressIsTheNewestSampleThatHasBeenReplayed(t *testing.T) {
	_, s := watching(time.Hour)
	for position, mark := range map[uint64]uint64{99: 0, 100: 1, 199: 1, 200: 2} {
		s.tell(position, nil)
		require.Equal(t, mark, s.replayed.mark, position)
	}
	for problem, change := range map[string]func(*report){
		"not a standby":     func(r *report) { r.inRecovery = false },
		"another cluster":   func(r *report) { r.identity.cluster = "77" },
		"timeline":          func(r *report) { r.identity.timeline = "2" },
		"cannot be reached": func(r *report) { r.err = errors.New("refused") },
	} {
		s.tell(200, change)
		require.Contains(t, s.Health().Problem, problem)
		_, ready := s.Await(t.Context(), pool.Need{})
		require.False(t, ready)
	}
}

func TestProgressCountsForNothingOnceThePrimaryHasMovedOrThePollIsOld(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		w, s := watching(0)
		ready := func() bool {
			_, ready := s.Await(t.Context(), pool.Need{})
			return ready
		}
		s.tell(200, nil)
		require.True(t, ready())
		time.Sleep(trustedFor)
		require.False(t, ready())
		s.tell(200, nil)
		require.True(t, ready())
		w.Moved()
		require.False(t, ready())
	})
}

func TestAStandbyThatStaysBehindIsSeldomWaitedFor(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		w, s := watching(0)
		waits := 0
		for range 1000 {
			w.history[1].since = time.Now() // it is only just behind
			s.tell(100, nil)
			began := time.Now()
			_, ready := s.Await(t.Context(), pool.Need{Mark: 2})
			require.False(t, ready)
			require.LessOrEqual(t, time.Since(began), patience)
			if time.Since(began) > 0 {
				waits++
			}
			time.Sleep(10 * time.Millisecond)
		}
		require.Equal(t, 9, waits)
		s.tell(200, nil)
		_, ready := s.Await(t.Context(), pool.Need{Mark: 2})
		require.True(t, ready, "one that has caught up needs no wait")
	})
}

func TestAStandbyThatIsFarBehindIsNotWaitedFor(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		_, s := watching(0)
		s.tell(100, nil)
		began := time.Now()
		_, ready := s.Await(t.Context(), pool.Need{Mark: 2})
		require.False(t, ready)
		require.Zero(t, time.Since(began))
	})
}

func TestAWaitLeavesMostOfTheDeadline(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		w, s := watching(0)
		w.history[1].since = time.Now()
		s.tell(100, nil)
		ctx, cancel := context.WithTimeout(t.Context(), 12*time.Millisecond)
		defer cancel()
		began := time.Now()
		_, ready := s.Await(ctx, pool.Need{Mark: 2})
		require.False(t, ready)
		require.Equal(t, 3*time.Millisecond, time.Since(began))
	})
}

func TestAHistoryStaysSmallAndAccurate(t *testing.T) {
	const samples = 1_000_000
	var h history
	start := time.Now()
	for i := range uint64(samples) {
		h.add(sample{at: start.Add(time.Duration(i) * time.Millisecond), position: i})
	}
	require.LessOrEqual(t, len(h), 1024)
	for _, behind := range []uint64{0, 1, 10, 1000, 500_000} {
		replayed, _ := h.split(samples - 1 - behind)
		require.InDelta(t, behind, samples-1-replayed.position, float64(behind)/8)
	}
}

func TestCustomSettingsAreFoundInParametersAndOptions(t *testing.T) {
	params := map[string]string{"app.a": "1", "work_mem": "1MB", "options": "-c app.b=x.y -capp.c=2 --app.d-e=3 -c jit=off"}
	require.ElementsMatch(t, []string{"app.a", "app.b", "app.c", "app.d_e"}, CustomSettings(params))
}

func TestTheGuardFailsOnAServerThatIsNoStandby(t *testing.T) {
	pg, err := pgconn.Connect(t.Context(), testdb.ServerURL(t))
	require.NoError(t, err)
	defer pg.Close(t.Context())
	err = pg.ExecBatch(t.Context(), link.NewBatch([]link.Step{Position{"7/1", 1}.Guard()})).Close()
	require.Equal(t, "22012", dberrors.Code(err))
	require.False(t, Position{"7/1", 2}.Covers(Position{"7/2", 1}))
}
