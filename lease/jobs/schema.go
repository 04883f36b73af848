package jobs

import (
	"context"
	"database/sql"
	"fmt"
	"strings"

	"github.com/dblease/dblease/internal/dburl"
	"github.com/dblease/dblease/lease"
)

// migrations returns the scripts that make the tables. The format version is the number of them that have run, so a
// released script never changes.
//
// Times are milliseconds since 1970 on the database's clock. A job may be claimed once its due time has passed. A claim
// moves due to the claim's own end, so taking over from a dead process is just another claim. A failed job has no due
// time, and a finished one is deleted.
func migrations() []string {
	return []string{`
CREATE TABLE {schema}dblease_jobs_format (version INTEGER NOT NULL);
INSERT INTO {schema}dblease_jobs_format VALUES (0);
CREATE TABLE {schema}dblease_jobs (
	id           {serial},
	kind         TEXT NOT NULL,
	args         TEXT NOT NULL,
	attempts     INTEGER NOT NULL DEFAULT 0,
	max_attempts INTEGER NOT NULL,
	due          BIGINT,
	was_due      BIGINT,
	claim        TEXT,
	error        TEXT NOT NULL DEFAULT ''
);
CREATE INDEX dblease_jobs_due ON dblease_jobs (kind, due, id);
CREATE INDEX dblease_jobs_failed ON dblease_jobs (id) WHERE due IS NULL;
CREATE TABLE {schema}dblease_jobs_windows (schedule TEXT PRIMARY KEY, started BIGINT NOT NULL)`,
	}
}

// dialect fills in the parts of a statement that differ between the backends. {first} picks the $2 oldest due jobs of
// the kinds in $1. It reads each kind's own stretch of the index, so a backlog of other kinds costs it nothing.
func dialect(postgres bool, schema string) *strings.Replacer {
	if postgres {
		const now = "floor(date_part('epoch', statement_timestamp()) * 1000)::bigint"
		return strings.NewReplacer("{schema}", schema, "{serial}", "BIGINT GENERATED ALWAYS AS IDENTITY PRIMARY KEY",
			"{now}", now, "{max}", "greatest", "{ids}", "= ANY ($1::bigint[])", "{kinds}", "unnest($1::text[]) AS k (value)",
			"{first}", `= ANY (ARRAY(SELECT j.id FROM unnest($1::text[]) AS k (value), LATERAL (
				SELECT id, due FROM `+schema+`dblease_jobs WHERE kind = k.value AND due <= `+now+`
				ORDER BY due, id LIMIT $2 FOR UPDATE SKIP LOCKED) AS j ORDER BY j.due, j.id LIMIT $2))`)
	}
	const now = "CAST(round(unixepoch('subsec') * 1000) AS INTEGER)"
	return strings.NewReplacer("{schema}", "", "{serial}", "INTEGER PRIMARY KEY AUTOINCREMENT",
		"{now}", now, "{max}", "max", "{ids}", "IN (SELECT value FROM json_each($1))", "{kinds}", "json_each($1) AS k",
		"{first}", `IN (SELECT j.id FROM json_each($1) AS k CROSS JOIN dblease_jobs AS j ON j.id IN (
			SELECT id FROM dblease_jobs WHERE kind = k.value AND due <= `+now+`
			ORDER BY due, id LIMIT $2) ORDER BY j.due, j.id LIMIT $2)`)
}

// migrate brings the tables to the current format, and returns the dialect for them. Processes take turns at it.
func migrate(ctx context.Context, db *lease.DB) (words *strings.Replacer, err error) {
	// A stricter level would hide what the process before has committed.
	err = db.InTx(ctx, &sql.TxOptions{Isolation: sql.LevelReadCommitted}, func(ctx context.Context) error {
		postgres := db.Info().Backend == dburl.Postgres
		schema, exists, err := locate(ctx, db, postgres)
		if err != nil {
			return err
		}
		words = dialect(postgres, schema)
		scripts, version := migrations(), 0
		if exists {
			err = db.GetContext(ctx, &version, words.Replace("SELECT version FROM {schema}dblease_jobs_format"))
		}
		if version > len(scripts) || version < 0 {
			return fmt.Errorf("they have format version %d, and this release knows only up to %d; upgrade dblease",
				version, len(scripts))
		}
		for ; err == nil && version < len(scripts); version++ {
			_, err = db.ExecContext(ctx, words.Replace(
				fmt.Sprint(scripts[version], "; UPDATE {schema}dblease_jobs_format SET version = ", version+1)))
		}
		return err
	})
	if err != nil {
		return nil, fmt.Errorf("dblease: cannot use the job tables: %w", err)
	}
	return words, nil
}

// locate finds the tables, or where they will go. Statements name that schema, since Enqueue may run under a tenant's
// search path.
func locate(ctx context.Context, db *lease.DB, postgres bool) (schema string, exists bool, err error) {
	if !postgres {
		err = db.GetContext(ctx, &exists, "SELECT count(*) FROM sqlite_schema WHERE name = 'dblease_jobs_format'")
		return "", exists, err
	}
	const lockKey = 0x64626c65617365 // "dblease"
	if _, err := db.ExecContext(ctx, "SELECT pg_advisory_xact_lock($1)", int64(lockKey)); err != nil {
		return "", false, err
	}
	err = db.QueryRowContext(ctx, `SELECT coalesce(quote_ident(coalesce(found, current_schema())) || '.', ''), found IS NOT NULL
		FROM (SELECT (SELECT schemaname FROM pg_catalog.pg_tables WHERE tablename = 'dblease_jobs_format'
			AND schemaname = ANY (current_schemas(false))
			ORDER BY array_position(current_schemas(false), schemaname) LIMIT 1) AS found) AS t`).Scan(&schema, &exists)
	return schema, exists, err
}
