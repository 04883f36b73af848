// Blog is a small web service on dblease. It uses blog.db in the working directory unless DATABASE_URL is set, and
// listens on 127.0.0.1 at PORT, or 8080.
package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log"
	"net"
	"net/http"
	"os"
	"os/signal"
	"syscall"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/dblease/dblease"
	"github.com/dblease/dblease/lease/jobs"
	"github.com/dblease/dblease/lease/leasedebug"
	"github.com/dblease/dblease/pool"
)

func main() {
	if err := run(); err != nil {
		log.Fatal(err)
	}
}

func run() error {
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	defer stop()

	cfg, err := pool.ConfigFromEnv()
	if err != nil {
		return err
	}
	cfg.URL = cmp.Or(cfg.URL, "sqlite:blog.db")
	// Let others use a request's connection while its handler waits for something else.
	cfg.ReclaimIdle = cmp.Or(cfg.ReclaimIdle, time.Millisecond)
	debug := leasedebug.New()
	db, err := dblease.Open(ctx, cfg, debug.Option())
	if err != nil {
		return err
	}
	defer db.Close() // for the early returns; it is safe to repeat
	var runner *jobs.Runner
	var notify *jobs.Kind[int64]
	err = db.Run(ctx, "start-up", func(ctx context.Context) error { // the debug page shows this name
		if err := migrate(ctx, db); err != nil {
			return err
		}
		runner, notify, err = setUpJobs(ctx, db)
		return err
	})
	if err != nil {
		return err
	}

	listener, err := net.Listen("tcp", "127.0.0.1:"+cmp.Or(os.Getenv("PORT"), "8080"))
	if err != nil {
		return err
	}
	info := db.Info()
	fmt.Printf("blog on http://%s  pid %d\nbackend %s  pool size %d  shards %d  pool timeout %v  busy timeout %v\n",
		listener.Addr(), os.Getpid(), info.Backend, info.Config.Size, info.Config.Shards,
		max(info.Config.Timeout, 0), max(info.Config.BusyTimeout, 0))
	fmt.Printf("the pool's debug page is on http://%s/debug/dblease\n", listener.Addr())

	mux := routes(db, notify)
	mux.Handle("GET /debug/dblease", debug) // as with pprof, keep it from the public
	server := &http.Server{Handler: db.Middleware(mux), ReadHeaderTimeout: 10 * time.Second}
	group, ctx := errgroup.WithContext(ctx)
	group.Go(func() error { return runner.Run(ctx) })
	group.Go(func() error {
		if err := server.Serve(listener); !errors.Is(err, http.ErrServerClosed) {
			return err
		}
		return nil
	})
	<-ctx.Done()

	stop() // a second signal now ends the process at once
	deadline, cancel := context.WithTimeout(context.Background(), 30*time.Second)
	defer cancel()
	return errors.Join(server.Shutdown(deadline), group.Wait(), db.Shutdown(deadline)) // in this order
}
