// Package sqlite is the SQLite backend, over modernc.org/sqlite.
//
// Connections use WAL mode with foreign keys on. Writers queue in order inside the process, and a commit is on the disk
// before it is acknowledged. Functions and collations that the program registers with modernc before Open work.
package sqlite

import (
	"context"
	"database/sql/driver"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"sync/atomic"
	"time"

	"modernc.org/sqlite"

	"github.com/dblease/dblease/internal/classify"
	"github.com/dblease/dblease/internal/dburl"
	"github.com/dblease/dblease/internal/lender"
	"github.com/dblease/dblease/internal/schema"
	"github.com/dblease/dblease/internal/sqltext"
	"github.com/dblease/dblease/internal/writelock"
	"github.com/dblease/dblease/pool"
)

// Pool is a pool of connections to one SQLite database. Goroutines may share it.
type Pool struct {
	// Fixed once Open returns.
	cfg        pool.Config
	target     *target
	tempDir    string
	connector  driver.Connector
	functions  map[string]pool.Class
	conns      []*conn
	slots      *lender.Lender
	writeLock  *writelock.Lock
	walPath    string // "" unless the database is in WAL mode
	sync       *walSync
	watchesWAL bool // the system lets the pool hold the -wal file open
	sharesSync bool // it does, and the user has not chosen a synchronous level
	opened     bool // the first connection has been set up
	times      timeForms

	schema *schema.Watch[cookie]
	open   atomic.Int32  // counts the connections
	busy   atomic.Uint64 // counts the times that SQLite has refused a lock

	keysRefused atomic.Bool // the last PRAGMA foreign_keys asked for OFF, and did not run

	// Guarded by the write lock.
	turnstile turnstile
	walTrim   int64     // the WAL size at which to trim it
	walSeen   time.Time // when its size was last read
}

// Open opens the database that cfg.URL names, and creates the file if there is none.
func Open(ctx context.Context, cfg pool.Config) (*Pool, error) {
	cfg, err := cfg.Resolve()
	if err != nil {
		return nil, err
	}
	if cfg.TransactionPooling {
		return nil, errors.New("dblease: Config.TransactionPooling is set, but DATABASE_URL is for SQLite")
	}
	if len(cfg.Replicas) > 0 {
		return nil, errors.New("dblease: DATABASE_POOL_REPLICAS (Config.Replicas) is set, but DATABASE_URL is for SQLite")
	}
	t, err := parseURL(cfg.URL)
	if err != nil {
		return nil, err
	}
	if millis, err := strconv.Atoi(t.pragma("busy_timeout")); err == nil {
		cfg.BusyTimeout = time.Duration(millis) * time.Millisecond
	}
	p := &Pool{cfg: cfg, target: t, walTrim: walLimit}
	p.schema = schema.NewWatch(func(*cookie) {})
	p.sync = newWALSync(flushData)
	p.watchesWAL = canShareSync && t.path != "" && !t.readOnly() && !t.params.Has("vfs")
	p.sharesSync = p.watchesWAL && !p.configures("synchronous")
	p.writeLock = writelock.New(cfg.BusyTimeout)
	for slot := range cfg.Size {
		p.conns = append(p.conns, &conn{pool: p, slot: slot})
	}
	p.slots = lender.New(lender.Config{
		Size: cfg.Size, Shards: cfg.Shards, Timeout: cfg.Timeout, ReclaimIdle: cfg.ReclaimIdle, Epoch: time.Now(),
	})
	if err := p.openFirst(ctx); err != nil {
		p.finish()
		return nil, fmt.Errorf("dblease: DATABASE_URL: cannot open %q: %w", dburl.Redact(t.path), err)
	}
	return p, nil
}

// configures reports whether the URL or OnConnect may set a pragma.
func (p *Pool) configures(pragma string) bool {
	return p.target.pragma(pragma) != "" || strings.Contains(strings.ToLower(strings.Join(p.cfg.OnConnect, ";")), pragma)
}

// openFirst opens one connection, to fail early and to learn what holds for all.
func (p *Pool) openFirst(ctx context.Context) (err error) {
	if p.target.path == "" {
		// A true in-memory database would be private to one connection.
		p.tempDir, err = os.MkdirTemp("", "dblease-")
		if err != nil {
			return err
		}
		p.target.path = filepath.Join(p.tempDir, "memory.db")
		p.target.pragmas = slices.Insert(p.target.pragmas, 0, pragma{"synchronous", "off"})
	}
	if _, err := os.Stat(filepath.Dir(p.target.path)); errors.Is(err, os.ErrNotExist) {
		return errors.New("its folder does not exist")
	}
	if info, err := os.Stat(p.target.path); err == nil && info.IsDir() {
		return errors.New("it is a folder")
	}
	p.connector, err = sqlite.NewConnector(p.target.dsn())
	if err != nil {
		return err
	}
	c := p.conns[0]
	if err := c.open(ctx); err != nil {
		return err
	}
	if err := c.checkPragmaNames(); err != nil {
		return err
	}
	p.functions, err = c.listFunctions()
	if err != nil {
		return err
	}
	for _, text := range p.cfg.ReadOnlyFunctions {
		name, _ := sqltext.SQLite.ParseName(text) // Resolve has checked it
		p.functions[name.Name] = pool.Volatile
	}
	p.times, err = c.findTimeForms()
	if err != nil {
		return err
	}
	p.walPath, err = c.findWAL()
	p.opened = true
	return err
}

// Slots implements [pool.Pool].
func (p *Pool) Slots() *lender.Lender { return p.slots }

// WriteLock implements [pool.Pool].
func (p *Pool) WriteLock() *writelock.Lock { return p.writeLock }

// OnRefusal implements [pool.Pool]. SQLite tells anyone who can read the file.
func (p *Pool) OnRefusal(func(string)) {}

// WatchReplicas implements [pool.Pool]. SQLite has none.
func (p *Pool) WatchReplicas(func() uint64, func(replica, problem string)) []pool.Replica { return nil }

// Connect implements [pool.Pool].
func (p *Pool) Connect(ctx context.Context, slot int, _ time.Duration) (pool.Conn, error) {
	c := p.conns[slot]
	if c.native != nil {
		return c, nil
	}
	if err := c.reopen(ctx); err != nil {
		return nil, err
	}
	return c, nil
}

// Info implements [pool.Pool].
func (p *Pool) Info() pool.Info {
	cfg := p.cfg
	cfg.URL = dburl.Redact(cfg.URL)
	cfg.OnConnect = slices.Clone(cfg.OnConnect)
	cfg.ReadOnlyFunctions = slices.Clone(cfg.ReadOnlyFunctions)
	return pool.Info{
		Config: cfg, Backend: dburl.SQLite, DriverName: "sqlite3", Database: "main", Mask: sqltext.SQLite.Mask, Warning: p.times.warning,
		MayBeRead: classify.ReadTest(sqltext.SQLite),
	}
}

// SlowAfter implements [pool.Pool].
func (p *Pool) SlowAfter() time.Duration { return pool.MinSlowAfter }

// Stats implements [pool.Pool].
func (p *Pool) Stats() pool.Stats {
	stats, writers := pool.StatsOf(p.slots), p.writeLock.Stats()
	stats.Open = int(p.open.Load())
	stats.Busy = p.busy.Load() + writers.Timeouts
	stats.Shed += writers.Shed
	stats.WriteWaitTime = writers.WaitTime
	return stats
}

// Close implements [pool.Pool]. It checkpoints the WAL, and removes a temporary database.
func (p *Pool) Close(ctx context.Context) error { return p.slots.Close(ctx, p.finish) }

func (p *Pool) finish() {
	for _, c := range p.conns {
		if c.native != nil && p.open.Load() == 1 && p.walPath != "" && !p.target.readOnly() {
			c.checkpoint(0) // closing does this too, but only if no other process has the file open
		}
		c.close()
	}
	p.sync.close()
	p.turnstile.close()
	if p.tempDir != "" {
		_ = os.RemoveAll(p.tempDir) // the system clears its temporary folder in the end
	}
}
