package lender

import (
	"context"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"

	dberrors "github.com/dblease/dblease/errors"
)

func TestThePoolsOwnWorkComesFirstAndIsNotCounted(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		l := New(Config{Size: 1, Timeout: time.Hour, Epoch: time.Now()})
		slot, err := l.TakeOwn(t.Context())
		require.NoError(t, err)
		order := make(chan string, 2)
		go func() {
			ticket := new(Ticket)
			if l.Take(t.Context(), ticket, Ask{}) == nil {
				order <- "borrower"
				l.Return(ticket, Leaving{})
			}
		}()
		synctest.Wait()
		go func() {
			if slot, err := l.TakeOwn(t.Context()); err == nil {
				order <- "own"
				l.ReturnOwn(slot)
			}
		}()
		synctest.Wait()
		require.Equal(t, Stats{Waiting: 1, Waits: 1}, l.Stats())
		l.ReturnOwn(slot)
		require.Equal(t, []string{"own", "borrower"}, []string{<-order, <-order})
		synctest.Wait()

		slot, err = l.TakeOwn(t.Context())
		require.NoError(t, err)
		brief, cancel := context.WithTimeout(t.Context(), time.Second)
		defer cancel()
		_, err = l.TakeOwn(brief)
		require.ErrorIs(t, err, context.DeadlineExceeded)
		time.AfterFunc(time.Second, l.Shut)
		_, err = l.TakeOwn(t.Context())
		require.ErrorIs(t, err, dberrors.ErrClosed)
		l.ReturnOwn(slot)
		require.NoError(t, l.Close(t.Context(), func() {}))
	})
}
