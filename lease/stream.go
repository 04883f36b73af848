package lease

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"sync"
	"time"

	dberrors "github.com/dblease/dblease/errors"
	"github.com/dblease/dblease/pool"
)

var errRowsEnded = fmt.Errorf("%w, and these rows were closed with it", dberrors.ErrLeaseEnded)

// skipLimit is how long closing a result waits for rows that nobody wants, in case a failure follows them.
const skipLimit = 2 * time.Second

// stream is the part of a result that did not fit the read-ahead. It occupies its lease's connection until its last row
// has been read, by its reader or by a statement that needs the connection.
type stream struct {
	// These belong to whoever has the lease's turn, though call.lease and call.ctx never change.
	call call
	src  pool.Rows
	head *result       // all rows so far, while they are fewer than the read-ahead and may be cached
	size int           // of all rows so far
	busy time.Duration // spent in the database

	mu       sync.Mutex // guards the fields below
	chunks   []*result  // read from the connection, and not yet by the reader
	buffered int
	finished bool // the last chunk has been queued
}

func (c *call) startStream(src pool.Rows) *stream {
	c.record(nil)
	l := c.lease
	l.stream = &stream{src: src, call: call{
		db: c.db, ctx: c.ctx, route: c.route, query: c.query, start: c.start, lease: l, class: c.class,
	}, size: c.result.size, busy: c.db.now() - c.start}
	if s := l.stream; s.short() {
		c.db.shortStreams.Add(1)
		if c.cache {
			s.call.cache, s.call.cacheKey, s.call.stamp = true, slices.Clone(c.cacheKey), c.stamp
			s.head = &result{columns: c.result.columns, done: true}
			s.keep(&c.result)
		}
	}
	if l.anonymous {
		l.ref() // it must outlive the call; finish lets go
	}
	return l.stream
}

// next returns the next chunk. The last one is done.
func (s *stream) next() *result {
	if r := s.pop(); r != nil {
		return r
	}
	l := s.call.lease
	if err := l.take(s.call.ctx); err == errGone {
		return cmp.Or(s.pop(), &result{done: true, err: errRowsEnded})
	} else if err != nil {
		return &result{done: true, err: err}
	}
	defer l.give()
	if r := s.pop(); r != nil {
		return r
	}
	s.advance(func(r *result) {
		r.fill(s.src, 1)
		r.fillAhead(s.src, false)
	})
	return s.pop()
}

func (s *stream) pop() *result {
	s.mu.Lock()
	defer s.mu.Unlock()
	if len(s.chunks) == 0 {
		return nil
	}
	r := s.chunks[0]
	s.chunks[0], s.chunks = nil, s.chunks[1:]
	s.buffered -= r.size
	return r
}

// short reports whether the stream is one only because reading further ahead could have taken long.
func (s *stream) short() bool { return s.size < readAhead }

// keep adds a chunk to what the cache will get.
func (s *stream) keep(r *result) {
	if !s.short() {
		s.head = nil
	} else if h := s.head; h != nil {
		h.values, h.rows, h.size, r.shared = append(h.values, r.values...), h.rows+r.rows, h.size+r.size, true
	}
}

// buffer reads one chunk, cut short if ctx ends, for a reader that has not asked for it.
func (s *stream) buffer(ctx context.Context) int {
	return s.advance(func(r *result) {
		for !r.done && r.size < readAhead && ctx.Err() == nil {
			r.fill(s.src, r.size+1)
		}
	})
}

// finishShort reads a short stream as far as the read-ahead would have. The caller has the turn.
func (l *lease) finishShort(ctx context.Context) {
	if s := l.stream; s != nil && s.short() {
		s.buffer(ctx)
	}
}

// advance lets read fill one chunk, and returns how many bytes now wait for the reader. The caller has the turn.
func (s *stream) advance(read func(*result)) int {
	l := s.call.lease
	start := l.db.now()
	l.mu.Lock()
	l.activity.running = true
	l.mu.Unlock()
	r := &result{columns: s.src.Columns()}
	read(r)
	now := l.db.now()
	s.busy += now - start
	l.mu.Lock()
	l.restLocked(start, now)
	l.mu.Unlock()
	return s.push(r)
}

func (s *stream) push(r *result) int {
	wasShort := s.short()
	s.size += r.size
	if s.keep(r); wasShort && (r.done || !s.short()) {
		s.call.db.shortStreams.Add(-1)
	}
	if r.done {
		s.finish(r)
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	s.chunks, s.finished = append(s.chunks, r), r.done
	s.buffered += r.size
	return s.buffered
}

// finish frees the connection once src is closed, and puts the statement's outcome in its last chunk.
func (s *stream) finish(last *result) {
	l := s.call.lease
	l.stream = nil
	failure := cmp.Or(last.closeErr, last.err)
	if err := s.call.conclude(failure); err != failure {
		last.err, last.closeErr = err, err
	}
	if s.head != nil && !last.partial && cmp.Or(last.err, last.closeErr) == nil {
		s.call.remember(s.head)
	}
	s.call.start = l.db.now() - s.busy
	s.call.observe(EventStatement, s.call.query, cmp.Or(last.err, last.closeErr))
	if l.anonymous {
		l.unref()
	}
}

// close abandons the rest of the stream.
func (s *stream) close(handedOut int) error {
	s.mu.Lock()
	finished := s.finished
	s.mu.Unlock()
	if l := s.call.lease; !finished && l.take(context.Background()) == nil {
		defer l.give()
		if l.stream == s && handedOut == 1 { // this may be QueryRow, whose caller wants to hear of a later failure
			deadline := l.db.now() + skipLimit
			s.advance(func(r *result) { r.skipRest(s.src, func() bool { return l.db.now() < deadline }); r.partial = true })
		} else if l.stream == s {
			l.cutStream(nil, false)
		}
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	if n := len(s.chunks); n > 0 {
		return s.chunks[n-1].closeErr
	}
	return nil
}

// bufferStream frees the connection of any stream, unless more than bufferLimit of it is left. The caller has the turn.
func (l *lease) bufferStream(ctx context.Context) error {
	s := l.stream
	if s == nil {
		return nil
	}
	s.mu.Lock()
	buffered := s.buffered
	s.mu.Unlock()
	for l.stream != nil && buffered < bufferLimit {
		if err := ctx.Err(); err != nil {
			return err
		}
		buffered = s.buffer(ctx)
	}
	return nil
}

// cutStream ends any stream early. Its reader meets reason where the rest would have been. The caller has the turn.
func (l *lease) cutStream(reason error, abort bool) {
	if s := l.stream; s != nil {
		s.push(&result{done: true, partial: true, err: reason, closeErr: s.src.Close(abort)})
	}
}
