package faults

import (
	"context"
	"fmt"
	"io"
	"log"
	"os"
	"os/exec"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/dblease/dblease"
	"github.com/dblease/dblease/internal/testdb"
)

const roleVariable = "BE_A_CHILD"

func check(err error) {
	if err != nil {
		log.Fatal(err)
	}
}

// beChild is the whole of another process on the same SQLite file. It says "ready", and starts at a byte on its input.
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
func together(t *testing.T, n int, role, url string) []*child {
	self, err := os.Executable()
	require.NoError(t, err)
	children := make([]*child, n)
	for i := range children {
		c := &child{Cmd: exec.CommandContext(t.Context(), self)}
		c.Env = []string{roleVariable + "=" + role, "DATABASE_URL=" + url, "DATABASE_BUSY_TIMEOUT_MS=60000", "GORACE=atexit_sleep_ms=0"}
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
