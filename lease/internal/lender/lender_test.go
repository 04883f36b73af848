package lender

import (
	"context"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"

	dberrors "github.com/dblease/dblease/errors"
	"github.com/dblease/dblease/internal/fakepool"
	"github.com/dblease/dblease/pool"
)

// borrower is a holder that the test moves by hand.
type borrower struct {
	Ticket
	lender *Lender
	conn   chan pool.Conn // has its connection, while it holds one
	err    chan error
	idle   atomic.Bool
}

func (l *Lender) ask(ctx context.Context, urgent bool) *borrower {
	b := &borrower{lender: l, conn: make(chan pool.Conn, 1), err: make(chan error, 1)}
	b.Ticket = Ticket{Holder: b, Urgent: urgent}
	go func() {
		if conn, err := l.Checkout(ctx, &b.Ticket, Ask{Since: l.Now()}); err == nil {
			b.conn <- conn
		} else {
			b.err <- err
		}
	}()
	synctest.Wait()
	return b
}

func (b *borrower) giveBack(early bool) {
	conn := <-b.conn
	b.lender.Return(&b.Ticket, conn, Leaving{Slot: conn.Status().Slot, Early: early})
}

func (b *borrower) Name() string                { return "borrower" }
func (b *borrower) Describe() dberrors.Holder   { return dberrors.Holder{Name: b.Name()} }
func (b *borrower) Idle() (time.Duration, bool) { return 0, b.idle.Load() }
func (b *borrower) Reclaim(time.Duration) bool  { b.giveBack(true); return true }
func (b *borrower) Loosen()                     {}

func TestWaitersAreServedInOrderOrRefusedOnTime(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		l := New(fakepool.New(pool.Config{Size: 1, Timeout: time.Second}), time.Now())
		first, second, third := l.ask(t.Context(), false), l.ask(t.Context(), false), l.ask(t.Context(), true)
		first.giveBack(false)
		var timeout *dberrors.ConnectionTimeout
		require.ErrorAs(t, <-third.err, &timeout)
		require.InDelta(t, time.Second, timeout.Waited, float64(longestGap))
		require.Len(t, timeout.Holders, 1)
		second.giveBack(false)
		stats := l.Stats()
		require.Equal(t, []uint64{2, 2, 1}, []uint64{stats.Checkouts, stats.Waits, stats.Timeouts})
	})
}

func TestAnIdleConnectionGoesStraightToAnUrgentWaiter(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		l := New(fakepool.New(pool.Config{Size: 1}), time.Now())
		holder, patient := l.ask(t.Context(), false), l.ask(t.Context(), false)
		holder.idle.Store(true)
		urgent := l.ask(t.Context(), true)
		require.Equal(t, []int{0, 1}, []int{len(patient.conn), len(urgent.conn)})
		urgent.giveBack(false)
		patient.giveBack(false)
	})
}
