package jobs

import (
	"context"
	"crypto/sha256"
	"database/sql"
	"encoding/json"
	"fmt"
	"time"

	"github.com/dblease/dblease/internal/dburl"
	"github.com/dblease/dblease/lease"
)

const jobColumns = "id, kind, args, attempts, max_attempts, error"

// databaseQueue never changes, apart from its signal.
type databaseQueue struct {
	db       *lease.DB
	postgres bool
	changed  signal
	sql      struct{ add, next, claim, renew, finish, release, window, enter, enterAndAdd, failed, retry, discard string }
}

// NewDatabaseQueue returns a queue in the table dblease_jobs, which all processes on the database share. It creates or
// migrates its tables, and refuses those of a newer release.
func NewDatabaseQueue(ctx context.Context, db *lease.DB) (Queue, error) {
	words, err := migrate(ctx, db)
	if err != nil {
		return nil, err
	}
	q := &databaseQueue{db: db, postgres: db.Info().Backend == dburl.Postgres}
	const enter = `INSERT INTO {schema}dblease_jobs_windows AS w (schedule, started) VALUES ($1, $2)
		ON CONFLICT (schedule) DO UPDATE SET started = excluded.started WHERE w.started < excluded.started`
	for statement, text := range map[*string]string{
		&q.sql.add: `INSERT INTO {schema}dblease_jobs (kind, args, max_attempts, due)
			VALUES ($1, $2, $3, {max}({now} + $4, $5))`,
		&q.sql.next: `SELECT min((SELECT min(due) FROM {schema}dblease_jobs WHERE kind = k.value)) - {now} FROM {kinds}`,
		&q.sql.claim: `UPDATE {schema}dblease_jobs SET claim = $3, was_due = CASE WHEN claim = $3 THEN was_due ELSE due END,
			due = {now} + $4, attempts = CASE WHEN claim = $3 THEN attempts ELSE attempts + 1 END
			WHERE id {first} RETURNING ` + jobColumns,
		&q.sql.renew:  `UPDATE {schema}dblease_jobs SET due = {now} + $3 WHERE id {ids} AND claim = $2 RETURNING id`,
		&q.sql.finish: `DELETE FROM {schema}dblease_jobs WHERE id {ids} AND claim = $2`,
		&q.sql.release: `UPDATE {schema}dblease_jobs SET claim = NULL, error = coalesce(nullif($6, ''), error),
			attempts = CASE WHEN $3 THEN attempts ELSE attempts - 1 END,
			due = CASE WHEN $4 THEN NULL WHEN $3 THEN {now} + $5 ELSE was_due END WHERE id = $1 AND claim = $2`,
		&q.sql.window: `SELECT {now}, coalesce((SELECT started FROM {schema}dblease_jobs_windows WHERE schedule = $1), -1)`,
		&q.sql.enter:  enter,
		&q.sql.enterAndAdd: `WITH entered AS (` + enter + ` RETURNING 1)
			INSERT INTO {schema}dblease_jobs (kind, args, max_attempts, due) SELECT $3, $4, $5, {now} FROM entered`,
		&q.sql.failed:  `SELECT ` + jobColumns + ` FROM {schema}dblease_jobs WHERE due IS NULL AND id > $1 ORDER BY id LIMIT $2`,
		&q.sql.retry:   `UPDATE {schema}dblease_jobs SET due = {now}, attempts = 0 WHERE id = $1 AND due IS NULL`,
		&q.sql.discard: `DELETE FROM {schema}dblease_jobs WHERE id = $1 AND due IS NULL`,
	} {
		*statement = words.Replace(text)
	}
	return q, nil
}

func (q *databaseQueue) changes() *signal { return &q.changed }

func (q *databaseQueue) stranded() int { return 0 }

// list makes one argument of many values.
func list[T string | int64](q *databaseQueue, values []T) any {
	if q.postgres {
		return values
	}
	text, _ := json.Marshal(values) // these types cannot fail
	return string(text)
}

// millis converts a delay so that it never ends early, though both it and the clock are cut to milliseconds.
func millis(d time.Duration) int64 {
	if d <= 0 {
		return 0
	}
	return d.Milliseconds() + 2
}

func (q *databaseQueue) add(ctx context.Context, _ *lease.DB, j Job, w when) error {
	_, err := q.db.ExecContext(ctx, q.sql.add, j.Kind, j.Args, j.MaxAttempts, millis(w.delay), w.at.UnixMilli()+1)
	if err == nil {
		q.db.AfterCommit(ctx, q.changed.fire)
	}
	return err
}

// beat goes by the database's clock alone. The record of a window outlives its job, so a slow process finds it.
func (q *databaseQueue) beat(ctx context.Context, _ *lease.DB, s *schedule) (time.Duration, error) {
	key := fmt.Sprintf("%s every %v with %x", s.job.Kind, s.interval, sha256.Sum256([]byte(s.job.Args)))
	var now, entered int64
	if err := q.db.QueryRowContext(ctx, q.sql.window, key).Scan(&now, &entered); err != nil {
		return 0, err
	}
	into := now % s.interval.Milliseconds()
	end := time.Now().Add(s.interval - time.Duration(into)*time.Millisecond)
	var err error
	if entered < now-into {
		err = q.enter(ctx, key, now-into, s.job)
	}
	return min(time.Until(end), time.Minute), err // this machine's clock may stop, as in a suspend
}

// enter records a window and adds its job, unless another process has. On PostgreSQL that is one statement, or a process
// that stalled between the two would keep all the others waiting for the record.
func (q *databaseQueue) enter(ctx context.Context, key string, window int64, j Job) error {
	if q.postgres {
		first, err := q.affects(ctx, q.sql.enterAndAdd, key, window, j.Kind, j.Args, j.MaxAttempts)
		if first {
			q.changed.fire()
		}
		return err
	}
	return q.db.InTx(ctx, nil, func(ctx context.Context) error {
		if first, err := q.affects(ctx, q.sql.enter, key, window); !first {
			return err
		}
		return q.add(ctx, q.db, j, when{})
	})
}

func (q *databaseQueue) next(ctx context.Context, kinds []string) (time.Duration, error) {
	var wait sql.NullInt64
	if err := q.db.GetContext(ctx, &wait, q.sql.next, list(q, kinds)); err != nil || !wait.Valid {
		return never, err
	}
	return time.Duration(min(wait.Int64, never.Milliseconds())) * time.Millisecond, nil
}

func (q *databaseQueue) claim(ctx context.Context, by claimant, kinds []string, n int) (jobs []Job, err error) {
	err = q.db.SelectContext(ctx, &jobs, q.sql.claim, list(q, kinds), n, by.token, millis(by.timeout))
	return jobs, err
}

func (q *databaseQueue) renew(ctx context.Context, by claimant, ids []int64) (kept []int64, err error) {
	err = q.db.SelectContext(ctx, &kept, q.sql.renew, list(q, ids), by.token, millis(by.timeout))
	return kept, err
}

func (q *databaseQueue) finish(ctx context.Context, by claimant, ids []int64) error {
	_, err := q.db.ExecContext(ctx, q.sql.finish, list(q, ids), by.token)
	return err
}

func (q *databaseQueue) release(ctx context.Context, by claimant, id int64, v verdict) error {
	_, err := q.db.ExecContext(ctx, q.sql.release, id, by.token, v.ran, v.failed, millis(v.delay), v.text)
	return err
}

func (q *databaseQueue) Failed(ctx context.Context, afterID int64, limit int) (jobs []Job, err error) {
	err = q.db.SelectContext(lease.Primary(ctx), &jobs, q.sql.failed, afterID, max(limit, 0))
	return jobs, err
}

func (q *databaseQueue) Retry(ctx context.Context, id int64) error {
	err := q.changeFailed(ctx, q.sql.retry, id)
	if err == nil {
		q.db.AfterCommit(ctx, q.changed.fire)
	}
	return err
}

func (q *databaseQueue) Discard(ctx context.Context, id int64) error {
	return q.changeFailed(ctx, q.sql.discard, id)
}

func (q *databaseQueue) changeFailed(ctx context.Context, query string, id int64) error {
	if found, err := q.affects(ctx, query, id); found || err != nil {
		return err
	}
	return ErrNotFound
}

// affects reports whether a statement changed a row.
func (q *databaseQueue) affects(ctx context.Context, query string, args ...any) (bool, error) {
	result, err := q.db.ExecContext(ctx, query, args...)
	if err != nil {
		return false, err
	}
	n, err := result.RowsAffected()
	return n > 0, err
}
