package jobs

import (
	"strings"
	"time"
)

// carriedPrefix starts the stored kind of a job that has carried data. A runner asks for jobs by their stored kinds, so one
// that could not restore the data never gets such a job.
const carriedPrefix = "dblease carried: "

// keyPatience is how long a due job waits for the transactions that have enqueued its duplicates before it gives up its key. It still
// waits for those, but later ones add a new job and so cannot hold it up. postgresStatements has this as 1000.
const keyPatience = time.Second

// statement is one of the database queue's statements.
type statement struct {
	sql   string
	needs string // the grants on PostgreSQL
}

// statements holds the database queue's SQL, in one backend's dialect. In a text, {schema} stands for the tables' schema with its
// dot, and {now} for the database's clock.
//
// A lane is one kind's jobs of one priority. The front is the first due jobs of the whole queue, whatever their kinds.
type statements struct {
	add, addMany, addUnique, addUniqueForID, addForID statement
	findDuplicate, findDuplicateID                    statement
	window, remember, enter, addScheduled             statement
	next, front, firstByKind, claimByKind, claimByID  statement
	renew, finish, release                            statement
	counts, failed, retry, dropKey, discard, exists   statement
}

// The grants that statements need.
const (
	toAdd       = "INSERT on dblease_jobs"
	toAddUnique = "INSERT, SELECT (unique_key, was_due) and UPDATE (unique_key) on dblease_jobs"
	toGetID     = "SELECT (id) on dblease_jobs, for the option ID, and "
	toRead      = "SELECT on dblease_jobs"
	toChange    = "SELECT and UPDATE on dblease_jobs"
	toRun       = "SELECT, UPDATE and DELETE on dblease_jobs"
	toSchedule  = "SELECT, INSERT and UPDATE on dblease_jobs_windows, and SELECT and INSERT on dblease_jobs"
)

// maker makes a statement by filling in {schema} and {now}.
type maker func(needs, text string) statement

func newStatements(postgres bool, schema string) statements {
	now, own := sqliteNow, sqliteStatements
	if postgres {
		now, own = postgresNow, postgresStatements
	}
	words := strings.NewReplacer("{schema}", schema, "{now}", now)
	with := func(needs, text string) statement { return statement{strings.TrimSpace(words.Replace(text)), needs} }
	s := own(with)
	s.addCommon(with)
	return s
}

// addCommon adds the statements that are the same on both backends.
func (s *statements) addCommon(with maker) {
	s.addForID = with(toGetID+toAdd, s.add.sql+" RETURNING id")
	s.addUniqueForID = with(toGetID+toAddUnique, s.addUnique.sql+" RETURNING id")

	s.window = with(toSchedule, `
		SELECT {now} AS now, (SELECT started FROM {schema}dblease_jobs_windows WHERE schedule = $1) AS entered`)

	s.remember = with(toSchedule, `
		INSERT INTO {schema}dblease_jobs_windows (schedule, started) VALUES ($1, $2) ON CONFLICT DO NOTHING`)

	s.counts = with(toRead, `
		SELECT replace(kind, 'dblease carried: ', '') AS kind,
			count(*) FILTER (WHERE due <= {now}) AS due,
			count(*) FILTER (WHERE due > {now} AND claim IS NULL) AS delayed,
			count(*) FILTER (WHERE due > {now} AND claim IS NOT NULL) AS running,
			count(*) FILTER (WHERE due IS NULL) AS failed,
			coalesce({now} - min(due) FILTER (WHERE due <= {now}), 0) * 1000000 AS oldest_due
		FROM {schema}dblease_jobs GROUP BY 1`)

	s.retry = with(toChange, `
		UPDATE {schema}dblease_jobs SET due = {now}, attempts = 0 WHERE id = $1 AND due IS NULL`)

	s.dropKey = with(toRun, `
		UPDATE {schema}dblease_jobs SET was_due = due WHERE id = $1 AND unique_key IS NOT NULL AND was_due IS NULL`)

	s.discard = with(toRun, `
		DELETE FROM {schema}dblease_jobs WHERE id = $1 AND (claim IS NULL OR due <= {now})`)

	s.exists = with(toRead, `
		SELECT EXISTS (SELECT 1 FROM {schema}dblease_jobs WHERE id = $1)`)
}
