package jobs

import (
	"cmp"
	"context"
	"database/sql"
	"encoding/json"
	"errors"
	"slices"
	"time"

	"github.com/jmoiron/sqlx"

	"github.com/dblease/dblease/lease"
	"github.com/dblease/dblease/lease/internal/core"
)

// ownName is the name under which a runner's own statements are reported.
const ownName = "dblease job runner"

// databaseQueue never changes, apart from its signal.
type databaseQueue struct {
	db       *lease.DB
	postgres bool
	planner  map[string]string // the settings of the runner's own statements
	strict   bool              // the default isolation level is above read committed
	changed  signal
	sql      statements
}

// NewDatabaseQueue returns a queue in the table dblease_jobs, which all processes on the database share. It creates or
// migrates its tables, and refuses those of a newer release.
func NewDatabaseQueue(ctx context.Context, db *lease.DB) (Queue, error) {
	t, err := migrate(ctx, db)
	if err != nil {
		return nil, err
	}
	q := &databaseQueue{db: db, postgres: t.postgres, sql: newStatements(t.words)}
	if q.postgres {
		q.planner = plannerSettings()
		if err := db.GetContext(ctx, &q.strict, "SELECT current_setting('default_transaction_isolation') NOT LIKE 'read%'"); err != nil {
			return nil, err
		}
	}
	return q, nil
}

func (q *databaseQueue) changes() *signal { return &q.changed }

func (q *databaseQueue) stranded() int { return 0 }

// list makes one argument of many values.
func (q *databaseQueue) list(values []string) any {
	if q.postgres {
		return values
	}
	return asJSON(values)
}

func asJSON[T string | int64](values []T) string {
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

// own runs one of the runner's statements. They are written for read committed, and would conflict at a stricter level.
func (q *databaseQueue) own(ctx context.Context, send func(context.Context) error) error {
	return q.db.Run(&core.Own{Context: ctx}, ownName, func(ctx context.Context) error {
		ctx = (&core.Own{Context: ctx, Settings: q.planner})
		if q.strict {
			return q.db.InTx(ctx, &sql.TxOptions{Isolation: sql.LevelReadCommitted}, func(ctx context.Context) error {
				return send(&core.Own{Context: ctx, Settings: q.planner}) // a statement's settings must be its transaction's
			})
		}
		return send(ctx)
	})
}

// ownWrite is own for a change, which is one statement on PostgreSQL and one transaction on SQLite.
func (q *databaseQueue) ownWrite(ctx context.Context, send func(context.Context) error) error {
	if q.postgres {
		return q.own(ctx, send)
	}
	return q.own(ctx, func(ctx context.Context) error { return q.db.InTx(ctx, nil, send) })
}

func (q *databaseQueue) add(ctx context.Context, _ *lease.DB, b batch) (err error) {
	switch parts := split(b.args); {
	case len(parts) == 1:
		err = q.insert(ctx, cmp.Or[sqlx.ExecerContext](b.tx, q.db), b, parts)
	case b.tx == nil:
		err = q.db.InTx(ctx, nil, func(ctx context.Context) error { return q.insert(ctx, q.db, b, parts) })
	default:
		_, err = b.tx.ExecContext(ctx, "SAVEPOINT dblease_jobs")
		if err != nil {
			return err
		}
		end := "RELEASE dblease_jobs"
		err = q.insert(ctx, b.tx, b, parts)
		if err != nil {
			end = "ROLLBACK TO dblease_jobs; " + end
		}
		_, endErr := b.tx.ExecContext(context.WithoutCancel(ctx), end)
		err = errors.Join(err, endErr)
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

func (q *databaseQueue) insert(ctx context.Context, into sqlx.ExecerContext, b batch, parts [][]string) error {
	kind := b.kind
	if b.carried != "" {
		kind = carriedPrefix + kind
	}
	for _, part := range parts {
		query, args := q.sql.add, []any{kind, part[0], b.attempts, millis(b.delay), b.at.UnixMilli() + 1, b.priority, b.carried}
		if b.key != "" {
			query, args = q.sql.addUnique, append(args, b.key)
		} else if len(part) > 1 {
			query = q.sql.addMany
			args[1] = asJSON(part)
		}
		if _, err := into.ExecContext(ctx, query, args...); err != nil {
			return err
		}
	}
	return nil
}

// beat goes by the database's clock alone. The record of a window outlives its job, so a slow process finds it.
func (q *databaseQueue) beat(ctx context.Context, _ *lease.DB, s *schedule) (time.Duration, error) {
	var clock struct {
		Now     int64 `db:"now"`
		Entered int64 `db:"entered"`
	}
	if err := q.own(ctx, func(ctx context.Context) error { return q.db.GetContext(ctx, &clock, q.sql.window, s.name) }); err != nil {
		return 0, err
	}
	now, asked := time.UnixMilli(clock.Now), time.Now()
	started, next := s.window(now)
	if !started.IsZero() && clock.Entered < started.UnixMilli() {
		if err := q.enter(ctx, s, started.UnixMilli()); err != nil {
			return 0, err
		}
		q.changed.fire()
	}
	s.coming = next
	return min(next.Sub(now)-time.Since(asked), longestNap), nil
}

// enter records a window and adds its job, unless another process has. On PostgreSQL that is one statement, or a process
// that stalled between the two would keep all the others waiting for the record.
func (q *databaseQueue) enter(ctx context.Context, s *schedule, window int64) error {
	b := s.batch
	return q.ownWrite(ctx, func(ctx context.Context) error {
		if q.postgres {
			_, err := q.db.ExecContext(ctx, q.sql.enterAndAdd, s.name, window, b.kind, b.args[0], b.attempts, b.key)
			return err
		}
		if first, err := q.affects(ctx, q.sql.enter, s.name, window); !first {
			return err
		}
		_, err := q.db.ExecContext(ctx, q.sql.addScheduled, b.kind, b.args[0], b.attempts, b.key)
		return err
	})
}

// storedKinds lists the values of the column kind that a runner wants, each with its room.
func storedKinds(w wanted) (kinds []string, rooms []int64) {
	for kind, room := range w.room {
		kinds, rooms = append(kinds, kind), append(rooms, int64(room))
		if w.carried {
			kinds, rooms = append(kinds, carriedPrefix+kind), append(rooms, int64(room))
		}
	}
	return kinds, rooms
}

func (q *databaseQueue) next(ctx context.Context, w wanted) (time.Duration, error) {
	var wait sql.NullInt64
	kinds, _ := storedKinds(w)
	err := q.own(ctx, func(ctx context.Context) error { return q.db.GetContext(ctx, &wait, q.sql.next, q.list(kinds)) })
	if err != nil || !wait.Valid {
		return never, err
	}
	return time.Duration(min(wait.Int64, never.Milliseconds())) * time.Millisecond, nil
}

// claim finishes the jobs that are done in the same commit. On PostgreSQL it is one statement, which saves round trips.
func (q *databaseQueue) claim(ctx context.Context, by claimant, w wanted, n int, done ...int64) (jobs []claimed, err error) {
	kinds, rooms := storedKinds(w)
	err = q.ownWrite(ctx, func(ctx context.Context) error {
		if q.postgres {
			return q.db.SelectContext(ctx, &jobs, q.sql.claim, kinds, by.token, millis(by.timeout), n, rooms, append([]int64{}, done...))
		}
		var first []int64
		_, err = byID[int64](ctx, q, q.sql.finish, done, by.token)
		if err == nil {
			err = q.db.SelectContext(ctx, &first, q.sql.first, asJSON(kinds), n, asJSON(rooms))
		}
		if err == nil {
			jobs, err = byID[claimed](ctx, q, q.sql.claim, first, by.token, millis(by.timeout))
		}
		return err
	})
	if err != nil {
		return nil, err
	}
	return jobs, nil
}

func (q *databaseQueue) renew(ctx context.Context, by claimant, ids []int64) ([]int64, error) {
	return q.change(ctx, q.sql.renew, ids, by.token, millis(by.timeout))
}

func (q *databaseQueue) finish(ctx context.Context, by claimant, ids []int64) error {
	_, err := q.change(ctx, q.sql.finish, ids, by.token)
	return err
}

func (q *databaseQueue) release(ctx context.Context, by claimant, id int64, v verdict) error {
	_, err := q.change(ctx, q.sql.release, []int64{id}, by.token, v.ran, v.failed, millis(v.delay), v.text, v.ran || v.snoozed)
	return err
}

// change runs one of the runner's statements on some jobs, and returns those that it changed.
func (q *databaseQueue) change(ctx context.Context, query string, ids []int64, args ...any) (changed []int64, err error) {
	err = q.ownWrite(ctx, func(ctx context.Context) (err error) {
		changed, err = byID[int64](ctx, q, query, ids, args...)
		return err
	})
	return changed, err
}

// byID runs a statement whose first argument picks jobs, and returns its rows. On SQLite it runs once for each job.
func byID[T any](ctx context.Context, q *databaseQueue, query string, ids []int64, args ...any) (all []T, err error) {
	args = append([]any{ids}, args...)
	if q.postgres {
		err = q.db.SelectContext(ctx, &all, query, args...)
		return all, err
	}
	for _, id := range ids {
		var rows []T
		args[0] = id
		if err := q.db.SelectContext(ctx, &rows, query, args...); err != nil {
			return nil, err
		}
		all = append(all, rows...)
	}
	return all, nil
}

func (q *databaseQueue) Counts(ctx context.Context) (counts []Count, err error) {
	err = q.db.SelectContext(lease.Primary(ctx), &counts, q.sql.counts)
	slices.SortFunc(counts, byKind)
	return counts, err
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
