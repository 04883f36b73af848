package main

import (
	"context"
	"fmt"
	"time"

	"github.com/jackc/puddle/v2"

	"github.com/dblease/dblease/shard"
)

func (s *suite) parts() {
	list := shard.New(make([]int, poolSize), 2, 5*time.Second)
	ours := func(ctx context.Context, _ int) error {
		item, err := list.Get(ctx)
		if err == nil {
			list.Put(item)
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
		s.row(fmt.Sprint("Checkout from ", clients, " goroutines"), entrant{name: "shard", work: ours, clients: clients, timed: 61},
			entrant{name: "puddle", work: theirs, clients: clients, timed: 61})
	}
}
