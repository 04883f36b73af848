package turn

import (
	"context"
	"testing"
	"testing/synctest"

	"github.com/stretchr/testify/require"
)

func TestTurnsComeInOrderAndAWaitCanEnd(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var turn Turn[int]
		require.True(t, turn.Try())
		impatient, cancel := context.WithCancel(t.Context())
		var order []int
		for i, ctx := range []context.Context{t.Context(), impatient, t.Context(), t.Context()} {
			go func() {
				if turn.Take(ctx, nil) == nil {
					turn.Give(func() { order = append(order, i) })
				}
			}()
			synctest.Wait()
		}
		cancel()
		synctest.Wait()
		require.False(t, turn.Try())
		turn.Give(func() {})
		synctest.Wait()
		require.Equal(t, []int{0, 2, 3}, order)
	})
}

func TestAPokeDuringTheLastCheckIsNotMissed(t *testing.T) {
	var turn Turn[int]
	checks := 0
	turn.Poke(func() {
		checks++
		if checks == 1 {
			turn.Poke(func() { t.Error("it ran without the turn") })
		}
	})
	require.Equal(t, 2, checks)
	require.Panics(t, func() { turn.Poke(func() { panic("boom") }) })
	require.True(t, turn.Try())
}

func TestCloseFailsWaitersAndLeavesTheCheckToTheCurrentTurn(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var turn Turn[int]
		require.True(t, turn.Try())
		waiter := make(chan error)
		go func() { waiter <- turn.Take(t.Context(), nil) }()
		synctest.Wait()
		turn.PokeAndClose(func() { t.Error("it ran without the turn") })
		require.Equal(t, ErrClosed, <-waiter)
		turn.Give(func() {})
		require.Equal(t, ErrClosed, turn.Take(t.Context(), nil))
	})
}
