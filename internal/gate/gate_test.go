package gate

import (
	"context"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"

	dberrors "github.com/dblease/dblease/errors"
	"github.com/dblease/dblease/pool"
)

func TestTheGateTimesOutCountsAndClosesOnce(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		g := New([]int{7}, pool.Config{Timeout: time.Second})
		item, err := g.Wait(t.Context())
		require.NoError(t, err)
		_, err = g.Wait(t.Context())
		require.Equal(t, &dberrors.ConnectionTimeout{Waited: time.Second, Size: 1}, err)
		require.ErrorIs(t, g.Busy(0, nil), dberrors.ErrBusy)
		require.Equal(t, pool.Stats{Size: 1, Open: 1, InUse: 1, Checkouts: 1, Waits: 1, Timeouts: 1, Busy: 1, WaitTime: time.Second}, g.Stats(1))

		finished := 0
		impatient, cancel := context.WithTimeout(t.Context(), time.Second)
		defer cancel()
		require.Equal(t, context.DeadlineExceeded, g.Close(impatient, func() { finished++ }))
		_, err = g.Wait(t.Context())
		require.Equal(t, dberrors.ErrClosed, err)
		require.Zero(t, finished)
		g.Put(item)
		require.NoError(t, g.Close(t.Context(), func() { finished++ }))
		require.Equal(t, 1, finished)
	})
}
