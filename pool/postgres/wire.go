package postgres

import (
	"bytes"
	"io"
	"slices"
	"sync/atomic"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"
	"github.com/jackc/pgx/v5/pgconn/ctxwatch"
	"github.com/jackc/pgx/v5/pgproto3"
)

// wire watches a connection's traffic during Raw, to tell a wait for a notification from a wait for a statement, and to
// notice DDL.
type wire struct {
	io.Reader
	io.Writer
	watched atomic.Bool
	owed    atomic.Bool // something has been sent since the server last said that it was ready
	altered atomic.Bool // the server has reported a command that may change the schema
}

func (w *wire) Write(p []byte) (int, error) {
	if w.watched.Load() {
		w.owed.Store(true)
	}
	return w.Writer.Write(p)
}

func (w *wire) Read(p []byte) (int, error) {
	n, err := w.Reader.Read(p)
	if w.watched.Load() && bytes.Contains(p[:n], []byte("Z\x00\x00\x00\x05")) { // ReadyForQuery
		w.owed.Store(false)
	}
	if w.watched.Load() && slices.ContainsFunc([]string{"CREATE ", "ALTER ", "DROP ", "DO\x00", "CALL\x00"}, func(tag string) bool {
		return bytes.Contains(p[:n], []byte(tag))
	}) {
		w.altered.Store(true)
	}
	return n, err
}

func (w *wire) watch(on bool) {
	w.owed.Store(false)
	w.watched.Store(on)
}

// listening reports whether the user's code waits with no statement running. A wrong yes only makes a cancellation close
// the connection, as it does in plain pgx.
func (w *wire) listening() bool { return w != nil && w.watched.Load() && !w.owed.Load() }

// tap gives the connection that cc is about to make a wire.
func tap(cc *pgx.ConnConfig) {
	w, buildFrontend, buildHandler := new(wire), cc.BuildFrontend, cc.BuildContextWatcherHandler
	cc.BuildFrontend = func(r io.Reader, to io.Writer) *pgproto3.Frontend {
		w.Reader, w.Writer = r, to
		return buildFrontend(w, w)
	}
	cc.BuildContextWatcherHandler = func(pg *pgconn.PgConn) ctxwatch.Handler {
		sessionOf(pg).cancels.wire = w
		return buildHandler(pg)
	}
}
