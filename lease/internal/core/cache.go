package core

import (
	"time"

	"github.com/dblease/dblease/lease/internal/fresh"
	"github.com/dblease/dblease/lease/internal/values"
	"github.com/dblease/dblease/pool"
	"github.com/dblease/dblease/reqcache"
)

// Stamp says when a read began.
type Stamp struct {
	own  reqcache.Stamp
	asOf fresh.Moment
}

// entry is a cached answer. It never changes.
type entry struct {
	values.Result
	asOf  fresh.Moment
	reach pool.Reach
}

// Stamp returns the stamp for a read that is about to start.
func (l *Lease) Stamp(now time.Duration) Stamp {
	return Stamp{reqcache.Stamp{Version: l.version.Load(), Time: now}, l.env.Changes.Now()}
}

// Backdate is for a read whose answer is as of another time and moment than those at which it began.
func (s *Stamp) Backdate(then time.Duration, asOf fresh.Moment) {
	s.own.Time = then
	s.asOf = asOf
}

// Outdate clears the cache, of reads that are still running too.
func (l *Lease) Outdate() { l.version.Add(1) }

// OutdateBefore is Outdate for a change that the stamped read itself came after.
func (l *Lease) OutdateBefore(read *Stamp) {
	l.Outdate()
	read.own.Version++
}

// Recall returns the cached answer for a key, if it is still good. With firstOnly, its first row is enough.
func (l *Lease) Recall(key []byte, now time.Duration, firstOnly bool) *values.Result {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.recallLocked(key, now, firstOnly)
}

func (l *Lease) recallLocked(key []byte, now time.Duration, firstOnly bool) *values.Result {
	if l.cache == nil {
		return nil
	}
	e, ok := l.cache.Get(key, reqcache.Stamp{Version: l.version.Load(), Time: now})
	if !ok || e.Partial && !firstOnly {
		return nil
	}
	if !l.env.Cache.OwnWritesOnly && !l.env.Changes.Good(e.asOf, e.reach) {
		return nil
	}
	l.hits++
	return &e.Result
}

// Remember caches a copy of r, which from then on is shared.
func (l *Lease) Remember(key []byte, r *values.Result, read Stamp, reach pool.Reach) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.Ended() {
		return
	}
	if l.cache == nil {
		l.cache = new(reqcache.New[*entry](&l.env.Cache))
	}
	if l.cache.Fits(key, r.Size) {
		r.Shared = true
		l.cache.Put(key, &entry{r.Copy(), read.asOf, reach}, r.Size, read.own)
	}
}
