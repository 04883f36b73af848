// Package lease ties a database connection to a unit of work: an HTTP request, or a function passed to [DB.Run].
//
// The lease travels in the context. It takes a connection at its first statement and returns it at its end, with any
// transaction rolled back and any connection state removed. A statement whose context has no lease borrows a
// connection, as it would with database/sql.
//
// This package is the public face. The parts behind it are in lease/internal, and docs/architecture.md follows a
// statement through them.
package lease

import (
	"context"
	"database/sql"
	"errors"
	"fmt"
	"log/slog"
	"sync"
	"sync/atomic"
	"time"

	"github.com/jmoiron/sqlx"

	"github.com/dblease/dblease/internal/env"
	"github.com/dblease/dblease/internal/lender"
	"github.com/dblease/dblease/internal/scan"
	"github.com/dblease/dblease/lease/internal/bridge"
	"github.com/dblease/dblease/lease/internal/core"
	"github.com/dblease/dblease/lease/internal/fresh"
	"github.com/dblease/dblease/lease/internal/values"
	"github.com/dblease/dblease/pool"
	"github.com/dblease/dblease/reqcache"
)

// DB is a pool of connections with the methods of [sqlx.DB] and [sql.DB]. Goroutines may share it.
//
// Methods that take no context, such as Get and Exec, cannot see a lease. They borrow a second connection and run
// outside any InTx.
type DB struct {
	*sqlx.DB

	// Fixed once New returns.
	sql       *sql.DB
	pool      pool.Pool
	info      pool.Info
	args      values.Converter
	logger    *slog.Logger                                     // nil means slog's default at the time of use
	tenant    func(context.Context) (string, error)            // nil without WithSetup
	settings  func(context.Context) (map[string]string, error) // nil without WithSettings
	warnings  Warnings
	observers []func(context.Context, Event)
	slots     *lender.Lender
	replicas  []*replica
	env       core.Env
	counters  []counter // one for each slot

	closing atomic.Bool
	calls   sync.Pool // of *call

	// Each of these sees to its own safety.
	changes  fresh.Log
	plans    scan.Plans
	throttle throttle
}

// Option configures a [DB].
type Option func(*DB)

// WithCache sets the limits of each request's cache.
func WithCache(cfg reqcache.Config) Option { return func(db *DB) { db.env.Cache = cfg } }

// WithLogger sends warnings to logger and not to slog's default.
func WithLogger(logger *slog.Logger) Option { return func(db *DB) { db.logger = logger } }

// New wraps a pool, which the DB then owns.
func New(p pool.Pool, opts ...Option) *DB {
	db := &DB{pool: p, info: p.Info(), slots: p.Slots()}
	db.args.Native = db.info.NativeArgs
	db.counters = make([]counter, db.info.Config.Size)
	db.calls.New = func() any { return new(call) }
	for _, opt := range opts {
		opt(db)
	}
	if db.info.Warning != "" {
		db.Logger().Warn(db.info.Warning)
	}
	err := errors.Join(env.CheckUnit("the cache's MaxAge", db.env.Cache.MaxAge, time.Millisecond),
		env.CheckUnit("Warnings.LongHold", db.warnings.LongHold, time.Millisecond))
	if err != nil { // these are safe, and only useless
		db.Logger().Warn("dblease: a duration seems to lack its unit", "error", err)
	}
	db.warnOfRefusal()
	db.env.Primary = db.env.NewSource(p)
	db.env.Changes = &db.changes
	db.env.LongHold = db.warnings.LongHold
	db.env.Listener = listener{db}
	db.addReplicas()
	db.sql = bridge.Open(bridged{db})
	db.DB = sqlx.NewDb(db.sql, db.info.DriverName)
	return db
}

func (db *DB) warnOfRefusal() {
	var once sync.Once
	db.pool.OnRefusal(func(code string) {
		once.Do(func() {
			db.Logger().Warn("dblease: the server refused to say what its schema holds. While that lasts, nothing is cached and "+
				"connections are reset after use. Let the role read the tables in pg_catalog and call its functions", "sqlstate", code)
		})
	})
}

// SQL returns the DB as a [sql.DB], for libraries that need one. Its statements use the lease in their context.
// Closing it closes the pool. Its pool setters do not reach the real pool, and its Stats counts calls in flight, not
// connections; use [DB.Stats] for those.
func (db *DB) SQL() *sql.DB { return db.sql }

// Info describes the backend and the configuration in effect.
func (db *DB) Info() pool.Info { return db.pool.Info() }

// Shutdown refuses new checkouts, waits for the leases that hold connections, and closes the pool. If ctx ends first,
// it returns an error that names them, and each connection is closed when it comes back.
func (db *DB) Shutdown(ctx context.Context) error {
	db.closing.Store(true)
	err := db.pool.Close(ctx)
	if err != nil {
		err = fmt.Errorf("dblease: shutting down with connections still held by %v: %w", db.Holders(), err)
	}
	db.observe(ctx, nil, Event{Kind: EventShutdown})
	_ = db.sql.Close() // its connections own nothing
	return err
}

// Close is [DB.Shutdown], bounded by the pool's Timeout.
func (db *DB) Close() error {
	ctx, cancel := context.WithTimeout(context.Background(), db.info.Config.Timeout)
	defer cancel()
	return db.Shutdown(ctx)
}

// SetMaxOpenConns does nothing: the size is fixed at Open.
func (db *DB) SetMaxOpenConns(int) {}

// SetMaxIdleConns does nothing: the size is fixed at Open.
func (db *DB) SetMaxIdleConns(int) {}

// SetConnMaxLifetime does nothing: lifetimes are the backend's.
func (db *DB) SetConnMaxLifetime(time.Duration) {}

// SetConnMaxIdleTime does nothing: lifetimes are the backend's.
func (db *DB) SetConnMaxIdleTime(time.Duration) {}
