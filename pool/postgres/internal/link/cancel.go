package link

import (
	"context"
	"sync/atomic"
	"time"

	"github.com/jackc/pgx/v5/pgconn"
)

// A cancel request costs the server a process, so a statement gets cancelGrace to finish by itself. If the request has
// had no effect after cancelLimit, the connection is given up.
const (
	cancelGrace = 5 * time.Millisecond
	cancelLimit = time.Second
)

// Canceller stops a connection's statement when its context ends, and keeps the connection. pgx calls its two methods
// in pairs, one after the other.
//
// The server closes the request's socket once it has signalled the statement's process, and a process ignores that
// signal while it is idle. So after waiting for the close, the request cannot hit the next statement.
type Canceller struct {
	Conn  *pgconn.PgConn
	Sent  bool  // a request may have reached the server
	Cause error // the error of the context for which it was sent

	lent atomic.Pointer[traffic] // set while the user's own code has the connection

	timer    *time.Timer // nil if there is no statement to stop
	finished chan error  // the outcome of the request
}

// HandleCancel is called when the context ends.
func (h *Canceller) HandleCancel(ctx context.Context) {
	h.Cause = ctx.Err()
	h.timer = nil
	if t := h.lent.Load(); t != nil && !t.busy.Load() { // it waits for a notification, so there is nothing to cancel
		_ = h.Conn.Conn().SetDeadline(time.Now()) // fails only on a closed socket
		return
	}
	deadline, finished := time.Now().Add(cancelLimit), make(chan error, 1)
	_ = h.Conn.Conn().SetDeadline(deadline) // fails only on a closed socket
	h.finished = finished
	h.timer = time.AfterFunc(cancelGrace, func() {
		ctx, cancel := context.WithDeadline(context.Background(), deadline)
		defer cancel()
		_ = h.Conn.CancelRequest(ctx) // if it cannot be sent, the deadline ends the statement
		finished <- ctx.Err()
	})
}

// HandleUnwatchAfterCancel is called when the statement has ended after that.
func (h *Canceller) HandleUnwatchAfterCancel() {
	if h.timer != nil && !h.timer.Stop() {
		h.Sent = true
		if <-h.finished != nil {
			_ = h.Conn.Conn().Close() // the request may yet arrive, and stop some other statement
		}
	}
	_ = h.Conn.Conn().SetDeadline(time.Time{})
}
