CREATE TABLE dblease_jobs_format (version INTEGER NOT NULL);
INSERT INTO dblease_jobs_format VALUES (1);
CREATE TABLE dblease_jobs (
	id           BIGINT GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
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
CREATE TABLE dblease_jobs_windows (schedule TEXT PRIMARY KEY, started BIGINT NOT NULL);
INSERT INTO dblease_jobs (kind, args, attempts, max_attempts, due, was_due, claim, error) VALUES
	('a', '"waiting"', 0, 20, 1700000000000, NULL, NULL, ''),
	('a', '"abandoned"', 1, 20, 1700000060000, 1700000000000, 'DEAD', ''),
	('a', '"failed"', 20, 20, NULL, 1700000000000, NULL, 'why');
INSERT INTO dblease_jobs_windows VALUES
	('a every 24000h0m0s with 72d36bf1dbb2a618d9e88ab671e1e655d503f4b3ab0ffd20277c24a83a226047', 8640000000000);
ALTER TABLE dblease_jobs ADD priority BIGINT NOT NULL DEFAULT 0;
ALTER TABLE dblease_jobs ADD unique_key TEXT;
ALTER TABLE dblease_jobs ADD carried TEXT NOT NULL DEFAULT '';
ALTER TABLE dblease_jobs_format ADD revision INTEGER NOT NULL DEFAULT 2;
CREATE INDEX dblease_jobs_rank ON dblease_jobs (kind, priority, (due + 0), id);
CREATE UNIQUE INDEX dblease_jobs_unique ON dblease_jobs (unique_key) WHERE unique_key IS NOT NULL AND was_due IS NULL;
INSERT INTO dblease_jobs (kind, args, max_attempts, due, priority, carried, unique_key) VALUES
	('dblease carried: a', '"urgent"', 20, 1700000090000, 1, 'acme', '44d4dce15174a2246a656dbf6e52b9c010d583c69744df0a735f75fc70e66372');
