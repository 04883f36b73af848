// Package postgres is the PostgreSQL backend, over pgxpool.
//
// It accepts what libpq does: URLs, keyword strings and the PG* variables. Arguments go to pgx as they are, and results
// have the types that pgx's database/sql driver gives.
package postgres

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"strings"
	"sync/atomic"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"

	dberrors "github.com/dblease/dblease/errors"
	"github.com/dblease/dblease/internal/classify"
	"github.com/dblease/dblease/internal/dburl"
	"github.com/dblease/dblease/internal/lender"
	"github.com/dblease/dblease/internal/native"
	"github.com/dblease/dblease/internal/sqltext"
	"github.com/dblease/dblease/internal/writelock"
	"github.com/dblease/dblease/pool"
	"github.com/dblease/dblease/pool/postgres/internal/link"
	"github.com/dblease/dblease/pool/postgres/internal/listen"
	"github.com/dblease/dblease/pool/postgres/internal/source"
	"github.com/dblease/dblease/pool/postgres/internal/standby"
)

// Pool is a pool of connections to PostgreSQL. Goroutines may share it.
type Pool struct {
	// Fixed once Open returns.
	*common
	address  *pgx.ConnConfig
	server   standby.Server
	replicas []replica
	hub      *listen.Hub

	taken atomic.Uint64 // counts the slots that found no connection, because of the users of Pgx
}

// Option adjusts a pool.
type Option func(*options)

type options struct {
	configure   []func(*pgxpool.Config)
	alwaysReset bool
	from        *pgxpool.Config // or nil
	isReplica   bool
}

// Configure lets fn change pgxpool's configuration: a tracer, TLS, lifetimes, or hooks. An AfterConnect hook also runs
// after each reset. The pool's size is not fn's to change.
func Configure(fn func(*pgxpool.Config)) Option {
	return func(o *options) { o.configure = append(o.configure, fn) }
}

// WithAlwaysReset resets every connection at release, for a round trip each. Use it when a function that is written in C sets
// connection state, though it is declared IMMUTABLE or STABLE.
func WithAlwaysReset() Option { return func(o *options) { o.alwaysReset = true } }

// Open makes a pool and one connection, so that a wrong address or password fails here. As with pgxpool, an empty URL leaves
// everything to the PG* variables.
func Open(ctx context.Context, cfg pool.Config, opts ...Option) (*Pool, error) {
	var o options
	for _, opt := range opts {
		opt(&o)
	}
	cfg, err := o.adopt(cfg)
	if err != nil {
		return nil, err
	}
	cfg.URL = cmp.Or(strings.TrimSpace(cfg.URL), "postgres://")
	p, err := openPrimary(ctx, cfg, o)
	if err != nil {
		return nil, err
	}
	if err := p.connectFirst(ctx); err != nil {
		_ = p.Close(ctx) // nobody holds a connection
		return nil, err
	}
	return p, nil
}

// configured is a pool that has not been started.
type configured struct {
	*Pool
	config *pgxpool.Config
}

// configure makes a pool whose clock starts at epoch.
func configure(cfg pool.Config, o options, epoch time.Time) (configured, error) {
	config, cfg, err := o.parse(cfg)
	if err != nil {
		return configured{}, err
	}
	setDefaults(config, cfg)
	config = o.merge(config, cfg)
	jitter, usualJitter := config.MaxConnLifetimeJitter, config.MaxConnLifetimeJitter == config.MaxConnLifetime/10
	for _, fn := range o.configure {
		fn(config)
	}
	if usualJitter && config.MaxConnLifetimeJitter == jitter {
		config.MaxConnLifetimeJitter = config.MaxConnLifetime / 10 // of the lifetime that is now in force
	}
	if config.MaxConns != int32(cfg.Size) {
		return configured{}, errors.New("dblease: Configure changed MaxConns; set DATABASE_POOL_SIZE (Config.Size) instead")
	}
	// The server works on the next holder's statement while the last holder goes on, so that statement should leave first.
	slots := lender.New(lender.Config{Size: cfg.Size, Timeout: cfg.Timeout, ReclaimIdle: cfg.ReclaimIdle, Epoch: epoch, Yield: true})
	p := &Pool{common: newCommon(cfg, config, slots, o.alwaysReset), address: config.ConnConfig}
	p.hub = newHub(config)
	p.server = standby.Server{
		Connect: connectorOf(config), Schema: p.schema, Settings: standby.CustomSettings(config.ConnConfig.RuntimeParams),
		InUse: func() bool { return slots.Free() < cfg.Size }, Full: func() bool { return slots.Free() == 0 },
	}
	return configured{p, config}, nil
}

// start makes the pgxpool, with no connection.
func (c configured) start(ctx context.Context) (err error) {
	c.installHooks(c.config)
	c.source, err = source.New(ctx, c.config)
	return err
}

func (p *Pool) connectFirst(ctx context.Context) error {
	c, err := p.connect(ctx, 0, time.Duration(1+len(p.address.Fallbacks))*p.address.ConnectTimeout)
	if err != nil {
		return err
	}
	defer c.leave()
	if !p.cfg.TransactionPooling {
		return nil
	}
	results, err := c.link.Pg.Exec(ctx, "SELECT WHERE pg_catalog.current_setting('extra_float_digits')::int < 1").ReadAll()
	if err != nil {
		return link.ConnectError(err)
	}
	p.preferText = results[0].CommandTag.RowsAffected() == 0
	return nil
}

// Pgx returns the pool underneath, for libraries that need one. Its connections count against Size, but what is done
// on them bypasses leases: it invalidates no cache, and its connection state is not reset.
func (p *Pool) Pgx() *pgxpool.Pool { return p.source.Share() }

// Slots implements [pool.Pool].
func (p *Pool) Slots() *lender.Lender { return p.slots }

// WriteLock implements [pool.Pool]. PostgreSQL needs none.
func (p *Pool) WriteLock() *writelock.Lock { return nil }

// Connect implements [pool.Pool].
func (p *Pool) Connect(ctx context.Context, slot int, since time.Duration) (pool.Conn, error) {
	if held := p.source.Kept(slot); held != nil {
		return enter(slot, held), nil
	}
	c, err := p.connect(ctx, slot, max(since+p.cfg.Timeout-p.slots.Now(), link.MinPatience))
	if err != nil {
		return nil, err
	}
	return c, nil
}

func (p *Pool) connect(ctx context.Context, slot int, limit time.Duration) (*conn, error) {
	held, err := p.source.Take(ctx, slot, limit)
	if p.standby != nil && (err == nil || p.source.Open() == 0) {
		p.standby.NoteConnect(err)
	}
	if err == source.ErrTaken {
		p.taken.Add(1)
		return nil, &dberrors.ConnectionTimeout{Size: p.cfg.Size, Waiting: p.slots.Stats().Waiting}
	}
	if err != nil {
		return nil, err
	}
	return enter(slot, held), nil
}

// OnRefusal implements [pool.Pool].
func (p *Pool) OnRefusal(warn func(code string)) {
	p.schema.OnRefusal(warn)
	for _, r := range p.replicas {
		r.OnRefusal(warn)
	}
}

// SlowAfter implements [pool.Pool].
func (p *Pool) SlowAfter() time.Duration { return p.roundTrip.slowAfter() }

// Info implements [pool.Pool].
func (p *Pool) Info() pool.Info {
	cfg := p.cfg
	cfg.URL = dburl.Redact(cfg.URL)
	cfg.OnConnect = slices.Clone(cfg.OnConnect)
	cfg.ReadOnlyFunctions = slices.Clone(cfg.ReadOnlyFunctions)
	cfg.Replicas = slices.Clone(cfg.Replicas)
	for i, url := range cfg.Replicas {
		cfg.Replicas[i] = dburl.Redact(url)
	}
	return pool.Info{
		Config: cfg, Backend: dburl.Postgres, DriverName: "pgx", NativeArgs: true, Mask: sqltext.Postgres.Mask,
		Database: cmp.Or(p.address.Database, p.address.User), Host: p.address.Host, Port: int(p.address.Port),
		MayBeRead: classify.ReadTest(sqltext.Postgres), Native: native.NewConfig(p.address, p.listen),
	}
}

// Stats implements [pool.Pool].
func (p *Pool) Stats() pool.Stats {
	stats := pool.StatsOf(p.slots)
	stats.Open = p.source.Open()
	stats.Busy = p.busy.Load()
	stats.Timeouts += p.taken.Load()
	return stats
}

// Close implements [pool.Pool].
func (p *Pool) Close(ctx context.Context) error {
	for _, r := range p.replicas {
		r.slots.Shut()
	}
	p.hub.Close()
	p.schema.Stop()
	err := p.slots.Close(ctx, func() {
		p.schema.Wait()
		p.source.Close(patience(p.cfg))
	})
	if p.watch != nil {
		p.watch.Stop()
	}
	for _, r := range p.replicas {
		err = cmp.Or(err, r.Close(ctx))
	}
	return err
}
