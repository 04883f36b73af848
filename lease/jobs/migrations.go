package jobs

import "fmt"

// migrations returns the scripts that make the tables. The format is the number of them that have run, so what a released script does
// never changes. A release refuses tables of a later format than its own. In a script, {schema} stands for the schema with its dot.
//
// Times are milliseconds since 1970 on the database's clock. A job may be claimed once its due time has passed. A claim
// moves due to the claim's own end, so taking over from a dead process is just another claim. It also sets was_due, and a job
// holds its unique key only while that is null. A failed job has no due time, and a finished one is deleted.
func migrations(postgres bool) []string {
	serial, toFormat3 := "INTEGER PRIMARY KEY AUTOINCREMENT", sqliteFormat3
	if postgres {
		serial, toFormat3 = "BIGINT GENERATED ALWAYS AS IDENTITY PRIMARY KEY", postgresFormat3
	}
	return []string{fmt.Sprintf(format1, serial), format2, toFormat3}
}

const format1 = `
CREATE TABLE {schema}dblease_jobs_format (version INTEGER NOT NULL);
INSERT INTO {schema}dblease_jobs_format VALUES (1);
CREATE TABLE {schema}dblease_jobs (
	id           %s,
	kind         TEXT NOT NULL,
	args         TEXT NOT NULL,
	attempts     INTEGER NOT NULL DEFAULT 0,
	max_attempts INTEGER NOT NULL,
	due          BIGINT,
	was_due      BIGINT,
	claim        TEXT,
	error        TEXT NOT NULL DEFAULT ''
);
CREATE INDEX dblease_jobs_due ON {schema}dblease_jobs (kind, due, id);
CREATE INDEX dblease_jobs_failed ON {schema}dblease_jobs (id) WHERE due IS NULL;
CREATE TABLE {schema}dblease_jobs_windows (schedule TEXT PRIMARY KEY, started BIGINT NOT NULL)`

const format2 = `
ALTER TABLE {schema}dblease_jobs ADD priority BIGINT NOT NULL DEFAULT 0;
ALTER TABLE {schema}dblease_jobs ADD unique_key TEXT;
ALTER TABLE {schema}dblease_jobs ADD carried TEXT NOT NULL DEFAULT '';
ALTER TABLE {schema}dblease_jobs_format ADD revision INTEGER NOT NULL DEFAULT 2`

const postgresFormat3 = `
ALTER TABLE {schema}dblease_jobs ADD trace TEXT NOT NULL DEFAULT '';
UPDATE {schema}dblease_jobs SET unique_key = unique_key || encode(sha256(convert_to(carried, 'UTF8')), 'hex')
	WHERE unique_key IS NOT NULL AND was_due IS NULL;
ALTER TABLE {schema}dblease_jobs_format DROP revision;
UPDATE {schema}dblease_jobs_format SET version = 3`

// To drop a column, SQLite checks every view and trigger, so a broken one of the user's would stop the upgrade.
const sqliteFormat3 = `
ALTER TABLE dblease_jobs ADD trace TEXT NOT NULL DEFAULT '';
UPDATE dblease_jobs SET unique_key = unique_key || '/' || carried WHERE unique_key IS NOT NULL AND was_due IS NULL;
DROP TABLE dblease_jobs_format;
CREATE TABLE dblease_jobs_format (version INTEGER NOT NULL);
INSERT INTO dblease_jobs_format VALUES (3)`

// readFormat gives the format of tables that exist. Format 2 left version at 1, and is known by its column revision. Where there is no
// such column, the name means the outer one.
const readFormat = `
SELECT (SELECT CASE WHEN version = 1 THEN revision ELSE version END FROM {schema}dblease_jobs_format)
FROM (SELECT 1 AS revision) AS first`

// index is one of those that are built apart from the scripts, since a large table must stay in use meanwhile.
type index struct{ sort, name, columns string }

// Adding 0 to a column makes an index serve only the statements that do the same, so that a planner cannot pick a wrong one.
func indexes() []index {
	return []index{
		{"INDEX", "dblease_jobs_rank", "(kind, priority, (due + 0), id)"},
		{"INDEX", "dblease_jobs_front", "((priority + 0), (due + 0), id)"},
		{"UNIQUE INDEX", "dblease_jobs_unique", "(unique_key) WHERE unique_key IS NOT NULL AND was_due IS NULL"},
	}
}

func (i index) create(how string) string {
	return fmt.Sprintf("CREATE %s %s %s ON {schema}dblease_jobs %s", i.sort, how, i.name, i.columns)
}
