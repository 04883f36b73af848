package lease

import (
	"cmp"

	"github.com/dblease/dblease/internal/classify"
	"github.com/dblease/dblease/lease/internal/core"
	"github.com/dblease/dblease/lease/internal/values"
	"github.com/dblease/dblease/pool"
	"github.com/dblease/dblease/reqcache"
)

// cacheable is the part of a call that matters only while its request has Keep.
type cacheable struct {
	key         []byte // empty until it is needed
	primaryOnly bool   // what a replica has answered will not do
	stamp       core.Stamp
}

func (db *DB) cacheRoom() int { return cmp.Or(db.env.Cache.MaxBytes, 1<<20) }

// recallOrLead answers a read from the lease's cache if it can, after waiting for any equal read that is under way. If it cannot,
// StopLeading must follow.
func (c *call) recallOrLead() *values.Result {
	c.Keep = c.Keep && c.makeKey()
	if !c.Keep {
		return nil
	}
	return c.countHit(c.home.RecallOrLead(&c.Call, c.key))
}

// recall looks in the cache again, once the call has its turn.
func (c *call) recall() *values.Result {
	if !c.Keep {
		return nil
	}
	return c.countHit(c.home.Recall(c.key, c.Start, c.Op == core.First))
}

func (c *call) countHit(hit *values.Result) *values.Result {
	if hit != nil {
		c.db.counters[c.home.Main().Slot()].cacheHits.Add(1)
		c.db.observe(c.Ctx, c.home, Event{Kind: EventCacheHit, query: c.SQL})
	}
	return hit
}

// makeKey reports false if the call cannot be keyed exactly, or its key alone would not fit in the cache.
func (c *call) makeKey() (ok bool) {
	if len(c.SQL) > c.db.cacheRoom() {
		return false
	}
	var kind byte
	if c.primaryOnly {
		kind |= 1
	}
	if c.Native != nil {
		kind |= 2
	}
	if c.Prepared && c.db.args.Native { // which decides how the arguments are encoded
		kind |= 4
	}
	c.key = append(c.key, kind)
	c.key = reqcache.AppendText(c.key, c.SQL)
	c.key = reqcache.AppendText(c.key, c.Key)
	c.key = reqcache.AppendText(c.key, string(c.Settings))
	for _, arg := range c.Args {
		if blob, isBlob := arg.Value.([]byte); isBlob && len(blob) > c.db.cacheRoom() {
			return false // before it is copied in vain
		}
		if c.db.args.Native && classify.ArgumentNamesClock(arg.Value) {
			return false
		}
		c.key = reqcache.AppendText(c.key, arg.Name)
		c.key, ok = reqcache.AppendValue(c.key, arg.Value)
		if !ok {
			return false
		}
	}
	return true
}

// stampRead notes the moment before a read that may be cached. That must come after any wait for a connection, or the
// writes of a busy pool would outdate the answer before it was read.
func (c *call) stampRead() error {
	if !c.Keep {
		return nil
	}
	now, err := c.ran.Await(&c.Call)
	c.stamp = c.home.Stamp(now)
	if sent := c.SentAhead(); sent != nil {
		c.stamp = sent.Stamp
	}
	c.Room = c.db.cacheRoom()
	return err
}

// updateCache clears the lease's cache if the call may have changed any answer, and keeps the answer of a plain read.
func (c *call) updateCache(r *values.Result, err error) {
	if c.WasReset {
		c.home.OutdateBefore(&c.stamp)
	}
	onlyReads := c.Class&^(pool.Volatile|pool.LastWrite) == 0
	if !onlyReads || len(c.Changed) > 0 {
		c.home.Outdate()
	}
	if c.Read.Repeatable && r != nil && err == nil {
		c.home.Remember(c.key, r, c.stamp, c.Read)
	}
}
