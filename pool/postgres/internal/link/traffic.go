package link

import (
	"context"
	"encoding/binary"
	"io"
	"strings"
	"sync/atomic"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"
	"github.com/jackc/pgx/v5/pgproto3"
)

const (
	largeMessage  = 1 << 20
	readyForQuery = 'Z'
)

// traffic stands between pgx and its socket, to learn a few things that pgx does not tell. It reads only each message's header,
// which is a byte for its type and four for its length.
type traffic struct {
	io.Reader
	io.Writer

	busy    atomic.Bool   // something has been sent since the server last said that it was ready
	large   atomic.Bool   // a large message has been read
	ready   atomic.Uint64 // counts the times that the server has said so, in messages that have been read whole
	waiting atomic.Int64  // when the Read began that has not returned yet, as the time since began; otherwise 0
	began   time.Time

	// These belong to Read, which pgx never calls twice at once.
	header [5]byte
	filled int  // how much of the next header has been read
	kind   byte // of the current message
	body   int  // how much of the current message has yet to be read
}

func (t *traffic) Write(p []byte) (int, error) {
	t.busy.Store(true)
	return t.Writer.Write(p)
}

func (t *traffic) Read(p []byte) (int, error) {
	t.waiting.Store(int64(time.Since(t.began)))
	n, err := t.Reader.Read(p)
	t.waiting.Store(0)
	for rest := p[:n]; len(rest) > 0; {
		skipped := min(t.body, len(rest))
		t.body -= skipped
		copied := copy(t.header[t.filled:], rest[skipped:])
		t.filled += copied
		rest = rest[skipped+copied:]
		if skipped > 0 && t.body == 0 && t.kind == readyForQuery {
			t.ready.Add(1)
		}
		if t.filled == len(t.header) {
			t.startMessage()
		}
	}
	return n, err
}

func (t *traffic) startMessage() {
	t.filled = 0
	t.kind = t.header[0]
	t.body = max(int(binary.BigEndian.Uint32(t.header[1:]))-4, 0) // the length counts itself
	if t.kind == readyForQuery {
		t.busy.Store(false)
	}
	if t.body >= largeMessage {
		t.large.Store(true)
	}
}

// WatchTraffic makes Lend and HoldsLargeBuffer work for the connection that cc is about to make.
func WatchTraffic(cc *pgx.ConnConfig) {
	var last atomic.Pointer[traffic] // pgx makes one for each address that it tries
	buildFrontend, afterConnect := cc.BuildFrontend, cc.AfterConnect
	cc.BuildFrontend = func(r io.Reader, w io.Writer) *pgproto3.Frontend {
		t := &traffic{Reader: r, Writer: w, began: time.Now()}
		last.Store(t)
		return buildFrontend(t, t)
	}
	cc.AfterConnect = func(ctx context.Context, pg *pgconn.PgConn) error {
		Of(pg).traffic = last.Load()
		if afterConnect != nil {
			return afterConnect(ctx, pg)
		}
		return nil
	}
}

// Lend says that the user's own code has the connection until the next call of dblease's. It may wait for a notification.
func (l *Link) Lend() { l.Canceller.lent.Store(l.traffic) }

// Silence returns for how long pgx has been waiting for the server's next bytes. Any goroutine may call it.
func (l *Link) Silence() time.Duration {
	if since := l.traffic.waiting.Load(); since != 0 {
		return time.Since(l.traffic.began) - time.Duration(since)
	}
	return 0
}

// HoldsLargeBuffer reports whether FreeBuffer is worth a round trip. pgx reads each message into a buffer of that message's size, and
// keeps the buffer and its last row until it reads others. On an idle connection that may be for ever.
func (l *Link) HoldsLargeBuffer() bool { return l.traffic.large.Load() }

// FreeBuffer makes pgx let go of what it has read. pgx reuses its list of a row's values unless that is far too long, so a wide row
// comes before the narrow one.
func (l *Link) FreeBuffer(ctx context.Context) error {
	l.traffic.large.Store(false)
	return l.Pg.Exec(ctx, "SELECT 1"+strings.Repeat(", 1", 63)+"; SELECT 1").Close()
}
