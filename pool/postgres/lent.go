package postgres

import (
	"context"
	"database/sql/driver"
	"errors"
	"math"
	"strings"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/multitracer"
	"github.com/jackc/pgx/v5/pgconn"

	"github.com/dblease/dblease/internal/classify"
	"github.com/dblease/dblease/internal/native"
	"github.com/dblease/dblease/internal/sqltext"
)

// Raw, COPY and the user's hooks go through pgx's own methods, which know nothing of tenants. This file follows them with a
// tracer, so that they neither outlast their tenant nor use what pgx has cached for another.

// mostCachedTexts bounds what is remembered of pgx's caches, which by default hold 512 texts each.
const mostCachedTexts = 2048

// loan is what a session knows of the use of pgx's own methods. It belongs to whoever has the connection.
type loan struct {
	calls int        // counts them
	batch *pgx.Batch // that is running

	cached  map[string]bool // the texts that pgx may have in its caches, unless there are more than mostCachedTexts
	scope   string          // under which it cached them
	version *version

	muted bool // the calls are this package's own, and send no statement
	terms
}

// terms is the part of a loan that lasts for one Raw.
type terms struct {
	confined      bool  // the open transaction carries a tenant, so no call may go on after it
	wrapped       bool  // and it is not the caller's own, though a BEGIN makes it so
	used          bool  // a call has been made
	begins, began bool  // the running call, or one that has succeeded, has begun a transaction for its caller to end
	refusal       error // of a call that would have broken these terms
}

var errBeginsLate = errors.New("dblease: with a tenant, a Raw function runs in one transaction, so it cannot begin another " +
	"after it has written. Use a Raw for each, or begin first")

// tracer stands before the user's tracer, if there is one.
type tracer struct{ *multitracer.Tracer }

func newTracer(users pgx.QueryTracer) tracer {
	if users == nil {
		return tracer{multitracer.New()}
	}
	return tracer{multitracer.New(users)}
}

func loanOf(conn *pgx.Conn) *loan { return &sessionOf(conn.PgConn()).loan }

func (t tracer) TraceQueryStart(ctx context.Context, conn *pgx.Conn, data pgx.TraceQueryStartData) context.Context {
	if loanOf(conn).muted {
		return ctx
	}
	return admit(t.Tracer.TraceQueryStart(ctx, conn, data), conn, func() string { return data.SQL })
}

func (t tracer) TraceQueryEnd(ctx context.Context, conn *pgx.Conn, data pgx.TraceQueryEndData) {
	l := loanOf(conn)
	tag := data.CommandTag.String()
	l.begins = l.begins || tag == "BEGIN" || tag == "START TRANSACTION" // a rewriter or a name has hidden it from admit
	l.noteEnd(data.Err)
	if !l.muted {
		t.Tracer.TraceQueryEnd(ctx, conn, data)
	}
}

func (t tracer) TraceBatchStart(ctx context.Context, conn *pgx.Conn, data pgx.TraceBatchStartData) context.Context {
	loanOf(conn).batch = data.Batch
	return admit(t.Tracer.TraceBatchStart(ctx, conn, data), conn, (&native.Batch{Batch: data.Batch}).Script)
}

// TraceBatchEnd is the first that a tracer hears of a batch's texts once they have been rewritten.
func (t tracer) TraceBatchEnd(ctx context.Context, conn *pgx.Conn, data pgx.TraceBatchEndData) {
	if l := loanOf(conn); l.batch != nil {
		for _, q := range l.batch.QueuedQueries {
			l.noteCached(q.SQL)
		}
		l.batch = nil
	}
	loanOf(conn).noteEnd(data.Err)
	t.Tracer.TraceBatchEnd(ctx, conn, data)
}

func (t tracer) TraceCopyFromStart(ctx context.Context, conn *pgx.Conn, data pgx.TraceCopyFromStartData) context.Context {
	return admit(t.Tracer.TraceCopyFromStart(ctx, conn, data), conn, func() string { return "COPY" })
}

func (t tracer) TracePrepareStart(ctx context.Context, conn *pgx.Conn, data pgx.TracePrepareStartData) context.Context {
	if data.Name == "" || strings.HasPrefix(data.Name, "stmtcache_") {
		loanOf(conn).noteCached(data.SQL)
	}
	return t.Tracer.TracePrepareStart(ctx, conn, data)
}

func (l *loan) noteEnd(err error) {
	l.began = l.began || l.begins && err == nil
	l.begins = false
}

func (l *loan) noteCached(text string) {
	if l.cached == nil {
		l.cached = map[string]bool{}
	}
	if len(l.cached) <= mostCachedTexts {
		l.cached[text] = true
	}
}

// admit returns the context for a call. It is one that has ended if the call would break the loan's terms, so that pgx sends
// nothing.
func admit(ctx context.Context, conn *pgx.Conn, text func() string) context.Context {
	l := loanOf(conn)
	l.calls++
	if !l.confined {
		return ctx
	}
	v := classify.Text(sqltext.Postgres, text())
	l.begins = v.Begins && classify.FateOfTx(sqltext.Postgres, text(), false, math.MaxInt) == classify.LeavesOpen
	onlyEnds := !v.Script && (v.Commits || v.RollsBack)
	switch {
	case v.Restarts, v.Chains, !onlyEnds && conn.PgConn().TxStatus() == 'I':
		l.refusal = errOutlasts
	case v.Begins && l.wrapped && l.used && !l.began && hasWritten(ctx, conn.PgConn()): // its ROLLBACK would undo that write too
		l.refusal = errBeginsLate
	default:
		l.used = true
		return ctx
	}
	ctx, cancel := context.WithCancel(ctx)
	cancel()
	return ctx
}

// hasWritten reports whether the open transaction has changed anything. If it cannot tell, the next call will fail too.
func hasWritten(ctx context.Context, pg *pgconn.PgConn) bool {
	result := pg.ExecParams(ctx, "SELECT WHERE pg_catalog.txid_current_if_assigned() IS NOT NULL", nil, nil, nil, nil).Read()
	return result.CommandTag.RowsAffected() > 0
}

// lend comes before pgx's own methods are used. It empties their caches if those were filled under another scope or schema.
func (c *conn) lend(ctx context.Context, scope string) error {
	l, current := &c.session.loan, c.pool.schema.Current()
	if l.scope == scope && l.version == current {
		return nil
	}
	if c.pgx.PgConn().TxStatus() == 'E' { // pgx closes no statement now
		l.version = nil
		return nil
	}
	err := c.emptyCaches(ctx)
	if err == nil {
		l.cached, l.scope, l.version = nil, scope, current
	}
	return err
}

// emptyCaches relies on how pgx treats a failure, since its only call for this also drops the statements that the user has named.
// A text whose call fails leaves the caches, and is closed at the start of the next call. A call in an unknown mode fails before
// it sends anything.
func (c *conn) emptyCaches(ctx context.Context) error {
	const unknownMode = pgx.QueryExecMode(0)
	l := &c.session.loan
	switch {
	case len(l.cached) == 0:
		return nil
	case len(l.cached) > mostCachedTexts:
		c.drift.needsReset = true // which prepares those of AfterConnect again
		return c.deallocateAll(ctx)
	}
	l.muted = true
	defer func() { l.muted = false }()
	for text := range l.cached {
		_, _ = c.pgx.Exec(ctx, text, unknownMode, unencodable{})
	}
	_, _ = c.pgx.Exec(ctx, "", unknownMode, unencodable{})
	if c.pgx.IsClosed() {
		c.unsent = true
		return pgconn.ErrConnClosed
	}
	return ctx.Err()
}

// unencodable is an argument that makes a call fail, even one whose text is the name of a prepared statement.
type unencodable struct{}

func (unencodable) Value() (driver.Value, error) { return nil, errors.ErrUnsupported }
