package postgres

import (
	"cmp"
	"fmt"

	dberrors "github.com/dblease/dblease/errors"
	"github.com/dblease/dblease/internal/native"
	"github.com/dblease/dblease/pool/postgres/internal/loan"
)

// This file lends the connection to pgx's own methods.

// lend keeps those methods from using what pgx has cached for another tenant or schema.
func (c *conn) lend() error {
	ctx := c.call.ctx
	scope, _ := c.view.Scope(c.call.statement, c.kept.Named())
	schema, _ := c.view.Epoch()
	err := c.loan.Rescope(ctx, c.pgx, scope, schema)
	if err != loan.ErrTooMany {
		return err
	}
	c.view.RequireReset() // which prepares the statements of AfterConnect again
	if err := c.deallocateAll(ctx); err != nil {
		return err
	}
	return c.loan.Rescope(ctx, c.pgx, scope, schema)
}

func (c *conn) copyFrom(r *native.Copy) (err error) {
	r.Count, err = c.pgx.CopyFrom(c.call.ctx, r.Table, r.Columns, r.Source)
	return err
}

// callRaw passes the *pgx.Conn to the user's function. A transaction that this begins ends with the call if it fails or panics, and
// is otherwise the caller's.
func (c *conn) callRaw(fn func(native any) error) error {
	call := &c.call
	wrapped := call.runsIn == wrapperTx
	terms := loan.Terms{
		Confined: call.tenant.Settings != "" || call.tenant.SetUp != nil,
		Wrapped:  wrapped,
		Deaf:     wrapped || c.pool.cfg.TransactionPooling,
	}
	c.leftovers.After(nil)
	c.meddles = true
	call.endsTx = call.runsIn != callersTx
	began, err := c.loan.Run(terms, func() error { return fn(c.pgx) })
	if err == nil {
		call.endsTx = wrapped && !began
	}
	if c.link.Pg.IsBusy() { // it has left rows open
		_ = c.pgx.Close(call.ctx)
	}
	return err
}

// explainRaw returns the caller's error for a Raw function that has run.
func (c *conn) explainRaw(err error) error {
	switch {
	case c.link.Unacked:
		return outcomeUnknown(cmp.Or(err, c.call.ctx.Err(), errUnacknowledged))
	case err != nil && c.pgx.IsClosed() && c.call.runsIn == noTx:
		return outcomeUnknown(err)
	case c.link.Canceller.Sent && dberrors.Code(err) == codeCancelled:
		return fmt.Errorf("%w: %w", c.link.Canceller.Cause, err)
	}
	return err
}
