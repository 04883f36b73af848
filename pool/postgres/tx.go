package postgres

import (
	"context"
	"database/sql"
	"fmt"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"
)

// Begin implements [pool.Conn].
func (c *conn) Begin(ctx context.Context, depth int, opts sql.TxOptions) error {
	if err := c.keepUp(ctx); err != nil {
		return err
	}
	level := []rider{{sql: "BEGIN", depth: depth}}
	switch {
	case depth > 0:
		if level[0].sql = fmt.Sprint("SAVEPOINT dblease_", depth); opts.ReadOnly {
			level = append(level, rider{sql: "SET TRANSACTION", depth: depth})
		}
	case opts.Isolation == sql.LevelSnapshot:
		level[0].sql += " ISOLATION LEVEL REPEATABLE READ"
	case opts.Isolation != sql.LevelDefault:
		level[0].sql += " ISOLATION LEVEL " + opts.Isolation.String()
	}
	if opts.ReadOnly {
		level[len(level)-1].sql += " READ ONLY"
	}
	if depth == 0 {
		level = append(level, c.settings.local...)
	}
	err := c.begin(ctx)                         // a dead connection shows now, while the transaction can still move to another
	if err == nil && depth == 0 && c.prepares { // it begins at once, and so before discardLeftovers has seen its first statement
		c.leftovers = leftovers{}
		c.discardAll()
		err = c.discardNow(ctx)
	}
	if before := c.pending; err == nil {
		// After Raw the user may talk to the server directly, and a failed transaction must refuse a savepoint at once.
		if c.pending = append(before, level...); c.prepares || c.pgx.PgConn().TxStatus() == 'E' {
			if err = c.flush(ctx); len(c.pending) > 0 {
				c.pending = before
			}
		}
	}
	c.unsent = err != nil // an empty transaction leaves no trace
	return c.translate(ctx, err, commitsNothing)
}

// Commit implements [pool.Conn].
func (c *conn) Commit(ctx context.Context, depth int) error {
	if c.unqueue(depth) {
		return nil
	}
	if depth > 0 {
		_, err := c.control(ctx, fmt.Sprint("RELEASE dblease_", depth))
		return c.translate(ctx, err, commitsNothing)
	}
	tag, err := c.control(ctx, "COMMIT")
	if err == nil && tag.String() == "ROLLBACK" {
		return pgx.ErrTxCommitRollback
	}
	if err = c.translate(ctx, err, commitsAtEnd); c.inTx() {
		_ = c.Rollback(0) // the COMMIT was not sent, or was cancelled
	}
	return err
}

// Rollback implements [pool.Conn]. If it fails it closes the connection, which makes the server roll back.
func (c *conn) Rollback(depth int) error {
	if c.unqueue(depth) {
		return nil
	}
	ctx, cancel := context.WithTimeout(context.Background(), c.pool.patience())
	defer cancel()
	query := "ROLLBACK"
	if depth > 0 {
		query = fmt.Sprintf("ROLLBACK TO dblease_%d; RELEASE dblease_%[1]d", depth)
	}
	unsent := c.unsent // it describes the call that failed, which must not look safe to repeat because this one is
	_, err := c.control(ctx, query)
	c.unsent = unsent
	if err != nil {
		_ = c.pgx.Close(ctx)
	}
	if depth == 0 {
		c.abandoned = err != nil
		return nil
	}
	return err
}

// control sends a transaction boundary.
func (c *conn) control(ctx context.Context, query string) (pgconn.CommandTag, error) {
	c.pending = nil // only levels inside the one that ends, or its own settings
	if err := c.begin(ctx); err != nil {
		return pgconn.CommandTag{}, err
	}
	tag, err := c.pgx.Exec(ctx, query)
	c.session.lastUsed = time.Now()
	c.crossBoundary()
	return tag, err
}
