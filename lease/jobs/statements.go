package jobs

import "strings"

// carriedPrefix starts the stored kind of a job that has carried data. A runner asks for jobs by their stored kinds, so one
// that could not restore the data never gets such a job. That includes the releases that know only format 1.
const carriedPrefix = "dblease carried: "

// statements holds the database queue's SQL, in one backend's dialect.
type statements struct {
	add, addMany, addUnique, window, enter, enterAndAdd, addScheduled string
	next, first, claim, renew, finish, release                        string
	failed, retry, discard, counts                                    string
}

func newStatements(words *strings.Replacer) (s statements) {
	const (
		columns = "id, {kind} AS kind, args, attempts, max_attempts, error"
		insert  = "INSERT INTO {schema}dblease_jobs (kind, args, max_attempts, due, priority, carried, unique_key) "
		rest    = "$3, {max}({now} + $4, $5), $6, $7, "
		clash   = " ON CONFLICT (unique_key) WHERE " + holdsKey
		enter   = `INSERT INTO {schema}dblease_jobs_windows AS w (schedule, started) VALUES ($1, $2)
			ON CONFLICT (schedule) DO UPDATE SET started = excluded.started WHERE w.started < excluded.started`
	)
	for statement, text := range map[*string]string{
		&s.add:     insert + "VALUES ($1, $2, " + rest + "NULL)",
		&s.addMany: insert + "SELECT $1, a.value, " + rest + "NULL FROM {args} ORDER BY a.key",
		// The update changes nothing, but locks the waiting job until the transaction ends, and a claim skips locked jobs.
		&s.addUnique:    insert + "VALUES ($1, $2, " + rest + "$8)" + clash + " DO UPDATE SET unique_key = excluded.unique_key WHERE false",
		&s.window:       `SELECT {now} AS now, coalesce((SELECT started FROM {schema}dblease_jobs_windows WHERE schedule = $1), -1) AS entered`,
		&s.enter:        enter,
		&s.enterAndAdd:  `WITH entered AS (` + enter + ` RETURNING 1) ` + insert + `SELECT $3, $4, $5, {now}, 0, '', $6 FROM entered` + clash + " DO NOTHING",
		&s.addScheduled: insert + `VALUES ($1, $2, $3, {now}, 0, '', $4)` + clash + " DO NOTHING",
		&s.next: `SELECT min((SELECT due FROM {schema}dblease_jobs{by due} WHERE kind = k.value AND due IS NOT NULL ORDER BY due LIMIT 1))
			- {now} FROM {kinds}`,
		&s.first: `{first}`,
		&s.claim: `{finishing}UPDATE {schema}dblease_jobs SET claim = $2, was_due = CASE WHEN claim = $2 THEN was_due ELSE due END,
			due = {now} + $3, attempts = CASE WHEN claim = $2 THEN attempts ELSE attempts + 1 END
			WHERE {claimed} RETURNING carried, ` + columns,
		&s.renew:  `UPDATE {schema}dblease_jobs SET due = {now} + $3 WHERE {ids} AND claim = $2 RETURNING id`,
		&s.finish: `DELETE FROM {schema}dblease_jobs WHERE {ids} AND claim = $2 RETURNING id`,
		&s.release: `UPDATE {schema}dblease_jobs SET claim = NULL, error = coalesce(nullif($6, ''), error),
			attempts = CASE WHEN $3 THEN attempts ELSE attempts - 1 END,
			due = CASE WHEN $4 THEN NULL WHEN $7 THEN {now} + $5 ELSE was_due END WHERE {ids} AND claim = $2 RETURNING id`,
		&s.failed:  `SELECT ` + columns + ` FROM {schema}dblease_jobs{by failed} WHERE due IS NULL AND id > $1 ORDER BY id LIMIT $2`,
		&s.retry:   `UPDATE {schema}dblease_jobs SET due = {now}, attempts = 0 WHERE id = $1 AND due IS NULL`,
		&s.discard: `DELETE FROM {schema}dblease_jobs WHERE id = $1 AND due IS NULL`,
		&s.counts: `SELECT {kind} AS kind, count(*) FILTER (WHERE due <= {now}) AS due,
			count(*) FILTER (WHERE due > {now} AND claim IS NULL) AS delayed,
			count(*) FILTER (WHERE due > {now} AND claim IS NOT NULL) AS running, count(*) FILTER (WHERE due IS NULL) AS failed,
			{max}(coalesce({now} - min(due), 0), 0) * 1000000 AS oldest_due FROM {schema}dblease_jobs GROUP BY 1`,
	} {
		*statement = words.Replace(text)
	}
	return s
}

// dialect fills in the parts of a statement that differ between the backends. The table swings between empty and huge, so its
// statistics are often wrong, and neither dialect leaves the planner a choice.
func dialect(postgres bool, schema string) *strings.Replacer {
	kind := "CASE WHEN carried = '' THEN kind ELSE substr(kind, length('" + carriedPrefix + "') + 1) END"
	words := sqliteWords()
	if postgres {
		words = postgresWords(schema + "dblease_jobs")
	}
	return strings.NewReplacer(append(words, "{schema}", schema, "{kind}", kind)...)
}

// postgresWords change rows by their ctid, for which there is only one plan. A claim finishes the jobs in $6, and takes the
// first $4 jobs of the kinds in $1, whose rooms are in $5.
func postgresWords(table string) []string {
	const now = "floor(date_part('epoch', statement_timestamp()) * 1000)::bigint"
	ids := func(list string) string {
		return "ctid = ANY (ARRAY(SELECT ctid FROM " + table + " WHERE id = ANY (" + list + "::bigint[]) ORDER BY id))"
	}
	first := firstJobs(table, "unnest($1::text[], $5::bigint[]) AS l (kind, room)",
		"LATERAL (SELECT ctid, id, due FROM "+table+laneHead(now+" AND id <> ALL ($6)", "l.room")+" FOR UPDATE SKIP LOCKED) AS j",
		"j.ctid AS address, j.id, j.due", "$4")
	return []string{
		"{serial}", "BIGINT GENERATED ALWAYS AS IDENTITY PRIMARY KEY", "{now}", now, "{max}", "greatest",
		"{kinds}", "unnest($1::text[]) AS k (value)", "{args}", "json_array_elements_text($2::text::json) WITH ORDINALITY AS a (value, key)",
		"{by due}", "", "{by failed}", "", "{ids}", ids("$1"), "{claimed}", "ctid = ANY (ARRAY(" + first + "))",
		"{finishing}", "WITH finished AS (DELETE FROM " + table + " WHERE " + ids("$6") + " AND claim = $2) ",
	}
}

// sqliteWords name an index, or else pick one row by its ID. For a list of IDs or a join, SQLite scans a table that it believes
// to be small. {first} gives the IDs of the first $2 jobs of the kinds in $1, whose rooms are in $3.
func sqliteWords() []string {
	// The sum takes away the type affinity of the CAST, with which a comparison cannot use an index on an expression.
	const now = "(CAST(round(unixepoch('subsec') * 1000) AS INTEGER) + 0)"
	const ranked = "dblease_jobs INDEXED BY dblease_jobs_rank"
	first := firstJobs(ranked, "(SELECT value AS kind, $3 ->> key AS room FROM json_each($1)) AS l",
		"json_each((SELECT json_group_array(json_array(id, due)) FROM (SELECT id, due + 0 AS due FROM "+ranked+laneHead(now, "$2")+"))) AS j",
		"j.value ->> 0 AS address, j.value ->> 0 AS id, j.value ->> 1 AS due", "$2")
	return []string{
		"{serial}", "INTEGER PRIMARY KEY AUTOINCREMENT", "{now}", now, "{max}", "max",
		"{kinds}", "json_each($1) AS k", "{args}", "json_each($2) AS a",
		"{by due}", " INDEXED BY dblease_jobs_due", "{by failed}", " INDEXED BY dblease_jobs_failed",
		"{ids}", "id = $1", "{claimed}", "id = $1", "{finishing}", "", "{first}", first,
	}
}

// firstJobs returns a query for the addresses of the first due jobs of some stored kinds, and of each kind no more than its
// room. A lane is one kind's jobs of one priority. The query hops down the index from lane to lane, and reads only the head of
// each. So its cost depends on the number of lanes, and not on the number of jobs.
func firstJobs(table, kinds, head, columns, limit string) string {
	top := func(below string) string {
		return "(SELECT priority FROM " + table + " WHERE kind = l.kind" + below + " ORDER BY priority DESC LIMIT 1)"
	}
	return `WITH RECURSIVE lanes (kind, room, priority) AS (
			SELECT l.kind, l.room, ` + top("") + ` FROM ` + kinds + ` UNION ALL
			SELECT l.kind, l.room, ` + top(" AND priority < l.priority") + ` FROM lanes AS l WHERE l.priority IS NOT NULL)
		SELECT address FROM (
			SELECT *, row_number() OVER (PARTITION BY replace(kind, '` + carriedPrefix + `', '') ORDER BY priority DESC, due, id) AS place
			FROM (SELECT ` + columns + `, l.kind, l.priority, l.room FROM lanes AS l, ` + head + `) AS heads
		) AS placed WHERE place <= room ORDER BY priority DESC, due, id LIMIT ` + limit
}

// laneHead ends a query for the first due jobs of the lane l.
func laneHead(now, limit string) string {
	return " WHERE kind = l.kind AND priority = l.priority AND due + 0 <= " + now + " ORDER BY due + 0, id LIMIT " + limit
}

// plannerSettings keep PostgreSQL on the indexes.
func plannerSettings() map[string]string {
	return map[string]string{
		"enable_seqscan": "off", "enable_bitmapscan": "off", "enable_sort": "off", "enable_incremental_sort": "off",
		"jit": "off", "plan_cache_mode": "force_generic_plan",
	}
}
