package sqlite

import (
	"errors"
	"fmt"

	dberrors "github.com/dblease/dblease/errors"
)

// durability is what a connection does to make its writes last. [walSync] says why sharing a sync is safe.
type durability struct {
	follows bool // it uses the -wal file that the pool watches
	shared  bool // and it waits for the pool's sync of that file
	debt    debt
}

// debt is what must happen before the current write, or transaction, is acknowledged.
type debt uint8

const (
	owesNothing debt = iota
	owesCheck        // that the files are still in place
	owesSync
)

// shareSync moves a new connection from its own sync to the shared one, if all the conditions for that hold.
func (c *conn) shareSync() error {
	if err := c.reviewSync(); err != nil || !c.shared {
		return err
	}
	return c.run("PRAGMA main.synchronous = NORMAL")
}

// reviewSync works out how writes become durable, after anything that may have changed the journal mode or the
// synchronous level. Only OFF escapes the sync. NORMAL cannot, since a lease that saves and restores the level sets it.
func (c *conn) reviewSync() error {
	p := c.pool
	if p.watchesWAL && !c.follows && c.value("PRAGMA main.journal_mode") == "wal" {
		path, err := c.findWAL() // this reads the database, so the file exists and stays
		if err == nil && path != "" {
			err = p.sync.follow(path)
		}
		if c.follows = err == nil && path != ""; err != nil {
			return err
		}
	}
	c.reviewLevel()
	return nil
}

func (c *conn) reviewLevel() {
	const off, normal = int64(0), int64(1)
	if !c.pool.sharesSync {
		return
	}
	level := c.value("PRAGMA main.synchronous")
	if c.shared = c.follows && level != off; !c.follows && level == normal {
		_ = c.run("PRAGMA main.synchronous = FULL") // fails only in a transaction, where the mode has not changed either
	}
}

// leaveWAL goes back to the connection's own sync, before a statement that may remove the -wal file. reviewSync follows.
func (c *conn) leaveWAL() {
	if !c.follows {
		return
	}
	_ = c.pool.sync.check() // a failure is final, so the next write reports it
	c.pool.sync.leave()
	c.follows = false
	c.reviewLevel()
}

// owe notes a write attempt. Even one that changes nothing may rely on a commit that it has read.
func (c *conn) owe() {
	if c.shared {
		c.debt = owesSync
	}
	c.debt = max(c.debt, owesCheck)
}

// awaitSync pays the connection's debt, and returns the error for the caller.
func (c *conn) awaitSync(err error) error {
	debt := c.debt
	if !c.inTx || c.lost {
		c.debt = owesNothing
	}
	var failure error
	if debt != owesNothing && !c.follows && c.pool.walPath != "" {
		failure = c.reviewSync() // another connection may have brought the file back to WAL mode
	}
	switch {
	case debt == owesNothing || !c.follows:
	case debt == owesSync || c.shared:
		failure = c.pool.sync.wait() // never cancelled: the caller must learn the outcome
	default:
		failure = c.pool.sync.check()
	}
	if failure != nil {
		return errors.Join(fmt.Errorf("%w: %w", dberrors.ErrOutcomeUnknown, failure), err)
	}
	return err
}
