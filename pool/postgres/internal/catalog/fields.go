package catalog

// These are the descriptions of the objects, each as the arguments of json_build_object. The object's own row is o. A value for a
// tree is an array of stored expressions.

const (
	// domainChecks selects the constraints of the types that a query gives, and of all the types that those are made of. That
	// query goes between its two parts.
	domainChecks      = `SELECT x.conbin::text FROM (WITH RECURSIVE d(oid) AS (`
	endOfDomainChecks = ` UNION SELECT pg_catalog.unnest((SELECT ARRAY[t.typbasetype, t.typelem]
			|| ARRAY(SELECT atttypid FROM pg_catalog.pg_attribute WHERE attrelid = t.typrelid AND attnum > 0)
			|| ARRAY(SELECT rngsubtype FROM pg_catalog.pg_range WHERE rngtypid = t.oid) FROM pg_catalog.pg_type t WHERE t.oid = d.oid))
		FROM d WHERE d.oid >= 16384) SELECT oid FROM d WHERE oid >= 16384) d,
		LATERAL (SELECT conbin FROM pg_catalog.pg_constraint WHERE contypid = d.oid AND contypid >= 16384 OFFSET 0) x`

	ofColumns   = " FROM pg_catalog.pg_attribute a WHERE attrelid = o.oid AND attnum > 0"
	columnTypes = "SELECT atttypid" + ofColumns + " AND atttypid >= 16384"
	// implicitCasts selects the casts that no text shows, in the form of a stored expression.
	implicitCasts = "SELECT ':funcid ' || castfunc FROM pg_catalog.pg_cast WHERE castfunc >= 16384 AND castcontext <> 'e'"
)

// The numbers 4, 8 and 16 below are the values of classify's Insert, Delete and Update. The functions 1250 and 1644 to 1655 are
// the triggers by which PostgreSQL enforces unique and foreign keys.
const relationFields = `
	'Runs', ARRAY(SELECT ev_action::text FROM pg_catalog.pg_rewrite
			WHERE ev_class = o.oid AND ev_type = '1' AND o.relkind = 'v' AND o.oid >= 16384
		UNION ALL SELECT polqual::text FROM pg_catalog.pg_policy WHERE polrelid = o.oid AND o.relrowsecurity AND polcmd IN ('r', '*')
		UNION ALL ` + implicitCasts + ` AND castsource = ANY (ARRAY(SELECT atttypid` + ofColumns + `))),
	'Relation', pg_catalog.json_build_object(
		'Kind', o.relkind, 'Owner', pg_catalog.pg_get_userbyid(o.relowner), 'Unlogged', o.relpersistence <> 'p', 'RowType', o.reltype::int8,
		'Columns', ARRAY(SELECT attname` + ofColumns + ` ORDER BY attnum),
		'Quantities', ARRAY(SELECT attnum` + ofColumns + `
			AND (SELECT typcategory IN ('D', 'T', 'N') FROM pg_catalog.pg_type WHERE oid = a.atttypid)),
		'Generated', ARRAY(SELECT attnum` + ofColumns + ` AND attgenerated <> ''),
		'Children', ARRAY(SELECT inhrelid::int8 FROM pg_catalog.pg_inherits WHERE inhparent = o.oid),
		'Policies', ARRAY(SELECT pg_catalog.concat(polqual, polwithcheck) FROM pg_catalog.pg_policy WHERE polrelid = o.oid AND o.relrowsecurity),
		'Domains', ARRAY(` + domainChecks + columnTypes + endOfDomainChecks + `),
		'Defaults', ARRAY(SELECT adbin::text FROM pg_catalog.pg_attrdef WHERE adrelid = o.oid
			UNION ALL SELECT conbin::text FROM pg_catalog.pg_constraint WHERE conrelid = o.oid
			UNION ALL SELECT pg_catalog.concat(indexprs, indpred) FROM pg_catalog.pg_index WHERE indrelid = o.oid
			UNION ALL SELECT partexprs::text FROM pg_catalog.pg_partitioned_table WHERE partrelid = o.oid
			UNION ALL SELECT typdefaultbin::text FROM pg_catalog.pg_type WHERE oid = ANY (ARRAY(` + columnTypes + `))
			UNION ALL ` + implicitCasts + ` AND casttarget = ANY (ARRAY(` + columnTypes + `))),
		'Triggers', ARRAY(SELECT pg_catalog.json_build_object('Name', tgname, 'Function', tgfoid::int8, 'Type', tgtype,
				'Columns', tgattr::int2[], 'Deferrable', tgdeferrable, 'When', ARRAY[tgqual::text],
				'Tables', ARRAY[tgoldtable, tgnewtable], 'Args', pg_catalog.encode(tgargs, 'base64'))
			FROM pg_catalog.pg_trigger WHERE tgrelid = o.oid AND tgenabled <> 'D' AND tgfoid <> 1250 AND tgfoid NOT BETWEEN 1644 AND 1655),
		'Rules', ARRAY(SELECT pg_catalog.json_build_object('Event', CASE ev_type WHEN '3' THEN 4 WHEN '4' THEN 8 ELSE 16 END,
				'Action', ARRAY[ev_qual::text, ev_action::text])
			FROM pg_catalog.pg_rewrite WHERE ev_class = o.oid AND ev_type <> '1' AND ev_enabled <> 'D'),
		'Cascades', ARRAY(SELECT pg_catalog.json_build_object('Table', conrelid::int8, 'Keys', confkey, 'Columns', conkey,
				'OnDelete', CASE WHEN confdeltype = 'c' THEN 8 WHEN confdeltype IN ('n', 'd') THEN 16 END,
				'OnUpdate', CASE WHEN confupdtype IN ('c', 'n', 'd') THEN 16 END)
			FROM pg_catalog.pg_constraint WHERE oid = ANY (ARRAY(SELECT tgconstraint FROM pg_catalog.pg_trigger WHERE tgrelid = o.oid))
			AND confrelid = o.oid AND (confupdtype IN ('c', 'n', 'd') OR confdeltype IN ('c', 'n', 'd'))))`

// Before version 14 there is no column prosqlbody.
const functionFields = `
	'Source', CASE WHEN o.oid >= 16384 THEN o.prosrc END,
	'Runs', CASE WHEN o.oid >= 16384 THEN ARRAY(SELECT pg_catalog.to_jsonb(o) ->> 'prosqlbody' UNION ALL ` + domainChecks +
	`SELECT pg_catalog.unnest(coalesce(o.proallargtypes, o.proargtypes::oid[]) || o.prorettype)` + endOfDomainChecks + `) END,
	'Calls', ARRAY(SELECT castfunc::int8 FROM pg_catalog.pg_cast
			WHERE castfunc >= 16384 AND castcontext = 'i' AND casttarget >= 16384 AND casttarget = ANY (o.proargtypes)
		UNION SELECT f::oid::int8 FROM pg_catalog.pg_aggregate,
			pg_catalog.unnest(ARRAY[aggtransfn, aggfinalfn, aggcombinefn, aggmtransfn, aggminvtransfn, aggmfinalfn]) f
			WHERE aggfnoid = o.oid AND o.oid >= 16384 AND f::oid <> 0),
	'Function', pg_catalog.json_build_object(
		'Language', (SELECT lanname FROM pg_catalog.pg_language WHERE oid = o.prolang), 'Volatility', o.provolatile,
		'Symbol', CASE WHEN o.oid < 16384 AND o.prorettype = 'pg_catalog.trigger'::regtype THEN o.prosrc END,
		'Args', o.pronargs, 'Optional', o.pronargdefaults, 'Defaults', ARRAY[o.proargdefaults::text],
		'Signature', o.proargtypes::text, 'Variadic', o.provariadic <> 0, 'FirstArg', o.proargtypes[0]::int8,
		'Generic', (SELECT typtype = 'p' FROM pg_catalog.pg_type WHERE oid = o.proargtypes[0]),
		'TakesRow', (SELECT typtype = 'c' FROM pg_catalog.pg_type WHERE oid = o.proargtypes[0]),
		'Definer', CASE WHEN o.prosecdef THEN pg_catalog.pg_get_userbyid(o.proowner) END, 'Settings', o.proconfig,
		'Converts', o.provolatile = 's' AND (o.oid IN (SELECT oprcode::oid FROM pg_catalog.pg_operator) OR
			o.oid IN (SELECT castfunc FROM pg_catalog.pg_cast)))`

const typeFields = `
	'Runs', ARRAY(` + domainChecks + "SELECT o.oid" + endOfDomainChecks + `),
	'Calls', ARRAY(SELECT castfunc::int8 FROM pg_catalog.pg_cast WHERE castfunc >= 16384 AND casttarget IN (o.oid, o.typbasetype))`
