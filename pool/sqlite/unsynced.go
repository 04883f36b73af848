package sqlite

import (
	"context"
	"slices"

	"github.com/dblease/dblease/internal/lender"
	"github.com/dblease/dblease/internal/schema"
	"github.com/dblease/dblease/pool"
)

// SQLite shows a commit to other connections before the shared sync has made it durable. So each commit is announced before
// it can be seen, and withdrawn once it has been synced. A read looks at the announcements after it has its snapshot, so it
// finds every unsynced commit that it can see, and waits if one of them changed its tables.

// commit is the announcement of one statement's or transaction's commits. Its fields are guarded by the mutex of [walSync].
type commit struct {
	tables   pool.Tables
	syncedBy uint64 // the first sync that is sure to cover it, or 0 while SQLite may still be writing it
}

// announce adds tables to an announcement, or makes one if c is nil. A call of written must follow.
func (s *walSync) announce(c *commit, tables pool.Tables) *commit {
	s.mu.Lock()
	defer s.mu.Unlock()
	if c == nil {
		c = new(commit)
		s.commits = append(s.commits, c)
		s.owing.Store(true)
	}
	c.tables = schema.Union(c.tables, tables...)
	return c
}

// written says that the commit is in the file, so that the next sync to begin covers it.
func (s *walSync) written(c *commit) {
	s.mu.Lock()
	defer s.mu.Unlock()
	c.syncedBy = s.started + 1
}

// withdrawLocked follows a sync that has succeeded.
func (s *walSync) withdrawLocked() {
	s.commits = slices.DeleteFunc(s.commits, func(c *commit) bool { return c.syncedBy != 0 && c.syncedBy <= s.flushed })
	s.owing.Store(len(s.commits) > 0)
}

// waitForTables returns once every commit to the tables that can be seen now is durable.
func (s *walSync) waitForTables(ctx context.Context, tables pool.Tables) error {
	wanted := s.syncFor(tables)
	if wanted == 0 {
		return nil
	}
	if ctx.Done() == nil {
		return s.waitFor(wanted)
	}
	synced := make(chan error, 1)
	s.waiters.Go(func() { synced <- s.waitFor(wanted) }) // it may run the sync, which cannot be interrupted
	select {
	case err := <-synced:
		return err
	case <-ctx.Done():
		return ctx.Err()
	}
}

// syncFor returns the number of the sync that covers all announced commits to the tables, or 0 if there are none.
func (s *walSync) syncFor(tables pool.Tables) (wanted uint64) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, c := range s.commits {
		switch {
		case !overlap(c.tables, tables):
		case c.syncedBy == 0:
			return s.started + 1
		default:
			wanted = max(wanted, c.syncedBy)
		}
	}
	return wanted
}

func overlap(a, b pool.Tables) bool {
	for _, x := range a {
		for _, y := range b {
			if x == y || x == pool.AnyTable || y == pool.AnyTable {
				return true
			}
		}
	}
	return false
}

// beforeCommit is SQLite's commit hook, so it must run no statement.
func (c *conn) beforeCommit() int32 {
	c.committed = true
	if !c.shared {
		return 0
	}
	var tables pool.Tables
	if c.debt == owesSync {
		tables = slices.Clip(c.changes.Peek())
	}
	if s := c.listener; s != nil && s.Opaque && c.debt == owesSync {
		tables = pool.AllTables()
	} else if s != nil {
		for _, name := range s.writes {
			if name.database == "main" {
				tables = append(tables, identifyTable(name.name))
				tables = append(tables, c.tables[name].reach...)
			}
		}
	}
	if len(tables) > 0 {
		c.commit = c.pool.sync.announce(c.commit, tables)
	}
	return 0
}

// endCommit follows SQLite's return from anything that may have committed.
func (c *conn) endCommit() {
	if c.commit != nil {
		c.pool.sync.written(c.commit)
		c.commit = nil
	}
}

// awaitSeen waits until what a statement has read is durable. Under the write lock, that waits until the transaction ends.
func (c *conn) awaitSeen(ctx context.Context, s *statement) error {
	if !c.pool.sync.owing.Load() || c.writing != nil {
		return nil
	}
	if s.isRead() {
		if reach := c.reachOf(s); reach.Repeatable {
			return c.awaitTables(ctx, reach.Tables)
		}
	}
	return c.awaitTables(ctx, pool.AllTables())
}

func (c *conn) awaitTables(ctx context.Context, tables pool.Tables) error {
	if !c.pool.sync.owing.Load() {
		return nil
	}
	if !c.follows {
		if err := c.reviewSync(); err != nil || !c.follows {
			return err // leaving WAL mode has synced everything
		}
	}
	return c.waitAs(lender.ForOthersSync, func() error { return c.pool.sync.waitForTables(ctx, tables) })
}
