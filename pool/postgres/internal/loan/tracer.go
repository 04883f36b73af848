package loan

import (
	"context"
	"strings"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/multitracer"
	"github.com/jackc/pgx/v5/pgconn"

	"github.com/dblease/dblease/internal/native"
)

// tracer tells a connection's loan of each call, and then the user's tracer.
type tracer struct {
	*multitracer.Tracer
	preparing pgx.TracePrepareStartData
}

// NewTracer returns the tracer for one connection. users may be nil.
func NewTracer(users pgx.QueryTracer) pgx.QueryTracer {
	if users == nil {
		return &tracer{Tracer: multitracer.New()}
	}
	return &tracer{Tracer: multitracer.New(users)}
}

func (t *tracer) TraceQueryStart(ctx context.Context, conn *pgx.Conn, data pgx.TraceQueryStartData) context.Context {
	l := Of(conn.PgConn())
	if l.muted {
		return ctx
	}
	return l.start(t.Tracer.TraceQueryStart(ctx, conn, data), func() string { return data.SQL })
}

func (t *tracer) TraceQueryEnd(ctx context.Context, conn *pgx.Conn, data pgx.TraceQueryEndData) {
	if l := Of(conn.PgConn()); !l.muted {
		l.end(data.CommandTag, data.Err)
		t.Tracer.TraceQueryEnd(ctx, conn, data)
	}
}

func (t *tracer) TraceBatchStart(ctx context.Context, conn *pgx.Conn, data pgx.TraceBatchStartData) context.Context {
	l := Of(conn.PgConn())
	l.batch = data.Batch
	return l.start(t.Tracer.TraceBatchStart(ctx, conn, data), (&native.Batch{Batch: data.Batch}).Script)
}

// TraceBatchEnd is the first that a tracer hears of a batch's texts once they have been rewritten.
func (t *tracer) TraceBatchEnd(ctx context.Context, conn *pgx.Conn, data pgx.TraceBatchEndData) {
	l := Of(conn.PgConn())
	if l.batch != nil {
		for _, q := range l.batch.QueuedQueries {
			l.cached.add(q.SQL)
		}
		l.batch = nil
	}
	l.end(pgconn.CommandTag{}, data.Err)
	t.Tracer.TraceBatchEnd(ctx, conn, data)
}

func (t *tracer) TraceCopyFromStart(ctx context.Context, conn *pgx.Conn, data pgx.TraceCopyFromStartData) context.Context {
	return Of(conn.PgConn()).start(t.Tracer.TraceCopyFromStart(ctx, conn, data), func() string { return "COPY" })
}

func (t *tracer) TraceCopyFromEnd(ctx context.Context, conn *pgx.Conn, data pgx.TraceCopyFromEndData) {
	Of(conn.PgConn()).end(data.CommandTag, data.Err)
	t.Tracer.TraceCopyFromEnd(ctx, conn, data)
}

func (t *tracer) TracePrepareStart(ctx context.Context, conn *pgx.Conn, data pgx.TracePrepareStartData) context.Context {
	if data.Name == "" || strings.HasPrefix(data.Name, "stmtcache_") {
		Of(conn.PgConn()).cached.add(data.SQL)
		t.preparing = pgx.TracePrepareStartData{}
	} else {
		t.preparing = data
	}
	return t.Tracer.TracePrepareStart(ctx, conn, data)
}

func (t *tracer) TracePrepareEnd(ctx context.Context, conn *pgx.Conn, data pgx.TracePrepareEndData) {
	if l := Of(conn.PgConn()); t.preparing.Name != "" && data.Err == nil {
		l.names[t.preparing.Name] = t.preparing.SQL
	}
	t.Tracer.TracePrepareEnd(ctx, conn, data)
}
