// Package source gives each slot of a pool a connection from pgxpool.
//
// Taking a connection from pgxpool and giving it back costs a second queue's locks. So a slot keeps its connection from one holder
// to the next, but only for a moment, after which pgxpool can apply its own rules of health and lifetime.
//
// It guarantees that a connection which no holder has goes back to pgxpool within keepFor, and at once if anyone else may need it.
package source

import (
	"context"
	"errors"
	"sync/atomic"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/dblease/dblease/pool/postgres/internal/link"
)

// keepFor is the longest time for which a slot keeps a connection, counted from when it took it.
const keepFor = 100 * time.Millisecond

// ErrTaken means that a slot found no connection, because others have taken them all from pgxpool directly.
var ErrTaken = errors.New("source: others have all the connections")

// Source is a pgxpool with slots. Goroutines may share it, but only a slot's holder may pass its number.
type Source struct {
	pgx     *pgxpool.Pool
	slots   []slot
	keepFor time.Duration
	backoff backoff
	shared  atomic.Bool // hooks or other users of pgxpool must see every connection come back
}

type slot struct {
	// A holder parks its connection and then looks at due; expire sets due and then looks for a connection. So one of the two
	// always gives it back.
	parked atomic.Pointer[pgxpool.Conn]
	due    atomic.Bool
	timer  *time.Timer // runs expire
}

func (s *slot) expire() {
	s.due.Store(true)
	if conn := s.parked.Swap(nil); conn != nil {
		conn.Release()
	}
}

// ownKey marks the contexts with which this package, and not a user of Share, takes a connection.
type ownKey struct{}

// unhookedKey marks the contexts of TakeUnhooked.
type unhookedKey struct{}

// New makes a pool with no connection. It adds hooks of its own to config.
func New(ctx context.Context, config *pgxpool.Config) (_ *Source, err error) {
	s := &Source{slots: make([]slot, config.MaxConns), keepFor: keepFor}
	if config.MaxConnLifetime > 0 {
		s.keepFor = min(keepFor, config.MaxConnLifetime/10)
	}
	s.shared.Store(watchesCheckouts(config))
	s.addHooks(config)
	for i := range s.slots {
		s.slots[i].timer = time.AfterFunc(time.Hour, s.slots[i].expire)
		s.slots[i].timer.Stop()
	}
	s.pgx, err = pgxpool.NewWithConfig(context.WithoutCancel(ctx), config)
	return s, err
}

// HasCheckoutHook reports whether the user's code gets each connection before its holder does.
func HasCheckoutHook(config *pgxpool.Config) bool {
	return config.PrepareConn != nil || config.BeforeAcquire != nil //nolint:staticcheck // pgxpool still calls it
}

func watchesCheckouts(config *pgxpool.Config) bool {
	_, acquires := config.ConnConfig.Tracer.(pgxpool.AcquireTracer)
	_, releases := config.ConnConfig.Tracer.(pgxpool.ReleaseTracer)
	return acquires || releases || HasCheckoutHook(config) || config.AfterRelease != nil || config.ShouldPing != nil
}

func (s *Source) addHooks(config *pgxpool.Config) {
	if config.ShouldPing == nil {
		config.ShouldPing = func(ctx context.Context, params pgxpool.ShouldPingParams) bool {
			return params.IdleDuration > time.Second && ctx.Value(ownKey{}) == nil // a holder checks before each statement instead
		}
	}
	skipCheckoutHooks(config)
	beforeConnect, afterConnect := config.BeforeConnect, config.AfterConnect
	config.BeforeConnect = func(ctx context.Context, cc *pgx.ConnConfig) error {
		if err := s.backoff.holdBack(); err != nil || beforeConnect == nil {
			return err
		}
		return beforeConnect(ctx, cc)
	}
	config.AfterConnect = func(ctx context.Context, conn *pgx.Conn) error {
		if afterConnect != nil {
			if err := afterConnect(ctx, conn); err != nil {
				return err
			}
		}
		s.backoff.succeed()
		return nil
	}
}

// skipCheckoutHooks keeps the user's hooks from TakeUnhooked, since they may expect the context of a request.
func skipCheckoutHooks(config *pgxpool.Config) {
	prepare, before := config.PrepareConn, config.BeforeAcquire //nolint:staticcheck // pgxpool still calls it
	if !HasCheckoutHook(config) {
		return
	}
	config.PrepareConn = func(ctx context.Context, conn *pgx.Conn) (bool, error) {
		switch {
		case ctx.Value(unhookedKey{}) != nil:
			return true, nil
		case prepare != nil:
			return prepare(ctx, conn)
		}
		return before(ctx, conn), nil
	}
}

// TakeUnhooked gets a slot's connection for the pool's own work.
func (s *Source) TakeUnhooked(ctx context.Context, slot int, limit time.Duration) (*pgxpool.Conn, error) {
	if conn := s.Kept(slot); conn != nil {
		return conn, nil
	}
	return s.Take(context.WithValue(ctx, unhookedKey{}, true), slot, limit)
}

// Kept returns the connection that a slot has kept, or nil.
func (s *Source) Kept(slot int) *pgxpool.Conn { return s.slots[slot].parked.Swap(nil) }

// Take gets a connection for a slot that has kept none, within limit.
func (s *Source) Take(ctx context.Context, slot int, limit time.Duration) (*pgxpool.Conn, error) {
	s.slots[slot].due.Store(false)
	bounded, cancel := context.WithTimeout(context.WithValue(ctx, ownKey{}, true), limit)
	defer cancel()
	conn, err := s.pgx.Acquire(bounded)
	if err != nil {
		return nil, s.explain(ctx, err)
	}
	if !s.shared.Load() {
		s.slots[slot].timer.Reset(s.keepFor)
	}
	return conn, nil
}

func (s *Source) explain(ctx context.Context, err error) error {
	if ctx.Err() != nil {
		return ctx.Err()
	}
	stat := s.pgx.Stat()
	if errors.Is(err, context.DeadlineExceeded) && stat.AcquiredConns() == stat.MaxConns() {
		return ErrTaken
	}
	if again, ok := errors.AsType[repeated](err); ok {
		return again.error
	}
	err = link.ConnectError(err)
	s.backoff.fail(err)
	return err
}

// Put ends a holder's use of its slot's connection.
func (s *Source) Put(slot int, conn *pgxpool.Conn) {
	pg := conn.Conn().PgConn()
	if s.shared.Load() || pg.IsClosed() || pg.IsBusy() || pg.TxStatus() != 'I' {
		conn.Release()
		return
	}
	s.slots[slot].parked.Store(conn)
	if s.slots[slot].due.Load() || s.shared.Load() {
		s.slots[slot].expire()
	}
}

func (s *Source) expireAll() {
	for i := range s.slots {
		s.slots[i].expire()
	}
}

// Share returns the pgxpool for others to use. From then on no slot keeps a connection.
func (s *Source) Share() *pgxpool.Pool {
	s.shared.Store(true)
	s.expireAll()
	return s.pgx
}

// Renew has every present connection closed as soon as no holder has it.
func (s *Source) Renew() {
	s.pgx.Reset()
	s.expireAll()
}

// Open returns how many connections are open.
func (s *Source) Open() int {
	stat := s.pgx.Stat()
	return int(stat.TotalConns() - stat.ConstructingConns())
}

// Close closes the connections once no slot has a holder. It waits at most for limit.
func (s *Source) Close(limit time.Duration) {
	for i := range s.slots {
		s.slots[i].timer.Stop()
	}
	s.expireAll()
	closed := make(chan struct{})
	go func() {
		s.pgx.Close() // waits for the users of Share, and for a silent network
		close(closed)
	}()
	select {
	case <-closed:
	case <-time.After(limit):
	}
}
