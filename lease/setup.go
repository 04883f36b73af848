package lease

import (
	"context"

	"github.com/jmoiron/sqlx"
)

// WithSetup makes every statement run on a connection that is set up for its context, such as for a tenant or a role.
// key is called for each statement, and "" means no setup. apply runs before a connection's first statement with that
// key, and must use only conn, and only until it returns. The connection is reset before it serves another key.
//
// On SQLite a reset means opening the connection again, and compiling its statements again. That takes about as long as
// 200 point reads, at every checkout that has a key.
//
// Under TransactionPooling apply runs at the start of each transaction, and may make only settings that end with it.
func WithSetup(key func(context.Context) (string, error),
	apply func(ctx context.Context, conn sqlx.ExecerContext, key string) error,
) Option {
	return func(db *DB) {
		db.tenant = key
		db.env.SetUp = func(ctx context.Context, conn sqlx.ExecerContext, key string) error {
			return apply(withoutLease(ctx), conn, key)
		}
	}
}

// WithSettings runs every statement with the PostgreSQL settings that fn returns for its context, such as a tenant's ID, a
// role or a search_path. An empty map means none. fn is called for each statement, and must not change a map that it has
// returned.
//
// The settings travel with the statement and end with it, or with its transaction. So they cost no round trip, need no
// reset, and are safe behind PgBouncer. A statement that cannot run with its settings is refused.
func WithSettings(fn func(context.Context) (map[string]string, error)) Option {
	return func(db *DB) { db.settings = fn }
}
