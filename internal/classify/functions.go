package classify

import (
	"strings"

	"github.com/dblease/dblease/pool"
)

// SQLiteFunction judges one row of pragma_function_list.
func SQLiteFunction(name string, builtin, scalar, deterministic bool) pool.Class {
	switch name {
	case "date", "time", "datetime", "strftime", "julianday", "unixepoch", "timediff":
		if builtin {
			return pool.Volatile // flagged deterministic, yet they accept 'now'
		}
	case "match", "bm25", "highlight", "snippet":
		return 0 // full-text search registers these without flags
	case "load_extension":
		return pool.Doubt
	}
	switch {
	case deterministic, builtin && !scalar:
		return 0
	case builtin:
		return pool.Volatile
	}
	return pool.Doubt
}

// PostgresFunction judges one row of pg_proc. The volatility is i, s or v; compiled means written in C.
func PostgresFunction(name string, volatility byte, builtin, compiled, aggregate bool) pool.Class {
	switch {
	case aggregate && !builtin:
		return pool.Doubt // marked immutable whatever its steps do
	case volatility == 'i', builtin && volatility == 's' && readsOnlySettings(name):
		return 0
	case builtin && volatility == 's' && !strings.Contains(name, "_to_xml"), (builtin || compiled) && harmless(name):
		return pool.Volatile
	}
	return pool.Doubt // the body of a user's function may hide anything, even if it is marked stable
}

// readsOnlySettings lists built-ins that are stable rather than immutable only because of a setting such as TimeZone.
func readsOnlySettings(name string) bool {
	switch name {
	case "to_char", "to_number", "to_date", "to_timestamp", "date_trunc", "date_part", "extract", "timezone", "concat",
		"concat_ws", "format", "length", "array_to_string", "generate_series", "quote_literal", "quote_nullable",
		"to_json", "to_jsonb", "row_to_json", "array_to_json", "json_agg", "jsonb_agg", "json_object_agg",
		"jsonb_object_agg", "json_build_object", "jsonb_build_object", "json_build_array", "jsonb_build_array",
		"to_tsvector", "to_tsquery", "plainto_tsquery", "phraseto_tsquery", "websearch_to_tsquery", "ts_headline":
		return true
	}
	return false
}

// harmless lists volatile functions that change nothing.
func harmless(name string) bool {
	switch name {
	case "random", "random_normal", "clock_timestamp", "timeofday", "gen_random_uuid", "uuidv4", "uuidv7",
		"uuid_generate_v1", "uuid_generate_v4", "gen_random_bytes", "gen_salt", "pg_sleep", "pg_sleep_for",
		"pg_is_in_recovery", "pg_database_size", "pg_relation_size", "pg_table_size", "pg_total_relation_size",
		"pg_current_wal_lsn", "pg_last_wal_replay_lsn", "pg_blocking_pids", "current_query", "system", "bernoulli":
		return true
	}
	return false
}
