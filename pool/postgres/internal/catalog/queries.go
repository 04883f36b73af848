package catalog

import (
	"fmt"
	"strings"
)

// Apart from the summary, these queries reach each object through an index, so that their cost does not grow with the schema. They
// need no privilege, take no lock on the user's tables, and give the same answers whatever the search path is. An OID below 16384
// belongs to PostgreSQL itself.

// source is how the objects of one kind are found, stamped and described.
type source struct {
	from   string // joins the keys, as w, to their objects, as o
	stamp  string // a list of values, of which one changes whenever the description could
	fields string // of the description, as the arguments of json_build_object
}

// objectQuery gives a row for each object: the position of its key, its stamp and its description.
func objectQuery(k kind) string {
	s := sourceOf(k)
	return "SELECT w.position, pg_catalog.concat_ws(' ', " + s.stamp + "), pg_catalog.json_build_object(" + s.fields + ")" + wanted + s.from
}

// stampQuery is objectQuery without the descriptions.
func stampQuery(k kind) string {
	s := sourceOf(k)
	return "SELECT w.position, pg_catalog.concat_ws(' ', " + s.stamp + ")" + wanted + s.from
}

const wanted = " FROM ROWS FROM (pg_catalog.unnest($1::name[]), pg_catalog.unnest($2::name[]), pg_catalog.unnest($3::oid[])) " +
	"WITH ORDINALITY w (schema, name, oid, position)"

func sourceOf(k kind) source {
	switch k {
	case relations:
		return named("pg_class", "rel", relationStamp(), relationFields)
	case functions:
		return named("pg_proc", "pro", "o.xmin", functionFields)
	case types:
		return named("pg_type", "typ", "o.xmin", typeFields)
	case operators:
		return named("pg_operator", "opr", "o.xmin", "'Calls', CASE WHEN o.oid >= 16384 THEN ARRAY[o.oprcode::oid::int8] END")
	case functionHomes:
		return homes("pg_proc", "pro")
	case operatorHomes:
		return homes("pg_operator", "opr")
	case access:
		return source{stamp: "o.oid", fields: "'Schema', o.nspname", from: `, LATERAL (SELECT * FROM pg_catalog.pg_namespace WHERE nspname = w.schema
			AND pg_catalog.has_schema_privilege(pg_catalog.to_regrole(pg_catalog.quote_ident(w.name))::oid, oid, 'USAGE') OFFSET 0) o`}
	}
	return source{stamp: databaseStamp(), fields: `'Database', pg_catalog.json_build_object('CachesIDs', ` + cachesIDs + `,
		'WatchesDDL', ` + watchesDDL + `, 'ColumnPages', pg_catalog.pg_relation_size('pg_catalog.pg_attribute') / 8192)`}
}

// named finds objects by OID, or by schema and name. OFFSET 0 keeps the planner to one search of an index for each key.
func named(table, prefix, stamp, fields string) source {
	return source{
		from: fmt.Sprintf(`, LATERAL (SELECT x.*, x.xmin FROM pg_catalog.%s x WHERE x.oid = w.oid UNION ALL
			SELECT x.*, x.xmin FROM pg_catalog.%[1]s x WHERE x.%[2]sname = w.name AND
			x.%[2]snamespace = (SELECT oid FROM pg_catalog.pg_namespace WHERE nspname = w.schema) OFFSET 0) o`, table, prefix),
		stamp: "o.oid, " + stamp,
		fields: fmt.Sprintf(`'OID', o.oid::int8, 'Builtin', o.oid < 16384, 'Name', o.%sname,
			'Schema', (SELECT nspname FROM pg_catalog.pg_namespace WHERE oid = o.%[1]snamespace), %s`, prefix, fields),
	}
}

// homes finds the schemas that have an object of a name.
func homes(table, prefix string) source {
	return source{stamp: "o.nspname", fields: "'Schema', o.nspname", from: fmt.Sprintf(`, LATERAL (SELECT nspname FROM pg_catalog.pg_namespace
		WHERE oid = ANY (ARRAY(SELECT %snamespace FROM pg_catalog.%s WHERE %[1]sname = w.name)) AND NOT nspname ^@ 'pg_temp_' OFFSET 0) o`,
		prefix, table)}
}

// versions adds up the transaction numbers of some catalog rows, with their count. That changes whenever one of them does.
func versions(table, where string) string {
	return "(SELECT coalesce(pg_catalog.sum(x.xmin::text::int8 + 4294967296), 0) FROM pg_catalog." + table + " x WHERE " + where + ")"
}

// relationStamp leaves out the relation's own row, which TRUNCATE and REFRESH change too.
func relationStamp() string {
	return strings.Join([]string{
		"o.relrowsecurity, o.relpersistence, o.relowner",
		versions("pg_attribute", "attrelid = o.oid AND attnum > 0"),
		versions("pg_attrdef", "adrelid = o.oid"),
		versions("pg_rewrite", "ev_class = o.oid AND o.relhasrules"),
		versions("pg_policy", "polrelid = o.oid AND o.relrowsecurity"),
		versions("pg_trigger", "tgrelid = o.oid AND o.relhastriggers"),
		versions("pg_inherits", "inhparent = o.oid AND o.relhassubclass"),
		versions("pg_constraint", "conrelid = o.oid AND o.relchecks > 0"),
		versions("pg_index", "indrelid = o.oid AND o.relhasindex AND (indexprs IS NOT NULL OR indpred IS NOT NULL)"),
	}, ", ")
}

const (
	cachesIDs  = "EXISTS (SELECT FROM pg_catalog.pg_sequence WHERE seqcache > 1)"
	watchesDDL = "EXISTS (SELECT FROM pg_catalog.pg_event_trigger WHERE evtenabled <> 'D' AND evtevent <> 'login')"
)

// databaseStamp covers the small catalogs that any statement may depend on.
func databaseStamp() string {
	return strings.Join([]string{
		versions("pg_namespace", "NOT nspname ^@ 'pg_'"),
		versions("pg_cast", "x.oid >= 16384"),
		versions("pg_constraint", "contypid >= 16384"),
		watchesDDL,
		cachesIDs,
	}, ", ")
}

// summaryQuery gives a text that changes whenever the stamp of one of the user's lasting relations, functions, types or operators
// does. It reads whole catalogs, so it adds up the rows' transaction numbers by their ages, which is quicker than through text. Taking
// off the age of transaction 3 for each row leaves a sum that does not change with time.
func summaryQuery() string {
	const sum = `pg_catalog.concat(pg_catalog.count(*) %[1]s, ':',
		(pg_catalog.sum(pg_catalog.age(x.xmin)) %[1]s - pg_catalog.count(*) %[1]s * pg_catalog.age('3'::xid)) & 4294967295)`
	of := func(table, where string) string {
		return "(SELECT " + fmt.Sprintf(sum, "") + " FROM pg_catalog." + table + " x WHERE " + where + ")"
	}
	lasting := func(relation string) string {
		return relation + " >= 16384 AND " + relation + " NOT IN (SELECT pg_catalog.unnest(temporary) FROM classes)"
	}
	return "WITH classes AS MATERIALIZED (SELECT " + fmt.Sprintf(sum, "FILTER (WHERE relpersistence <> 't')") + ` AS lasting,
			pg_catalog.array_agg(oid) FILTER (WHERE relpersistence = 't') AS temporary FROM pg_catalog.pg_class x WHERE oid >= 16384)
		SELECT pg_catalog.concat_ws(' ', (SELECT lasting FROM classes), ` + strings.Join([]string{
		of("pg_attribute", "attnum > 0 AND "+lasting("attrelid")),
		of("pg_attrdef", lasting("adrelid")),
		of("pg_rewrite", lasting("ev_class")),
		of("pg_policy", lasting("polrelid")),
		of("pg_trigger", lasting("tgrelid")),
		of("pg_inherits", lasting("inhparent")),
		of("pg_constraint", "contype IN ('c', 'f') AND "+lasting("conrelid")),
		of("pg_type", "oid >= 16384 AND typtype <> 'c' AND typelem = 0"), // the others come and go with a relation or another type
		of("pg_proc", "oid >= 16384"),
		of("pg_operator", "oid >= 16384"),
	}, ", ") + ")"
}
