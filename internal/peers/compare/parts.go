package main

import (
	"context"
	"fmt"
	"sync"
	"time"

	"github.com/jackc/puddle/v2"

	"github.com/dblease/dblease/internal/lender"
)

// neverIdle is a borrower from which nothing can be taken back.
type neverIdle struct{ lender.Borrower }

func (neverIdle) Loosen() {}

func (s *suite) parts() {
	slots := lender.New(lender.Config{Size: poolSize, Shards: 2, Timeout: 5 * time.Second, Epoch: time.Now()})
	tickets := sync.Pool{New: func() any { return &lender.Ticket{Borrower: neverIdle{}} }}
	ours := func(ctx context.Context, _ int) error {
		ticket := tickets.Get().(*lender.Ticket)
		defer tickets.Put(ticket)
		err := slots.Take(ctx, ticket, lender.Ask{Since: slots.Now(), Rank: lender.ByRequest})
		if err == nil {
			slots.Return(ticket, lender.Leaving{})
		}
		return err
	}
	resources := must(puddle.NewPool(&puddle.Config[int]{
		Constructor: func(context.Context) (int, error) { return 0, nil }, Destructor: func(int) {}, MaxSize: poolSize,
	}))
	defer resources.Close()
	theirs := func(ctx context.Context, _ int) error {
		resource, err := resources.Acquire(ctx)
		if err == nil {
			resource.Release()
		}
		return err
	}
	for _, clients := range []int{1, goroutines} {
		s.row(fmt.Sprint("Checkout from ", clients, " goroutines"), entrant{name: "dblease", work: ours, clients: clients, timed: 61},
			entrant{name: "puddle", work: theirs, clients: clients, timed: 61})
	}
}
