package jobs_test

import (
	"context"
	"fmt"
	"log"

	"github.com/dblease/dblease"
	"github.com/dblease/dblease/lease/jobs"
	"github.com/dblease/dblease/pool"
)

func Example() {
	ctx, stop := context.WithCancel(context.Background())
	defer stop()
	db, err := dblease.Open(ctx, pool.Config{URL: "sqlite::memory:"})
	if err != nil {
		log.Fatal(err)
	}
	defer db.Close()
	queue, err := jobs.NewDatabaseQueue(ctx, db)
	if err != nil {
		log.Fatal(err)
	}
	runner := jobs.NewRunner(db, queue, jobs.Config{})
	welcome := jobs.Register(runner, "welcome", func(_ context.Context, user int) error {
		fmt.Println("welcome, user", user)
		stop()
		return nil
	})
	err = db.InTx(ctx, nil, func(ctx context.Context) error { return welcome.Enqueue(ctx, 42) })
	if err != nil {
		log.Fatal(err)
	}
	fmt.Println(runner.Run(ctx))
	// Output:
	// welcome, user 42
	// <nil>
}
