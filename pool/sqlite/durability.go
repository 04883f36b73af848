package sqlite

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"

	dberrors "github.com/dblease/dblease/errors"
	"github.com/dblease/dblease/internal/lender"
	"github.com/dblease/dblease/internal/sqltext"
	"github.com/dblease/dblease/pool"
)

// durability is what a connection does to make its writes last. [walSync] says why sharing a sync is safe.
type durability struct {
	follows   bool // it uses the -wal file that the pool watches
	shared    bool // and it waits for the pool's sync of that file
	skipsSync bool // its holder has asked for synchronous=OFF
	debt      debt
	commit    *commit // its announcement, while SQLite may still be writing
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
		c.follows = err == nil && path != ""
		if err != nil {
			return err
		}
	}
	c.reviewLevel()
	return nil
}

func (c *conn) reviewLevel() {
	const normal = 1
	p := c.pool
	c.shared = p.sharesSync && c.follows && !c.skipsSync
	if !p.sharesSync && !c.skipsSync {
		return
	}
	level, _ := c.value("PRAGMA main.synchronous").(int64)
	inWAL := c.follows || !p.watchesWAL && c.value("PRAGMA main.journal_mode") == "wal"
	// These fail only in a transaction, where neither the mode nor the wish has changed.
	switch {
	case inWAL && c.skipsSync && level > normal:
		_ = c.run("PRAGMA main.synchronous = NORMAL")
	case !inWAL && level == normal:
		_ = c.run("PRAGMA main.synchronous = FULL")
	}
}

// endangersOthers reports whether a holder's PRAGMA would put other holders' commits at risk, so that SQLite must ignore it.
// With no journal on the disk, a crash in a write can ruin the file. With synchronous=OFF, a checkpoint moves everyone's commits
// into the database without syncing it. What that holder wants is what NORMAL gives in WAL mode: no sync of its own commits.
func (c *conn) endangersOthers(name, value, database string) bool {
	name = sqltext.FoldASCII(name)
	value = sqltext.FoldASCII(value)
	database = sqltext.FoldASCII(database)
	if value == "" || database == "temp" {
		return false
	}
	switch name {
	case "journal_mode":
		c.ignoredMode = ""
		if c.pool.tempDir == "" && (strings.HasPrefix("off", value) || strings.HasPrefix("memory", value)) { // SQLite takes any prefix
			c.ignoredMode = quoteName(cmp.Or(database, "main"))
		}
		return c.ignoredMode != ""
	case "fullfsync":
		return !slices.Contains([]string{"on", "yes", "true", "1"}, value)
	case "synchronous":
		if c.inTx && !c.listener.Script {
			return false // SQLite will refuse it
		}
		if database == "" || database == "main" {
			c.skipsSync = slices.Contains([]string{"off", "no", "false", "0"}, value)
		}
		return !slices.Contains([]string{"normal", "full", "extra", "on", "yes", "true", "1", "2", "3"}, value)
	}
	return false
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
		failure = c.waitAs(lender.ForOwnSync, c.pool.sync.wait) // never cancelled: the caller must learn the outcome
	default:
		failure = cmp.Or(c.pool.sync.check(), c.awaitTables(context.Background(), pool.AllTables()))
	}
	if failure != nil {
		return errors.Join(fmt.Errorf("%w: %w", dberrors.ErrOutcomeUnknown, failure), err)
	}
	return err
}

// waitAs runs wait, and meanwhile lets those who list the holders see what it is for.
func (c *conn) waitAs(what lender.Wait, wait func() error) error {
	if holder := c.pool.slots.TicketOf(c.slot); holder != nil {
		holder.Await(what)
		defer holder.Await(lender.ForNothing)
	}
	return wait()
}
