package lease_test

import (
	"context"
	"errors"
	"fmt"
	"log"

	"github.com/dblease/dblease/lease"
	"github.com/dblease/dblease/pool"
	"github.com/dblease/dblease/pool/sqlite"
)

func open(opts ...lease.Option) *lease.DB {
	p, err := sqlite.Open(context.Background(), pool.Config{URL: ":memory:"})
	if err != nil {
		log.Fatal(err)
	}
	db := lease.New(p, opts...)
	db.MustExec("CREATE TABLE notes (text TEXT)")
	return db
}

func ExampleDB_Run() {
	db := open()
	defer db.Close()
	var n int
	err := db.Run(context.Background(), "report", func(ctx context.Context) error {
		// Connection state lasts for the lease, and no longer.
		if _, err := db.ExecContext(ctx, "CREATE TEMP TABLE scratch AS SELECT 42 AS n"); err != nil {
			return err
		}
		return db.GetContext(ctx, &n, "SELECT n FROM scratch")
	})
	fmt.Println(n, err)
	fmt.Println(db.Get(&n, "SELECT n FROM scratch"))
	// Output:
	// 42 <nil>
	// SQL logic error: no such table: scratch (1)
}

func ExampleDB_InTx() {
	db := open()
	defer db.Close()
	err := db.InTx(context.Background(), nil, func(ctx context.Context) error {
		db.MustExecContext(ctx, "INSERT INTO notes VALUES ('kept')")
		db.AfterCommit(ctx, func() { fmt.Println("committed") })
		fmt.Println(db.InTx(ctx, nil, func(ctx context.Context) error {
			db.MustExecContext(ctx, "INSERT INTO notes VALUES ('undone')")
			return errors.New("only the savepoint rolls back")
		}))
		return nil
	})
	var notes []string
	err = errors.Join(err, db.Select(&notes, "SELECT text FROM notes"))
	fmt.Println(notes, err)
	// Output:
	// only the savepoint rolls back
	// committed
	// [kept] <nil>
}

func ExampleDB_Yield() {
	db := open()
	defer db.Close()
	_ = db.Run(context.Background(), "download", func(ctx context.Context) error {
		db.MustExecContext(ctx, "INSERT INTO notes VALUES ('started')")
		fmt.Println(db.LeaseStats().InUse)
		db.Yield(ctx) // slow work follows
		fmt.Println(db.LeaseStats().InUse)
		return nil
	})
	// Output:
	// 1
	// 0
}

func ExampleCached() {
	db := open()
	defer db.Close()
	_ = db.Run(lease.Cached(context.Background()), "import", func(ctx context.Context) error {
		var n int
		return errors.Join(
			db.GetContext(ctx, &n, "SELECT count(*) FROM notes"),
			db.GetContext(ctx, &n, "SELECT count(*) FROM notes"),
			db.GetContext(lease.Uncached(ctx), &n, "SELECT count(*) FROM notes"))
	})
	fmt.Println(db.LeaseStats().CacheHits)
	// Output: 1
}
