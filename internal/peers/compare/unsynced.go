package main

import (
	"context"
	"sync"
	"sync/atomic"
	"time"

	"github.com/dblease/dblease/pool"
)

// besideWrites measures what it costs SQLite's readers to wait until the commits that they see are durable. The peer syncs before
// it shows a commit, so its readers never wait.
func (s *suite) besideWrites() {
	const writers, readers, pause = 2, 4, time.Millisecond // they fit in the pool, so nobody waits for a connection
	const visits, visit = "CREATE TABLE visits (n INT)", "INSERT INTO visits VALUES (1)"
	db, peer := open(pool.Config{URL: s.file()}), sized("sqlite", s.file()+pragmas, poolSize)
	defer db.Close()
	defer peer.Close()
	db.MustExec(visits)
	peer.MustExec(visits)
	beside := func(name string, read, write work) entrant {
		return entrant{name: name, trial: func() (float64, time.Duration) {
			var stop atomic.Bool
			var writing sync.WaitGroup
			defer writing.Wait()
			defer stop.Store(true)
			for range writers {
				writing.Go(func() {
					for n := 0; !stop.Load(); n++ {
						check(write(context.Background(), n))
						time.Sleep(pause)
					}
				})
			}
			return s.measure(entrant{work: read, clients: readers})
		}}
	}
	ours, usual := sqlxStore(db), sqlxStore(peer)
	read := leased(db, ours.point)
	s.row("SQLite point read beside writes to its table", beside("dblease", read, ours.write), beside("usual", usual.point, usual.write))
	s.row("SQLite point read beside writes to another table",
		beside("dblease", read, func(context.Context, int) error { _, err := db.Exec(visit); return err }),
		beside("usual", usual.point, func(context.Context, int) error { _, err := peer.Exec(visit); return err }))
}
