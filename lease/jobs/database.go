package jobs

import (
	"context"
	"database/sql"
	"encoding/json"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/jmoiron/sqlx"

	dberrors "github.com/dblease/dblease/errors"
	"github.com/dblease/dblease/lease"
	"github.com/dblease/dblease/lease/internal/core"
)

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
	q := &databaseQueue{db: db, postgres: t.postgres, sql: newStatements(t.postgres, t.schema)}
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
	return q.db.Run(&core.Own{Context: ctx}, core.JobRunner, func(ctx context.Context) error {
		ctx = &core.Own{Context: ctx, Settings: q.planner}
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

// rows runs a statement, and returns its rows.
func rows[T any](ctx context.Context, db *lease.DB, s statement, args ...any) ([]T, error) {
	all, err := lease.Select[T](ctx, db, s.sql, args...)
	return all, s.explain(err)
}

// affects runs a statement, and reports whether it changed or found a row.
func affects(ctx context.Context, in sqlx.ExecerContext, s statement, args ...any) (bool, error) {
	result, err := in.ExecContext(ctx, s.sql, args...)
	if err != nil {
		return false, s.explain(err)
	}
	n, err := result.RowsAffected()
	return n > 0, err
}

// notAllowed is PostgreSQL's code for a missing privilege.
const notAllowed = "42501"

// explain names the grants that the statement needs, if it has failed for lack of one.
func (s statement) explain(err error) error {
	if dberrors.Code(err) == notAllowed && strings.Contains(err.Error(), "dblease_jobs") {
		return fmt.Errorf("dblease: this role lacks a grant; it needs %s: %w", s.needs, err)
	}
	return err
}

// Counts takes a named lease if ctx has none, so that a program which polls it for metrics makes no traces.
func (q *databaseQueue) Counts(ctx context.Context) (counts []Count, err error) {
	err = q.db.Run(lease.Primary(ctx), core.JobRunner, func(ctx context.Context) error {
		counts, err = rows[Count](ctx, q.db, q.sql.counts)
		return err
	})
	slices.SortFunc(counts, byKind)
	return counts, err
}

func (q *databaseQueue) Failed(ctx context.Context, afterID int64, limit int) ([]Job, error) {
	return rows[Job](lease.Primary(ctx), q.db, q.sql.failed, afterID, max(limit, 0))
}

func (q *databaseQueue) Retry(ctx context.Context, id int64) error {
	found, err := affects(ctx, q.db, q.sql.retry, id)
	if err != nil {
		return err
	}
	if !found {
		return ErrNotFound
	}
	q.db.AfterCommit(ctx, q.changed.fire)
	return nil
}

func (q *databaseQueue) Discard(ctx context.Context, id int64) error {
	return q.db.InTx(ctx, nil, func(ctx context.Context) error { return q.discard(ctx, id) })
}

func (q *databaseQueue) discard(ctx context.Context, id int64) error {
	// While the job has its key, a stream of duplicates could keep it locked for ever.
	if _, err := affects(ctx, q.db, q.sql.dropKey, id); err != nil {
		return err
	}
	if found, err := affects(ctx, q.db, q.sql.discard, id); found || err != nil {
		return err
	}
	exists, err := rows[bool](ctx, q.db, q.sql.exists, id)
	if err != nil {
		return err
	}
	if exists[0] {
		return ErrRunning
	}
	return ErrNotFound
}
