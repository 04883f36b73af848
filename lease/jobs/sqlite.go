package jobs

// The sum takes away the type affinity of the CAST, with which a comparison cannot use an index on an expression.
const sqliteNow = "(CAST(round(unixepoch('subsec') * 1000) AS INTEGER) + 0)"

// sqliteStatements names an index, or else picks one row by its ID. For a list of IDs or a join, SQLite would scan a table that it
// believes to be small.
func sqliteStatements(with maker) (s statements) {
	s.add = with(toAdd, `
		INSERT INTO dblease_jobs (kind, args, max_attempts, due, priority, carried, trace)
		VALUES ($1, $2, $3, max({now} + $4, $5), $6, $7, $8)`)

	s.addMany = with(toAdd, `
		INSERT INTO dblease_jobs (kind, args, max_attempts, due, priority, carried, trace)
		SELECT $1, a.value, $3, max({now} + $4, $5), $6, $7, $8 FROM json_each($2) AS a ORDER BY a.key`)

	s.addUnique = with(toAddUnique, `
		INSERT INTO dblease_jobs (kind, args, max_attempts, due, priority, carried, trace, unique_key)
		VALUES ($1, $2, $3, max({now} + $4, $5), $6, $7, $8, $9)
		ON CONFLICT (unique_key) WHERE unique_key IS NOT NULL AND was_due IS NULL DO NOTHING`)

	s.findDuplicateID = with(toAddUnique, `
		SELECT id FROM dblease_jobs INDEXED BY dblease_jobs_unique WHERE unique_key = $1 AND was_due IS NULL`)

	s.enter = with(toSchedule, `
		INSERT INTO dblease_jobs_windows AS w (schedule, started) VALUES ($1, $2)
		ON CONFLICT (schedule) DO UPDATE SET started = excluded.started WHERE w.started < excluded.started`)

	s.addScheduled = with(toSchedule, `
		INSERT INTO dblease_jobs (kind, args, max_attempts, due, unique_key) VALUES ($1, $2, $3, {now}, $4)
		ON CONFLICT (unique_key) WHERE unique_key IS NOT NULL AND was_due IS NULL DO NOTHING`)

	s.next = with(toRun, `
		SELECT min((
			SELECT due FROM dblease_jobs INDEXED BY dblease_jobs_due WHERE kind = k.value AND due IS NOT NULL ORDER BY due LIMIT 1
		)) - {now} FROM json_each($1) AS k`)

	// This hops down the index from priority to priority, and reads the first $1 due jobs of each. SQLite has no LATERAL, so those
	// pass through a JSON array.
	s.front = with(toRun, `
		WITH RECURSIVE levels (priority) AS (
			SELECT (SELECT priority + 0 FROM dblease_jobs INDEXED BY dblease_jobs_front ORDER BY priority + 0 DESC LIMIT 1)
			UNION ALL
			SELECT (SELECT priority + 0 FROM dblease_jobs INDEXED BY dblease_jobs_front
				WHERE priority + 0 < l.priority ORDER BY priority + 0 DESC LIMIT 1)
			FROM levels AS l WHERE l.priority IS NOT NULL)
		SELECT j.value ->> 0 AS id, j.value ->> 1 AS kind FROM levels AS l, json_each((
			SELECT json_group_array(json_array(id, kind)) FROM (
				SELECT id, kind FROM dblease_jobs INDEXED BY dblease_jobs_front
				WHERE priority + 0 = l.priority AND due + 0 <= {now} ORDER BY due + 0, id LIMIT $1))) AS j
		LIMIT $1`)

	// This gives the first $2 jobs of the kinds in $1, of each no more than its room in $3. It hops down the index from lane to lane
	// and reads only the head of each, so its cost depends on the number of lanes, and not of jobs.
	s.firstByKind = with(toRun, `
		WITH RECURSIVE lanes (kind, room, priority) AS (
			SELECT k.value, $3 ->> k.key,
				(SELECT priority FROM dblease_jobs INDEXED BY dblease_jobs_rank WHERE kind = k.value ORDER BY priority DESC LIMIT 1)
			FROM json_each($1) AS k
			UNION ALL
			SELECT l.kind, l.room,
				(SELECT priority FROM dblease_jobs INDEXED BY dblease_jobs_rank
					WHERE kind = l.kind AND priority < l.priority ORDER BY priority DESC LIMIT 1)
			FROM lanes AS l WHERE l.priority IS NOT NULL),
		heads AS (
			SELECT j.value ->> 0 AS id, j.value ->> 1 AS due, l.kind, l.priority, l.room FROM lanes AS l, json_each((
				SELECT json_group_array(json_array(id, due)) FROM (
					SELECT id, due + 0 AS due FROM dblease_jobs INDEXED BY dblease_jobs_rank
					WHERE kind = l.kind AND priority = l.priority AND due + 0 <= {now} ORDER BY due + 0, id LIMIT $2))) AS j)
		SELECT id FROM (
			SELECT *, row_number() OVER (PARTITION BY replace(kind, 'dblease carried: ', '') ORDER BY priority DESC, due, id) AS place
			FROM heads)
		WHERE place <= room ORDER BY priority DESC, due, id LIMIT $2`)

	s.claimByID = with(toRun, `
		UPDATE dblease_jobs SET claim = $2, due = {now} + $3,
			was_due = CASE WHEN claim = $2 THEN was_due ELSE due END,
			attempts = CASE WHEN claim = $2 THEN attempts ELSE attempts + 1 END
		WHERE id = $1
		RETURNING id, replace(kind, 'dblease carried: ', '') AS kind, args, attempts, max_attempts, error, carried, trace`)

	s.renew = with(toRun, `
		UPDATE dblease_jobs SET due = {now} + $3 WHERE id = $1 AND claim = $2 RETURNING id`)

	s.finish = with(toRun, `
		DELETE FROM dblease_jobs WHERE id = $1 AND claim = $2 RETURNING id`)

	s.release = with(toRun, `
		UPDATE dblease_jobs SET claim = NULL, error = coalesce(nullif($6, ''), error),
			attempts = CASE WHEN $3 THEN attempts ELSE attempts - 1 END,
			due = CASE WHEN $4 THEN NULL WHEN $7 THEN {now} + $5 ELSE was_due END
		WHERE id = $1 AND claim = $2 RETURNING id`)

	s.failed = with(toRead, `
		SELECT id, replace(kind, 'dblease carried: ', '') AS kind, args, attempts, max_attempts, error
		FROM dblease_jobs INDEXED BY dblease_jobs_failed WHERE due IS NULL AND id > $1 ORDER BY id LIMIT $2`)

	return s
}
