package postgres

import (
	"context"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/dblease/dblease/internal/native"
	"github.com/dblease/dblease/pool"
	"github.com/dblease/dblease/pool/postgres/internal/kept"
	"github.com/dblease/dblease/pool/postgres/internal/leftover"
	"github.com/dblease/dblease/pool/postgres/internal/link"
	"github.com/dblease/dblease/pool/postgres/internal/loan"
	"github.com/dblease/dblease/pool/postgres/internal/standby"
	"github.com/dblease/dblease/pool/postgres/internal/tenant"
	"github.com/dblease/dblease/pool/postgres/internal/view"
)

// conn is one physical connection, made of parts that each keep their own state. It implements [pool.Conn], and belongs to its
// holder.
type conn struct {
	pool      *common
	pgx       *pgx.Conn
	link      *link.Link
	view      *view.View
	kept      *kept.Cache
	loan      *loan.Loan
	leftovers *leftover.Tracker

	lastTenant *tenant.Settings // the last that a holder used, which the next is likely to use too
	types      *native.Types    // made when leasepgx first needs them
	replayed   standby.Position // how far its server has shown itself to have come, if that is a standby
	writable   bool             // as the server reported once the connection was set up

	checkout
	answers
	call call
}

// checkout is the part of a conn that starts afresh with each holder.
type checkout struct {
	slot int
	held *pgxpool.Conn
	handling
}

// handling is what a holder has done since its checkout or the last reset.
type handling struct {
	meddles       bool // it has had pgx's connection in its hands, or has prepared statements by SQL
	deallocated   bool // it may have dropped the statements of pgx and of this package
	hasSettings   bool // it may have changed settings, as a WithSetup function does
	askedReadOnly bool // it has made the connection read-only itself
}

const dataKey = "dblease conn"

// adopt sets a new connection up.
func (p *common) adopt(ctx context.Context, native *pgx.Conn, cc *pgx.ConnConfig) error {
	pg := native.PgConn()
	c := &conn{pool: p, pgx: native, link: link.Of(pg), kept: kept.New(cc), loan: loan.Of(pg), leftovers: leftover.New(p.leftovers)}
	c.view = view.New(p.schema, c.link)
	c.link.PingLimit = max(p.cfg.Timeout/2, link.MinPatience)
	c.link.Answered()
	pg.CustomData()[dataKey] = c
	if err := p.setUp(ctx, native); err != nil {
		return err
	}
	if err := p.roundTrip.measure(ctx, pg); err != nil {
		return err
	}
	c.loan.TakeUsed()
	c.writable = !c.link.ReadOnly()
	if c.writable {
		p.wasWritable.Store(true)
	}
	if p.standby != nil {
		p.standby.Track(pg)
	}
	if p.watch != nil {
		return p.watch.NoteConnected(ctx, pg)
	}
	return nil
}

func connOf(held *pgxpool.Conn) *conn { return held.Conn().PgConn().CustomData()[dataKey].(*conn) }

// enter starts a checkout.
func enter(slot int, held *pgxpool.Conn) *conn {
	c := connOf(held)
	c.checkout = checkout{slot: slot, held: held}
	if c.pool.hooked && c.loan.TakeUsed() {
		c.view.HookRan()
	}
	return c
}

// outcome describes a call that has ended. class is what it has run.
func (c *conn) outcome(err error, class pool.Class) pool.Outcome {
	out := pool.Outcome{Err: err, Class: class, InTx: c.link.InTx(), Next: c.next(), Unclean: c.view.NeedsReset()}
	out.Broken = c.pgx.IsClosed() || c.link.Retired && !out.InTx
	out.Unsent = out.Broken && c.link.Unsent
	if !out.InTx || class.Has(pool.Boundary) {
		out.Changed = c.view.Written()
	}
	return out
}

// Release implements [pool.Conn].
func (c *conn) Release(dirty bool) {
	defer c.leave()
	c.skipTo(nil)
	if c.link.InTx() {
		_ = c.rollback(0) // a failure closes the connection
	}
	untidy := c.view.Settle() || c.meddles
	dirty = dirty || c.pool.alwaysReset || c.view.NeedsReset()
	if !untidy && !dirty && !c.link.Retired && !c.link.HoldsLargeBuffer() {
		return
	}
	ctx, cancel := c.pool.ownContext()
	defer cancel()
	if untidy && !c.pgx.IsClosed() {
		_ = c.translate(ctx, c.view.Tidy(ctx), commitsNothing) // after a failure, the next holder tries again
	}
	if c.link.HoldsLargeBuffer() {
		_ = c.link.FreeBuffer(ctx) // it has no effect on the server
	}
	if c.link.Retired {
		_ = c.pgx.Close(ctx)
	} else if dirty {
		_ = c.reset(ctx) // a failure closes the connection
	}
}

// leave ends a checkout.
func (c *conn) leave() {
	c.leftovers.Leave()
	c.view.Leave()
	c.loan.TakeUsed()
	c.call.clear()
	was := c.checkout
	c.checkout = checkout{}
	c.pool.source.Put(was.slot, was.held)
}
