package jobs

const postgresNow = "floor(date_part('epoch', statement_timestamp()) * 1000)::bigint"

// plannerSettings keep PostgreSQL on the indexes.
func plannerSettings() map[string]string {
	return map[string]string{
		"enable_seqscan": "off", "enable_bitmapscan": "off", "enable_sort": "off", "enable_incremental_sort": "off",
		"jit": "off", "plan_cache_mode": "force_generic_plan",
	}
}

// postgresStatements leaves the planner no choice, because the table swings between empty and huge and its statistics are often
// wrong. So rows are changed by their ctid, and each query has an ORDER BY that only one index can serve.
func postgresStatements(with maker) (s statements) {
	s.add = with(toAdd, `
		INSERT INTO {schema}dblease_jobs (kind, args, max_attempts, due, priority, carried, trace)
		VALUES ($1, $2, $3, greatest({now} + $4, $5), $6, $7, $8)`)

	s.addMany = with(toAdd, `
		INSERT INTO {schema}dblease_jobs (kind, args, max_attempts, due, priority, carried, trace)
		SELECT $1, a.value, $3, greatest({now} + $4, $5), $6, $7, $8
		FROM json_array_elements_text($2::text::json) WITH ORDINALITY AS a (value, place) ORDER BY a.place`)

	s.addUnique = with(toAddUnique, `
		INSERT INTO {schema}dblease_jobs (kind, args, max_attempts, due, priority, carried, trace, unique_key)
		VALUES ($1, $2, $3, greatest({now} + $4, $5), $6, $7, $8, $9)
		ON CONFLICT (unique_key) WHERE unique_key IS NOT NULL AND was_due IS NULL DO NOTHING`)

	// The weakest row lock keeps the job from starting until the transaction ends. It lets other transactions take the same lock, and
	// lets a runner take the job's key away. The key, in hex, is written into the text in place of {key}, so that the statement is planned
	// for the table's present size. It runs in the user's transaction, where plannerSettings cannot.
	s.findDuplicate = with(toAddUnique, `
		SELECT FROM {schema}dblease_jobs WHERE unique_key = '{key}' AND was_due IS NULL FOR KEY SHARE`)

	s.findDuplicateID = with(toGetID+toAddUnique, `
		SELECT id FROM {schema}dblease_jobs WHERE unique_key = '{key}' AND was_due IS NULL FOR KEY SHARE`)

	// This also adds the job, or a process that stalled between the two steps would keep all the others waiting for the record.
	s.enter = with(toSchedule, `
		WITH entered AS (
			INSERT INTO {schema}dblease_jobs_windows AS w (schedule, started) VALUES ($1, $2)
			ON CONFLICT (schedule) DO UPDATE SET started = excluded.started WHERE w.started < excluded.started
			RETURNING 1)
		INSERT INTO {schema}dblease_jobs (kind, args, max_attempts, due, unique_key)
		SELECT $3, $4, $5, {now}, $6 FROM entered
		ON CONFLICT (unique_key) WHERE unique_key IS NOT NULL AND was_due IS NULL DO NOTHING`)

	s.next = with(toRun, `
		SELECT min((SELECT due FROM {schema}dblease_jobs WHERE kind = k.kind AND due IS NOT NULL ORDER BY due LIMIT 1)) - {now}
		FROM unnest($1::text[]) AS k (kind)`)

	// This hops down the index from priority to priority, and reads the first $1 due jobs of each.
	s.front = with(toRun, `
		WITH RECURSIVE levels (priority) AS (
			SELECT (SELECT priority FROM {schema}dblease_jobs ORDER BY priority + 0 DESC LIMIT 1)
			UNION ALL
			SELECT (SELECT priority FROM {schema}dblease_jobs WHERE priority + 0 < l.priority ORDER BY priority + 0 DESC LIMIT 1)
			FROM levels AS l WHERE l.priority IS NOT NULL)
		SELECT j.id, j.kind FROM levels AS l, LATERAL (
			SELECT id, kind, due FROM {schema}dblease_jobs
			WHERE priority + 0 = l.priority AND due + 0 <= {now} ORDER BY due + 0, id LIMIT $1) AS j
		ORDER BY l.priority DESC, j.due, j.id LIMIT $1`)

	// This finishes the jobs in $5, and claims the first $4 of those in $1 that are still due and not locked.
	s.claimByID = with(toRun, `
		WITH finished AS (
			DELETE FROM {schema}dblease_jobs
			WHERE ctid = ANY (ARRAY(SELECT ctid FROM {schema}dblease_jobs WHERE id = ANY ($5::bigint[]) ORDER BY id)) AND claim = $2)
		UPDATE {schema}dblease_jobs SET claim = $2, due = {now} + $3,
			was_due = CASE WHEN claim = $2 THEN was_due ELSE due END,
			attempts = CASE WHEN claim = $2 THEN attempts ELSE attempts + 1 END
		WHERE ctid = ANY (ARRAY(
			SELECT j.ctid FROM unnest($1::bigint[]) AS c (id), LATERAL (
				SELECT ctid FROM {schema}dblease_jobs
				WHERE id = ANY (ARRAY[c.id]) AND (claim IS NULL OR id <> ALL ($5)) AND due - {now} <= 0
				ORDER BY id FOR UPDATE SKIP LOCKED) AS j
			LIMIT $4))
		RETURNING id, replace(kind, 'dblease carried: ', '') AS kind, args, attempts, max_attempts, error, carried, trace`)

	// This finishes the jobs in $6, and claims the first $4 jobs of the kinds in $1, of each no more than its room in $5. It hops down
	// the index from lane to lane and reads only the head of each, so its cost depends on the number of lanes, and not of jobs.
	//
	// A job with a key can start only if FOR UPDATE gets it, which findDuplicate prevents. Such a job is passed over. But once it has
	// been due for keyPatience, it is chosen all the same, to lose its key.
	s.claimByKind = with(toRun, `
		WITH RECURSIVE finished AS (
			DELETE FROM {schema}dblease_jobs
			WHERE ctid = ANY (ARRAY(SELECT ctid FROM {schema}dblease_jobs WHERE id = ANY ($6::bigint[]) ORDER BY id)) AND claim = $2),
		lanes (kind, room, priority) AS (
			SELECT k.kind, k.room, (SELECT priority FROM {schema}dblease_jobs WHERE kind = k.kind ORDER BY priority DESC LIMIT 1)
			FROM unnest($1::text[], $5::bigint[]) AS k (kind, room)
			UNION ALL
			SELECT l.kind, l.room,
				(SELECT priority FROM {schema}dblease_jobs WHERE kind = l.kind AND priority < l.priority ORDER BY priority DESC LIMIT 1)
			FROM lanes AS l WHERE l.priority IS NOT NULL),
		heads AS (
			SELECT j.*, l.priority, l.room,
				row_number() OVER (PARTITION BY replace(l.kind, 'dblease carried: ', '') ORDER BY l.priority DESC, j.due, j.id) AS place
			FROM lanes AS l, LATERAL (
				SELECT ctid AS address, id, due, unique_key FROM {schema}dblease_jobs AS j
				WHERE kind = l.kind AND priority = l.priority AND due + 0 <= {now} AND (claim IS NULL OR id <> ALL ($6))
					AND (unique_key IS NULL OR was_due IS NULL AND {now} - due >= 1000
						OR EXISTS (SELECT FROM {schema}dblease_jobs WHERE ctid = j.ctid FOR UPDATE SKIP LOCKED))
				ORDER BY due + 0, id LIMIT l.room FOR NO KEY UPDATE SKIP LOCKED) AS j),
		chosen AS (
			SELECT address,
				unique_key IS NULL OR EXISTS (SELECT FROM {schema}dblease_jobs WHERE ctid = c.address FOR UPDATE SKIP LOCKED) AS free
			FROM (SELECT * FROM heads WHERE place <= room ORDER BY priority DESC, due, id LIMIT $4) AS c),
		keyless AS (
			UPDATE {schema}dblease_jobs SET was_due = due WHERE ctid = ANY (ARRAY(SELECT address FROM chosen WHERE NOT free)))
		UPDATE {schema}dblease_jobs SET claim = $2, due = {now} + $3,
			was_due = CASE WHEN claim = $2 THEN was_due ELSE due END,
			attempts = CASE WHEN claim = $2 THEN attempts ELSE attempts + 1 END
		WHERE ctid = ANY (ARRAY(SELECT address FROM chosen WHERE free))
		RETURNING id, replace(kind, 'dblease carried: ', '') AS kind, args, attempts, max_attempts, error, carried, trace`)

	s.renew = with(toRun, `
		UPDATE {schema}dblease_jobs SET due = {now} + $3
		WHERE ctid = ANY (ARRAY(SELECT ctid FROM {schema}dblease_jobs WHERE id = ANY ($1::bigint[]) ORDER BY id)) AND claim = $2
		RETURNING id`)

	s.finish = with(toRun, `
		DELETE FROM {schema}dblease_jobs
		WHERE ctid = ANY (ARRAY(SELECT ctid FROM {schema}dblease_jobs WHERE id = ANY ($1::bigint[]) ORDER BY id)) AND claim = $2
		RETURNING id`)

	s.release = with(toRun, `
		UPDATE {schema}dblease_jobs SET claim = NULL, error = coalesce(nullif($6, ''), error),
			attempts = CASE WHEN $3 THEN attempts ELSE attempts - 1 END,
			due = CASE WHEN $4 THEN NULL WHEN $7 THEN {now} + $5 ELSE was_due END
		WHERE ctid = ANY (ARRAY(SELECT ctid FROM {schema}dblease_jobs WHERE id = ANY ($1::bigint[]) ORDER BY id)) AND claim = $2
		RETURNING id`)

	s.failed = with(toRead, `
		SELECT id, replace(kind, 'dblease carried: ', '') AS kind, args, attempts, max_attempts, error
		FROM {schema}dblease_jobs WHERE due IS NULL AND id > $1 ORDER BY id LIMIT $2`)

	return s
}
