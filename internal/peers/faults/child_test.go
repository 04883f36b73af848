package faults

import (
	"cmp"
	"context"
	"database/sql"
	"errors"
	"fmt"
	"io"
	"log"
	"os"
	"os/exec"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/dblease/dblease"
	"github.com/dblease/dblease/internal/testdb"
	"github.com/dblease/dblease/lease"
)

const roleVariable = "BE_A_CHILD"

func check(err error) {
	if err != nil {
		log.Fatal(err)
	}
}

// beChild is the whole of another process on the same database. It says "ready", and starts at a byte on its input.
func beChild(role string) {
	ctx, cancel := context.WithTimeout(context.Background(), 5*time.Minute)
	defer cancel()
	fmt.Println("ready")
	_, err := os.Stdin.Read(make([]byte, 1))
	check(err)
	db, err := dblease.OpenEnv(ctx)
	check(err)
	// appendNext reads and then writes, so a lost update would leave a number twice.
	appendNext := func() (n int) {
		check(db.InTx(ctx, nil, func(ctx context.Context) error {
			check(db.GetContext(ctx, &n, "SELECT count(*) + 1 FROM entries"))
			db.MustExecContext(ctx, enter, n)
			return nil
		}))
		return n
	}
	var writers sync.WaitGroup
	switch role {
	case "open":
		db.MustExec(entries)
		appendNext()
	case "count", "write until killed":
		for range 8 {
			writers.Go(func() {
				for i := 0; i < 50 || role != "count"; i++ {
					fmt.Println(appendNext())
				}
			})
		}
	case "power": // alone, a writer closes the last connection and so removes the -wal file
		writeInManyWays(ctx, db, 1, soak(24, 120))
		stopReading := readInManyWays(ctx, db)
		writeInManyWays(ctx, db, 6, soak(14, 120))
		stopReading()
	case "serve":
		serveCounter(db)
	case "hold":
		check(db.InTx(ctx, nil, func(context.Context) error {
			fmt.Println("holding")
			_, err := io.ReadAll(os.Stdin)
			return err
		}))
	}
	writers.Wait()
	check(db.Close())
}

type child struct {
	*exec.Cmd
	in  io.WriteCloser
	out testdb.Log
}

// together starts n children, and lets them all begin at one moment.
func together(t *testing.T, n int, role, url string, variables ...string) []*child {
	self, err := os.Executable()
	require.NoError(t, err)
	children := make([]*child, n)
	for i := range children {
		c := &child{Cmd: exec.CommandContext(t.Context(), self)}
		c.Env = []string{roleVariable + "=" + role, "DATABASE_URL=" + url, "DATABASE_BUSY_TIMEOUT_MS=60000", "GORACE=atexit_sleep_ms=0"}
		c.Env = append(c.Env, variables...)
		c.Stdout, c.Stderr = &c.out, t.Output()
		c.in, err = c.StdinPipe()
		require.NoError(t, err)
		require.NoError(t, c.Start())
		t.Cleanup(func() { _ = c.Wait() })
		children[i] = c
	}
	for _, c := range children {
		testdb.Until(t, "the child is ready", func() bool { return c.out.String() != "" })
	}
	for _, c := range children {
		_, err := c.in.Write([]byte{0})
		require.NoError(t, err)
	}
	return children
}

// writeInManyWays is the child of TestPowerLoss. It prints each number once its write has been acknowledged.
func writeInManyWays(ctx context.Context, db *lease.DB, writers, each int) {
	var next atomic.Int64
	var group sync.WaitGroup
	for range writers {
		group.Go(func() {
			for i := range each {
				n := next.Add(1)
				write := func(ctx context.Context) error { _, err := db.ExecContext(ctx, enter, n); return err }
				if i%12 == 11 {
					checkpointWithoutSync(ctx, db)
				}
				check(db.Run(ctx, "writer", func(ctx context.Context) error {
					switch i % 12 {
					case 1, 2:
						return db.InTx(ctx, nil, write)
					case 3: // the connection is reopened afterwards
						db.MustExecContext(ctx, "PRAGMA foreign_keys = ON")
					case 5:
						var level int
						check(db.GetContext(ctx, &level, "PRAGMA synchronous"))
						db.MustExecContext(ctx, "PRAGMA synchronous = OFF")
						db.MustExecContext(ctx, fmt.Sprint("PRAGMA synchronous = ", level))
					case 7:
						db.MustExecContext(ctx, "PRAGMA wal_checkpoint("+[]string{"TRUNCATE", "RESTART", "PASSIVE"}[n%3]+")")
					case 9: // a write that changes nothing acknowledges the row that it found
						db.MustExecContext(ctx, "PRAGMA cache_size = 100")
						check(db.GetContext(ctx, &n, "SELECT n FROM entries ORDER BY rowid DESC LIMIT 1"))
						_, err := db.ExecContext(ctx, "INSERT INTO entries SELECT $1 WHERE $1 NOT IN entries", n)
						return err
					}
					return write(ctx)
				}))
				fmt.Println("ack", n)
			}
		})
	}
	group.Wait()
}

// checkpointWithoutSync has a lease that wants no sync move the others' commits into the database, and overwrite the log.
func checkpointWithoutSync(ctx context.Context, db *lease.DB) {
	check(db.Run(ctx, "careless", func(ctx context.Context) error {
		db.MustExecContext(ctx, "PRAGMA synchronous = OFF")
		db.MustExecContext(ctx, "PRAGMA wal_checkpoint(RESTART)")
		_, err := db.ExecContext(ctx, "INSERT INTO scraps VALUES (1)")
		return err
	}))
}

// readInManyWays prints each newest number that a read returns, until it is stopped.
func readInManyWays(ctx context.Context, db *lease.DB) (stop func()) {
	const newest = "SELECT n FROM entries ORDER BY rowid DESC LIMIT 1"
	undo := errors.New("undo")
	inTx := func(opts *sql.TxOptions) func(*int64) error {
		return func(n *int64) error {
			err := db.InTx(ctx, opts, func(ctx context.Context) error { return cmp.Or(db.GetContext(ctx, n, newest), undo) })
			if errors.Is(err, undo) {
				return nil
			}
			return err
		}
	}
	var stopped atomic.Bool
	var readers sync.WaitGroup
	for _, read := range []func(*int64) error{
		func(n *int64) error { return db.GetContext(ctx, n, newest) },
		func(n *int64) error { return db.QueryRow("SELECT 1; " + newest).Scan(n) },
		inTx(&sql.TxOptions{ReadOnly: true}),
		inTx(nil),
	} {
		readers.Go(func() {
			var n, last int64
			for pace := time.Tick(time.Millisecond); !stopped.Load(); <-pace {
				check(read(&n))
				if n != last {
					fmt.Println("saw", n)
				}
				last = n
			}
		})
	}
	return func() {
		stopped.Store(true)
		readers.Wait()
	}
}
