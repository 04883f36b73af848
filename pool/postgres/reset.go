package postgres

import (
	"context"
	"math"
	"time"
)

// resetScript is DISCARD ALL without its DEALLOCATE, which would break pgx's statement cache. Its last result says
// whether there are SQL-level prepared statements, which only DEALLOCATE removes.
const resetScript = `CLOSE ALL; SET SESSION AUTHORIZATION DEFAULT; RESET ALL; UNLISTEN *;
	SELECT pg_catalog.pg_advisory_unlock_all(); DISCARD TEMP; DISCARD SEQUENCES;
	SELECT 1 FROM pg_catalog.pg_prepared_statements WHERE from_sql LIMIT 1`

// neverPrepared is a schema count that the pool never reaches.
const neverPrepared = math.MaxUint64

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
	results, err := c.pgx.PgConn().Exec(ctx, resetScript).ReadAll()
	if err == nil && (c.prepares || c.stale() || len(results[len(results)-1].Rows) > 0) {
		err = c.deallocate(ctx)
	}
	if err == nil {
		c.dropNotifications()
		c.prepares, c.murky, c.askedReadOnly, c.pathSet, c.pathSetInTx = false, false, false, false, false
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
func (c *conn) stale() bool { return c.session.schema != c.pool.schema.Load() }

// keepsPrepared reports whether deallocating now could drop a statement that is not pgx's own.
func (c *conn) keepsPrepared() bool {
	p := c.pool
	return !p.cfg.TransactionPooling && (c.prepares || c.murky || p.afterConnect != nil || len(p.cfg.OnConnect) > 0)
}

// mayDeallocate reports whether a DEALLOCATE just before s would go unnoticed. It takes a transaction's snapshot, so
// there it may only come before a statement that takes the snapshot anyway.
func (c *conn) mayDeallocate(s *statement) bool {
	status := c.pgx.PgConn().TxStatus()
	return c.pool.cfg.TransactionPooling || !c.keepsPrepared() && (status == 'I' || status == 'T' && s.Data)
}

func (c *conn) deallocate(ctx context.Context) error {
	schema := c.pool.schema.Load()
	if c.pool.cfg.TransactionPooling {
		// Only descriptions are kept, and the server's statements are other clients'. pgx forgets before it sends.
		_ = c.pgx.DeallocateAll(endedContext())
		c.session.schema = schema
		return nil
	}
	err := c.pgx.DeallocateAll(ctx)
	if err == nil {
		c.session.schema = schema
	}
	return err
}

// announceSchema makes every connection prepare again. It runs after DDL, which this connection sees at once, and
// again at each boundary of that transaction, where the change reaches the others or is undone.
func (c *conn) announceSchema() {
	if c.altered {
		c.pool.schema.Add(1)
		c.altered = c.inTx()
	}
}
