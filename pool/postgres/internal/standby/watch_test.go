package standby

import (
	"errors"
	"testing"
	"time"

	"github.com/jackc/pgx/v5/pgconn"
	"github.com/stretchr/testify/require"

	dberrors "github.com/dblease/dblease/errors"
	"github.com/dblease/dblease/internal/testdb"
	"github.com/dblease/dblease/pool/postgres/internal/link"
)

func TestProgressIsTheNewestSampleThatHasBeenReplayed(t *testing.T) {
	w := NewWatch(Server{}, time.Second)
	w.samples = []sample{{mark: 1, lineage: "7/1", position: 100}, {mark: 2, lineage: "7/1", position: 200}}
	judge := func(row ...string) *progress { return w.judgeLocked(row, nil, &progress{}) }
	for position, mark := range map[string]uint64{"99": 0, "100": 1, "199": 1, "200": 2} {
		require.Equal(t, mark, judge("t", "7/1", position).mark, position)
	}
	require.Contains(t, judge("f", "7/1", "200").problem, "not a standby")
	require.Contains(t, judge("t", "77/1", "200").problem, "another cluster")
	require.Contains(t, judge("t", "7/2", "200").problem, "timeline")
	require.Contains(t, w.judgeLocked(nil, errors.New("refused"), &progress{}).problem, "cannot be reached")
}

func TestProgressFromBeforeThePrimaryMovedCountsForNothing(t *testing.T) {
	w := NewWatch(Server{}, time.Second)
	s := w.Add("standby", Server{})
	s.progress.Store(&progress{sample: sample{at: time.Now(), position: 100}})
	require.EqualValues(t, 100, s.Progress().Position)
	w.Moved()
	require.Zero(t, s.Progress())
}

func TestTheGuardFailsOnAServerThatIsNoStandby(t *testing.T) {
	pg, err := pgconn.Connect(t.Context(), testdb.ServerURL(t))
	require.NoError(t, err)
	defer pg.Close(t.Context())
	err = pg.ExecBatch(t.Context(), link.NewBatch([]link.Step{Position{"7/1", 1}.Guard()})).Close()
	require.Equal(t, "22012", dberrors.Code(err))
	require.False(t, Position{"7/1", 2}.Covers(Position{"7/2", 1}))
}
