package lender

import (
	"context"
	"math/rand/v2"
	"runtime"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	dberrors "github.com/dblease/dblease/errors"
)

// borrower is moved by hand.
type borrower struct {
	Ticket
	lender *Lender
	answer chan error
	idle   atomic.Bool
}

func newLender(size int, timeout time.Duration) *Lender {
	return New(Config{Size: size, Shards: 2, Timeout: timeout, Epoch: time.Now()})
}

func (l *Lender) newBorrower() *borrower {
	b := &borrower{lender: l, answer: make(chan error, 1)}
	b.Borrower = b
	return b
}

func (l *Lender) ask(ctx context.Context, urgent bool) *borrower {
	b := l.newBorrower()
	b.Urgent = urgent
	go func() { b.answer <- l.Take(ctx, &b.Ticket, Ask{Since: l.Now()}) }()
	synctest.Wait()
	return b
}

func (b *borrower) giveBack(early bool) {
	if err := <-b.answer; err != nil {
		panic(err)
	}
	b.lender.Return(&b.Ticket, Leaving{Early: early})
}

func (b *borrower) Name() string                { return "borrower" }
func (b *borrower) Describe() dberrors.Holder   { return dberrors.Holder{Name: b.Name()} }
func (b *borrower) Idle() (time.Duration, bool) { return 0, b.idle.Load() }
func (b *borrower) Reclaim(time.Duration) bool  { b.giveBack(true); return true }
func (b *borrower) Loosen()                     {}

func TestWaitersAreServedInOrderOrRefusedOnTime(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		l := newLender(1, time.Second)
		first, second, third := l.ask(t.Context(), false), l.ask(t.Context(), false), l.ask(t.Context(), true)
		first.giveBack(false)
		require.False(t, l.TryTake(t.Context(), &l.newBorrower().Ticket, l.Now()), "a newcomer does not jump the queue")
		var timeout *dberrors.ConnectionTimeout
		require.ErrorAs(t, <-third.answer, &timeout)
		require.InDelta(t, time.Second, timeout.Waited, float64(longestGap))
		require.Len(t, timeout.Holders, 1)
		second.giveBack(false)
		require.Equal(t, Stats{Loans: 2, Waits: 2, Timeouts: 1, WaitTime: timeout.Waited}, l.Stats())
	})
}

func TestAnIdleSlotGoesStraightToAnUrgentWaiter(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		l := newLender(1, time.Minute)
		holder, patient := l.ask(t.Context(), false), l.ask(t.Context(), false)
		holder.idle.Store(true)
		urgent := l.ask(t.Context(), true)
		require.Equal(t, []int{0, 1}, []int{len(patient.answer), len(urgent.answer)})
		urgent.giveBack(false)
		patient.giveBack(false)
	})
}

func TestCloseFinishesOnceWhenTheLastSlotIsBack(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		l := newLender(2, time.Minute)
		a, b, waiter := l.ask(t.Context(), false), l.ask(t.Context(), false), l.ask(t.Context(), false)
		finished := 0
		impatient, cancel := context.WithTimeout(t.Context(), time.Second)
		defer cancel()
		require.Equal(t, context.DeadlineExceeded, l.Close(impatient, func() { finished++ }))
		require.Equal(t, dberrors.ErrClosed, <-waiter.answer)
		a.giveBack(false)
		require.Equal(t, dberrors.ErrClosed, <-l.ask(t.Context(), false).answer)
		require.Zero(t, finished)
		b.giveBack(false)
		require.NoError(t, l.Close(t.Context(), func() { finished++ }))
		require.Equal(t, 1, finished)
	})
}

func TestNoSlotIsLostOrSharedWhileCallersGiveUp(t *testing.T) {
	var users [3]atomic.Int32
	l := newLender(len(users), time.Minute)
	var callers sync.WaitGroup
	for seed := range uint64(16) {
		callers.Go(func() {
			random := rand.New(rand.NewPCG(seed, 0))
			b := l.newBorrower()
			for range 2000 {
				ctx, cancel := context.WithCancel(t.Context())
				if random.IntN(3) == 0 {
					go cancel()
				}
				err := l.Take(ctx, &b.Ticket, Ask{Since: l.Now(), Rank: Rank(random.IntN(3))})
				cancel()
				if err != nil {
					assert.Equal(t, context.Canceled, err)
					continue
				}
				assert.EqualValues(t, 1, users[b.Slot()].Add(1))
				runtime.Gosched()
				users[b.Slot()].Add(-1)
				l.Return(&b.Ticket, Leaving{})
			}
		})
	}
	callers.Wait()
	require.Zero(t, l.Stats().InUse+l.Stats().Waiting)
	require.NoError(t, l.Close(t.Context(), func() {}))
}
