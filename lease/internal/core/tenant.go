package core

import (
	"context"
	"database/sql"
	"errors"
	"fmt"

	"github.com/jmoiron/sqlx"

	dberrors "github.com/dblease/dblease/errors"
	"github.com/dblease/dblease/lease/internal/values"
	"github.com/dblease/dblease/pool"
)

// A tenant is a key from WithSetup, settings from WithSettings, or both. Settings travel with each request. A key is applied by the
// user's function: once for the connection or, behind a transaction pooler, at the start of each transaction.

var (
	errKeyInTx = fmt.Errorf("%w: this statement's tenant is not its transaction's, which began with another WithSetup key. Use one "+
		"transaction for each tenant", dberrors.ErrLeaseOccupied)
	errSettingsInTx = fmt.Errorf("%w: this statement's tenant is not its transaction's, which began with other settings. Use one "+
		"transaction for each tenant", dberrors.ErrLeaseOccupied)
	errKeyHeld = fmt.Errorf("%w: this statement is for another tenant, and a change of the WithSetup key would remove the lease's "+
		"connection state. Use one lease for each tenant", dberrors.ErrLeaseOccupied)
	errStateShared = errors.New("dblease: connection state cannot be set under TransactionPooling, where it would " +
		"reach other clients. Use SET LOCAL, set_config(…, true) or pg_advisory_xact_lock inside InTx")
)

// SetUp is the user's function that sets a connection up for a key.
type SetUp func(ctx context.Context, conn sqlx.ExecerContext, key string) error

// tenant is whom a connection serves.
type tenant struct {
	key        string
	settings   pool.Settings
	unfinished bool // the setup for the key has begun, and has failed or panicked
}

// serves reports whether the connection is ready for a key.
func (t tenant) serves(key string) bool { return t.key == key && !t.unfinished }

// admit refuses a call that names another tenant than its transaction's. One that names none joins it.
func (t tenant) admit(c *Call) error {
	switch {
	case c.Key != "" && c.Key != t.key && !c.TakesTxTenant():
		return errKeyInTx
	case c.Settings != "" && c.Settings != t.settings && !c.TakesTxTenant():
		return errSettingsInTx
	}
	c.Key = t.key
	c.Settings = t.settings
	return nil
}

// pooled reports whether a pooler gives each transaction any of its connections, so that no state may outlast one.
func (h *Holder) pooled() bool { return h.source.info.Config.TransactionPooling }

// allow refuses a class of statement that cannot be kept to its tenant.
func (h *Holder) allow(class pool.Class) error {
	if class.Has(pool.State) && h.pooled() {
		return errStateShared
	}
	return nil
}

// useTenant brings the connection to the call's tenant, and completes the tenant of its request.
func (h *Holder) useTenant(c *Call) error {
	switch {
	case c.Tx != nil || h.inTx:
		if err := h.tenant.admit(c); err != nil {
			return err
		}
	case h.pooled():
		h.tenant.key = c.Key
	case !h.tenant.serves(c.Key):
		if err := h.switchKey(c); err != nil {
			return err
		}
	}
	h.tenant.settings = c.Settings
	if c.Key != "" && h.pooled() {
		c.SetUp = func(ctx context.Context) error { return h.setUp(ctx, c) }
	}
	return nil
}

// switchKey resets the connection if anything may be left on it, and sets it up for the call's key.
func (h *Holder) switchKey(c *Call) error {
	if h.marks.Has(hasState) {
		return errKeyHeld
	}
	if h.dirty() {
		if err := h.absorb(c, h.conn.Reset(c.Ctx)); err != nil {
			return err
		}
		h.marks = 0
		h.history = unused
		c.WasReset = true
	}
	h.tenant = tenant{key: c.Key, unfinished: true} // a setup runs with no settings
	err := h.setUp(c.Ctx, c)
	h.tenant.unfinished = err != nil
	return err
}

// dirty reports whether the connection must be reset before it serves anyone else.
func (h *Holder) dirty() bool { return h.marks != 0 || !h.tenant.serves("") }

// setUp runs the user's function for the connection's key, as a part of the call.
func (h *Holder) setUp(ctx context.Context, c *Call) error {
	if h.tenant.key == "" {
		return nil
	}
	conn := &setupConn{holder: h, call: c}
	defer func() { conn.holder = nil }()
	return h.source.env.SetUp(ctx, conn, h.tenant.key)
}

// setupConn is the connection as the user's function sees it.
type setupConn struct {
	holder *Holder // nil once the function has returned
	call   *Call
}

func (s *setupConn) ExecContext(ctx context.Context, query string, args ...any) (sql.Result, error) {
	h := s.holder
	if h == nil {
		return nil, sql.ErrConnDone
	}
	named, err := values.Converter{Native: h.source.info.NativeArgs}.Append(nil, args)
	if err != nil {
		return nil, fmt.Errorf("dblease: WithSetup's %w", err)
	}
	request := &pool.Request{SQL: query, Args: named, Tenant: pool.Tenant{Settings: h.tenant.settings}}
	statement, out := h.conn.Prepare(ctx, request)
	if err := h.absorb(s.call, out); err != nil {
		return nil, err
	}
	if err := h.allow(statement.Class); err != nil {
		return nil, err
	}
	_, out = h.conn.Run(ctx, statement, request)
	return out.Result, h.absorb(s.call, out)
}
