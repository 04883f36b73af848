package core

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	dberrors "github.com/dblease/dblease/errors"
	"github.com/dblease/dblease/lease/internal/values"
	"github.com/dblease/dblease/pool"
)

const (
	bufferLimit = 16 << 20        // bytes of a stream read to make way for another statement
	skipLimit   = 2 * time.Second // spent on rows that nobody wants, in case a failure follows them
)

// ErrRowsEnded is what rows give once their lease has ended.
var ErrRowsEnded = fmt.Errorf("%w, and these rows were closed with it", dberrors.ErrLeaseEnded)

var errNoNeed = errors.New("core: the stream's reader does not need the turn") // it never reaches a user

// Stream is the part of a result that was not read ahead. It occupies the connection until its last row has been read,
// by its reader or by someone who needs the connection.
type Stream struct {
	holder *Holder
	ctx    context.Context
	wanted bool // its reader wants all of it now, so it is never cut short and no buffer is too large

	// These belong to whoever has the turn.
	call    Call
	src     pool.Rows
	size    int            // of all rows so far
	whole   *values.Result // those rows, while the call would like to keep them and they are few
	onEnded func(effect Effect, whole *values.Result, err error)

	finished atomic.Bool // the last chunk has been queued or handed out

	mu       sync.Mutex       // guards the fields below
	chunks   []*values.Result // read from the connection, and not yet by the reader
	buffered int
	wake     func() // ends the reader's wait for the turn; nil unless it has waited
}

func (h *Holder) startStream(c *Call, src pool.Rows) {
	s := &Stream{holder: h, ctx: c.Ctx, src: src, wanted: c.Op == All}
	if c.Keep {
		s.whole = &values.Result{Columns: c.Result.Columns, Done: true}
	}
	s.add(&c.Result)
	h.stream = s
	c.Stream = s
}

// Follow must be called in the turn in which the stream began. fn is called when the statement ends, with the whole
// result if that was asked for and is small.
func (s *Stream) Follow(c *Call, fn func(effect Effect, whole *values.Result, err error)) {
	s.call = Call{
		Request: pool.Request{SQL: c.SQL}, Op: c.Op, Ctx: c.Ctx, Tx: c.Tx, Yield: c.Yield,
		Effect: Effect{Class: c.Class, Took: c.Took},
	}
	s.onEnded = fn
}

// short reports whether the stream is one only because reading further ahead could have taken long.
func (s *Stream) short() bool { return s.size < values.ReadAhead }

// slow reports whether the engine has been seen to take long over the rows, which it makes unasked.
func (s *Stream) slow() bool { return s.short() && s.src.Pace() == pool.Unasked }

func (s *Stream) add(r *values.Result) {
	s.size += r.Size
	if !s.short() || r.Partial {
		s.whole = nil
	}
	if w := s.whole; w != nil {
		w.Values = append(w.Values, r.Values...)
		w.Rows += r.Rows
		w.Size += r.Size
		r.Shared = true
	}
}

// Next returns the next chunk, which may reuse the memory of the spent one. The last one is Done.
func (s *Stream) Next(spent *values.Result) *values.Result {
	switch err := s.takeUnless(s.ctx, func() bool { return len(s.chunks) > 0 }); {
	case err == errNoNeed:
		return s.pop()
	case err == errEnded:
		return cmp.Or(s.pop(), &values.Result{Done: true, Err: ErrRowsEnded})
	case err != nil:
		return &values.Result{Done: true, Err: err}
	}
	defer s.holder.Leave()
	if r := s.pop(); r != nil {
		return r
	}
	*spent = values.Result{Values: spent.Values[:0]}
	s.fill(spent, false, func(r *values.Result) {
		r.Fill(s.src, 1)
		if s.wanted && !r.Done {
			r.Fill(s.src, values.ReadAhead)
		}
		r.FillAhead(s.src)
	})
	s.finished.Store(spent.Done)
	return spent
}

// takeUnless takes the turn for the reader, unless whoever has it does the reader's work first. That call may then go on for long. done is
// called under the mutex.
func (s *Stream) takeUnless(ctx context.Context, done func() bool) error {
	for {
		s.mu.Lock()
		if done() {
			s.mu.Unlock()
			return errNoNeed
		}
		if s.holder.turn.Try() {
			s.mu.Unlock()
			return nil
		}
		waiting, wake := context.WithCancel(ctx)
		s.wake = wake
		s.mu.Unlock()
		err := s.holder.take(waiting)
		wake()
		if err != context.Canceled || ctx.Err() != nil {
			return err
		}
	}
}

func (s *Stream) pop() *values.Result {
	s.mu.Lock()
	defer s.mu.Unlock()
	if len(s.chunks) == 0 {
		return nil
	}
	r := s.chunks[0]
	s.chunks = slices.Delete(s.chunks, 0, 1)
	s.buffered = s.buffered - r.Size
	return r
}

// advance lets read fill one chunk, and queues it. The caller has the turn.
func (s *Stream) advance(abort bool, read func(*values.Result)) {
	r := new(values.Result)
	s.fill(r, abort, read)
	s.mu.Lock()
	defer s.mu.Unlock()
	s.chunks = append(s.chunks, r)
	s.buffered = s.buffered + r.Size
	s.finished.Store(r.Done)
	if s.wake != nil {
		s.wake()
	}
}

// fill lets read fill a chunk, and ends the statement if that is the last. abort is for [pool.Rows.Close].
func (s *Stream) fill(r *values.Result, abort bool, read func(*values.Result)) {
	h, c := s.holder, &s.call
	r.Columns = s.src.Columns()
	c.Start = h.now()
	h.startWork(c)
	read(r)
	s.add(r)
	if r.Done {
		out := r.Close(s.src, abort)
		h.stream = nil
		failure := cmp.Or(r.CloseErr, r.Err)
		if failure != nil {
			h.noteFailure(s.ctx)
		}
		if err := h.conclude(c, out, failure); err != failure {
			r.Err = err
			r.CloseErr = err
		}
	}
	h.stopWork(c)
	if r.Done {
		s.onEnded(c.Effect, s.whole, r.Failure())
	}
}

// Close abandons the rest of the stream. With patient, it waits a while to hear of a failure there.
func (s *Stream) Close(patient bool) error {
	if h := s.holder; s.takeUnless(context.Background(), s.finished.Load) == nil {
		defer h.Leave()
		if h.stream == s {
			deadline := h.now() + skipLimit
			s.advance(false, func(r *values.Result) { r.SkipRest(s.src, func() bool { return patient && h.now() < deadline }) })
		}
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	if n := len(s.chunks); n > 0 {
		return s.chunks[n-1].CloseErr
	}
	return nil
}

// buffer reads a chunk that the reader has not asked for, cut short if ctx ends.
func (s *Stream) buffer(ctx context.Context) {
	s.advance(false, func(r *values.Result) {
		for !r.Done && r.Size < values.ReadAhead && ctx.Err() == nil {
			r.Fill(s.src, r.Size+1)
		}
	})
}

func (s *Stream) full() bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.buffered >= bufferLimit && !s.wanted
}

// bufferStream frees the connection of any stream, unless more than bufferLimit of it is left. The caller has the turn.
func (h *Holder) bufferStream(ctx context.Context) error {
	for h.stream != nil && !h.stream.full() {
		if err := ctx.Err(); err != nil {
			return err
		}
		h.stream.buffer(ctx)
	}
	return nil
}

// finishShort reads a short stream as far as the read-ahead would have, and a wanted one to its end. The caller has
// the turn.
func (h *Holder) finishShort(ctx context.Context) {
	if h.stream != nil && h.stream.wanted {
		_ = h.bufferStream(ctx) // its reader will meet the same end of the context
	} else if h.stream != nil && h.stream.short() {
		h.stream.buffer(ctx)
	}
}

// cutStream ends any stream early. Its reader meets reason where the rest would have been. The caller has the turn.
func (h *Holder) cutStream(reason error, abort bool) {
	if s := h.stream; s != nil {
		s.advance(abort, func(r *values.Result) {
			r.Done = true
			r.Partial = true
			r.Err = reason
		})
	}
}
