// Package dblease is a connection pool and request-scoped data access layer for SQLite and PostgreSQL.
//
// [Open] returns a [lease.DB], which has every method of sqlx.DB and sql.DB. Wrap a handler in its Middleware and pass
// the request's context to each statement. The request then takes one connection at its first statement and returns it
// at its end, and repeated reads come from a cache that writes invalidate. Work outside a request uses Run.
//
// This package links both backends. A program that wants one, or its options, calls Open in pool/sqlite or
// pool/postgres and passes the result to [lease.New].
package dblease

import (
	"context"

	"github.com/dblease/dblease/internal/dburl"
	"github.com/dblease/dblease/lease"
	"github.com/dblease/dblease/pool"
	"github.com/dblease/dblease/pool/postgres"
	"github.com/dblease/dblease/pool/sqlite"
)

// Open chooses the backend from cfg.URL and connects to it.
func Open(ctx context.Context, cfg pool.Config, opts ...lease.Option) (*lease.DB, error) {
	u, err := dburl.Parse(cfg.URL)
	if err != nil {
		return nil, err
	}
	var p pool.Pool
	if u.Backend == dburl.Postgres {
		p, err = postgres.Open(ctx, cfg)
	} else {
		p, err = sqlite.Open(ctx, cfg)
	}
	if err != nil {
		return nil, err
	}
	return lease.New(p, opts...), nil
}

// OpenEnv is [Open] with the configuration in the DATABASE_* variables.
func OpenEnv(ctx context.Context, opts ...lease.Option) (*lease.DB, error) {
	cfg, err := pool.ConfigFromEnv()
	if err != nil {
		return nil, err
	}
	return Open(ctx, cfg, opts...)
}
