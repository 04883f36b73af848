package lease

import (
	"cmp"
	"database/sql/driver"
	"io"
	"math"
	"slices"
	"time"

	"github.com/dblease/dblease/internal/classify"
	"github.com/dblease/dblease/pool"
	"github.com/dblease/dblease/reqcache"
)

const (
	readAhead   = 256 << 10 // bytes of a result read before the first row is handed out
	bufferLimit = 16 << 20  // bytes of a stream read to make way for another statement
)

// appetite says how much of a result its reader wants.
type appetite uint8

const (
	wantStream appetite = iota // what is beyond the read-ahead follows as it is needed
	wantAll
	wantFirst
)

// result is rows that have been read from a connection.
type result struct {
	columns  *pool.Columns
	values   []driver.Value // row after row
	rows     int
	size     int   // roughly, in bytes
	done     bool  // no rows follow these
	err      error // what follows them instead
	closeErr error // what closing the rows reports
	partial  bool  // only the first row was kept
	shared   bool  // a cache holds the values too, so they must not change and bytes are copied out
}

// fill reads rows until the result has limit bytes or ends. At the end it closes src.
func (r *result) fill(src pool.Rows, limit int) {
	const slotSize, boxSize = 16, 24
	width := len(r.columns.Names)
	for r.size < limit {
		at := len(r.values)
		r.values = slices.Grow(r.values, width)[:at+width]
		if err := src.Next(r.values[at:]); err != nil {
			clear(r.values[at:])
			r.values, r.done, r.closeErr = r.values[:at], true, src.Close(false)
			if r.err = r.closeErr; err != io.EOF {
				r.err = err
			}
			return
		}
		r.rows++
		r.size += 1 + width*(slotSize+boxSize)
		for _, value := range r.values[at:] {
			switch v := value.(type) {
			case string:
				r.size += len(v)
			case []byte:
				r.size += len(v)
			}
		}
	}
}

// fillAhead reads up to readAhead bytes, but stops where the next row could take long. examine is for [pool.LazyRows].
func (r *result) fillAhead(src pool.Rows, examine bool) {
	lazy, ok := src.(pool.LazyRows)
	if !ok {
		r.fill(src, readAhead)
	}
	for ok && !r.done && r.size < readAhead && lazy.Ready(examine) {
		r.fill(src, r.size+1)
	}
}

// skipRest ends a result whose reader wants no more. An engine that makes its rows unasked may still report a failure,
// as it would to database/sql, so those are read until patient reports false.
func (r *result) skipRest(src pool.Rows, patient func() bool) {
	_, lazy := src.(pool.LazyRows)
	rest := result{columns: r.columns}
	for !lazy && !rest.done && patient() {
		rest.values, rest.size = rest.values[:0], 0
		rest.fill(src, 4<<10)
	}
	if r.done, r.closeErr = true, rest.err; !rest.done {
		r.closeErr = src.Close(false)
	}
}

// read runs the call as a query, or answers it from the cache. The result lasts until the call is recycled, unless it
// is shared. A stream comes back if more rows follow.
func (c *call) read(want appetite) (r *result, s *stream, err error) {
	if err := c.open(); err != nil {
		return nil, nil, err
	}
	if c.cache = c.cache && c.makeCacheKey(); c.cache {
		if r := c.lookUp(want); r != nil {
			c.db.observe(c.ctx, c.home, Event{Kind: EventCacheHit, query: c.query})
			return r, nil, nil
		}
	}
	err = c.do(func() (err error) {
		s, err = c.fetch(want)
		return err
	})
	if s == nil {
		c.observe(EventStatement, c.query, cmp.Or(err, c.result.err, c.result.closeErr))
	}
	return &c.result, s, err
}

func (c *call) fetch(want appetite) (*stream, error) {
	if err := c.admit(); err != nil {
		return nil, err
	}
	l, r := c.lease, &c.result
	if c.cache = c.cache && c.home != nil; c.cache {
		c.stamp = c.home.stamp(c.start)
	}
	src, err := l.conn.Query(c.ctx, c.query, c.args)
	if err != nil {
		return nil, c.conclude(err)
	}
	clear(r.values) // of an attempt on a connection that died
	*r = result{columns: src.Columns(), values: r.values[:0]}
	if want == wantAll || c.class.Has(pool.Write) {
		r.fill(src, math.MaxInt)
	} else {
		r.fillAhead(src, c.cache)
	}
	switch {
	case r.done:
	case want == wantStream:
		return c.startStream(src), nil
	default:
		r.partial = true
		r.skipRest(src, func() bool { return true })
	}
	failure := cmp.Or(r.err, r.closeErr)
	if err := c.conclude(failure); err != nil && (err != failure || r.rows == 0 || c.class.Has(pool.Write)) {
		return nil, err // otherwise the rows before the failure come first
	}
	if failure == nil {
		c.remember(r)
	}
	return nil, nil
}

// makeCacheKey reports false if the arguments cannot be keyed exactly.
func (c *call) makeCacheKey() (ok bool) {
	c.cacheKey = reqcache.AppendText(reqcache.AppendText(c.cacheKey, c.query), c.key)
	for _, arg := range c.args {
		if text, isText := arg.Value.(string); isText && c.db.info.NativeArgs && classify.NamesClock(text) {
			return false
		}
		if c.cacheKey, ok = reqcache.AppendValue(reqcache.AppendText(c.cacheKey, arg.Name), arg.Value); !ok {
			return false
		}
	}
	return true
}

func (c *call) lookUp(want appetite) *result {
	l := c.home
	l.mu.Lock()
	defer l.mu.Unlock()
	r, ok := l.cache.Get(c.cacheKey, l.stamp(c.start))
	if !ok || l.ended.Load() || r.partial && want != wantFirst {
		return nil
	}
	l.activity.totals.CacheHits++
	c.db.slots[l.activity.slot].cacheHits.Add(1)
	return r
}

// stamp returns the version of the data as this lease sees it. Both counts only rise, so their sum changes with either.
func (l *lease) stamp(now time.Duration) reqcache.Stamp {
	version := l.writes.Load()
	if !l.db.cache.OwnWritesOnly {
		version += l.db.writes.Load()
	}
	return reqcache.Stamp{Version: version, Time: now}
}

// remember caches the result of a plain read. The caller has the turn.
func (c *call) remember(r *result) {
	if !c.cache || c.class != 0 || c.lease.status.InTx {
		return
	}
	l, key, read := c.home, c.cacheKey, c.stamp
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.ended.Load() || !l.cache.Fits(key, r.size) {
		return
	}
	r.shared = true
	kept := *r
	kept.values = slices.Clone(r.values)
	l.cache.Put(key, &kept, r.size, read)
}
