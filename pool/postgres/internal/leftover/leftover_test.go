package leftover

import (
	"errors"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/dblease/dblease/internal/classify"
	"github.com/dblease/dblease/internal/sqltext"
	"github.com/dblease/dblease/pool/postgres/internal/view"
)

// zone stands for the settings.
type zone string

func (z zone) PlanScope() (builtin, custom string) { return string(z), "" }

func statement(sql string) *view.Statement {
	return &view.Statement{Verdict: classify.Text(sqltext.Postgres, sql)}
}

// run returns what had to be discarded before a statement that ends with the given failure.
func run(t *testing.T, tracker *Tracker, s *view.Statement, settings zone, failure error) []string {
	due, err := tracker.Before(s, NoTx, settings)
	require.NoError(t, err)
	tracker.After(failure)
	return due
}

func TestAnEarlierHoldersIDsAreDiscardedOnceAndOnlyIfTheyCouldShow(t *testing.T) {
	tracker := New(&Policy{CachesIDs: func() bool { return false }})
	insert, ask := statement("INSERT INTO t VALUES (1)"), statement("SELECT lastval()")
	require.Empty(t, run(t, tracker, insert, "", nil))
	require.Empty(t, run(t, tracker, ask, "", nil), "they are its own")
	tracker.Leave()
	require.Empty(t, run(t, tracker, statement("SELECT 1"), "", nil))
	require.Equal(t, []string{discardIDs}, run(t, tracker, ask, "", errors.New("it may not have run")))
	require.Equal(t, []string{discardIDs}, run(t, tracker, insert, "", nil))
	require.Empty(t, run(t, tracker, ask, "", nil))
}

func TestIDsThatCanNoLongerBeDiscardedAreNotGivenOut(t *testing.T) {
	tracker := New(&Policy{CachesIDs: func() bool { return true }})
	run(t, tracker, statement("INSERT INTO t VALUES (1)"), "", nil)
	tracker.Leave()
	require.Empty(t, run(t, tracker, statement("UPDATE t SET n = 1"), "", nil), "it would waste the values that a sequence has cached")
	_, err := tracker.Before(statement("SELECT lastval()"), NoTx, zone(""))
	require.Equal(t, errEarlierID, err)
}

func TestPlansAreDiscardedWhenTheSettingsDiffer(t *testing.T) {
	tracker := New(&Policy{CachesIDs: func() bool { return false }})
	call := statement("SELECT f()")
	call.Found.KeepsPlans = true
	require.Empty(t, run(t, tracker, call, "Tokyo", nil))
	tracker.Leave()
	require.Empty(t, run(t, tracker, call, "Tokyo", nil))
	require.Empty(t, run(t, tracker, statement("SELECT 1"), "UTC", nil))
	require.Equal(t, []string{discardPlans}, run(t, tracker, call, "UTC", errors.New("it may not have run")))
	require.Equal(t, []string{discardPlans}, run(t, tracker, call, "Tokyo", nil))
	require.Empty(t, run(t, tracker, call, "Tokyo", nil))
}
