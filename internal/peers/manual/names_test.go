package manual

import (
	dberrors "github.com/dblease/dblease/errors"
	"github.com/dblease/dblease/lease"
	"github.com/dblease/dblease/lease/jobs"
	"github.com/dblease/dblease/pool"
	"github.com/dblease/dblease/pool/postgres"
	"github.com/dblease/dblease/pool/sqlite"
	"github.com/dblease/dblease/reqcache"
)

// These are the names that the released manual shows outside its examples, and the parts of the values that it hands to users.
// The function is never called: it only has to compile.
func _(db *lease.DB, e lease.Event, t lease.Totals, s lease.Stats, h dberrors.Holder, n jobs.Count, c pool.Config, r reqcache.Config) []any {
	return []any{
		db.Acquire, db.AfterRollback, db.Conn, db.Connx, db.Holders, db.LeaseStats, db.Replicas, db.Stats, db.Waiters, db.WriteLock,
		lease.Cached, lease.Primary, lease.Replica, lease.Streaming, lease.WithLogger, lease.WithObserver, (*lease.Lease).Release,
		lease.EventCheckout, lease.EventRelease, lease.EventStatement, lease.EventBoundary, lease.EventCacheHit, lease.EventEnd,
		lease.EventLeak, lease.EventAbandon, lease.EventShutdown, e.Kind, e.Label, e.Duration, e.Err, e.Replica, e.SQL,
		t.Statements, t.CacheHits, t.Checkouts, t.Wait, t.InDatabase,
		s.Size, s.Open, s.InUse, s.Waiting, s.Checkouts, s.Timeouts, s.Busy, s.Shed, s.Waits, s.WaitTime, s.WriteWaitTime,
		s.Statements, s.CacheHits, s.ReplicaReads, s.HeldTime, s.IdleTime, s.PinnedTime,
		h.Name, h.Held, h.Idle, h.InTx, h.LastSQL, h.Pinned, n.Kind, n.Due, n.Delayed, n.Running, n.Failed, n.OldestDue,
		c.Timeout, c.BusyTimeout, c.OnConnect, c.TransactionPooling, c.Replicas, c.ReplicaLag, c.Shards, pool.ConfigFromEnv,
		r.Disabled, r.MaxEntries, r.MaxBytes, r.OwnWritesOnly,
		dberrors.ErrConnectionTimeout, dberrors.ErrBusy, dberrors.ErrUnavailable, dberrors.ErrOutcomeUnknown, dberrors.ErrNoLease,
		dberrors.ErrLeaseEnded, dberrors.ErrLeaseOccupied, dberrors.ErrClosed, dberrors.Retryable, dberrors.Code,
		dberrors.IsForeignKeyViolation, dberrors.ConnectionTimeout{}.Shed, dberrors.Busy{}.Holder,
		jobs.At, jobs.In, jobs.MaxAttempts, jobs.Priority, jobs.Permanent, jobs.Snooze, jobs.ErrQueueFull, jobs.NewProcessQueue,
		jobs.ConfigFromEnv, (*jobs.Kind[int]).EnqueueMany, jobs.Config{PollInterval: 1, ClaimTimeout: 1, Grace: 1, Backoff: 1},
		postgres.WithAlwaysReset, (*postgres.Pool).Pgx, sqlite.Open,
	}
}
