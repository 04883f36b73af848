package postgres

import (
	"context"
	"fmt"
	"sync/atomic"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/dblease/dblease/internal/lender"
	"github.com/dblease/dblease/internal/sqltext"
	"github.com/dblease/dblease/pool"
	"github.com/dblease/dblease/pool/postgres/internal/leftover"
	"github.com/dblease/dblease/pool/postgres/internal/link"
	"github.com/dblease/dblease/pool/postgres/internal/source"
	"github.com/dblease/dblease/pool/postgres/internal/standby"
	"github.com/dblease/dblease/pool/postgres/internal/view"
)

// common is what the connections of a pool share. Goroutines may share it.
type common struct {
	// Fixed once Open returns.
	cfg          pool.Config
	mode         pgx.QueryExecMode                      // for statements that name none
	tracer       pgx.QueryTracer                        // the user's, or nil
	afterConnect func(context.Context, *pgx.Conn) error // the user's, or nil
	hooked       bool                                   // a hook of the user's runs at each checkout
	alwaysReset  bool
	preferText   bool // a transaction pooler stands in front of a server whose text loses no digits of a float

	slots     *lender.Lender
	source    *source.Source
	schema    *view.Schema
	leftovers *leftover.Policy
	watch     *standby.Watch   // nil unless the pool has replicas
	standby   *standby.Standby // nil unless the pool is a replica

	roundTrip   roundTrip
	wasWritable atomic.Bool   // some connection has been able to write
	busy        atomic.Uint64 // counts the Busy errors
}

func newCommon(cfg pool.Config, config *pgxpool.Config, slots *lender.Lender, alwaysReset bool) *common {
	p := &common{
		cfg: cfg, slots: slots, mode: config.ConnConfig.DefaultQueryExecMode, tracer: config.ConnConfig.Tracer,
		afterConnect: config.AfterConnect, hooked: source.HasCheckoutHook(config), alwaysReset: alwaysReset,
	}
	options := view.Options{Pooled: cfg.TransactionPooling, Hooked: p.hooked, SetsUp: p.afterConnect != nil || len(cfg.OnConnect) > 0}
	options.Borrow = p.borrow
	for _, text := range cfg.ReadOnlyFunctions {
		name, _ := sqltext.Postgres.ParseName(text) // Resolve has checked it
		options.ReadOnly = append(options.ReadOnly, name)
	}
	p.schema = view.NewSchema(options)
	p.leftovers = &leftover.Policy{Pooled: cfg.TransactionPooling, CachesIDs: p.schema.CachesIDs}
	return p
}

// patience bounds the round trips that this package makes on its own account.
func patience(cfg pool.Config) time.Duration { return max(cfg.Timeout, 2*time.Second) }

// ownContext returns the context for such a round trip.
func (p *common) ownContext() (context.Context, context.CancelFunc) {
	return context.WithTimeout(context.Background(), patience(p.cfg))
}

// borrow runs fn on a connection, for the pool's own work in the background.
func (p *common) borrow(ctx context.Context, fn func(*link.Link) error) error {
	slot, err := p.slots.TakeOwn(ctx)
	if err != nil {
		return err
	}
	defer p.slots.ReturnOwn(slot)
	held, err := p.source.TakeUnhooked(ctx, slot, patience(p.cfg))
	if err != nil {
		return err
	}
	defer p.source.Put(slot, held)
	c := connOf(held)
	err = c.link.EnsureAlive(ctx)
	if err == nil {
		err = fn(c.link)
	}
	c.noteSilence(err)
	return err
}

// setUp makes the settings that every holder may rely on.
func (p *common) setUp(ctx context.Context, conn *pgx.Conn) error {
	if p.afterConnect != nil {
		if err := p.afterConnect(ctx, conn); err != nil {
			return err
		}
	}
	for i, query := range p.cfg.OnConnect {
		if _, err := conn.Exec(ctx, query); err != nil {
			return fmt.Errorf("OnConnect[%d]: %w", i, err)
		}
	}
	if p.standby != nil && !p.cfg.TransactionPooling {
		return conn.PgConn().Exec(ctx, standby.LimitLocks(false).SQL).Close()
	}
	return nil
}
