package pool

import (
	"cmp"
	"errors"
	"fmt"
	"os"
	"runtime"
	"slices"
	"strings"
	"time"

	"github.com/dblease/dblease/internal/dburl"
	"github.com/dblease/dblease/internal/env"
	"github.com/dblease/dblease/internal/sqltext"
)

const (
	maxSize        = 10_000
	maxMillis      = 24 * 60 * 60 * 1000
	defaultSize    = 8
	defaultTimeout = 5 * time.Second
)

// Config describes a pool. A zero field means its default, and a negative timeout means do not wait.
// Open copies it, so later changes have no effect.
type Config struct {
	// URL names the database (DATABASE_URL). It is required, except by postgres.Open.
	URL string
	// Size is the most connections that the pool opens (DATABASE_POOL_SIZE, 8).
	Size int
	// Timeout bounds the wait for a connection (DATABASE_POOL_TIMEOUT_MS, 5 s).
	Timeout time.Duration
	// BusyTimeout bounds the wait for SQLite's write lock (DATABASE_BUSY_TIMEOUT_MS, 5 s).
	BusyTimeout time.Duration
	// ReclaimIdle lets a waiter take a connection that its lease has not used for this long
	// (DATABASE_POOL_RECLAIM_MS, off).
	ReclaimIdle time.Duration
	// Shards is the number of parts of SQLite's free list. The default comes from Size and GOMAXPROCS.
	Shards int
	// OnConnect holds statements to run on each new connection and after each reset.
	OnConnect []string
	// TransactionPooling says that PgBouncer in transaction mode stands in front of PostgreSQL. The URL parameter
	// pgbouncer=true does the same.
	TransactionPooling bool
	// ReadOnlyFunctions names SQL functions that change nothing, however they are declared. A statement that calls one
	// is not cached, but it does not pin its connection or outdate any cache. Write each as in SQL: name or schema.name.
	ReadOnlyFunctions []string
	// Replicas holds the URLs of PostgreSQL's streaming standbys, each of which gets Size connections
	// (DATABASE_POOL_REPLICAS, separated by white space or commas).
	Replicas []string
	// ReplicaLag lets a replica's answer be this much out of date (DATABASE_POOL_REPLICA_LAG_MS, none). With none, it includes
	// every write that had been acknowledged when its request began.
	ReplicaLag time.Duration
}

// ConfigFromEnv reads the DATABASE_* variables. Those that are unset leave their fields zero, and a timeout of 0 means
// do not wait. Open reports a missing URL, so a program may fill one in first.
func ConfigFromEnv() (Config, error) {
	size, _, err := env.Int("DATABASE_POOL_SIZE", "", 1, maxSize)
	millis := func(name string, zero time.Duration) time.Duration {
		n, set, bad := env.Int(name, " of milliseconds", 0, maxMillis)
		err = cmp.Or(err, bad)
		if set && n == 0 {
			return zero
		}
		return time.Duration(n) * time.Millisecond
	}
	cfg := Config{
		URL:         strings.TrimSpace(os.Getenv("DATABASE_URL")),
		Size:        size,
		Timeout:     millis("DATABASE_POOL_TIMEOUT_MS", -1),
		BusyTimeout: millis("DATABASE_BUSY_TIMEOUT_MS", -1),
		ReclaimIdle: millis("DATABASE_POOL_RECLAIM_MS", 0),
		ReplicaLag:  millis("DATABASE_POOL_REPLICA_LAG_MS", 0),
	}
	replicas, bad := dburl.Split(os.Getenv("DATABASE_POOL_REPLICAS"))
	if bad != nil {
		return cfg, fmt.Errorf("dblease: DATABASE_POOL_REPLICAS: %w", bad)
	}
	cfg.Replicas = replicas
	return cfg, err
}

// Resolve checks c, and returns a copy that shares nothing with it and has the defaults filled in.
func (c Config) Resolve() (Config, error) {
	c.URL = strings.TrimSpace(c.URL)
	c.Size = cmp.Or(c.Size, defaultSize)
	switch {
	case c.URL == "":
		return c, errors.New("dblease: DATABASE_URL (Config.URL) is empty; " +
			"want a URL such as sqlite:app.db or postgres://user@host/name")
	case c.Size < 1 || c.Size > maxSize:
		return c, fmt.Errorf("dblease: DATABASE_POOL_SIZE (Config.Size) is %d; want 1 to %d", c.Size, maxSize)
	case c.ReclaimIdle < 0:
		return c, fmt.Errorf("dblease: DATABASE_POOL_RECLAIM_MS (Config.ReclaimIdle) is %v; want 0 (off) or more",
			c.ReclaimIdle)
	case c.ReplicaLag < 0:
		return c, fmt.Errorf("dblease: DATABASE_POOL_REPLICA_LAG_MS (Config.ReplicaLag) is %v; want 0 (none) or more", c.ReplicaLag)
	case c.Shards < 0:
		return c, fmt.Errorf("dblease: Config.Shards is %d; want 0 (the default) or more", c.Shards)
	}
	err := cmp.Or(
		env.CheckUnit("Config.Timeout", c.Timeout, time.Millisecond),
		env.CheckUnit("Config.BusyTimeout", c.BusyTimeout, time.Millisecond),
		env.CheckUnit("Config.ReplicaLag", c.ReplicaLag, time.Millisecond),
		env.CheckUnit("Config.ReclaimIdle", c.ReclaimIdle, time.Microsecond),
	)
	if err != nil {
		return c, err
	}
	for i, text := range c.ReadOnlyFunctions {
		if _, ok := sqltext.Postgres.ParseName(text); !ok {
			return c, fmt.Errorf("dblease: Config.ReadOnlyFunctions[%d] is %q; want a function's name or schema.name, "+
				"with no arguments", i, text)
		}
	}
	c.ReadOnlyFunctions = slices.Clone(c.ReadOnlyFunctions)
	c.Replicas = slices.Clone(c.Replicas)
	c.Timeout = cmp.Or(c.Timeout, defaultTimeout)
	c.BusyTimeout = cmp.Or(c.BusyTimeout, defaultTimeout)
	c.Shards = min(c.Size, cmp.Or(c.Shards, max(1, min(c.Size/2, runtime.GOMAXPROCS(0)))))
	c.OnConnect = slices.Clone(c.OnConnect)
	return c, nil
}
