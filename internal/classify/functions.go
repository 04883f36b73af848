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

// specialFunction returns the class of one of PostgreSQL's own functions, if its effect is known.
func specialFunction(name string) (pool.Class, bool) {
	switch advisory := strings.HasPrefix(name, "pg_advisory_") || strings.HasPrefix(name, "pg_try_advisory_"); {
	case name == "nextval", name == "setval", name == "pg_notify":
		return pool.Write, true
	case advisory && strings.Contains(name, "_xact_"):
		return pool.Locks, true
	case advisory, name == "setseed":
		return pool.State, true
	}
	return 0, false
}

// CompiledFunction judges a PostgreSQL function that is written in C. The volatility is i, s or v. converts says that it
// is behind an operator or a cast, and so is stable only because of a setting such as TimeZone.
func CompiledFunction(name, volatility string, builtin, converts bool) pool.Class {
	if class, special := specialFunction(name); special && builtin {
		return class
	}
	switch {
	case builtin && name == "timezone": // before version 15 one of its forms is declared volatile
		return 0
	case volatility == "i", volatility == "s" && (converts || builtin && (readsOnlySettings(name) || readsOnlyRoles(name))):
		return 0
	case volatility == "s" && !strings.Contains(name, "_to_xml") && !runsQueries(name), harmless(name):
		return pool.Volatile
	}
	return pool.Doubt
}

// Everyday reports whether a name is that of a common built-in function which changes nothing. It serves where the server cannot
// be asked.
func Everyday(name string) bool {
	switch name {
	case "count", "sum", "avg", "min", "max", "array_agg", "string_agg", "bool_and", "bool_or", "row_number", "rank", "lower", "upper",
		"abs", "round", "substring", "replace", "unnest", "now":
		return true
	}
	return readsOnlySettings(name) || harmless(name)
}

// TouchesOnlyItsRow lists the trigger functions in C that change nothing but the columns named in their arguments. It goes by the
// name of the C function, which stays the same whatever the function is called in SQL.
func TouchesOnlyItsRow(symbol string) bool {
	switch symbol {
	case "moddatetime", "insert_username", "autoinc", "tsvector_update_trigger_byid", "tsvector_update_trigger_bycolumn",
		"suppress_redundant_updates_trigger", "triggered_change_notification":
		return true
	}
	return false
}

// runsQueries lists the stable functions of the tablefunc extension, which run the text that they are given.
func runsQueries(name string) bool { return strings.HasPrefix(name, "crosstab") || name == "connectby" }

// readsOnlyRoles lists built-ins that policies use to ask who is connected, and what that role may do.
func readsOnlyRoles(name string) bool {
	switch name {
	case "current_user", "session_user", "current_database", "current_schema", "current_schemas", "pg_has_role":
		return true
	}
	return strings.HasPrefix(name, "has_") && strings.HasSuffix(name, "_privilege")
}

// readsOnlySettings lists built-ins that are stable rather than immutable only because of a setting such as TimeZone.
func readsOnlySettings(name string) bool {
	switch name {
	case "to_char", "to_number", "to_date", "to_timestamp", "date_trunc", "date_part", "extract", "timezone", "concat",
		"concat_ws", "format", "length", "array_to_string", "generate_series", "quote_literal", "quote_nullable",
		"to_json", "to_jsonb", "row_to_json", "array_to_json", "json_agg", "jsonb_agg", "json_object_agg",
		"jsonb_object_agg", "json_build_object", "jsonb_build_object", "json_build_array", "jsonb_build_array",
		"to_tsvector", "to_tsquery", "plainto_tsquery", "phraseto_tsquery", "websearch_to_tsquery", "ts_headline",
		"make_timestamptz", "date_add", "date_subtract", "overlaps", "convert_from", "convert_to", "enum_range", "pg_typeof",
		"jsonb_populate_record", "json_populate_record", "jsonb_to_record", "json_to_record", "jsonb_to_recordset",
		"json_to_recordset", "jsonb_populate_recordset", "json_populate_recordset":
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
		"pg_current_wal_lsn", "pg_last_wal_replay_lsn", "pg_blocking_pids", "current_query", "system", "bernoulli",
		"pg_sleep_until", "pg_indexes_size", "pg_tablespace_size", "pg_current_wal_flush_lsn", "pg_current_wal_insert_lsn",
		"pg_last_wal_receive_lsn", "pg_last_xact_replay_timestamp", "pg_xact_status", "pg_sequence_last_value", "lo_get",
		"array_shuffle", "array_sample", "uuid_generate_v1mc", "pgp_sym_encrypt", "pgp_pub_encrypt", "normal_rand",
		"lastval", "currval", "pg_lock_status", "pg_partition_tree", "pg_notification_queue_usage":
		return true
	}
	return strings.HasPrefix(name, "pg_stat_get_")
}

// SameAnywhere lists PostgreSQL's own functions that may answer differently each time, but whose answer on a standby is
// as good as on the primary.
func SameAnywhere(name string) bool {
	switch name {
	case "now", "transaction_timestamp", "statement_timestamp", "clock_timestamp", "timeofday", "age", "random", "random_normal",
		"gen_random_uuid", "uuidv4", "uuidv7", "array_shuffle", "array_sample", "pg_sleep", "pg_sleep_for", "pg_sleep_until":
		return true
	}
	return false
}
