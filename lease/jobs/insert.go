package jobs

import (
	"cmp"
	"context"
	"crypto/sha256"
	"database/sql"
	"errors"
	"fmt"
	"strings"
	"time"

	"github.com/jmoiron/sqlx"

	"github.com/dblease/dblease/lease"
	"github.com/dblease/dblease/lease/internal/core"
)

// This file is how jobs get into the database queue.

func (q *databaseQueue) add(ctx context.Context, _ *lease.DB, b batch) (err error) {
	ctx = core.AsTxTenant(ctx)
	switch parts := split(b.args); {
	case b.key != "":
		err = q.insertUnique(ctx, b)
	case b.id != nil:
		_, err = q.send(ctx, b, q.sql.add, q.sql.addForID, b.values(b.args[0])...)
	case len(parts) == 1:
		err = q.insert(ctx, b, parts)
	case b.tx == nil:
		err = q.db.InTx(ctx, nil, func(ctx context.Context) error { return q.insert(ctx, b, parts) })
	default:
		err = q.insertInSavepoint(ctx, b, parts)
	}
	if err == nil && b.tx == nil {
		q.db.AfterCommit(ctx, q.changed.fire)
	}
	return err
}

// split cuts a list of arguments into parts of which each fits one statement.
func split(args []string) (parts [][]string) {
	const partBytes = 8 << 20
	start, size := 0, 0
	for i, text := range args {
		size += len(text)
		if size >= partBytes || i == len(args)-1 {
			parts = append(parts, args[start:i+1])
			start = i + 1
			size = 0
		}
	}
	return parts
}

// values returns the parameters of a statement that adds the batch, with args for its column args.
func (b batch) values(args string) []any {
	kind := b.kind
	if b.carried != "" {
		kind = carriedPrefix + kind
	}
	at := b.at.UnixMilli()
	if b.at.After(time.Now()) { // it must not start early, while a time that has come is due at once
		at++
	}
	return []any{kind, args, b.attempts, millis(b.delay), at, b.priority, b.carried, b.trace}
}

// execer returns the transaction of the option In, or else the queue's DB.
func (q *databaseQueue) execer(b batch) sqlx.ExecerContext {
	return cmp.Or[sqlx.ExecerContext](b.tx, q.db)
}

// send runs a statement for the batch, and reports whether it added or found a job. If the caller wants that job's ID, it runs forID
// instead, which needs a further grant.
func (q *databaseQueue) send(ctx context.Context, b batch, plain, forID statement, args ...any) (bool, error) {
	if b.id == nil {
		return affects(ctx, q.execer(b), plain, args...)
	}
	ids, err := rows[int64](lease.Uncached(ctx), q.db, forID, args...)
	if len(ids) == 0 || err != nil {
		return false, err
	}
	*b.id = ids[0]
	return true, nil
}

func (q *databaseQueue) insert(ctx context.Context, b batch, parts [][]string) error {
	for _, part := range parts {
		s, args := q.sql.add, part[0]
		if len(part) > 1 {
			s, args = q.sql.addMany, asJSON(part)
		}
		if _, err := affects(ctx, q.execer(b), s, b.values(args)...); err != nil {
			return err
		}
	}
	return nil
}

func (q *databaseQueue) insertInSavepoint(ctx context.Context, b batch, parts [][]string) error {
	if _, err := b.tx.ExecContext(ctx, "SAVEPOINT dblease_jobs"); err != nil {
		return err
	}
	end := "RELEASE dblease_jobs"
	err := q.insert(ctx, b, parts)
	if err != nil {
		end = "ROLLBACK TO dblease_jobs; " + end
	}
	_, endErr := b.tx.ExecContext(context.WithoutCancel(ctx), end)
	return errors.Join(err, endErr)
}

// insertUnique adds the job, or else finds the one that has its key. That one may start between the two steps, and then it begins again.
func (q *databaseQueue) insertUnique(ctx context.Context, b batch) error {
	const tries = 100 // each needs another job to have been added and started, so only a job that is hidden uses them up
	key := q.storedKey(b)
	values := append(b.values(b.args[0]), key)
	for range tries {
		if added, err := q.send(ctx, b, q.sql.addUnique, q.sql.addUniqueForID, values...); added || err != nil {
			return err
		}
		if found, err := q.findDuplicate(ctx, b, key); found || err != nil {
			return err
		}
	}
	return fmt.Errorf("dblease: a job %q with this key waits, but this role cannot see it; does a policy on dblease_jobs hide it?", b.kind)
}

// storedKey ties the batch's key to its carried data, even if that is empty, so that it differs from every key of format 2. The migration
// to format 3 does the same to stored keys. SQLite has no hash function for that, and needs none, since its indexes take values of any length.
func (q *databaseQueue) storedKey(b batch) string {
	if q.postgres {
		return fmt.Sprintf("%s%x", b.key, sha256.Sum256([]byte(b.carried)))
	}
	return b.key + "/" + b.carried
}

// findDuplicate looks for the job that has the key, and keeps it from starting until the transaction has ended. On SQLite the
// transaction's write lock does that already.
func (q *databaseQueue) findDuplicate(ctx context.Context, b batch, key string) (bool, error) {
	plain, forID := q.sql.findDuplicate, q.sql.findDuplicateID
	switch {
	case q.postgres:
		plain.sql = strings.Replace(plain.sql, "'{key}'", "'"+key+"'", 1)
		forID.sql = strings.Replace(forID.sql, "'{key}'", "'"+key+"'", 1)
		return q.send(ctx, b, plain, forID)
	case b.id != nil:
		return q.send(ctx, b, plain, forID, key)
	}
	return true, nil
}

// scheduleRecord is what the database knows of a schedule, in milliseconds on its clock.
type scheduleRecord struct {
	Now     int64         `db:"now"`
	Entered sql.NullInt64 `db:"entered"` // no time up to this one needs a job any more; null for a new schedule
}

// beat goes by the database's clock alone. The record of a window outlives its job, so a slow process finds it.
func (q *databaseQueue) beat(ctx context.Context, _ *lease.DB, s *schedule) (time.Duration, error) {
	record, err := q.recordOf(ctx, s)
	if err != nil {
		return 0, err
	}
	now, asked := time.UnixMilli(record.Now), time.Now()
	if record.Entered.Valid {
		s.resume(time.UnixMilli(record.Entered.Int64), now)
	}
	started, next := s.window(now)
	if !started.IsZero() && record.Entered.Int64 < started.UnixMilli() {
		if err := q.enter(ctx, s, started.UnixMilli()); err != nil {
			return 0, err
		}
		q.changed.fire()
	}
	s.coming = next
	return min(next.Sub(now)-time.Since(asked), longestNap), nil
}

// recordOf reads a schedule's record. It makes one for a new Cron, so that a later runner can tell that it has missed a time.
func (q *databaseQueue) recordOf(ctx context.Context, s *schedule) (record scheduleRecord, err error) {
	err = q.own(ctx, func(ctx context.Context) error {
		err := q.db.GetContext(ctx, &record, q.sql.window.sql, s.name)
		if err != nil || record.Entered.Valid || s.calendar == nil {
			return q.sql.window.explain(err)
		}
		_, err = affects(ctx, q.db, q.sql.remember, s.name, record.Now)
		return err
	})
	return record, err
}

// enter records a window and adds its job, unless another process has.
func (q *databaseQueue) enter(ctx context.Context, s *schedule, window int64) error {
	b := s.batch
	return q.ownWrite(ctx, func(ctx context.Context) error {
		if q.postgres {
			_, err := affects(ctx, q.db, q.sql.enter, s.name, window, b.kind, b.args[0], b.attempts, q.storedKey(b))
			return err
		}
		if first, err := affects(ctx, q.db, q.sql.enter, s.name, window); !first {
			return err
		}
		_, err := affects(ctx, q.db, q.sql.addScheduled, b.kind, b.args[0], b.attempts, q.storedKey(b))
		return err
	})
}
