// Package connlimit asks PostgreSQL how many connections it allows.
package connlimit

import (
	"context"

	"github.com/jmoiron/sqlx"
)

// A limit of -1 on a role or a database means none, and least ignores NULL. Superusers are exempt from both.
const query = `SELECT least(
	current_setting('max_connections')::int - current_setting('superuser_reserved_connections')::int
		- coalesce(current_setting('reserved_connections', true)::int, 0),
	CASE WHEN NOT r.rolsuper THEN least(nullif(r.rolconnlimit, -1), nullif(d.datconnlimit, -1)) END)
	FROM pg_catalog.pg_roles r, pg_catalog.pg_database d WHERE r.rolname = session_user AND d.datname = current_database()`

// Read returns max_connections less the reserved ones, or the role's or the database's own limit if that is lower.
func Read(ctx context.Context, db sqlx.QueryerContext) (limit int, err error) {
	err = sqlx.GetContext(ctx, db, &limit, query)
	return limit, err
}
