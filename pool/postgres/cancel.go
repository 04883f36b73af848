package postgres

import (
	"context"
	"time"

	"github.com/jackc/pgx/v5/pgconn"
)

// A cancel request costs the server a process, so a statement gets cancelGrace to finish by itself. If the request has
// had no effect after cancelLimit, the connection is given up.
const (
	cancelGrace = 5 * time.Millisecond
	cancelLimit = time.Second
)

// canceller stops a connection's statement when its context ends, and keeps the connection. pgx calls its two methods
// in pairs, one after the other.
//
// The server closes the request's socket once it has signalled the statement's process, and a process ignores that
// signal while it is idle. So after waiting for the close, the request cannot hit the next statement.
type canceller struct {
	conn     *pgconn.PgConn
	wire     *wire
	timer    *time.Timer // nil if there is no statement to stop
	finished chan error  // the outcome of the request
	sent     bool        // a request may have reached the server
}

func (h *canceller) HandleCancel(context.Context) {
	if h.timer = nil; h.wire.listening() {
		_ = h.conn.Conn().SetDeadline(time.Now()) // fails only on a closed socket
		return
	}
	deadline, finished := time.Now().Add(cancelLimit), make(chan error, 1)
	_ = h.conn.Conn().SetDeadline(deadline) // fails only on a closed socket
	h.finished = finished
	h.timer = time.AfterFunc(cancelGrace, func() {
		ctx, cancel := context.WithDeadline(context.Background(), deadline)
		defer cancel()
		_ = h.conn.CancelRequest(ctx) // if it cannot be sent, the deadline ends the statement
		finished <- ctx.Err()
	})
}

func (h *canceller) HandleUnwatchAfterCancel() {
	if h.timer != nil && !h.timer.Stop() {
		h.sent = true
		if <-h.finished != nil {
			_ = h.conn.Conn().Close() // the request may yet arrive, and stop some other statement
		}
	}
	_ = h.conn.Conn().SetDeadline(time.Time{})
}
