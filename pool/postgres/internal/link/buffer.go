package link

import (
	"context"
	"io"
	"strings"
	"sync/atomic"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"
	"github.com/jackc/pgx/v5/pgconn/ctxwatch"
	"github.com/jackc/pgx/v5/pgproto3"
)

// pgx reads each message into a buffer of that message's size, and keeps the buffer and its last row until it reads others.
// On an idle connection that may be for ever.

const largeBuffer = 1 << 20

// gauge notices when pgx reads into a large buffer. It does not look at what is read.
type gauge struct {
	io.Reader
	large atomic.Bool
}

func (g *gauge) Read(p []byte) (int, error) {
	if len(p) >= largeBuffer {
		g.large.Store(true)
	}
	return g.Reader.Read(p)
}

// WatchBuffer makes HoldsLargeBuffer work for the connection that cc is about to make.
func WatchBuffer(cc *pgx.ConnConfig) {
	g, buildFrontend, buildHandler := new(gauge), cc.BuildFrontend, cc.BuildContextWatcherHandler
	cc.BuildFrontend = func(r io.Reader, w io.Writer) *pgproto3.Frontend {
		g.Reader = r
		return buildFrontend(g, w)
	}
	cc.BuildContextWatcherHandler = func(pg *pgconn.PgConn) ctxwatch.Handler {
		Of(pg).gauge = g
		return buildHandler(pg)
	}
}

// HoldsLargeBuffer reports whether FreeBuffer is worth a round trip.
func (l *Link) HoldsLargeBuffer() bool { return l.gauge != nil && l.gauge.large.Load() }

// FreeBuffer makes pgx let go of what it has read. pgx reuses its list of a row's values unless that is far too long, so a wide row
// comes before the narrow one.
func (l *Link) FreeBuffer(ctx context.Context) error {
	err := l.Pg.Exec(ctx, "SELECT 1"+strings.Repeat(", 1", 63)+"; SELECT 1").Close()
	l.gauge.large.Store(false)
	return err
}
