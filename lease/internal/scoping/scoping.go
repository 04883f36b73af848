// Package scoping decides how a tenant reaches a statement: on the session, or in each transaction. A tenant is known
// by the key that the user's function takes from a context.
//
// It guarantees that a statement runs with its key's setup or not at all.
package scoping

import (
	"context"
	"errors"
	"fmt"

	"github.com/jmoiron/sqlx"

	dberrors "github.com/dblease/dblease/errors"
	"github.com/dblease/dblease/lease/internal/values"
	"github.com/dblease/dblease/pool"
)

var (
	// ErrKeyInTx is the error for a statement whose key is not its transaction's.
	ErrKeyInTx = fmt.Errorf("%w by a transaction that began with another WithSetup key", dberrors.ErrLeaseOccupied)
	// ErrSettingsInTx is the same for settings.
	ErrSettingsInTx = fmt.Errorf("%w by a transaction that began with other settings", dberrors.ErrLeaseOccupied)
	errNoSettings   = errors.New("dblease: this context has settings from WithSettings, which only PostgreSQL supports")
	errKeyHeld      = fmt.Errorf("%w by connection state that a change of the WithSetup key would remove",
		dberrors.ErrLeaseOccupied)
	errStateShared = errors.New("dblease: connection state cannot be set under TransactionPooling, where it would " +
		"reach other clients. Use SET LOCAL, set_config(…, true) or pg_advisory_xact_lock inside InTx")
)

// Apply is the user's function that sets a connection up for a key.
type Apply func(ctx context.Context, conn sqlx.ExecerContext, key string) error

// Scoping is one way of applying keys. Goroutines may share it.
type Scoping interface {
	// Allow refuses a class of statement that cannot be kept to its tenant.
	Allow(pool.Class) error
	// Switch brings a connection with no open transaction to a key. hasState says that the holder has set connection
	// state of its own, and dirty that it may have.
	Switch(ctx context.Context, s *Session, key string, hasState, dirty bool) error
	// NeedsTx reports whether only a transaction can carry the session's key.
	NeedsTx(s *Session) bool
	// Begun applies the session's key to a transaction that has just begun. If that fails, it rolls back. lone is for
	// [pool.Settler.Confine].
	Begun(ctx context.Context, s *Session, lone bool) error
}

// Session is a connection and the key that it serves. It belongs to the connection's holder.
type Session struct {
	Conn pool.Conn
	// Wrote is set when a setup has written data. The holder clears it.
	Wrote bool

	unfinished bool // a setup has begun, and has failed or panicked
	key        string
	settings   pool.Settings
}

// Serves reports whether the session is ready for a key.
func (s *Session) Serves(key string) bool { return s.key == key && !s.unfinished }

// Settings returns those with which the session's statements run.
func (s *Session) Settings() pool.Settings { return s.settings }

// Use makes later statements and transactions run with the settings. They travel with each one, so they need no reset.
func (s *Session) Use(settings pool.Settings) error {
	if settings == s.settings {
		return nil
	}
	settler, ok := s.Conn.(pool.Settler)
	if !ok {
		return errNoSettings
	}
	err := settler.UseSettings(settings)
	if err == nil {
		s.settings = settings
	}
	return err
}

// New chooses the way for a pool.
func New(info pool.Info, apply Apply) Scoping {
	s := setup{apply, values.Converter{Native: info.NativeArgs}}
	if info.Config.TransactionPooling {
		return inTransaction{s}
	}
	return onSession{s}
}

// onSession applies a key once, and resets the connection before it serves another.
type onSession struct{ setup }

func (onSession) Allow(pool.Class) error                      { return nil }
func (onSession) NeedsTx(*Session) bool                       { return false }
func (onSession) Begun(context.Context, *Session, bool) error { return nil }

func (o onSession) Switch(ctx context.Context, s *Session, key string, hasState, dirty bool) error {
	if hasState {
		return errKeyHeld
	}
	if dirty || !s.Serves("") {
		if err := s.Conn.Reset(ctx); err != nil {
			return err
		}
	}
	s.key, s.unfinished = key, true
	err := o.run(ctx, o, s)
	s.unfinished = err != nil
	return err
}

// inTransaction is for a pooler that gives each transaction any of its connections, so that no state may outlast one.
type inTransaction struct{ setup }

func (inTransaction) Allow(class pool.Class) error {
	if class.Has(pool.State) {
		return errStateShared
	}
	return nil
}

func (inTransaction) Switch(_ context.Context, s *Session, key string, _, _ bool) error {
	s.key = key
	return nil
}

func (inTransaction) NeedsTx(s *Session) bool { return s.key != "" }

func (t inTransaction) Begun(ctx context.Context, s *Session, lone bool) error {
	applied := false
	defer func() { // also when the setup panics
		if !applied {
			_ = s.Conn.Rollback(0) // the setup's failure matters more
		}
	}()
	err := t.run(ctx, t, s)
	applied = err == nil
	if settler, ok := s.Conn.(pool.Settler); ok && applied && s.key != "" {
		settler.Confine(lone)
	}
	return err
}
