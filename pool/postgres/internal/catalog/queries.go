package catalog

import "fmt"

// These queries reach each object through an index, so that their cost does not grow with the schema. They need no
// privilege, take no lock on the user's tables, and give the same answers whatever the search path is. An OID below
// 16384 belongs to PostgreSQL itself.

// source is how one kind of object is found, stamped and described.
type source struct{ table, prefix, stamp, fields string }

// versions sums the transaction numbers of some catalog rows, which changes whenever one of them does.
func versions(table, where string) string {
	return " + (SELECT coalesce(sum(x.xmin::text::int8), 0) FROM pg_catalog." + table + " x WHERE " + where + ")"
}

func list(name, column, from string) string {
	return ", '" + name + "', ARRAY(SELECT " + column + " FROM pg_catalog." + from + ")"
}

const (
	ownVersion = "o.xmin::text::int8"
	// domainChecks selects the constraints of the types in a list, and of the domains that those are based on.
	domainChecks = `SELECT x.conbin::text FROM pg_catalog.pg_constraint x WHERE x.conbin IS NOT NULL AND x.contypid = ANY (ARRAY(
		WITH RECURSIVE d(oid) AS (%s UNION SELECT (SELECT greatest(t.typbasetype, t.typelem) FROM pg_catalog.pg_type t WHERE t.oid = d.oid)
		FROM d WHERE d.oid >= 16384) SELECT oid FROM d WHERE oid >= 16384))`
	cachesIDs   = "(EXISTS (SELECT FROM pg_catalog.pg_sequence WHERE seqcache > 1))"
	columnTypes = "SELECT atttypid FROM pg_catalog.pg_attribute WHERE attrelid = o.oid AND atttypid >= 16384"
)

func sourceOf(k kind) source {
	switch k {
	case relations:
		return source{"pg_class", "rel",
			"o.oid::int8 + o.relrowsecurity::int + 2 * pg_catalog.ascii(o.relpersistence::text)" + versions("pg_attribute", "attrelid = o.oid AND attnum > 0") +
				versions("pg_rewrite", "ev_class = o.oid AND o.relhasrules") + versions("pg_policy", "polrelid = o.oid AND o.relrowsecurity") +
				versions("pg_trigger", "tgrelid = o.oid AND o.relhastriggers") + versions("pg_inherits", "inhparent = o.oid AND o.relhassubclass") +
				versions("pg_attrdef", "adrelid = o.oid") + versions("pg_constraint", "conrelid = o.oid AND o.relchecks > 0"),
			`, 'Kind', o.relkind, 'Unlogged', o.relpersistence <> 'p', 'RowType', o.reltype::int8, 'Hooked',
				EXISTS (SELECT FROM pg_catalog.pg_trigger WHERE tgrelid = o.oid AND (NOT tgisinternal OR tgfoid >= 16384)) OR
				EXISTS (SELECT FROM pg_catalog.pg_rewrite WHERE ev_class = o.oid AND ev_type <> '1')` +
				list("Columns", "attname", "pg_attribute WHERE attrelid = o.oid AND attnum > 0") +
				list("Quantities", "attname", `pg_attribute a WHERE attrelid = o.oid AND attnum > 0
					AND (SELECT typcategory IN ('D', 'T', 'N') FROM pg_catalog.pg_type WHERE oid = a.atttypid)`) +
				list("Children", "inhrelid::int8", "pg_inherits WHERE inhparent = o.oid") +
				list("Cascades", "DISTINCT x.conrelid::int8", `pg_trigger t JOIN pg_catalog.pg_constraint x ON x.oid = t.tgconstraint
					WHERE t.tgrelid = o.oid AND x.confrelid = o.oid AND (x.confupdtype IN ('c', 'n', 'd') OR x.confdeltype IN ('c', 'n', 'd'))`) +
				list("Trees", "ev_action::text", `pg_rewrite WHERE ev_class = o.oid AND ev_type = '1' AND o.relkind = 'v' AND o.oid >= 16384
					UNION ALL SELECT polqual::text FROM pg_catalog.pg_policy WHERE polrelid = o.oid AND o.relrowsecurity AND polcmd IN ('r', '*')
					UNION ALL SELECT ':funcid ' || castfunc FROM pg_catalog.pg_cast WHERE castfunc >= 16384 AND castcontext <> 'e'
					AND castsource = ANY (ARRAY(SELECT atttypid FROM pg_catalog.pg_attribute WHERE attrelid = o.oid AND attnum > 0))`) +
				list("Policies", "pg_catalog.concat(polqual, polwithcheck)", "pg_policy WHERE polrelid = o.oid AND o.relrowsecurity") +
				list("Defaults", "adbin::text", `pg_attrdef WHERE adrelid = o.oid UNION ALL SELECT conbin::text FROM pg_catalog.pg_constraint
					WHERE conrelid = o.oid AND conbin IS NOT NULL UNION ALL `+fmt.Sprintf(domainChecks, columnTypes)+`
					UNION ALL SELECT typdefaultbin::text FROM pg_catalog.pg_type WHERE oid = ANY (ARRAY(`+columnTypes+`))
					UNION ALL SELECT ':funcid ' || castfunc FROM pg_catalog.pg_cast WHERE castfunc >= 16384 AND castcontext <> 'e'
					AND casttarget = ANY (ARRAY(`+columnTypes+`))`),
		}
	case functions:
		return source{"pg_proc", "pro", ownVersion,
			`, 'Language', (SELECT lanname FROM pg_catalog.pg_language WHERE oid = o.prolang), 'Volatility', o.provolatile,
			'Source', CASE WHEN o.oid >= 16384 THEN o.prosrc END, 'Args', o.pronargs, 'Optional', o.pronargdefaults,
			'Signature', o.proargtypes::text, 'Variadic', o.provariadic <> 0, 'FirstArg', o.proargtypes[0]::int8, 'Defaults', ARRAY[o.proargdefaults::text],
			'Generic', (SELECT typtype = 'p' FROM pg_catalog.pg_type WHERE oid = o.proargtypes[0]),
			'Trees', CASE WHEN o.oid >= 16384 THEN ARRAY[pg_catalog.to_jsonb(o) ->> 'prosqlbody'] END,
			'Path', (SELECT pg_catalog.substr(s, 13) FROM pg_catalog.unnest(o.proconfig) s WHERE s LIKE 'search_path=%'),
			'Converts', o.provolatile = 's' AND (o.oid IN (SELECT oprcode::oid FROM pg_catalog.pg_operator) OR
				o.oid IN (SELECT castfunc FROM pg_catalog.pg_cast))` +
				list("Calls", "castfunc::int8", `pg_cast WHERE castfunc >= 16384 AND castcontext = 'i' AND casttarget >= 16384
					AND casttarget = ANY (o.proargtypes) UNION SELECT f::oid::int8 FROM pg_catalog.pg_aggregate,
					pg_catalog.unnest(ARRAY[aggtransfn, aggfinalfn, aggcombinefn, aggmtransfn, aggminvtransfn, aggmfinalfn]) f
					WHERE aggfnoid = o.oid AND o.oid >= 16384 AND f::oid <> 0`),
		}
	case types:
		return source{"pg_type", "typ", ownVersion + versions("pg_constraint", "contypid = o.oid"),
			", 'Trees', ARRAY(" + fmt.Sprintf(domainChecks, "SELECT o.oid") + ")" +
				list("Calls", "castfunc::int8", "pg_cast WHERE castfunc >= 16384 AND casttarget IN (o.oid, o.typbasetype)"),
		}
	}
	return source{"pg_operator", "opr", ownVersion, ", 'Calls', CASE WHEN o.oid >= 16384 THEN ARRAY[o.oprcode::oid::int8] END"}
}

const wanted = " FROM ROWS FROM (pg_catalog.unnest($1::name[]), pg_catalog.unnest($2::name[]), pg_catalog.unnest($3::oid[])) " +
	"WITH ORDINALITY w (schema, name, oid, position)"

// from joins the keys to their objects. OFFSET 0 keeps the planner to one search of an index for each key.
func (s source) from() string {
	return wanted + fmt.Sprintf(`, LATERAL (SELECT x.*, x.xmin FROM pg_catalog.%s x WHERE x.oid = w.oid UNION ALL
		SELECT x.*, x.xmin FROM pg_catalog.%[1]s x WHERE x.%[2]sname = w.name AND
		x.%[2]snamespace = (SELECT oid FROM pg_catalog.pg_namespace WHERE nspname = w.schema) OFFSET 0) o`, s.table, s.prefix)
}

// globalStamp covers the small catalogs that any statement may depend on.
func globalStamp() string {
	return "0" + versions("pg_namespace", "nspname NOT LIKE 'pg\\_%'") + versions("pg_cast", "x.oid >= 16384") + " + " + cachesIDs + "::int"
}

func objectQuery(k kind) string {
	if k == schemas {
		return "SELECT w.position, " + globalStamp() + ", pg_catalog.json_build_object('CachesIDs', " + cachesIDs + ")" + wanted
	}
	s := sourceOf(k)
	return fmt.Sprintf(`SELECT w.position, %s, pg_catalog.json_build_object('OID', o.oid::int8, 'Builtin', o.oid < 16384,
		'Name', o.%sname, 'Schema', (SELECT nspname FROM pg_catalog.pg_namespace WHERE oid = o.%[2]snamespace) %s) %s`,
		s.stamp, s.prefix, s.fields, s.from())
}

func stampQuery(k kind) string {
	if k == schemas {
		return "SELECT " + globalStamp() + wanted
	}
	s := sourceOf(k)
	return "SELECT coalesce(sum(" + s.stamp + "), 0)" + s.from()
}
