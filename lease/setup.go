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
		db.setUp = func(ctx context.Context, conn sqlx.ExecerContext, key string) error {
			return apply(withoutLease(ctx), conn, key)
		}
	}
}
