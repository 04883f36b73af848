package postgres

import (
	"context"
	"fmt"
	"math/rand/v2"
	"strconv"

	"github.com/dblease/dblease/pool"
	"github.com/dblease/dblease/pool/postgres/internal/kept"
	"github.com/dblease/dblease/pool/postgres/internal/link"
)

// resetScript is DISCARD ALL without its DEALLOCATE, which would drop the kept statements, and without the two parts that
// package leftover sees to. Servers from before November 2024 drop a role from the URL along with the authorization, and RESET
// ROLE brings it back. The last result counts the prepared statements: those from SQL, those that are kept, and those that pgx
// made for a name of the user's.
const resetScript = `CLOSE ALL; SET SESSION AUTHORIZATION DEFAULT; RESET ROLE; RESET ALL; UNLISTEN *;
	SELECT pg_catalog.pg_advisory_unlock_all(); DISCARD TEMP;
	SELECT count(*) FILTER (WHERE from_sql), count(*) FILTER (WHERE name ^@ '` + kept.Prefix + `'),
		count(*) FILTER (WHERE NOT name ^@ '` + kept.Prefix + `' AND NOT name ^@ 'stmtcache_') FROM pg_catalog.pg_prepared_statements`

// Reset implements [pool.Conn].
func (c *conn) Reset(ctx context.Context) pool.Outcome {
	c.skipTo(nil)
	return c.outcome(c.reset(ctx), 0)
}

// reset closes a connection that it cannot reset.
func (c *conn) reset(ctx context.Context) error {
	names := c.loan.ForgetNames()
	if c.pool.cfg.TransactionPooling { // a reset would reach some other server connection, but the pooler follows names
		for _, name := range names {
			if err := c.pgx.Deallocate(ctx, name); err != nil {
				_ = c.pgx.Close(ctx)
			}
		}
		return nil
	}
	clean := false
	defer func() { // also when a hook panics
		if !clean {
			c.link.Unsent = true
			_ = c.pgx.Close(ctx)
		}
	}()
	err := c.clearServer(ctx)
	if err == nil {
		c.dropNotifications()
		c.handling = handling{}
		c.view.Reset()
		c.link.Answered()
		err = c.pool.setUp(ctx, c.pgx)
	}
	clean = err == nil
	return c.translate(ctx, err, commitsNothing)
}

// clearServer removes the connection's state, and any prepared statement that the holder has left.
func (c *conn) clearServer(ctx context.Context) error {
	seed := fmt.Sprintf("SELECT pg_catalog.setseed(%v);", 2*rand.Float64()-1) // nothing else undoes setseed
	results, err := c.link.Pg.Exec(ctx, seed+c.leftovers.Reset()+resetScript).ReadAll()
	if err != nil {
		return err
	}
	counts := results[len(results)-1].Rows[0]
	fromSQL, named := string(counts[0]) != "0", string(counts[2]) != "0"
	stillKept, _ := strconv.Atoi(string(counts[1]))
	changedThroughPgx := c.meddles && (named || stillKept < c.kept.OnServer())
	if fromSQL || changedThroughPgx || c.deallocated {
		return c.deallocateAll(ctx)
	}
	return nil
}

// deallocateAll drops every prepared statement of the connection, whoever made it.
func (c *conn) deallocateAll(ctx context.Context) error {
	err := c.pgx.DeallocateAll(ctx)
	c.kept.Clear(err == nil)
	if err == nil {
		c.loan.Deallocated()
	}
	return err
}

// dropNotifications empties pgx's buffer. With an ended context it returns what it has, and reads nothing.
func (c *conn) dropNotifications() {
	for ended := link.EndedContext(); ; {
		if n, _ := c.pgx.WaitForNotification(ended); n == nil {
			return
		}
	}
}
