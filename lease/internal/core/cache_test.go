package core

import (
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/dblease/dblease/internal/fakepool"
	"github.com/dblease/dblease/lease/internal/fresh"
	"github.com/dblease/dblease/lease/internal/values"
	"github.com/dblease/dblease/pool"
)

type silence struct{ Listener }

func (silence) Ended(*Lease) {}

func TestACachedAnswerLastsUntilAChangeOrTheEnd(t *testing.T) {
	env := &Env{Changes: &fresh.Log{}, Listener: silence{}}
	env.Primary = env.NewSource(fakepool.New(pool.Config{}))
	key := []byte("key")
	for name, spoil := range map[string]func(*Lease){
		"its own change": (*Lease).Outdate, "another's": func(*Lease) { env.Changes.Mark(pool.AllTables()) }, "the end": (*Lease).Unref,
	} {
		var l Lease
		l.Init(t.Context(), env, "test")
		before := l.Stamp(0)
		l.Remember(key, &values.Result{Partial: true}, before, pool.Reach{})
		require.NotNil(t, l.Recall(key, 0, true), name)
		require.Nil(t, l.Recall(key, 0, false), "a first row is not the whole")
		spoil(&l)
		require.Nil(t, l.Recall(key, 0, true), name)
		l.Remember(key, &values.Result{}, before, pool.Reach{})
		require.Nil(t, l.Recall(key, 0, true), "a read that overlapped %s", name)
	}
}
