package jobs

import (
	"context"
	"database/sql"
	"errors"
	"fmt"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/dblease/dblease/internal/testdb"
	"github.com/dblease/dblease/lease"
	"github.com/dblease/dblease/pool"
)

// These are the statements of the release that knows only format 1. Like the files in testdata, they never change.
const (
	oldVersion = `SELECT version FROM {schema}dblease_jobs_format`
	oldAdd     = `INSERT INTO {schema}dblease_jobs (kind, args, max_attempts, due) VALUES ($1, $2, $3, {max}({now} + $4, $5))`
	oldNext    = `SELECT min((SELECT min(due) FROM {schema}dblease_jobs WHERE kind = k.value)) - {now} FROM {kinds}`
	oldClaim   = `UPDATE {schema}dblease_jobs SET claim = $3, was_due = CASE WHEN claim = $3 THEN was_due ELSE due END,
		due = {now} + $4, attempts = CASE WHEN claim = $3 THEN attempts ELSE attempts + 1 END
		WHERE id {first} RETURNING id, kind, args, attempts, max_attempts, error`
	oldRenew   = `UPDATE {schema}dblease_jobs SET due = {now} + $3 WHERE id {ids} AND claim = $2 RETURNING id`
	oldFinish  = `DELETE FROM {schema}dblease_jobs WHERE id {ids} AND claim = $2`
	oldRelease = `UPDATE {schema}dblease_jobs SET claim = NULL, error = coalesce(nullif($6, ''), error),
		attempts = CASE WHEN $3 THEN attempts ELSE attempts - 1 END,
		due = CASE WHEN $4 THEN NULL WHEN $3 THEN {now} + $5 ELSE was_due END WHERE id = $1 AND claim = $2`
	oldEnter = `INSERT INTO {schema}dblease_jobs_windows AS w (schedule, started) VALUES ($1, $2)
		ON CONFLICT (schedule) DO UPDATE SET started = excluded.started WHERE w.started < excluded.started`
	oldEnterAndAdd = `WITH entered AS (` + oldEnter + ` RETURNING 1)
		INSERT INTO {schema}dblease_jobs (kind, args, max_attempts, due) SELECT $3, $4, $5, {now} FROM entered`
)

func oldDialect(b testdb.Backend) *strings.Replacer {
	if b == testdb.Postgres {
		const now = "floor(date_part('epoch', statement_timestamp()) * 1000)::bigint"
		return strings.NewReplacer("{schema}", "public.",
			"{now}", now, "{max}", "greatest", "{ids}", "= ANY ($1::bigint[])", "{kinds}", "unnest($1::text[]) AS k (value)",
			"{first}", `= ANY (ARRAY(SELECT j.id FROM unnest($1::text[]) AS k (value), LATERAL (
				SELECT id, due FROM public.dblease_jobs WHERE kind = k.value AND due <= `+now+`
				ORDER BY due, id LIMIT $2 FOR UPDATE SKIP LOCKED) AS j ORDER BY j.due, j.id LIMIT $2))`)
	}
	const now = "CAST(round(unixepoch('subsec') * 1000) AS INTEGER)"
	return strings.NewReplacer("{schema}", "",
		"{now}", now, "{max}", "max", "{ids}", "IN (SELECT value FROM json_each($1))", "{kinds}", "json_each($1) AS k",
		"{first}", `IN (SELECT j.id FROM json_each($1) AS k CROSS JOIN dblease_jobs AS j ON j.id IN (
			SELECT id FROM dblease_jobs WHERE kind = k.value AND due <= `+now+`
			ORDER BY due, id LIMIT $2) ORDER BY j.due, j.id LIMIT $2)`)
}

// oldProcess sends what a process of that release sends. It has one connection, whose prepared statements outlast the upgrade.
type oldProcess struct {
	*fixture
	backend testdb.Backend
	window  int64
}

func newOldProcess(t *testing.T, b testdb.Backend, url string) *oldProcess {
	return &oldProcess{fixture: &fixture{t: t, DB: connect(t, pool.Config{URL: url, Size: 1})}, backend: b}
}

func (o *oldProcess) sql(text string) string { return oldDialect(o.backend).Replace(text) }

func (o *oldProcess) exec(text string, args ...any) error {
	_, err := o.Exec(o.sql(text), args...)
	return err
}

func oldList[T string | int64](o *oldProcess, value T) any {
	if o.backend == testdb.Postgres {
		return []T{value}
	}
	return asJSON([]T{value})
}

func (o *oldProcess) claim(kind string) (jobs []Job, err error) {
	err = o.Select(&jobs, o.sql(oldClaim), oldList(o, kind), 9, "old", time.Hour.Milliseconds())
	return jobs, err
}

// restart makes the check with which that release starts.
func (o *oldProcess) restart() error {
	return o.InTx(o.t.Context(), &sql.TxOptions{Isolation: sql.LevelReadCommitted}, func(ctx context.Context) error {
		var version int
		_, err := o.ExecContext(ctx, o.backend.Pick("SELECT 1", fmt.Sprintf("SELECT pg_advisory_xact_lock(%d)", 0x64626c65617365)))
		err = errors.Join(err, o.GetContext(ctx, &version, o.sql(oldVersion)))
		if err == nil && version != 1 {
			return fmt.Errorf("the tables have format version %d", version)
		}
		return err
	})
}

// work adds a job and a recurring one, and takes each through a renewal and a failed attempt to its end.
func (o *oldProcess) work() error {
	o.window++
	err := o.exec(oldAdd, "old", "0", 20, 0, 0)
	if o.backend == testdb.Postgres {
		err = errors.Join(err, o.exec(oldEnterAndAdd, "old", o.window, "old", "0", 20))
	} else {
		err = errors.Join(err, o.exec(oldEnter, "old", o.window), o.exec(oldAdd, "old", "0", 20, 0, 0))
	}
	for attempt := 1; attempt <= 2 && err == nil; attempt++ {
		err = o.Get(new(int64), o.sql(oldNext), oldList(o, "old"))
		jobs, claimErr := o.claim("old")
		if len(jobs) != 2 {
			return errors.Join(claimErr, fmt.Errorf("attempt %d has claimed %v", attempt, jobs))
		}
		for _, j := range jobs {
			err = errors.Join(err, o.Get(new(int64), o.sql(oldRenew), oldList(o, j.ID), "old", time.Hour.Milliseconds()))
			if attempt == 1 {
				err = errors.Join(err, o.exec(oldRelease, j.ID, "old", true, false, 0, "why"))
			} else {
				err = errors.Join(err, o.exec(oldFinish, oldList(o, j.ID), "old"))
			}
		}
	}
	return err
}

func TestAProcessOfFormat1WorksThroughTheUpgrade(t *testing.T) {
	testdb.Each(t, func(t *testing.T, b testdb.Backend) {
		url, ctx := stored(t, b, 1), t.Context()
		old := newOldProcess(t, b, url)
		require.NoError(t, errors.Join(old.restart(), old.work(),
			old.exec(oldAdd, "b", `"delayed"`, 20, time.Hour.Milliseconds(), 0), old.exec(oldAdd, "b", `"running"`, 20, 0, 0)))
		running, err := old.claim("b")
		require.NoError(t, err)
		rows := func() (all []string) {
			require.NoError(t, old.Select(&all, `SELECT id || kind || args || attempts || max_attempts || coalesce(due, -1) ||
				coalesce(was_due, -1) || coalesce(claim, '') || error FROM dblease_jobs
				UNION ALL SELECT schedule || started FROM dblease_jobs_windows WHERE schedule <> 'old' ORDER BY 1`))
			return all
		}
		before := rows()
		require.Len(t, before, 6)

		// On PostgreSQL a concurrent build cannot end while an older snapshot is open.
		snapshot := connect(t, pool.Config{URL: url}).MustBeginTx(ctx, &sql.TxOptions{Isolation: sql.LevelSerializable, ReadOnly: true})
		defer func() { _ = snapshot.Rollback() }()
		snapshot.MustExec("SELECT 1")
		altered, upgraded, worked := make(chan struct{}, 1), make(chan error, 1), make(chan error, 1)
		paused, resume := context.WithCancel(ctx)
		defer resume()
		f := &fixture{t: t, DB: connect(t, pool.Config{URL: url}, lease.WithObserver(func(_ context.Context, e lease.Event) {
			if strings.Contains(e.SQL(), "ALTER TABLE") && paused.Err() == nil {
				altered <- struct{}{}
				<-paused.Done()
			}
		}))}
		go func() {
			var err error
			f.queue, err = NewDatabaseQueue(ctx, f.DB)
			upgraded <- err
		}()
		receive(t, altered)
		go func() { worked <- old.work() }()
		testdb.Until(t, "the old process waits for the new columns", func() bool { return old.waitsWith("INSERT") })
		resume()
		require.NoError(t, receive(t, worked))
		if b == testdb.Postgres {
			old.await("pg_stat_progress_create_index WHERE datname = current_database() AND phase = 'waiting for old snapshots'", 1)
			require.NoError(t, errors.Join(old.restart(), old.work()))
		}
		require.NoError(t, errors.Join(snapshot.Rollback(), receive(t, upgraded)))
		require.NoError(t, errors.Join(old.restart(), old.work()))
		require.Equal(t, before, rows())
		require.Equal(t, []Count{{Kind: "a", Due: 2, Failed: 1}, {Kind: "b", Delayed: 1, Running: 1}}, f.counts())

		// It finishes the job that it has held throughout. It runs the new release's jobs, but none with carried data.
		require.NoError(t, old.exec(oldFinish, oldList(old, running[0].ID), "old"))
		r := f.runner(Config{})
		carryTenant(r)
		kind, tenant := echo(r, "b", nil), as(ctx, "acme")
		require.NoError(t, errors.Join(kind.Enqueue(tenant, "one"), kind.Enqueue(tenant, "unique", Unique("acme")),
			kind.EnqueueMany(tenant, []string{"many", "more"}), kind.Enqueue(ctx, "plain", Unique("key"), Priority(1))))
		running, err = old.claim("b")
		require.NoError(t, err)
		require.Len(t, running, 1)
		require.Equal(t, `"plain"`, running[0].Args)
		require.NoError(t, kind.Enqueue(ctx, "the old claim has freed the key", Unique("key")))
		require.Equal(t, Count{Kind: "b", Due: 5, Delayed: 1, Running: 1}, f.counts()[1])
	})
}
