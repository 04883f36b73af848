package postgres

import (
	"context"
	"database/sql"
	"fmt"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"

	"github.com/dblease/dblease/internal/classify"
	"github.com/dblease/dblease/internal/sqltext"
	"github.com/dblease/dblease/pool"
	"github.com/dblease/dblease/pool/postgres/internal/link"
	"github.com/dblease/dblease/pool/postgres/internal/view"
)

// Tx implements [pool.Conn].
func (c *conn) Tx(ctx context.Context, r pool.TxRequest) pool.Outcome {
	c.skipTo(nil)
	var class pool.Class
	if r.Depth == 0 {
		class = pool.Boundary
	}
	switch r.Op {
	case pool.Begin:
		return c.outcome(c.begin(ctx, r), 0)
	case pool.Commit:
		return c.outcome(c.commit(ctx, r.Depth), class)
	}
	err := c.rollback(r.Depth)
	if r.Depth == 0 && !c.meddles { // with pgx's connection in its hands, the holder may have committed unseen
		c.view.RolledBack()
	}
	return c.outcome(err, class)
}

// begin opens a level. The server hears of it with the next statement.
func (c *conn) begin(ctx context.Context, r pool.TxRequest) error {
	c.link.Unsent = false
	if err := c.useSettings(r.Tenant.Settings); err != nil {
		return err
	}
	if err := c.queueLevel(ctx, r); err != nil {
		return err
	}
	if r.Depth == 0 && r.Tenant.SetUp != nil {
		return c.setUpTx(ctx, r.Tenant.SetUp)
	}
	return nil
}

func beginSteps(r pool.TxRequest) []link.Step {
	depth, opts := r.Depth, r.Options
	if r.SQL != "" {
		return []link.Step{{SQL: r.SQL}}
	}
	if depth > 0 {
		steps := []link.Step{{SQL: fmt.Sprint("SAVEPOINT dblease_", depth), Depth: depth}}
		if opts.ReadOnly {
			steps = append(steps, link.Step{SQL: "SET TRANSACTION READ ONLY", Depth: depth})
		}
		return steps
	}
	begin := "BEGIN"
	switch opts.Isolation {
	case sql.LevelDefault:
	case sql.LevelSnapshot:
		begin += " ISOLATION LEVEL REPEATABLE READ"
	default:
		begin += " ISOLATION LEVEL " + opts.Isolation.String()
	}
	if opts.ReadOnly {
		begin += " READ ONLY"
	}
	return []link.Step{{SQL: begin}}
}

func (c *conn) queueLevel(ctx context.Context, r pool.TxRequest) error {
	depth := r.Depth
	err := c.view.KeepUp(ctx)
	if err == nil {
		err = c.link.StartCall(ctx) // a dead connection shows now, while the transaction can still move to another
	}
	if err == nil && depth == 0 && (c.meddles || r.SQL != "") { // it will begin before its first statement is known
		err = c.discard(ctx, c.leftovers.BeforeTx())
	}
	if err == nil {
		c.link.Queue(beginSteps(r)...)
		if depth == 0 {
			c.link.Queue(c.view.Settings().Local...)
		}
		// After Raw the user may talk to the server directly. A savepoint in a failed transaction, and a BEGIN of the caller's own
		// that is wrong, must fail at once.
		if c.meddles || c.link.Failed() || r.SQL != "" {
			err = c.link.Flush(ctx)
		}
		if err != nil {
			c.link.Unqueue(depth)
		}
	}
	if err != nil && depth == 0 && c.link.InTx() { // it has begun, and one of its settings has been refused
		_ = c.rollback(0)
	}
	c.link.Unsent = err != nil // an empty transaction leaves no trace
	return c.translate(ctx, err, commitsNothing)
}

// setUpTx applies a tenant's setup to a transaction that has just begun. If that fails, it rolls back.
func (c *conn) setUpTx(ctx context.Context, setUp func(context.Context) error) error {
	applied := false
	defer func() { // also when the setup panics
		if !applied {
			_ = c.rollback(0) // the setup's failure matters more
		}
	}()
	err := setUp(ctx)
	applied = err == nil
	return err
}

// queueWrapper begins a transaction around one call. If the call starts with a BEGIN of its own, the wrapper starts with that same
// statement, since its options can no longer be set once anything has taken a snapshot.
func (c *conn) queueWrapper(s *view.Statement) {
	begin := "BEGIN"
	if s.Begins && classify.Text(sqltext.Postgres, s.First).Begins {
		begin = s.First
	}
	c.link.Queue(link.Step{SQL: begin})
	c.link.Queue(c.view.Settings().Local...)
}

// wrapInSetUp begins a transaction around one call, and applies its tenant's setup. That may change what the call's names mean, so
// it returns the statement as judged anew.
func (c *conn) wrapInSetUp(ctx context.Context, s *view.Statement, r *pool.Request) (*view.Statement, error) {
	c.queueWrapper(s)
	err := c.setUpTx(ctx, func(ctx context.Context) (err error) {
		if err := r.SetUp(ctx); err != nil {
			return err
		}
		s, err = c.judge(ctx, r)
		return err
	})
	return s, err
}

func (c *conn) commit(ctx context.Context, depth int) error {
	if c.link.Unqueue(depth) {
		return nil
	}
	if depth > 0 {
		_, err := c.sendBoundary(ctx, fmt.Sprint("RELEASE dblease_", depth))
		return c.translate(ctx, err, commitsNothing)
	}
	tag, err := c.sendBoundary(ctx, "COMMIT")
	if err == nil && tag.String() == "ROLLBACK" {
		return pgx.ErrTxCommitRollback
	}
	err = c.translate(ctx, err, commitsAtEnd)
	if c.link.InTx() {
		_ = c.rollback(0) // the COMMIT was not sent, or was cancelled
	}
	return err
}

// rollback closes the connection if it fails, which makes the server roll back. So at depth 0 it returns no error.
func (c *conn) rollback(depth int) error {
	if c.link.Unqueue(depth) {
		return nil
	}
	ctx, cancel := c.pool.ownContext()
	defer cancel()
	query := "ROLLBACK"
	if depth > 0 {
		query = fmt.Sprintf("ROLLBACK TO dblease_%d; RELEASE dblease_%[1]d", depth)
	}
	unsent := c.link.Unsent // it describes the call that failed, which must not look safe to repeat because this one is
	_, err := c.sendBoundary(ctx, query)
	c.link.Unsent = unsent
	if err == nil {
		return nil
	}
	c.noteSilence(err)
	if depth == 0 {
		c.link.Drop()
		return nil
	}
	_ = c.pgx.Close(ctx)
	return err
}

// sendBoundary ends a level.
func (c *conn) sendBoundary(ctx context.Context, query string) (pgconn.CommandTag, error) {
	c.link.DropPending() // it can only be levels inside this one, or this one's settings, and those end here too
	if err := c.link.StartCall(ctx); err != nil {
		return pgconn.CommandTag{}, err
	}
	tag, err := c.pgx.Exec(ctx, query)
	c.link.Answered()
	c.view.CrossBoundary()
	return tag, err
}
