package listen

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	mathrand "math/rand/v2"
	"strconv"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"
)

const (
	// quiet is how long the connection goes without a test.
	quiet = 2 * time.Second
	// patience is how long the server gets to answer.
	patience = 3 * time.Second

	minBackoff = 20 * time.Millisecond
	maxBackoff = 2 * time.Second
)

// ErrPooled refuses to listen through a transaction pooler.
var ErrPooled = errors.New("dblease: Listen cannot work behind a transaction pooler, which would give the connection that listens " +
	"to other clients; open a second DB with the server's own address for it")

// serve keeps a connection for as long as there are subscribers.
func (h *Hub) serve() {
	backoff := minBackoff
	for h.needed() {
		began := time.Now()
		s := &session{hub: h, listening: map[string]bool{}}
		err := s.run()
		if err == nil {
			continue
		}
		if !s.whole { // otherwise the next connection may well work
			h.refuseNew(err)
		}
		if time.Since(began) > maxBackoff {
			backoff = minBackoff
		}
		h.pause(backoff/2 + mathrand.N(backoff/2))
		backoff = min(2*backoff, maxBackoff)
	}
}

// needed reports whether there are subscribers. If not, the goroutine must end.
func (h *Hub) needed() bool {
	h.mu.Lock()
	defer h.mu.Unlock()
	h.running = len(h.subscribers) > 0
	return h.running
}

func (h *Hub) pause(d time.Duration) {
	select {
	case <-time.After(d):
	case <-h.life.Done():
	}
}

// refuseNew fails the calls of Listen that have not returned.
func (h *Hub) refuseNew(cause error) {
	h.mu.Lock()
	defer h.mu.Unlock()
	for channel := range h.subscribers {
		h.refuseLocked(channel, cause)
	}
}

func (h *Hub) refuseLocked(channel string, cause error) {
	for s := range h.subscribers[channel] {
		if s.ready != nil {
			h.removeLocked(channel, s, cause)
		}
	}
}

// channels lists the channels that have subscribers. The context ends when they change.
func (h *Hub) channels() (map[string]bool, context.Context) {
	h.mu.Lock()
	defer h.mu.Unlock()
	h.interrupt()
	var unchanged context.Context
	unchanged, h.interrupt = context.WithCancel(h.life)
	wanted := make(map[string]bool, len(h.subscribers))
	for channel := range h.subscribers {
		wanted[channel] = true
	}
	return wanted, unchanged
}

// session is the life of one connection. It belongs to the hub's goroutine.
type session struct {
	hub       *Hub
	conn      *pgconn.PgConn
	listening map[string]bool
	whole     bool   // it has listened to all channels at least once
	lastHeard string // the channel of the last notification
}

// run returns nil once there are no subscribers.
func (s *session) run() (err error) {
	s.conn, err = s.hub.connect(s.hub.life, func(_ *pgconn.PgConn, n *pgconn.Notification) {
		s.lastHeard = n.Channel
		s.hub.deliver(n)
	})
	if err != nil {
		return err
	}
	defer s.close()
	if err := s.refusePooler(); err != nil {
		return err
	}
	for {
		wanted, unchanged := s.hub.channels()
		if len(wanted) == 0 {
			return nil
		}
		if err := s.listenTo(wanted); err != nil {
			return err
		}
		s.confirm()
		if err := s.receive(unchanged); err != nil {
			return err
		}
	}
}

func (s *session) close() {
	ctx, cancel := context.WithTimeout(context.Background(), patience)
	defer cancel()
	_ = s.conn.Close(ctx)     // it is of no more use
	_ = s.conn.Conn().Close() // or pgx waits 15 s for a silent server
}

func (s *session) exec(sql string) ([]*pgconn.Result, error) {
	ctx, cancel := context.WithTimeout(s.hub.life, patience)
	defer cancel()
	return s.conn.Exec(ctx, sql).ReadAll()
}

// listenTo makes the server listen to just these channels. If it refuses one, only that channel's new subscribers fail.
func (s *session) listenTo(wanted map[string]bool) error {
	for channel := range s.listening {
		if wanted[channel] {
			continue
		}
		if _, err := s.exec("UNLISTEN " + pgx.Identifier{channel}.Sanitize()); err != nil {
			return err
		}
		delete(s.listening, channel)
	}
	for channel := range wanted {
		if s.listening[channel] {
			continue
		}
		_, err := s.exec("LISTEN " + pgx.Identifier{channel}.Sanitize())
		if err == nil {
			s.listening[channel] = true
		} else if s.conn.IsClosed() || !s.refuse(channel, err) {
			return err
		}
	}
	return nil
}

// refuse fails the new subscribers of a channel, and reports whether it has no others.
func (s *session) refuse(channel string, cause error) bool {
	s.hub.mu.Lock()
	defer s.hub.mu.Unlock()
	s.hub.refuseLocked(channel, fmt.Errorf("dblease: the server refuses to listen to %q: %w", channel, cause))
	return len(s.hub.subscribers[channel]) == 0
}

// confirm tells new subscribers that the server listens. The first time, it tells the older ones that there has been a gap.
func (s *session) confirm() {
	s.hub.mu.Lock()
	defer s.hub.mu.Unlock()
	for channel := range s.listening {
		for subscriber := range s.hub.subscribers[channel] {
			if subscriber.ready == nil && !s.whole {
				subscriber.miss()
			}
			subscriber.answer(nil)
		}
	}
	s.whole = true
}

// receive passes notifications on until ctx ends or it is time to test the connection, and then tests it. So a new subscriber is not
// told that the server listens if that has gone silent.
func (s *session) receive(ctx context.Context) error {
	ctx, cancel := context.WithTimeout(ctx, quiet)
	defer cancel()
	for s.conn.WaitForNotification(ctx) == nil {
	}
	_, err := s.exec("-- ping")
	return err
}

// refusePooler finds a transaction pooler that the configuration does not mention. A pooler of any kind makes up the process ID that it
// tells its client. Then only a notification from another connection can show that this one hears.
func (s *session) refusePooler() error {
	results, err := s.exec("SELECT pg_catalog.pg_backend_pid()")
	if err != nil || string(results[0].Rows[0][0]) == strconv.Itoa(int(s.conn.PID())) {
		return err
	}
	channel := "dblease " + rand.Text()
	name := pgx.Identifier{channel}.Sanitize()
	if _, err := s.exec("LISTEN " + name); err != nil {
		return err
	}
	if err := s.notifyFromElsewhere(name); err != nil {
		return fmt.Errorf("dblease: Listen cannot test whether notifications pass through the pooler: %w", err)
	}
	ctx, cancel := context.WithTimeout(s.hub.life, patience)
	defer cancel()
	if s.conn.WaitForNotification(ctx) != nil || s.lastHeard != channel {
		return ErrPooled
	}
	return nil
}

func (s *session) notifyFromElsewhere(quotedChannel string) (err error) {
	other := &session{hub: s.hub}
	other.conn, err = s.hub.connect(s.hub.life, func(*pgconn.PgConn, *pgconn.Notification) {})
	if err != nil {
		return err
	}
	defer other.close()
	_, err = other.exec("NOTIFY " + quotedChannel)
	return err
}
