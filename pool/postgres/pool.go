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
	"sync/atomic"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/dblease/dblease/internal/dburl"
	"github.com/dblease/dblease/internal/gate"
	"github.com/dblease/dblease/internal/schema"
	"github.com/dblease/dblease/internal/sqltext"
	"github.com/dblease/dblease/pool"
	"github.com/dblease/dblease/shard"
)

// Pool is a pool of connections to PostgreSQL. Goroutines may share it.
type Pool struct {
	// Fixed once Open returns.
	cfg          pool.Config
	configure    []func(*pgxpool.Config)
	alwaysReset  bool
	afterConnect func(context.Context, *pgx.Conn) error // the user's, or nil
	pgx          *pgxpool.Pool
	gate         *gate.Gate[*conn]                        // pgxpool has no try-acquire, and cannot tell a full pool from a slow dial
	readOnly     []sqltext.Name                           // Config.ReadOnlyFunctions
	watch        *watch                                   // nil unless it has replicas
	replica      *replica                                 // nil unless it is one
	connectAside func(context.Context) (*pgx.Conn, error) // makes a connection outside the pool
	hooked       bool                                     // a hook of the user's runs at each checkout, and may change the search path
	mode         pgx.QueryExecMode                        // for statements that name none
	formats      formats
	tracer       pgx.QueryTracer // the user's, or nil

	backoff backoff
	schema  *schema.Watch[knowledge]

	lent        atomic.Bool // Pgx has been called, so others may hold its connections
	wasWritable atomic.Bool // some connection has been able to write
	cachesIDs   atomic.Bool // some sequence of the database has a CACHE
	asksForIDs  atomic.Bool // some statement has called lastval or currval
}

// Option adjusts a pool.
type Option func(*Pool)

// Configure lets fn change pgxpool's configuration: a tracer, TLS, lifetimes, or hooks. An AfterConnect hook also runs
// after each reset. The pool's size is not fn's to change.
func Configure(fn func(*pgxpool.Config)) Option {
	return func(p *Pool) { p.configure = append(p.configure, fn) }
}

// WithAlwaysReset resets every connection at release, for a round trip each. Use it when a function sets
// connection state though it is declared IMMUTABLE, or is written in C and declared STABLE.
func WithAlwaysReset() Option { return func(p *Pool) { p.alwaysReset = true } }

// Open makes a pool and one connection, so that a wrong address or password fails here.
func Open(ctx context.Context, cfg pool.Config, opts ...Option) (*Pool, error) {
	p, err := build(ctx, cfg, opts)
	if err != nil {
		return nil, err
	}
	if err = p.addReplicas(ctx, cfg, opts); err == nil {
		err = p.connectFirst(ctx)
	}
	if err != nil {
		_ = p.Close(ctx) // nobody holds a connection
		return nil, err
	}
	return p, nil
}

// build makes a pool with no connection.
func build(ctx context.Context, cfg pool.Config, opts []Option) (*Pool, error) {
	config, cfg, err := parseURL(cfg)
	if err != nil {
		return nil, err
	}
	p := &Pool{cfg: cfg, schema: schema.NewWatch(newKnowledge), formats: newFormats()}
	for _, text := range cfg.ReadOnlyFunctions {
		name, _ := sqltext.Postgres.ParseName(text) // Resolve has checked it
		p.readOnly = append(p.readOnly, name)
	}
	for _, opt := range opts {
		opt(p)
	}
	p.setDefaults(config)
	for _, fn := range p.configure {
		fn(config)
	}
	if config.MaxConns != int32(cfg.Size) {
		return nil, errors.New("dblease: Configure changed MaxConns; set DATABASE_POOL_SIZE (Config.Size) instead")
	}
	p.installHooks(config)
	if p.pgx, err = pgxpool.NewWithConfig(context.WithoutCancel(ctx), config); err != nil {
		return nil, err
	}
	conns := make([]*conn, cfg.Size)
	for slot := range conns {
		conns[slot] = &conn{pool: p, slot: slot}
	}
	p.gate = gate.New(conns, cfg)
	return p, nil
}

func (p *Pool) connectFirst(ctx context.Context) error {
	cc, first := p.pgx.Config().ConnConfig, &conn{pool: p}
	if err := first.attach(ctx, time.Duration(1+len(cc.Fallbacks))*cc.ConnectTimeout); err != nil {
		return err
	}
	defer first.detach()
	if p.cfg.TransactionPooling {
		if err := p.formats.tryText(ctx, first.pgx); err != nil {
			return connectError(err)
		}
	}
	return nil
}

// Pgx returns the pool underneath, for libraries that need one. Its connections count against Size, but what is done
// on them bypasses leases: it invalidates no cache, and its connection state is not reset.
func (p *Pool) Pgx() *pgxpool.Pool {
	p.lent.Store(true)
	return p.pgx
}

// Acquire implements [pool.Pool].
func (p *Pool) Acquire(ctx context.Context) (pool.Conn, error) {
	start := time.Now()
	item, err := p.gate.Wait(ctx)
	if err != nil {
		return nil, err
	}
	return p.connect(ctx, item, time.Since(start))
}

// TryAcquire implements [pool.Pool].
func (p *Pool) TryAcquire(ctx context.Context) (pool.Conn, error) {
	if item := p.gate.TryGet(); item != nil {
		return p.connect(ctx, item, 0)
	}
	return nil, nil
}

func (p *Pool) connect(ctx context.Context, item *shard.Item[*conn], waited time.Duration) (pool.Conn, error) {
	c := item.Value
	c.item = item
	defer func() { // also when a hook panics
		if c.held == nil {
			p.gate.Put(item)
		}
	}()
	if err := c.attach(ctx, max(p.cfg.Timeout-waited, minPatience)); err != nil {
		return nil, err
	}
	return c, nil
}

// Info implements [pool.Pool].
func (p *Pool) Info() pool.Info {
	cfg := p.cfg
	cfg.URL, cfg.OnConnect = dburl.Redact(cfg.URL), slices.Clone(cfg.OnConnect)
	cfg.ReadOnlyFunctions, cfg.Replicas = slices.Clone(cfg.ReadOnlyFunctions), slices.Clone(cfg.Replicas)
	for i, url := range cfg.Replicas {
		cfg.Replicas[i] = dburl.Redact(url)
	}
	cc := p.pgx.Config().ConnConfig
	return pool.Info{
		Config: cfg, Backend: dburl.Postgres, DriverName: "pgx", NativeArgs: true, Mask: sqltext.Postgres.Mask,
		Database: cmp.Or(cc.Database, cc.User), Host: cc.Host, Port: int(cc.Port),
	}
}

// Stats implements [pool.Pool].
func (p *Pool) Stats() pool.Stats {
	stat := p.pgx.Stat()
	return p.gate.Stats(int(stat.TotalConns() - stat.ConstructingConns()))
}

// Close implements [pool.Pool].
func (p *Pool) Close(ctx context.Context) (err error) {
	if p.watch != nil {
		defer func() { err = cmp.Or(err, p.watch.close(ctx)) }()
	}
	return p.gate.Close(ctx, func() {
		closed := make(chan struct{})
		go func() {
			p.pgx.Close() // waits for whoever holds a connection through Pgx, and for a silent network
			close(closed)
		}()
		select {
		case <-closed:
		case <-time.After(p.patience()):
		}
	})
}
