package postgres

import (
	"cmp"
	"errors"
	"maps"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/dblease/dblease/pool"
)

// From starts with a copy of a configuration that was made for pgxpool: its address, size, lifetimes, hooks and tracer. Leave Config.URL
// empty. Config.Size and [Configure] outrank it. Each replica gets the same, but with the address, user, database and settings in its own URL.
//
// Its BuildContextWatcherHandler is not used, so that a cancelled statement keeps its connection.
func From(config *pgxpool.Config) Option { return func(o *options) { o.from = config.Copy() } }

// adopt fills in what a configuration from [From] says about the pool itself.
func (o options) adopt(cfg pool.Config) (pool.Config, error) {
	if o.from == nil {
		return cfg, nil
	}
	if cfg.URL != "" {
		return cfg, errors.New("dblease: postgres.From gives the address, so leave Config.URL empty")
	}
	cfg.URL = o.from.ConnString()
	cfg.Size = cmp.Or(cfg.Size, int(o.from.MaxConns))
	return cfg, nil
}

// parse is parseURL, except that under [From] the size outranks any pool_max_conns in the URL, as MaxConns does for pgxpool.
func (o options) parse(given pool.Config) (*pgxpool.Config, pool.Config, error) {
	if o.from == nil {
		return parseURL(given)
	}
	size := given.Size
	given.Size = 0
	config, cfg, err := parseURL(given)
	if err != nil {
		return nil, cfg, err
	}
	cfg.Size = size
	cfg, err = cfg.Resolve()
	return config, cfg, err
}

// merge returns the configuration from [From], with what it leaves open taken from ours.
func (o options) merge(ours *pgxpool.Config, cfg pool.Config) *pgxpool.Config {
	if o.from == nil {
		return ours
	}
	config := o.from.Copy()
	config.MaxConns = ours.MaxConns
	config.PingTimeout = cmp.Or(config.PingTimeout, ours.PingTimeout)
	config.MaxConnLifetimeJitter = cmp.Or(config.MaxConnLifetimeJitter, config.MaxConnLifetime/10)
	cc, own := config.ConnConfig, ours.ConnConfig
	cc.ConnectTimeout = cmp.Or(cc.ConnectTimeout, own.ConnectTimeout)
	cc.BuildContextWatcherHandler = own.BuildContextWatcherHandler
	delete(cc.RuntimeParams, "pgbouncer")
	if cfg.TransactionPooling && cc.DefaultQueryExecMode == pgx.QueryExecModeCacheStatement {
		cc.DefaultQueryExecMode = own.DefaultQueryExecMode
	}
	if o.isReplica {
		cc.Host = own.Host
		cc.Port = own.Port
		cc.Fallbacks = own.Fallbacks
		cc.TLSConfig = own.TLSConfig
		cc.ValidateConnect = own.ValidateConnect
		cc.User = own.User
		cc.Password = own.Password
		cc.Database = own.Database
		maps.Copy(cc.RuntimeParams, own.RuntimeParams)
	}
	return config
}
