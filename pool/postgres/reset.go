package postgres

import (
	"context"
	"fmt"
	"math/rand/v2"
	"time"
)

// resetScript is DISCARD ALL without its DEALLOCATE, which would break pgx's statement cache. Its last result says
// whether there are SQL-level prepared statements, which only DEALLOCATE removes.
const resetScript = `CLOSE ALL; SET SESSION AUTHORIZATION DEFAULT; RESET ALL; UNLISTEN *;
	SELECT pg_catalog.pg_advisory_unlock_all(); DISCARD TEMP; DISCARD SEQUENCES;
	SELECT 1 FROM pg_catalog.pg_prepared_statements WHERE from_sql LIMIT 1`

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
	reseed := fmt.Sprintf("SELECT pg_catalog.setseed(%v);", 2*rand.Float64()-1) // nothing else undoes setseed
	results, err := c.pgx.PgConn().Exec(ctx, reseed+resetScript).ReadAll()
	if err == nil && (c.prepares || c.stale() || len(results[len(results)-1].Rows) > 0) {
		err = c.deallocate(ctx)
	}
	if err == nil {
		c.dropNotifications()
		c.prepares, c.murky, c.askedReadOnly, c.sight = false, false, false, sight{}
		c.session.lastUsed = time.Now()
		err = c.pool.setUp(ctx, c.pgx)
	}
	clean = err == nil
	return c.translate(ctx, err, commitsNothing)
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

// stale reports whether the schema has changed since the connection's statements were prepared.
func (c *conn) stale() bool { return c.session.prepared != c.pool.schema.Current() }

// keepsPrepared reports whether deallocating now could drop a statement that is not pgx's own.
func (c *conn) keepsPrepared() bool {
	p := c.pool
	return !p.cfg.TransactionPooling && (c.prepares || c.murky || p.setsUp())
}

// mayDeallocate reports whether a DEALLOCATE just before s would go unnoticed. It takes a transaction's snapshot, so
// there it may only come before a statement that takes the snapshot anyway.
func (c *conn) mayDeallocate(s *statement) bool {
	status := c.pgx.PgConn().TxStatus()
	return c.pool.cfg.TransactionPooling || !c.keepsPrepared() && (status == 'I' || status == 'T' && s.Data)
}

func (c *conn) deallocate(ctx context.Context) error {
	current := c.pool.schema.Current()
	if c.pool.cfg.TransactionPooling {
		// Only descriptions are kept, and the server's statements are other clients'. pgx forgets before it sends.
		_ = c.pgx.DeallocateAll(endedContext())
		c.session.prepared = current
		return nil
	}
	err := c.pgx.DeallocateAll(ctx)
	if err == nil {
		c.session.prepared = current
	}
	return err
}
