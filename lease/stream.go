package lease

import (
	"cmp"
	"context"
	"fmt"
	"sync"

	dberrors "github.com/dblease/dblease/errors"
	"github.com/dblease/dblease/pool"
)

var errRowsEnded = fmt.Errorf("%w, and these rows were closed with it", dberrors.ErrLeaseEnded)

// stream is the part of a result that did not fit the read-ahead. It occupies its lease's connection until its last row
// has been read, by its reader or by a statement that needs the connection.
type stream struct {
	// These belong to whoever has the lease's turn, though call.lease and call.ctx never change.
	call call
	src  pool.Rows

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
	}}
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
	s.advance(context.Background())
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

// advance reads one chunk, cut short if ctx ends, and returns how many bytes now wait for the reader. The caller has
// the turn.
func (s *stream) advance(ctx context.Context) int {
	l := s.call.lease
	start := l.db.now()
	l.mu.Lock()
	l.activity.running = true
	l.mu.Unlock()
	r := &result{columns: s.src.Columns()}
	for !r.done && r.size < readAhead && ctx.Err() == nil {
		r.fill(s.src, r.size+1)
	}
	l.mu.Lock()
	l.restLocked(start, l.db.now())
	l.mu.Unlock()
	return s.push(r)
}

func (s *stream) push(r *result) int {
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
	if l.anonymous {
		l.unref()
	}
}

// close abandons the rest of the stream.
func (s *stream) close() error {
	s.mu.Lock()
	finished := s.finished
	s.mu.Unlock()
	if l := s.call.lease; !finished && l.take(context.Background()) == nil {
		defer l.give()
		if l.stream == s {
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
		buffered = s.advance(ctx)
	}
	return nil
}

// cutStream ends any stream early. Its reader meets reason where the rest would have been. The caller has the turn.
func (l *lease) cutStream(reason error, abort bool) {
	if s := l.stream; s != nil {
		s.push(&result{done: true, err: reason, closeErr: s.src.Close(abort)})
	}
}
