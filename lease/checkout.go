package lease

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"time"

	dberrors "github.com/dblease/dblease/errors"
)

// checkOut gets the lease a connection. The caller has the turn, and start is a recent reading of the clock.
func (l *lease) checkOut(ctx context.Context, start time.Duration) error {
	db := l.db
	l.mu.Lock()
	l.name.refresh()
	l.mu.Unlock()
	conn, err := db.pool.TryAcquire(ctx)
	s := session{conn: conn}
	if conn == nil && err == nil {
		s, err = l.await(ctx, start)
	}
	now := db.now() // even with a free slot, there may have been a connection to make
	if err == nil {
		l.attach(s, start, now)
		db.observe(ctx, l, Event{Kind: EventCheckout, Duration: now - start})
		return nil
	}
	l.mu.Lock()
	l.activity.totals.Wait += now - start
	l.mu.Unlock()
	if timeout, ok := errors.AsType[*dberrors.ConnectionTimeout](err); ok {
		timeout.Waited, timeout.Holders = now-start, db.Holders()
		db.warn("dblease: the pool is exhausted", "lease", l.describeName(), "error", err)
	}
	db.observe(ctx, l, Event{Kind: EventCheckout, Duration: now - start, Err: err})
	return err
}

// replace swaps a dead connection for another. Finding out that it was dead has used up some of the pool's Timeout,
// which runs from began.
func (l *lease) replace(ctx context.Context, began time.Duration) error {
	const leastWait = 500 * time.Millisecond
	l.release()
	now := l.db.now()
	bounded, cancel := context.WithTimeout(ctx, max(began+l.db.info.Config.Timeout-now, leastWait))
	defer cancel()
	err := l.checkOut(bounded, now)
	if errors.Is(err, context.DeadlineExceeded) && ctx.Err() == nil {
		return fmt.Errorf("%w: a connection was lost, and no other came in time", dberrors.ErrUnavailable)
	}
	return err
}

// await gets a connection from a full pool.
//
// An anonymous lease may be the code of a holder, which will not let go until it is served. So it takes an idle
// lease's connection directly, and while it waits every lease gives its connection up after each statement. It raises
// urgent and then looks for an idle lease; a lease goes idle and looks at urgent under the mu that the search takes. So
// one of the two always sees the other.
func (l *lease) await(ctx context.Context, start time.Duration) (session, error) {
	db := l.db
	if l.anonymous && !db.closing.Load() {
		db.urgent.Add(1)
		defer db.urgent.Add(-1)
		if idle, _ := db.seizeIdle(0); idle != nil {
			defer idle.give()
			db.slots[idle.status.Slot].handovers.Add(1)
			return idle.detach(), nil
		}
	}
	db.queue.add(l, start)
	defer db.queue.remove(l)
	conn, err := db.pool.Acquire(ctx)
	return session{conn: conn}, err
}

// seizeIdle takes the turn of the unpinned holder that has been idle longest, if that is at least minIdle. Otherwise it
// returns how soon one may qualify.
func (db *DB) seizeIdle(minIdle time.Duration) (*lease, time.Duration) {
	for {
		var best *lease
		var bestSince time.Duration
		for i := range db.slots {
			if l := db.slots[i].holder.Load(); l != nil {
				l.mu.Lock()
				if l.reclaimableLocked() && (best == nil || l.activity.idleSince < bestSince) {
					best, bestSince = l, l.activity.idleSince
				}
				l.mu.Unlock()
			}
		}
		if best == nil {
			return nil, minIdle
		}
		if left := minIdle - (db.now() - bestSince); left > 0 {
			return nil, left
		}
		best.mu.Lock()
		seized := best.reclaimableLocked() && best.activity.idleSince == bestSince
		best.busy = best.busy || seized
		best.mu.Unlock()
		if seized { // or else it has woken meanwhile, and will not be chosen again
			return best, 0
		}
	}
}

func (l *lease) reclaimableLocked() bool { return !l.busy && l.conn != nil && !l.pinnedLocked() }

// queue knows who waits in the pool, and reclaims idle connections for as long as anyone does.
type queue struct {
	mu      sync.Mutex // guards all fields
	waiting map[*lease]time.Duration
	timer   *time.Timer
	armed   bool
}

func (q *queue) add(l *lease, since time.Duration) {
	q.mu.Lock()
	defer q.mu.Unlock()
	if q.waiting == nil {
		q.waiting = map[*lease]time.Duration{}
	}
	q.waiting[l] = since
	if !q.armed {
		q.armed, q.timer = true, time.AfterFunc(0, l.db.reclaim)
	}
}

func (q *queue) remove(l *lease) {
	q.mu.Lock()
	defer q.mu.Unlock()
	delete(q.waiting, l)
}

func (q *queue) stop() {
	q.mu.Lock()
	defer q.mu.Unlock()
	if q.timer != nil {
		q.timer.Stop()
	}
}

// reclaim returns one long-idle connection to the pool for each waiter, and comes back while there are more waiters.
func (db *DB) reclaim() {
	q := &db.queue
	q.mu.Lock()
	wanted := len(q.waiting)
	q.mu.Unlock()
	db.finishShortStreams()
	next := db.info.Config.ReclaimIdle
	if next == 0 {
		wanted, next = 0, shortWait
	}
	for range wanted {
		idle, left := db.seizeIdle(db.info.Config.ReclaimIdle)
		if idle == nil {
			next = left
			break
		}
		idle.release()
		idle.give()
	}
	q.mu.Lock()
	defer q.mu.Unlock()
	if q.armed = len(q.waiting) > 0; q.armed {
		q.timer.Reset(min(next, shortWait))
	}
}

// shortWait is how long a short stream must have been left alone before it is read on behalf of a waiter.
const shortWait = 5 * time.Millisecond

// finishShortStreams reads the short streams that alone keep a connection from a waiter.
func (db *DB) finishShortStreams() {
	for i := 0; i < len(db.slots) && db.shortStreams.Load() > 0; i++ {
		l := db.slots[i].holder.Load()
		if l == nil {
			continue
		}
		l.mu.Lock()
		wanted := l.anonymous || l.yielding || db.urgent.Load() > 0 || db.info.Config.ReclaimIdle > 0
		seized := wanted && !l.busy && l.stream != nil && l.stream.short() && l.tx == nil &&
			db.now()-l.activity.idleSince >= shortWait
		l.busy = l.busy || seized
		l.mu.Unlock()
		if seized {
			go func() {
				defer l.give()
				defer db.contain(new(error))
				l.finishShort(context.Background())
			}()
		}
	}
}

// Yield gives the lease's connection back to the pool, and reports whether it did: it does not if there is none, or if
// it is pinned. The lease and its cache go on, and the next statement takes a connection again. Call it before slow
// work that needs no database.
func (db *DB) Yield(ctx context.Context) bool {
	l := db.route(ctx).home
	if l == nil || l.take(ctx) != nil {
		return false
	}
	defer l.give()
	l.finishShort(ctx)
	l.mu.Lock()
	free := l.conn != nil && !l.pinnedLocked()
	l.mu.Unlock()
	if free {
		l.release()
	}
	return free
}
