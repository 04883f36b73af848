package postgres

import (
	"context"
	"slices"

	"github.com/jackc/pgx/v5/pgconn"
)

// BEGIN, SAVEPOINT and settings are not sent by themselves. They ride along with the next statement, in one pipeline. If
// one fails, the server skips the rest.

// rider is a statement of this package's own that travels before the user's.
type rider struct {
	sql    string
	params [][]byte
	depth  int // of the level that it belongs to
}

// unbegun reports whether a transaction is open of which the server has not heard.
func (c *conn) unbegun() bool { return len(c.pending) > 0 && c.pgx.PgConn().TxStatus() == 'I' }

// riders returns what must precede a statement.
func (c *conn) riders() []rider {
	if c.settings.key != "" && len(c.pending) == 0 && c.pgx.PgConn().TxStatus() == 'I' {
		return append(slices.Clip(c.guard), c.settings.alone)
	}
	if c.guard != nil {
		return c.guard // a standby runs no transaction
	}
	return c.pending
}

// board returns a batch that starts with the riders.
func board(riders []rider) *pgconn.Batch {
	batch := new(pgconn.Batch)
	for _, r := range riders {
		batch.ExecParams(r.sql, r.params, nil, nil, nil)
	}
	return batch
}

// depart sends a batch from board, and reads the riders' results.
func (c *conn) depart(ctx context.Context, batch *pgconn.Batch, riders int) (*pgconn.MultiResultReader, error) {
	results := c.pgx.PgConn().ExecBatch(ctx, batch)
	arrived := 0
	for ; arrived < riders && results.NextResult(); arrived++ {
		if _, err := results.ResultReader().Close(); err != nil {
			break
		}
	}
	if arrived == riders {
		c.pending = nil
		return results, nil
	}
	err := results.Close()
	if !pgconn.SafeToRetry(err) {
		c.pending = nil
	}
	return nil, err
}

// flush sends what is pending by itself, before something that it cannot ride with.
func (c *conn) flush(ctx context.Context) error {
	if len(c.pending) == 0 {
		return nil
	}
	results, err := c.depart(ctx, board(c.pending), len(c.pending))
	if err != nil {
		return err
	}
	return results.Close()
}

// goAhead is flush for a statement. One that has settings or a guard, and no transaction, gets a transaction to carry them, which
// unwrap ends.
func (c *conn) goAhead(ctx context.Context) error {
	if (c.settings.key != "" || c.guard != nil) && !c.inTx() {
		c.pending = slices.Concat([]rider{{sql: "BEGIN"}}, c.settings.local, c.guard)
		c.wrapped, c.wasInTx = true, true
	}
	return c.flush(ctx)
}

// unwrap ends the transaction that goAhead opened, unless a script has taken it over, and returns the caller's error.
func (c *conn) unwrap(ctx context.Context, takenOver bool, err error) error {
	if !c.wrapped {
		return err
	}
	ran := c.ran
	defer func() { c.ran = ran }()
	switch c.wrapped = false; {
	case !c.inTx(), takenOver && len(c.pending) == 0:
	case err == nil:
		return c.Commit(ctx, 0)
	default:
		_ = c.Rollback(0) // at this depth it cannot fail
	}
	return err
}

// unqueue drops a level of which the server has not heard, and reports whether there was one.
func (c *conn) unqueue(depth int) bool {
	i := slices.IndexFunc(c.pending, func(r rider) bool { return r.depth == depth })
	if i < 0 || depth == 0 && !c.unbegun() {
		return false
	}
	c.pending = c.pending[:i]
	return true
}
