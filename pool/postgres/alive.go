package postgres

import (
	"context"
	"crypto/tls"
	"errors"
	"time"

	"github.com/jackc/pgx/v5/pgconn"
)

// ensureAlive finds a dead connection before a statement is sent on it, while the statement can still move to another.
// Afterwards nobody could tell whether a write had arrived.
func (c *conn) ensureAlive(ctx context.Context) error {
	pg := c.pgx.PgConn()
	if pg.IsClosed() {
		c.unsent = true
		return pgconn.ErrConnClosed
	}
	idle := time.Since(c.session.lastUsed)
	if idle < time.Millisecond {
		return nil
	}
	limit := max(c.pool.cfg.Timeout/2, minPatience)
	socket := pg.Conn()
	if secure, ok := socket.(*tls.Conn); ok {
		socket = secure.NetConn()
	}
	if idle < min(limit/2, time.Second) && !readable(socket) { // a dying server says so, or closes the socket
		return nil
	}
	// A timer closes the socket, since cancelling would wait on the silent server once more.
	silent := time.AfterFunc(limit, func() { _ = socket.Close() })
	err := pg.Ping(ctx)
	if !silent.Stop() {
		c.pool.pgx.Reset() // the other idle connections took the same route
		err = errors.New("the server did not answer")
		c.retire = true
		_ = pg.Close(ctx)
	}
	if err == nil {
		c.session.lastUsed = time.Now()
	}
	c.unsent = err != nil
	return err
}
