package jobs

import (
	"context"
	"database/sql"
	"strings"
	"time"
)

// This file is how a runner takes jobs from the database queue, and says what has become of them.

// fewKinds is how many kinds a claim can look at one by one for the cost of a look at the queue's front.
const fewKinds = 2

// storedKinds lists the values of the column kind that a runner wants, each with its room among n jobs.
func storedKinds(w wanted, n int) (kinds []string, rooms []int64) {
	for kind, room := range w.room {
		kinds = append(kinds, kind)
		rooms = append(rooms, int64(min(room, n)))
		if w.carried {
			kinds = append(kinds, carriedPrefix+kind)
			rooms = append(rooms, int64(min(room, n)))
		}
	}
	return kinds, rooms
}

func (q *databaseQueue) next(ctx context.Context, w wanted) (time.Duration, error) {
	var wait sql.NullInt64
	kinds, _ := storedKinds(w, 1)
	err := q.own(ctx, func(ctx context.Context) error {
		if q.postgres {
			return q.db.GetContext(ctx, &wait, q.sql.next.sql, kinds)
		}
		return q.db.GetContext(ctx, &wait, q.sql.next.sql, asJSON(kinds))
	})
	if err != nil || !wait.Valid {
		return never, q.sql.next.explain(err)
	}
	return time.Duration(min(wait.Int64, never.Milliseconds())) * time.Millisecond, nil
}

// claim has two ways to find jobs. The queue's front costs the same however many kinds there are, but may be full of jobs that this
// runner cannot take. Going by kind always works. On PostgreSQL the jobs that are done are finished by the statement that claims,
// which saves a round trip.
func (q *databaseQueue) claim(ctx context.Context, by claimant, w wanted, n int, done ...int64) (jobs []claimed, err error) {
	done = append([]int64{}, done...) // a nil slice would be NULL
	err = q.ownWrite(ctx, func(ctx context.Context) error {
		if !q.postgres {
			if _, err := byID[int64](ctx, q, q.sql.finish, done, by.token); err != nil {
				return err
			}
		}
		if len(w.room) > fewKinds && !w.thorough {
			var more bool
			jobs, more, err = q.claimFromFront(ctx, by, w, n, done)
			if err != nil || len(jobs) > 0 || !more {
				return err
			}
		}
		jobs, err = q.claimByKind(ctx, by, w, n, done)
		return err
	})
	if err != nil {
		return nil, err
	}
	return jobs, nil
}

// claimFromFront claims the wanted jobs among the first that are due. more is false if no others can be due.
func (q *databaseQueue) claimFromFront(ctx context.Context, by claimant, w wanted, n int, done []int64) (jobs []claimed, more bool, err error) {
	length := 2*n + 8 // other runners may be taking some of them
	front, err := rows[Job](ctx, q.db, q.sql.front, length)
	if err != nil {
		return nil, false, err
	}
	ids, taken := []int64{}, map[string]int{}
	for _, j := range front {
		kind, carries := strings.CutPrefix(j.Kind, carriedPrefix)
		if taken[kind] < w.room[kind] && (w.carried || !carries) {
			taken[kind]++
			ids = append(ids, j.ID)
		}
	}
	if q.postgres {
		jobs, err = rows[claimed](ctx, q.db, q.sql.claimByID, ids, by.token, millis(by.timeout), n, done)
	} else {
		jobs, err = byID[claimed](ctx, q, q.sql.claimByID, ids[:min(n, len(ids))], by.token, millis(by.timeout))
	}
	return jobs, len(front) == length || len(ids) > 0, err
}

func (q *databaseQueue) claimByKind(ctx context.Context, by claimant, w wanted, n int, done []int64) ([]claimed, error) {
	kinds, rooms := storedKinds(w, n)
	if q.postgres {
		return rows[claimed](ctx, q.db, q.sql.claimByKind, kinds, by.token, millis(by.timeout), n, rooms, done)
	}
	first, err := rows[int64](ctx, q.db, q.sql.firstByKind, asJSON(kinds), n, asJSON(rooms))
	if err != nil {
		return nil, err
	}
	return byID[claimed](ctx, q, q.sql.claimByID, first, by.token, millis(by.timeout))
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
func (q *databaseQueue) change(ctx context.Context, s statement, ids []int64, args ...any) (changed []int64, err error) {
	err = q.ownWrite(ctx, func(ctx context.Context) (err error) {
		changed, err = byID[int64](ctx, q, s, ids, args...)
		return err
	})
	return changed, err
}

// byID runs a statement whose first argument picks jobs, and returns its rows. On SQLite it runs once for each job.
func byID[T any](ctx context.Context, q *databaseQueue, s statement, ids []int64, args ...any) (all []T, err error) {
	args = append([]any{ids}, args...)
	if q.postgres {
		return rows[T](ctx, q.db, s, args...)
	}
	for _, id := range ids {
		args[0] = id
		some, err := rows[T](ctx, q.db, s, args...)
		if err != nil {
			return nil, err
		}
		all = append(all, some...)
	}
	return all, nil
}
