package postgres

import (
	"context"
	"math"
	"slices"

	"github.com/jackc/pgx/v5/pgconn"

	"github.com/dblease/dblease/internal/classify"
	"github.com/dblease/dblease/internal/sqltext"
	"github.com/dblease/dblease/pool"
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
	riders := c.pending
	if c.settings.key != "" && len(c.pending) == 0 && c.pgx.PgConn().TxStatus() == 'I' {
		riders = append(slices.Clip(c.guard), c.settings.alone)
	} else if c.guard != nil {
		riders = c.guard // a standby runs no transaction
	}
	return append(slices.Clip(riders), c.discardRiders()...)
}

func (c *conn) hasRiders() bool {
	return len(c.pending) > 0 || c.settings.key != "" && !c.inTx() || len(c.discards) > 0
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
	c.wrap()
	if err := c.flush(ctx); err != nil {
		return err
	}
	return c.discardNow(ctx)
}

// wrap is the part of goAhead that sends nothing. Its settings take no snapshot, unlike those that ride with a lone statement.
func (c *conn) wrap() {
	if (c.settings.key != "" || c.guard != nil) && !c.inTx() {
		c.pending = slices.Concat([]rider{{sql: "BEGIN"}}, c.settings.local, c.guard)
		c.wrapped, c.wasInTx = true, true
	}
}

// unwrap ends a transaction that must not outlast the current call, and returns the caller's error.
func (c *conn) unwrap(ctx context.Context, err error) error {
	if !c.wrapped {
		return err
	}
	ran := c.ran
	switch {
	case !c.inTx():
	case err == nil:
		err = c.Commit(ctx, 0)
	default:
		_ = c.Rollback(0) // at this depth it cannot fail
	}
	c.wrapped, c.ran = false, ran
	return err
}

// settleScript decides what becomes of a transaction that is open after a script or a batch. One that the script began and meant
// to end is rolled back if the script failed. One that it meant to leave open is the caller's.
func (c *conn) settleScript(s *statement, err error) {
	if !s.Class.Has(pool.Boundary) || !c.inTx() || err == nil && !c.wrapped {
		return
	}
	if err == nil {
		c.boundaries = math.MaxInt
	} else if !c.wasInTx {
		c.boundaries = max(c.boundaries, 1) // pgx does not tell how far a script with arguments has got
	}
	switch classify.FateOfTx(sqltext.Postgres, s.query, c.wasInTx && !c.wrapped, c.boundaries) {
	case classify.LeavesOpen:
		c.wrapped = false
	case classify.Ends:
		c.wrapped = true
	}
}

// Confine implements [pool.Settler].
func (c *conn) Confine(lone bool) { c.confined, c.wrapped = true, lone }

// carriesTenant reports whether a statement would lose its tenant by ending the transaction that it runs in.
func (c *conn) carriesTenant() bool { return c.settings.key != "" || c.confined && c.inTx() }

// Abandon implements [pool.Conn].
func (c *conn) Abandon() {
	c.answer, c.guard, c.discards = answer{}, nil, nil
	defer func() {
		if c.wrapped || c.pgx.PgConn().IsBusy() {
			c.abandoned = c.wrapped
			c.wrapped = false
			_ = c.pgx.Close(endedContext())
		}
	}()
	if !c.pgx.PgConn().IsBusy() {
		_ = c.unwrap(context.Background(), errPanicked) // which calls the user's tracer, and so may panic again
	}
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
