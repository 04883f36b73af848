package lease

import (
	"context"
	"database/sql/driver"
	"errors"
	"fmt"
	"time"

	dberrors "github.com/dblease/dblease/errors"
	"github.com/dblease/dblease/pool"
	"github.com/dblease/dblease/reqcache"
)

var (
	errStateEnded = fmt.Errorf("%w, and the connection state that it had set is gone; use Detach for work that "+
		"outlives it", dberrors.ErrLeaseEnded)
	errNoSpare = fmt.Errorf("%w by a transaction or an unread result, and a spare connection would lack its "+
		"connection state; finish that first", dberrors.ErrLeaseOccupied)
	errOneConn = fmt.Errorf("%w by a transaction or an unread result, and a sql.Conn cannot use a second connection",
		dberrors.ErrLeaseOccupied)
)

// call is one use of a connection: a statement, a Raw, or the start of a transaction. It belongs to one goroutine.
type call struct {
	db  *DB
	ctx context.Context
	route
	oneConn bool // a spare will not do
	query   string
	args    []driver.NamedValue
	key     string // from WithSetup
	start   time.Duration

	// Set while the call has a turn.
	lease      *lease
	borrowed   bool // the lease was made for this call
	class      pool.Class
	stamp      reqcache.Stamp // of the data before a cacheable read
	setUpAfter bool           // the statement begins the transaction that the setup goes into
	sent       bool           // it has reached the database

	// Buffers that the next call reuses.
	argBuf   []driver.NamedValue
	cacheKey []byte
	result   result
}

func (db *DB) newCall(ctx context.Context, r route, query string) *call {
	c := db.calls.Get().(*call)
	c.db, c.ctx, c.route, c.query = db, ctx, r, query
	return c
}

// recycle ends the life of the call and of any result that it has not given away.
func (c *call) recycle() {
	const keptValues, keptBytes = 4096, 4096
	db, args, key, values := c.db, c.argBuf, c.cacheKey, c.result.values
	if cap(args) > keptValues || cap(values) > keptValues || cap(key) > keptBytes {
		return
	}
	clear(args)
	clear(values)
	*c = call{argBuf: args[:0], cacheKey: key[:0], result: result{values: values[:0]}}
	db.calls.Put(c)
}

// open does what comes before both the cache and the connection.
func (c *call) open() (err error) {
	if err := c.ctx.Err(); err != nil {
		return err
	}
	c.start = c.db.now()
	if c.db.setup != nil {
		c.key, err = c.db.setup.key(c.ctx)
	}
	return err
}

// do runs op in a turn, on a connection that is ready for it. It moves to another connection only if this one proves
// dead before anything was sent, and nothing was lost with it.
func (c *call) do(op func() error) (err error) {
	if err := c.enter(); err != nil {
		return err
	}
	l, began, returned := c.lease, c.start, false
	defer func() {
		l.doubt = l.doubt || !returned && l.conn != nil && !l.conn.Status().Broken // a panic may have left anything behind
		c.leave()
	}()
	// Every idle connection may be dead, but a new one that is dead as well means that the server is.
	for tries := len(c.db.slots) + 1; ; tries-- {
		if err = c.ready(began); err == nil {
			err = op()
		}
		if l.conn == nil {
			break
		}
		if l.status = l.conn.Status(); err == nil || !l.status.Unsent || c.ctx.Err() != nil {
			break
		}
		if tries == 0 {
			err = fmt.Errorf("%w: %w", dberrors.ErrUnavailable, err)
			break
		}
		if errors.Is(err, errConnectionLost) {
			break
		}
	}
	returned = true
	return l.explain(err)
}

// enter finds the lease on which the call runs, and takes its turn.
func (c *call) enter() error {
	if c.tx != nil {
		return c.enterTx()
	}
	if c.home != nil {
		if entered, err := c.enterHome(); entered || err != nil {
			return err
		}
	}
	c.lease, c.borrowed = c.db.borrow(c.home), true
	c.home = c.lease.owner
	return nil
}

// enterHome reports false if the call must borrow another lease, because its own has ended or is occupied.
func (c *call) enterHome() (bool, error) {
	l := c.home
	if err := l.take(c.ctx); err == errGone {
		l.mu.Lock()
		defer l.mu.Unlock()
		if l.stateful {
			return false, errStateEnded
		}
		return false, nil
	} else if err != nil {
		return false, err
	}
	defer c.giveUnlessEntered(l)
	if l.tx == nil {
		if err := l.bufferStream(c.ctx); err != nil {
			return false, err
		}
	}
	switch {
	case !l.occupied():
		c.lease = l
		return true, nil
	case l.state || l.tx == nil && l.status.InTx && !l.wrapped:
		return false, errNoSpare
	case c.oneConn:
		return false, errOneConn
	}
	return false, nil
}

func (c *call) giveUnlessEntered(l *lease) {
	if c.lease == nil {
		l.give()
	}
}

// ready gets the lease a live connection that is set up for the call.
func (c *call) ready(began time.Duration) error {
	l := c.lease
	if l.conn != nil && l.status.Broken {
		l.mu.Lock()
		lost := l.boundLocked()
		l.mu.Unlock()
		if lost {
			return errConnectionLost
		}
		if err := l.replace(c.ctx, began); err != nil {
			return err
		}
	} else if l.conn == nil {
		if err := l.checkOut(c.ctx, c.start); err != nil {
			return err
		}
	}
	l.mu.Lock()
	l.name.refresh()
	a := &l.activity
	if c.query != "" {
		a.lastSQL = c.query
	}
	a.running, c.start = true, max(c.start, a.idleSince)
	if c.tx == nil {
		l.yielding = c.streaming
	}
	l.mu.Unlock()
	if c.db.setup == nil && !l.partial {
		return nil
	}
	return c.applySetup()
}

func (c *call) leave() {
	l := c.lease
	if l.conn != nil {
		l.status = l.conn.Status()
	}
	now := c.db.now()
	l.mu.Lock()
	l.restLocked(c.start, now)
	if c.borrowed {
		l.unrefLocked()
	}
	l.giveAndUnlock()
}

// restLocked notes that the connection has worked from start until now.
func (l *lease) restLocked(start, now time.Duration) {
	if a := &l.activity; a.running {
		a.running, a.idleSince = false, now
		a.working += now - start
		a.totals.InDatabase += now - start
	}
}

// explain adds to an outcome what only this package knows: who the other holders are.
func (l *lease) explain(err error) error {
	db := l.db
	if l.status.Stalled {
		db.warn("dblease: the write-ahead log keeps growing, because a reader blocks its checkpoint",
			"readers", db.holdersWhere(func(other *lease) bool { return other != l }))
	}
	if busy, ok := errors.AsType[*dberrors.Busy](err); ok && l.conn != nil && l.status.Blocker >= 0 {
		if blocker := db.slots[l.status.Blocker].holder.Load(); blocker != nil {
			holder := blocker.describe(db.now())
			busy.Holder = &holder
		}
	}
	return err
}
