package writelock

import (
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"

	dberrors "github.com/dblease/dblease/errors"
	"github.com/dblease/dblease/internal/lender"
)

type writer struct {
	lender.Borrower
	name string
}

func (w writer) Describe() dberrors.Holder { return dberrors.Holder{Name: w.name} }
func (w writer) Loosen()                   {}

func (l *Lock) join(name string) *Place { return l.Join(&lender.Ticket{Borrower: writer{name: name}}) }

func (p *Place) start(t *testing.T) <-chan error {
	outcome := make(chan error, 1)
	go func() { outcome <- p.Wait(t.Context()) }()
	<-time.After(time.Second)
	return outcome
}

func TestAPlaceThatLetsItsTurnPassKeepsItsAgeAndItsTimeout(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		l := New(time.Minute)
		a, b := l.join("a"), l.join("b")
		bWaits := b.start(t)
		c := l.join("c")
		c.start(t)
		require.True(t, a.Ready() && b.writer.Waits() == lender.ForWriteLock)
		a.Pass()
		require.NoError(t, <-bWaits)

		var busy *dberrors.Busy
		require.ErrorAs(t, <-a.start(t), &busy)
		require.InDelta(t, time.Minute, busy.Waited, float64(10*time.Millisecond))
		require.Equal(t, "b", busy.Holder.Name)

		b.Keep()
		b.Leave()
		require.Equal(t, "b", l.Owner().Name)
		b.Pass()
		require.Equal(t, "c", l.Owner().Name)
	})
}

func TestAWriterThatWaitsForAnotherProcessIsNotTheOwner(t *testing.T) {
	l := New(time.Minute)
	l.join("a").Contend(func() {
		require.Nil(t, l.Owner())
		require.Len(t, l.Waiters(), 1)
	})
	require.Equal(t, "a", l.Owner().Name)
	require.Empty(t, l.Waiters())
}
