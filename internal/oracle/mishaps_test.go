package oracle

import (
	"context"
	"errors"
	"slices"
	"strings"
	"time"

	"github.com/jackc/pgx/v5"

	dberrors "github.com/dblease/dblease/errors"
)

// This file has the mishaps that the plain pool would not live through, or whose outcome is open. There a promise is checked,
// and the oracle is brought to the state that the promise describes.

// cancelMidway cancels a read that would never end. It must stop with its context's error, and cost the lease nothing.
func (r *run) cancelMidway(at scene, s step, beside *session) {
	if beside != nil || r.Lane != "sqlite" && at.session.inTx() { // there it is open whether the server saw it, and so failed the transaction
		return
	}
	s.SQL = []statement{r.endless()}
	r.playCall(at, step{Do: "Get", SQL: []statement{of("plain", "SELECT 1")}}, nil) // so that the cancel does not meet a setup
	e := r.newEvent(at, s, nil)
	e.got = r.makeAndCancel(at, s, 5*time.Millisecond)
	r.judge(e, func() outcome { return outcome{err: context.Canceled} })
}

func (r *run) endless() statement {
	if r.Lane == "sqlite" {
		return of("plain", "WITH RECURSIVE s(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM s) SELECT count(*) FROM s")
	}
	return of("plain", "SELECT pg_sleep(60)")
}

func (r *run) makeAndCancel(at scene, s step, after time.Duration) outcome {
	ctx, cancel := context.WithCancel(at.ctx)
	defer time.AfterFunc(after, cancel).Stop()
	got := call{step: s, roles: r.roles}.make(ctx, at.target)
	if errors.Is(got.err, context.Canceled) {
		return outcome{err: context.Canceled}
	}
	return got
}

// kill ends all of the pool's connections. A lease that relied on its own must fail from then on, and any other must not notice.
func (r *run) kill(at scene) {
	if r.Lane != "postgres" {
		return
	}
	pinned := slices.ContainsFunc(r.db.Holders(), func(h dberrors.Holder) bool { return h.Pinned != "" })
	r.killConnections(r.ctx)
	switch s := at.session; {
	case s == nil:
	case pinned:
		s.close()
		r.cutShort = true
		write := step{Do: "script", SQL: []statement{of("write", "INSERT INTO public.events VALUES (NULL)")}}
		if got := (call{step: write, roles: r.roles}).make(at.ctx, at.target); got.err == nil && at.conn == nil {
			r.find("kill", "a write has gone on without the state or the transaction of its lease")
		} else if got.err == nil { // a sql.Conn that has not been used may move
			r.adrift = true
		}
	case s.hasState || s.inTx():
		r.find("kill", "a lease with state or a transaction was not pinned")
	default:
		s.close()
		s.wrote, r.stale = false, true
	}
}

// migrate changes both schemas from outside.
func (r *run) migrate(at scene, s step) {
	if r.Lane == "replica" && at.lease != nil || at.session != nil && (at.session.inTx() || at.session.lost) || len(r.leftOpen) > 0 {
		return // it would wait for a lock, or a replica may rightly be as of the start of the request
	}
	for _, admin := range r.admins {
		_, _ = admin.ExecContext(r.ctx, s.SQL[0].Text) // if it fails, it does so on both
	}
	r.migrated, r.stale = true, true
}

type mishapKey struct{}

// panicIf is the body of a hook, which panics in the calls that ask for it.
func panicIf(ctx context.Context, mishap string) {
	if ctx.Value(mishapKey{}) == mishap {
		panic(onPurpose)
	}
}

type panickyTracer struct{}

func (panickyTracer) TraceQueryStart(ctx context.Context, _ *pgx.Conn, data pgx.TraceQueryStartData) context.Context {
	if strings.HasPrefix(data.SQL, "SET ") && strings.Contains(data.SQL, "app.tenant") { // the setup's, which the call may not need
		return context.WithValue(ctx, mishapKey{}, "")
	}
	panicIf(ctx, "tracer panics")
	return ctx
}

func (panickyTracer) TraceQueryEnd(ctx context.Context, _ *pgx.Conn, _ pgx.TraceQueryEndData) {
	panicIf(ctx, "tracer panics late")
}
