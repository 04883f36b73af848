package lease

import (
	"cmp"
	"context"
	"database/sql/driver"
	"maps"
	"slices"

	"github.com/dblease/dblease/internal/classify"
	"github.com/dblease/dblease/lease/internal/holder"
	"github.com/dblease/dblease/lease/internal/scoping"
	"github.com/dblease/dblease/lease/internal/unit"
	"github.com/dblease/dblease/lease/internal/values"
	"github.com/dblease/dblease/pool"
	"github.com/dblease/dblease/reqcache"
)

// call is one use of the database, on its way through the core. It belongs to one goroutine.
type call struct {
	holder.Call
	db         *DB
	home       *unit.Lease // nil if it has no lease
	oneConn    bool        // a spare will not do
	ran        *holder.Holder
	mayReplica bool     // its context lets a replica answer
	replica    *replica // that has

	// For a read that may be cached, which Keep says.
	cacheKey []byte
	keyed    bool
	stamp    unit.Stamp
	land     func() // see unit.Lease.Lead

	argBuf []driver.NamedValue
}

// run is the whole way of a statement, and of every other use of a connection. For a query it returns the rows read so
// far, which last until the call is recycled unless they are shared.
func (c *call) run() (*values.Result, error) {
	if err := c.open(); err != nil {
		return nil, err
	}
	if hit := c.recall(); hit != nil { // the cache
		return hit, nil
	}
	if c.db.replicas != nil {
		if r, answered := c.tryReplicas(); answered {
			return r, nil
		}
	}
	r, err := c.send()
	if err == holder.ErrOccupied { // it went to a free connection, and turned out to need the lease's own
		c.Parallel, c.Outcome = false, holder.Outcome{}
		r, err = c.send()
	}
	return r, err
}

// send is the part of run that needs a connection.
func (c *call) send() (_ *values.Result, err error) {
	if c.ran, err = c.enter(); err != nil { // which holder
		return nil, err
	}
	defer c.leave()
	if hit := c.recallAgain(); hit != nil { // another goroutine may have made the same read meanwhile
		return hit, nil
	}
	if err := c.stampRead(); err != nil {
		return nil, err
	}
	defer func() { c.record(&c.Result, c.Failure(err)) }() // also when the user's code panics
	return &c.Result, c.ran.Run(&c.Call)                   // what it is, and the run itself
}

// open does what comes before both the cache and the connection.
func (c *call) open() (err error) {
	c.Start = c.db.lender.Now()
	if c.Op >= holder.Commit {
		return nil
	}
	if err = c.Ctx.Err(); err != nil && c.home != nil {
		c.home.Cancel()
	} else if err == nil && c.db.tenant != nil {
		c.Key, err = c.db.tenant(c.Ctx)
	}
	var settings map[string]string
	if err == nil && c.db.settings != nil {
		settings, err = c.db.settings(c.Ctx)
	}
	if own, ok := c.Ctx.(*scoping.Own); ok && own.Settings != nil {
		theirs := settings
		settings = maps.Clone(own.Settings)
		maps.Copy(settings, theirs)
	}
	if len(settings) > 0 && err == nil {
		c.Settings, err = pool.NewSettings(settings)
	}
	return err
}

// recall answers a read from the lease's cache, if it can.
func (c *call) recall() *values.Result {
	if c.Keep = c.Keep && (c.keyed || c.makeCacheKey()); !c.Keep {
		return nil
	}
	hit := c.home.Recall(c.cacheKey, c.Start, c.Op == holder.First)
	if hit != nil {
		c.db.counters[c.home.Main().Slot()].cacheHits.Add(1)
		c.db.observe(c.Ctx, c.home, Event{Kind: EventCacheHit, query: c.Query})
	}
	return hit
}

// makeCacheKey reports false if the arguments cannot be keyed exactly.
func (c *call) makeCacheKey() (ok bool) {
	c.keyed = true
	c.cacheKey = reqcache.AppendText(reqcache.AppendText(c.cacheKey, c.Query), c.Key)
	c.cacheKey = reqcache.AppendText(c.cacheKey, string(c.Settings))
	for _, arg := range c.Args {
		if blob, isBlob := arg.Value.([]byte); isBlob && len(blob) > c.db.cacheRoom() {
			return false // before it is copied in vain
		}
		if c.cacheKey, ok = reqcache.AppendValue(reqcache.AppendText(c.cacheKey, arg.Name), arg.Value); !ok ||
			c.db.args.Native && classify.ArgumentNamesClock(arg.Value) {
			return false
		}
	}
	return true
}

func (db *DB) cacheRoom() int { return cmp.Or(db.env.Cache.MaxBytes, 1<<20) }

// enter finds the holder on which the call runs, and takes its turn.
func (c *call) enter() (h *holder.Holder, err error) {
	if c.home != nil {
		c.home.Refresh()
	}
	if c.Tx != nil {
		return c.Tx.Holder(), c.Tx.Enter(&c.Call)
	}
	if c.Parallel && !c.oneConn {
		h = c.home.EnterAtOnce(c.Ctx)
	}
	if c.Parallel = h != nil && h != c.home.Main(); h == nil {
		h, err = unit.Enter(c.Ctx, &c.db.env, c.home, c.oneConn)
	}
	if err != nil || h.Owner() == nil {
		c.home, c.Keep = nil, false
	} else {
		c.WroteElsewhere = c.home.SpareWrote()
	}
	return h, err
}

// recallAgain looks in the cache once the call has its turn.
func (c *call) recallAgain() *values.Result {
	if !c.Keep {
		return nil
	}
	if c.ran != c.home.Main() {
		if c.land = c.home.Lead(c.Ctx, c.cacheKey); c.land != nil {
			c.Vet = func(pool.Conn) error {
				if c.Class != 0 { // its result will not be shared, so nobody need wait for it
					c.land()
				}
				return nil
			}
		}
	}
	return c.recall()
}

// stampRead notes the moment before a read that may be cached. That must come after any wait for a connection, or the
// writes of a busy pool would outdate the answer before it was read.
func (c *call) stampRead() error {
	if !c.Keep {
		return nil
	}
	now, err := c.ran.Await(&c.Call)
	c.stamp, c.Room = c.home.Stamp(now), c.db.cacheRoom()
	return err
}

func (c *call) leave() {
	if c.land != nil {
		c.land()
	}
	c.ran.Leave()
}

// record tells the caches, the counters and the observers what the call has done. For a stream it runs twice: when the
// first rows are handed out, and after the last.
func (c *call) record(r *values.Result, err error) {
	if c.Published {
		c.db.changes.Mark(c.Changed)
	}
	if c.home != nil {
		c.recordInLease(r, err)
	}
	if c.Sent {
		c.report(err)
	}
	if s := c.Stream; s != nil {
		later := &call{
			Call: holder.Call{Op: c.Op, Ctx: c.Ctx, Query: c.Query, Keep: c.Keep},
			db:   c.db, home: c.home, ran: c.ran, replica: c.replica, cacheKey: slices.Clone(c.cacheKey), stamp: c.stamp,
		}
		s.Follow(&c.Call, func(out holder.Outcome, whole *values.Result, err error) {
			later.Outcome = out
			later.record(whole, err)
		})
	}
}

func (c *call) recordInLease(r *values.Result, err error) {
	if c.Rescoped {
		c.home.OutdateBefore(&c.stamp)
	}
	if c.Class&^(pool.Volatile|pool.LastWrite) != 0 || c.Published {
		c.home.Outdate()
	}
	if c.Sent && c.Class.Has(pool.Write|pool.Doubt) {
		c.home.Wrote(c.ran)
	}
	if c.Read.Repeatable && r != nil && err == nil {
		c.home.Remember(c.cacheKey, r, c.stamp, c.Read)
	}
}

func (db *DB) newCall(ctx context.Context, r route, op holder.Op, query string) *call {
	c := db.calls.Get().(*call)
	c.db, c.home, c.Op, c.Ctx, c.Tx, c.Query = db, r.home, op, ctx, r.tx, query
	reads := op >= holder.First && op <= holder.Rows
	c.Yield, c.Keep, c.mayReplica = r.modes.has(streaming), reads && r.modes.has(cached), reads && r.modes.has(mayReplica)
	if db.replicas != nil && r.modes.has(primary) {
		c.cacheKey = append(c.cacheKey, 0, 0) // apart from what a replica has answered
	}
	c.Parallel = r.modes.has(parallel) && op <= holder.Rows
	return c
}

// recycle ends the life of the call and of any result that it has not given away.
func (c *call) recycle() {
	const keptValues, keptBytes = 4096, 4096
	db, args, key, rows := c.db, c.argBuf, c.cacheKey, c.Result.Values
	if cap(args) > keptValues || cap(rows) > keptValues || cap(key) > keptBytes {
		return
	}
	clear(args)
	clear(rows)
	*c = call{}
	c.argBuf, c.cacheKey, c.Result.Values = args[:0], key[:0], rows[:0]
	db.calls.Put(c)
}

// do runs and recycles a call that has no result.
func (c *call) do() error {
	defer c.recycle()
	_, err := c.run()
	return err
}

// exec runs and recycles a statement whose rows are not wanted.
func (c *call) exec() (driver.Result, error) {
	defer c.recycle()
	if _, err := c.run(); err != nil {
		return nil, err
	}
	return c.Affected, nil
}
