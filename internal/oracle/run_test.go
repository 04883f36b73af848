package oracle

import (
	"cmp"
	"context"
	"database/sql"
	"errors"
	"fmt"
	"net/http"
	"net/http/httptest"
	"strings"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jmoiron/sqlx"

	"github.com/dblease/dblease/lease"
	"github.com/dblease/dblease/lease/leasepgx"
)

// run is one program on its way. Each step runs on dblease first, and then on the oracle.
type run struct {
	program
	*twins
	ctx   context.Context
	db    *lease.DB
	plain *sqlx.DB

	began    time.Time // the outermost block
	leftOpen []func()
	migrated bool // another process has changed the schema
	stale    bool // the current lease's cache may rightly be out of date
	cutShort bool // the rest of the current lease is left out, since its connection is gone
	adrift   bool // the two databases may rightly differ from here on, so the rest of the program is left out

	onlyPrepared bool // dblease has prepared a batch in a transaction and refused it, so the oracle never saw it

	finding *finding
	tally
}

// finding is the first thing that a program has found wrong.
type finding struct {
	kind, detail string
	statement    string // at which it showed, if that is known
}

// tally counts what has run.
type tally struct{ steps, calls, failed, cacheHits, replicaReads int }

func (t *tally) add(more tally) {
	t.steps += more.steps
	t.calls += more.calls
	t.failed += more.failed
	t.cacheHits += more.cacheHits
	t.replicaReads += more.replicaReads
}

func (r *run) find(kind, format string, args ...any) {
	if r.finding == nil {
		r.finding = &finding{kind: kind, detail: fmt.Sprintf(format, args...)}
	}
}

// scene is where a step stands.
type scene struct {
	ctx    context.Context
	target target
	tenant string
	// session is nil with no lease, where each call has its own.
	session *session
	lease   context.Context // nil unless it is in a request or a Run
	conn    *sqlx.Conn      // if it is on a sql.Conn
	depth   int             // of InTx and Tx blocks
	outer   *scene          // that is around the outermost of those
}

func (r *run) play() {
	top := scene{ctx: r.ctx, target: target{sqlx: r.db, sql: r.db.SQL(), raw: r.db.Raw}}
	if r.Lane != "sqlite" {
		top.target.pgx = must(leasepgx.New(r.db))
	}
	for _, s := range r.Steps {
		r.began, r.stale, r.cutShort = time.Now().Truncate(time.Microsecond), false, false
		r.playAll(top, []step{s})
		for _, closeRows := range r.leftOpen {
			closeRows()
		}
		r.leftOpen = nil
	}
}

func (r *run) playAll(at scene, steps []step) {
	for _, s := range steps {
		if r.finding != nil || r.cutShort || r.adrift {
			return
		}
		r.steps++
		r.playStep(at, s)
	}
}

func (r *run) playStep(at scene, s step) {
	if s.Outer && at.outer != nil && r.Spares > 0 && at.conn == nil && r.maySpare(s) {
		r.playOnSpare(at, s)
		return
	}
	if s.Outer && at.depth == 0 && at.lease != nil && r.Spares > 0 && !at.session.inTx() && !at.session.lost {
		at.ctx, at.lease, at.session = lease.Detach(at.ctx), nil, nil
	}
	if s.Do == "kill" {
		s.Tenant = ""
	}
	at = r.enter(at, s.Tenant)
	switch s.Do {
	case "request", "Run", "Conn":
		r.playLease(at, s)
	case "InTx", "Tx", "pgx.Tx", "WithTx":
		r.playTx(at, s)
	case "together":
		r.playTogether(at, s)
	case "Yield":
		r.db.Yield(at.ctx)
	case "kill":
		r.kill(at)
	case "migration":
		r.migrate(at, s)
	default:
		r.playCall(at, s, nil)
	}
}

// enter gives a scene a step's tenant.
func (r *run) enter(at scene, tenant string) scene {
	at.tenant = strings.TrimPrefix(cmp.Or(tenant, at.tenant), "none")
	// A first key needs no reset, so whether it would see what a trigger has set before it is open.
	if r.Tenancy == "" || r.setsUpSessions() && at.session != nil && at.session.hadNoKey {
		at.tenant = ""
	}
	at.ctx = context.WithValue(at.ctx, tenantKey{}, at.tenant)
	if r.stale {
		at.ctx = lease.Uncached(at.ctx)
	}
	return at
}

func (r *run) playLease(at scene, s step) {
	at.session = &session{run: r}
	defer at.session.close()
	body := func(ctx context.Context) {
		at.ctx, at.lease = ctx, ctx
		switch s.Option {
		case "Parallel":
			at.ctx = lease.Parallel(ctx)
		case "Streaming":
			at.ctx = lease.Streaming(ctx)
		}
		r.playAll(at, s.Steps)
	}
	switch s.Do {
	case "request":
		handler := r.db.Middleware(http.HandlerFunc(func(_ http.ResponseWriter, request *http.Request) { body(request.Context()) }))
		handler.ServeHTTP(httptest.NewRecorder(), httptest.NewRequestWithContext(at.ctx, http.MethodGet, "/", nil))
	case "Run":
		check(r.db.Run(at.ctx, "program", func(ctx context.Context) error { body(ctx); return nil }))
	default:
		at.conn = must(r.db.Connx(at.ctx))
		defer at.conn.Close()
		at.target = target{sqlx: at.conn, sql: at.conn}
		r.playAll(at, s.Steps)
	}
}

// maySpare leaves out what would only wait for the transaction's own locks.
func (r *run) maySpare(s step) bool {
	return r.Lane != "sqlite" && !s.has("ddl", "alone") || s.has("plain") && len(s.SQL) == 1 && !strings.HasPrefix(s.Do, "Raw")
}

// playOnSpare makes a call on the context from outside its transaction, for which the oracle takes a second connection.
func (r *run) playOnSpare(at scene, s step) {
	outer := *at.outer
	outer.session = nil
	r.playCall(r.enter(outer, s.Tenant), s, at.session)
	at.session.wroteOuter = at.session.wroteOuter || !s.has("plain") || len(s.SQL) > 1 || strings.HasPrefix(s.Do, "Raw")
}

// fit changes a step into one that makes sense in its scene, so that the generator and the shrinker need not care.
func (r *run) fit(at scene, s step) step {
	if !at.target.offers(s.Do) {
		switch {
		case len(s.SQL) > 1 || strings.HasSuffix(s.Do, "COPY"):
			s.Do = "script"
		case at.target.sql == nil:
			s.Do = "pgx.Query"
		default:
			s.Do = "Query"
		}
	}
	inRaw := strings.HasPrefix(s.Do, "Raw")
	switch {
	case r.Lane == "pgbouncer" && inRaw && s.has("state"): // dblease cannot see it, and no reset can help
		s.Do = "script"
	case s.Do == "prepared" && s.has("empty"): // pgx can prepare that only once
		s.Do = "Query"
	case s.Do == "batch.BeginTx" && (at.depth > 0 || s.has("begin", "end", "savepoint") || at.session != nil && at.session.inTx()):
		s.Do = "batch"
	}
	possible := map[string]bool{
		"":                   true,
		"rollback":           true,
		"cancelled":          true,
		"observer panics":    true,
		"tracer panics":      r.Lane != "sqlite" && !inRaw,
		"tracer panics late": r.Lane != "sqlite" && !inRaw && s.has("plain") && !s.has("misfit"),
		"cancel":             !inRaw,
		"Valuer panics":      len(s.SQL) == 1 && len(s.SQL[0].Args) > 0,
		"Scanner panics":     s.has("plain") && (s.Do == "pgx.QueryRow" || s.Do == "Get" && at.target.raw != nil && !s.has("midway")),
		"rows left open":     s.has("plain") && at.lease != nil && (s.Do == "Query" || s.Do == "pgx.Query"),
	}
	if !possible[s.Mishap] {
		s.Mishap = ""
	}
	// pgx leaves these to the server when it only executes, and a prepared statement has no options.
	formats := strings.HasPrefix(s.Option, "formats")
	if s.Do == "prepared" || formats && strings.HasSuffix(s.Do, "Exec") || r.Lane == "pgbouncer" && inRaw {
		s.Option = ""
	}
	return s
}

// playCall makes a call. beside is the session of the transaction that it stands beside, if it needs a second connection.
func (r *run) playCall(at scene, s step, beside *session) {
	s = r.fit(at, s)
	if at.session == nil {
		at.session = &session{run: r}
		defer at.session.close()
	}
	if s.Mishap == "cancel" {
		r.cancelMidway(at, s, beside)
		return
	}
	c := call{step: s, roles: r.roles, began: r.began, leftOpen: &r.leftOpen}
	e := r.newEvent(at, s, beside)
	e.got = c.make(withMishap(at.ctx, s.Mishap), at.target)
	r.judge(e, func() outcome { return r.onOracle(at, c) })
}

func withMishap(ctx context.Context, mishap string) context.Context {
	ctx = context.WithValue(ctx, mishapKey{}, mishap)
	if mishap != "cancelled" {
		return ctx
	}
	ctx, cancel := context.WithCancel(ctx)
	cancel()
	return ctx
}

func (r *run) onOracle(at scene, c call) outcome {
	t := at.session.target()
	if r.Lane == "sqlite" && c.has("ddl") && !at.session.inTx() {
		// SQLite can refuse an ALTER by the schema that it read before another connection changed it. A query makes it read again.
		check(at.session.exec("SELECT 1 FROM sqlite_schema"))
	}
	if at.target.sqlx == nil {
		t.sqlx = nil
	}
	if c.Mishap == "Valuer panics" { // database/sql would never let go of its connection
		c.Mishap, c.SQL = "", []statement{c.SQL[0]}
		c.SQL[0].Args = append([]string{"unencodable"}, c.SQL[0].Args[1:]...)
	}
	if strings.Contains(toJSON(c.SQL), "recent()") { // the server keeps that function's statements
		_ = at.session.exec("DISCARD PLANS")
	}
	c.oracle = true
	return c.make(r.ctx, t)
}

func (r *run) anyHas(kind string) bool {
	return anyStep(r.Steps, func(s step) bool { return s.has(kind) })
}

var errUndo = errors.New("undo")

func (r *run) playTx(at scene, s step) {
	if at.session == nil {
		at.session = &session{run: r}
		defer at.session.close()
	}
	if r.Lane == "sqlite" || at.depth > 0 { // modernc ignores the options, and a savepoint has none
		s.Option = ""
	}
	begin, began := r.newEvent(at, s, nil), false
	body := func(ctx context.Context, t target) error {
		began = true
		r.judge(begin, func() outcome { return outcome{err: at.session.begin(at.depth, s.Option)} })
		inner := at
		inner.ctx, inner.target, inner.depth, inner.outer = ctx, t, at.depth+1, cmp.Or(at.outer, &at)
		r.playAll(inner, s.Steps)
		if s.Mishap == "panic" {
			panic(onPurpose)
		}
		if s.Mishap == "rollback" {
			return errUndo
		}
		return nil
	}
	err := r.transact(at, s, body)
	if !began {
		begin.got.err = err
		r.judge(begin, func() outcome { return outcome{err: at.session.begin(at.depth, s.Option)} })
		return
	}
	r.endTx(at, s, err)
}

func (r *run) endTx(at scene, s step, err error) {
	commits := s.Mishap != "panic" && s.Mishap != "rollback"
	switch {
	case r.cutShort && commits && err == nil:
		r.find("commit", "a transaction has committed without its connection")
	case r.cutShort, r.adrift, r.finding != nil:
	case commits:
		at.depth++
		commit := r.newEvent(at, step{Do: "commit"}, nil)
		commit.got.err = err
		r.judge(commit, func() outcome { return outcome{err: at.session.commit(at.depth - 1)} })
		at.depth--
	default:
		at.session.rollBack(at.depth)
	}
	at.session.lost = at.session.lost && at.depth > 0
}

// transact runs body in a transaction of the kind that the step asks for, or of the kind that its scene has.
func (r *run) transact(at scene, s step, body func(context.Context, target) error) (err error) {
	defer func() {
		if cause := recover(); cause != nil && cause != onPurpose {
			panic(cause)
		}
	}()
	opts := &sql.TxOptions{ReadOnly: s.Option == "read only"}
	if s.Option == "serializable" {
		opts.Isolation = sql.LevelSerializable
	}
	switch inOwnContext := at.target.raw != nil; {
	case at.target.pgx != nil && (s.Do == "pgx.Tx" || s.Do == "WithTx" || !inOwnContext):
		return r.transactInPgx(at, s, body)
	case s.Do == "InTx" && inOwnContext:
		return r.db.InTx(at.ctx, opts, func(ctx context.Context) error {
			if s.Mishap == "hook panics" && at.depth == 0 {
				r.db.AfterCommit(ctx, func() { panic(onPurpose) })
			}
			return body(ctx, at.target)
		})
	case !inOwnContext && at.depth > 0:
		return errCannotNest
	}
	begin := r.db.BeginTxx
	if at.conn != nil {
		begin = at.conn.BeginTxx
	}
	tx, err := begin(at.ctx, opts)
	if err != nil {
		return err
	}
	defer func() { _ = tx.Rollback() }()
	if err := body(at.ctx, target{sqlx: tx, sql: tx}); err != nil {
		return err
	}
	return tx.Commit()
}

var errCannotNest = errors.New("a sql.Tx has no savepoints")

func (r *run) transactInPgx(at scene, s step, body func(context.Context, target) error) error {
	run := func(tx pgx.Tx) error {
		if s.Do == "WithTx" && at.target.raw != nil {
			return body(leasepgx.WithTx(at.ctx, tx), at.target)
		}
		return body(at.ctx, target{pgx: tx})
	}
	if db, ok := at.target.pgx.(*leasepgx.DB); ok {
		return pgx.BeginTxFunc(at.ctx, db, pgxTxOptions(s.Option), run)
	}
	return pgx.BeginFunc(at.ctx, at.target.pgx, run)
}
