package postgres

import (
	"context"
	"fmt"
	"math/rand/v2"
	"strconv"
	"time"
)

// resetScript is DISCARD ALL without its DEALLOCATE, which would drop the kept statements, and without the two parts that
// discard.go sees to. Servers from before November 2024 drop a role from the URL along with the authorization, and RESET
// ROLE brings it back. The last result counts the prepared statements: those from SQL, those that are kept, and those that pgx
// made for a name of the user's.
const resetScript = `CLOSE ALL; SET SESSION AUTHORIZATION DEFAULT; RESET ROLE; RESET ALL; UNLISTEN *;
	SELECT pg_catalog.pg_advisory_unlock_all(); DISCARD TEMP;
	SELECT count(*) FILTER (WHERE from_sql), count(*) FILTER (WHERE name ^@ '` + keptPrefix + `'),
		count(*) FILTER (WHERE NOT name ^@ '` + keptPrefix + `' AND NOT name ^@ 'stmtcache_') FROM pg_catalog.pg_prepared_statements`

// Reset implements [pool.Conn]. A connection that cannot be reset is closed.
func (c *conn) Reset(ctx context.Context) error {
	if c.pool.cfg.TransactionPooling {
		return nil // it would reach some other server connection
	}
	clean := false
	defer func() { // also when a hook panics
		if !clean {
			c.unsent = true
			_ = c.pgx.Close(ctx)
		}
	}()
	first := fmt.Sprintf("SELECT pg_catalog.setseed(%v);", 2*rand.Float64()-1) // nothing else undoes setseed
	c.leaveLeftovers()
	if c.pool.mayDiscardIDs() {
		first += discardIDs + ";"
		c.session.earlierIDs = false
	}
	results, err := c.pgx.PgConn().Exec(ctx, first+resetScript).ReadAll()
	if err == nil {
		counts := results[len(results)-1].Rows[0]
		kept, _ := strconv.Atoi(string(counts[1]))
		if string(counts[0]) != "0" || c.prepares && (string(counts[2]) != "0" || kept < c.session.onServer()) || c.deallocated {
			err = c.deallocateAll(ctx)
		}
	}
	if err == nil {
		c.dropNotifications()
		c.prepares, c.deallocated, c.murky, c.askedReadOnly, c.sight = false, false, false, false, sight{}
		c.drift = drift{}
		c.session.renew()
		c.session.lastUsed = time.Now()
		err = c.pool.setUp(ctx, c.pgx)
	}
	clean = err == nil
	return c.translate(ctx, err, commitsNothing)
}

// deallocateAll drops every prepared statement of the session, whoever made it.
func (c *conn) deallocateAll(ctx context.Context) error {
	c.session.forget()
	err := c.pgx.DeallocateAll(ctx)
	if err == nil {
		c.session.closing, c.session.loan.cached = nil, nil
	}
	return err
}

// dropNotifications empties pgx's buffer. With an ended context it returns what it has, and reads nothing.
func (c *conn) dropNotifications() {
	for ended := endedContext(); ; {
		if n, _ := c.pgx.WaitForNotification(ended); n == nil {
			return
		}
	}
}

func endedContext() context.Context {
	ended, cancel := context.WithCancel(context.Background())
	cancel()
	return ended
}
