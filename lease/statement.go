package lease

import (
	"context"
	"database/sql/driver"
	"maps"
	"slices"

	"github.com/dblease/dblease/lease/internal/bridge"
	"github.com/dblease/dblease/lease/internal/core"
	"github.com/dblease/dblease/lease/internal/values"
	"github.com/dblease/dblease/pool"
)

// call is one use of the database, on its way through the core. It belongs to one goroutine.
type call struct {
	core.Call
	db      *DB
	home    *core.Lease  // nil if it has no lease
	ran     *core.Holder // on which it runs
	replica *replica     // that runs it, if one does
	refused bool         // its context was to join a transaction that it cannot
	allowance
	cacheable
	argBuf []driver.NamedValue
}

func (db *DB) newCall(ctx context.Context, to target, op core.Op, query string) *call {
	c := db.calls.Get().(*call)
	c.db = db
	c.home = to.home
	c.Op = op
	c.Ctx = ctx
	c.Tx = to.tx
	c.SQL = query
	c.Yield = to.modes.has(streaming)
	c.Keep = op.IsQuery() && to.modes.has(cached)
	c.Parallel = to.modes.has(parallel) && (op.IsQuery() || op == core.Exec)
	c.mayReplica = op.IsQuery() && to.modes.has(mayReplica)
	c.exact = to.modes.has(exact)
	c.since = to.since
	c.refused = to.modes.has(foreignTx)
	c.primaryOnly = db.replicas != nil && to.modes.has(primary)
	return c
}

// run is the whole way of a statement, and of every other use of a connection. For a query it returns the rows read so
// far, which last until the call is recycled unless they are shared.
func (c *call) run() (*values.Result, error) {
	if err := c.open(); err != nil {
		return nil, err
	}
	if hit := c.recallOrLead(); hit != nil {
		return hit, nil
	}
	defer c.StopLeading()
	if c.mayReplica && c.db.replicas != nil {
		c.noteAsked()
	}
	r, err := c.fetch()
	for err == core.ErrAgain {
		c.forgetAttempt()
		r, err = c.fetch()
	}
	return r, err
}

// fetch has a replica or the primary run the call.
func (c *call) fetch() (*values.Result, error) {
	if c.home != nil {
		c.home.Refresh()
	}
	if c.db.replicas != nil {
		if r, err := c.tryReplicas(); err != errPrimaryOnly {
			return r, err
		}
	}
	return c.send()
}

// send runs the call on the primary.
func (c *call) send() (_ *values.Result, err error) {
	c.ran, err = c.enter()
	if err != nil {
		return nil, err
	}
	defer c.ran.Leave()
	if hit := c.recall(); hit != nil { // another goroutine may have made the same read meanwhile
		return hit, nil
	}
	if err := c.stampRead(); err != nil {
		return nil, err
	}
	defer func() { c.record(&c.Result, c.Failure(err)) }() // also when the user's code panics
	return &c.Result, c.ran.Run(&c.Call)
}

// forgetAttempt makes the call ready to run on another holder.
func (c *call) forgetAttempt() {
	c.Effect = core.Effect{}
	c.Result.Err = nil
	c.Result.CloseErr = nil
	c.Stream = nil
	c.Vet = nil
	c.AsOf = nil
	c.replica = nil
}

// open does what comes before both the cache and the connection.
func (c *call) open() (err error) {
	c.Start = c.db.slots.Now()
	if c.Op.EndsTx() {
		return nil
	}
	if c.refused {
		return bridge.ErrForeignTx
	}
	if err := c.Ctx.Err(); err != nil {
		if c.home != nil {
			c.home.NoteEnded()
		}
		return err
	}
	if c.db.tenant != nil {
		c.Key, err = c.db.tenant(c.Ctx)
	}
	if err == nil {
		c.Settings, err = c.db.settingsOf(c.Ctx)
	}
	if err != nil && c.Tx != nil && c.TakesTxTenant() {
		return nil
	}
	return err
}

func (db *DB) settingsOf(ctx context.Context) (_ pool.Settings, err error) {
	var settings map[string]string
	if db.settings != nil {
		settings, err = db.settings(ctx)
	}
	if own, ok := ctx.(*core.Own); ok && own.Settings != nil {
		theirs := settings
		settings = maps.Clone(own.Settings)
		maps.Copy(settings, theirs)
	}
	if len(settings) == 0 || err != nil {
		return "", err
	}
	return pool.NewSettings(settings)
}

// enter finds the holder on which the call runs, and takes its turn.
func (c *call) enter() (*core.Holder, error) {
	if c.Tx != nil {
		return c.Tx.Holder(), c.Tx.Enter(&c.Call)
	}
	h, err := core.Enter(&c.Call, &c.db.env, c.home)
	if err != nil || h.Lease() == nil {
		c.home = nil
		c.Keep = false
	}
	return h, err
}

// record tells the caches, the counters and the observers what the call has done. For a stream it runs twice: when the
// first rows are handed out, and after the last.
func (c *call) record(r *values.Result, err error) {
	c.db.changes.Mark(c.Changed)
	if c.home != nil {
		c.updateCache(r, err)
	}
	if c.Sent {
		c.report(err)
	}
	if c.Stream == nil {
		return
	}
	later := &call{
		Call: core.Call{Request: pool.Request{SQL: c.SQL}, Op: c.Op, Ctx: c.Ctx},
		db:   c.db, home: c.home, ran: c.ran, replica: c.replica,
		cacheable: cacheable{key: slices.Clone(c.key), stamp: c.stamp},
	}
	c.Stream.Follow(&c.Call, func(effect core.Effect, whole *values.Result, err error) {
		later.Effect = effect
		later.record(whole, err)
	})
}

// recycle ends the life of the call and of any result that it has not given away.
func (c *call) recycle() {
	const keptValues, keptBytes = 4096, 4096
	db, args, key, rows := c.db, c.argBuf, c.key, c.Result.Values
	if cap(args) > keptValues || cap(rows) > keptValues || cap(key) > keptBytes {
		return
	}
	clear(args)
	clear(rows)
	*c = call{}
	c.argBuf = args[:0]
	c.key = key[:0]
	c.Result.Values = rows[:0]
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
