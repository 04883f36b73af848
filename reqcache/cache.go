// Package reqcache holds the results that one request has read. It knows no SQL and no HTTP: the caller says what the
// key is, how old a value is, and which version of the data it belongs to.
package reqcache

import (
	"cmp"
	"time"
)

// Config bounds each request's cache. A zero field means its default.
type Config struct {
	Disabled   bool
	MaxEntries int           // 256
	MaxBytes   int           // 1 MiB a request
	MaxAge     time.Duration // 1 s; negative keeps entries for the whole request
	// OwnWritesOnly keeps entries when other leases write. That gives more hits, and answers up to MaxAge old.
	OwnWritesOnly bool
}

// Stamp says when a value was read: the version of the data, which only rises, and the time on the caller's clock.
type Stamp struct {
	Version uint64
	Time    time.Duration
}

// Cache maps keys to values of one version. It keeps the values it is given, so they must not change afterwards.
// Goroutines may not share it.
type Cache[V any] struct {
	cfg     *Config
	version uint64
	entries map[string]*entry[V]
	oldest  *entry[V] // a queue in the order of Put
	newest  *entry[V]
	bytes   int
}

type entry[V any] struct {
	key   string
	value V
	size  int
	time  time.Duration
	next  *entry[V]
}

// New returns an empty cache, which allocates nothing until it is used. It keeps cfg, which must not change.
func New[V any](cfg *Config) Cache[V] { return Cache[V]{cfg: cfg} }

// Get returns the value for key, if it is of the current version and young enough.
func (c *Cache[V]) Get(key []byte, now Stamp) (value V, ok bool) {
	e := c.entries[string(key)]
	if e == nil || c.version != now.Version {
		return value, false
	}
	if maxAge := cmp.Or(c.cfg.MaxAge, time.Second); maxAge > 0 && now.Time-e.time >= maxAge {
		return value, false
	}
	return e.value, true
}

// Fits reports whether Put would keep a value of this many bytes.
func (c *Cache[V]) Fits(key []byte, size int) bool {
	return !c.cfg.Disabled && c.cfg.MaxEntries >= 0 && len(key)+size <= c.maxBytes()
}

// Put keeps a value of the given size, stamped with the moment before it was read. The oldest entries make room.
func (c *Cache[V]) Put(key []byte, value V, size int, read Stamp) {
	if read.Version < c.version || !c.Fits(key, size) {
		return
	}
	if read.Version > c.version {
		c.Clear()
		c.version = read.Version
	}
	if c.entries == nil {
		c.entries = map[string]*entry[V]{}
	}
	e := c.entries[string(key)]
	if e == nil {
		e = &entry[V]{key: string(key)}
		c.entries[e.key] = e
		if c.oldest == nil {
			c.oldest = e
		} else {
			c.newest.next = e
		}
		c.newest = e
	}
	size += len(key)
	c.bytes += size - e.size
	e.value = value
	e.size = size
	e.time = read.Time
	for c.bytes > c.maxBytes() || len(c.entries) > cmp.Or(c.cfg.MaxEntries, 256) {
		delete(c.entries, c.oldest.key)
		c.bytes -= c.oldest.size
		c.oldest = c.oldest.next
	}
}

// Clear drops every entry.
func (c *Cache[V]) Clear() {
	clear(c.entries)
	c.oldest = nil
	c.newest = nil
	c.bytes = 0
}

func (c *Cache[V]) maxBytes() int { return cmp.Or(c.cfg.MaxBytes, 1<<20) }
