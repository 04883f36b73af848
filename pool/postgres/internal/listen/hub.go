// Package listen shares one connection among all who listen for PostgreSQL's notifications.
package listen

import (
	"context"
	"fmt"
	"strings"
	"sync"
	"unicode/utf8"

	"github.com/jackc/pgx/v5/pgconn"

	dberrors "github.com/dblease/dblease/errors"
	"github.com/dblease/dblease/internal/native"
)

const (
	// buffered is how many notifications wait for a subscriber before it misses any.
	buffered = 1024
	// longestName is the longest name of a channel, in bytes. LISTEN would cut a longer one short.
	longestName = 63
)

// Connect makes a connection that passes its notifications to the handler.
type Connect func(context.Context, pgconn.NotificationHandler) (*pgconn.PgConn, error)

// Hub has a connection, and a goroutine that serves it, only while it has subscribers. Goroutines may share it.
type Hub struct {
	connect Connect
	life    context.Context // ends with Close
	end     context.CancelFunc
	serving sync.WaitGroup

	mu          sync.Mutex // guards the fields below and the subscribers, and is held for each send to them
	subscribers map[string]map[*subscriber]bool
	running     bool               // the goroutine is there
	interrupt   context.CancelFunc // tells it that the subscribers have changed
}

type subscriber struct {
	out      chan native.Notification // its last place is kept for a Missed
	ready    chan error               // says whether the server listens; nil once it has said
	lastLost bool                     // the last one that was sent is a Missed
	unwatch  func() bool              // stops the watch on its context
}

// New returns a hub with no subscribers.
func New(connect Connect) *Hub {
	h := &Hub{connect: connect, subscribers: map[string]map[*subscriber]bool{}, interrupt: func() {}}
	h.life, h.end = context.WithCancel(context.Background())
	return h
}

// Listen subscribes to a channel until ctx ends or the hub is closed. It returns once the server listens.
func (h *Hub) Listen(ctx context.Context, channel string) (<-chan native.Notification, error) {
	if channel == "" || len(channel) > longestName || !utf8.ValidString(channel) || strings.ContainsRune(channel, 0) {
		return nil, fmt.Errorf("dblease: the channel's name is %.80q; want 1 to %d bytes of UTF-8 with no NUL", channel, longestName)
	}
	if err := ctx.Err(); err != nil {
		return nil, err
	}
	ready := make(chan error, 1)
	s := &subscriber{out: make(chan native.Notification, buffered+1), ready: ready}
	h.add(ctx, channel, s)
	if err := <-ready; err != nil {
		return nil, err
	}
	return s.out, nil
}

func (h *Hub) add(ctx context.Context, channel string, s *subscriber) {
	h.mu.Lock()
	defer h.mu.Unlock()
	if h.life.Err() != nil {
		s.answer(dberrors.ErrClosed)
		return
	}
	if h.subscribers[channel] == nil {
		h.subscribers[channel] = map[*subscriber]bool{}
	}
	h.subscribers[channel][s] = true
	s.unwatch = context.AfterFunc(ctx, func() {
		h.mu.Lock()
		defer h.mu.Unlock()
		h.removeLocked(channel, s, ctx.Err())
	})
	h.interrupt()
	if !h.running {
		h.running = true
		h.serving.Go(h.serve)
	}
}

// removeLocked ends a subscription, unless it has ended. A Listen that has not returned yet gets the cause.
func (h *Hub) removeLocked(channel string, s *subscriber, cause error) {
	if !h.subscribers[channel][s] {
		return
	}
	delete(h.subscribers[channel], s)
	if len(h.subscribers[channel]) == 0 {
		delete(h.subscribers, channel)
		h.interrupt()
	}
	s.unwatch()
	s.answer(cause)
	close(s.out)
}

// Close ends all subscriptions, and waits for the connection to close.
func (h *Hub) Close() {
	h.mu.Lock()
	h.end()
	for channel, all := range h.subscribers {
		for s := range all {
			h.removeLocked(channel, s, dberrors.ErrClosed)
		}
	}
	h.mu.Unlock()
	h.serving.Wait()
}

// deliver never waits for a subscriber.
func (h *Hub) deliver(n *pgconn.Notification) {
	h.mu.Lock()
	defer h.mu.Unlock()
	for s := range h.subscribers[n.Channel] {
		if len(s.out) < buffered {
			s.out <- native.Notification{Payload: n.Payload}
			s.lastLost = false
		} else {
			s.miss()
		}
	}
}

// The subscriber's methods need the hub's lock.

// miss says that notifications may have been lost. A Missed that is last and still unread covers them too.
func (s *subscriber) miss() {
	if !s.lastLost || len(s.out) == 0 {
		s.out <- native.Notification{Missed: true}
		s.lastLost = true
	}
}

// answer lets Listen return, unless it has.
func (s *subscriber) answer(err error) {
	if s.ready != nil {
		s.ready <- err
		s.ready = nil
	}
}
