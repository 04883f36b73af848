// Package loan follows a connection while it is lent to pgx's own methods, as it is for Raw, COPY and the user's hooks. Those
// methods know nothing of tenants, so a tracer watches them.
//
// It guarantees that a call which it sees does not outlast its tenant, and does not use what pgx has cached for another.
package loan

import (
	"context"
	"database/sql/driver"
	"errors"
	"maps"
	"math"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"

	"github.com/dblease/dblease/internal/classify"
	"github.com/dblease/dblease/internal/sqltext"
	"github.com/dblease/dblease/pool/postgres/internal/link"
	"github.com/dblease/dblease/pool/postgres/internal/tenant"
)

// What is remembered of pgx's caches is bounded. By default they hold 512 texts each.
const (
	mostCachedTexts = 2048
	mostCachedBytes = 8 << 20
)

var (
	errBeginsLate = errors.New("dblease: with a tenant, a Raw function runs in one transaction, so it cannot begin another " +
		"after it has written. Use a Raw for each, or begin first")
	errDeaf = errors.New("dblease: LISTEN would hear nothing here, because a Raw function with a tenant runs in one transaction, " +
		"and a transaction pooler keeps no connection for it. Listen with no tenant, on a pool that is connected to the server directly")
)

// Terms says what the calls of one Raw may do.
type Terms struct {
	Confined bool // the open transaction carries a tenant, so no call may go on after it
	Wrapped  bool // that transaction is not the caller's own, though a BEGIN makes it so
	Deaf     bool // no notification can arrive
}

// Loan belongs to whoever has the connection.
type Loan struct {
	link  *link.Link
	used  bool              // a call has been made since TakeUsed
	batch *pgx.Batch        // that is running
	names map[string]string // of the statements that the user has prepared, with their texts
	muted bool              // the calls are this package's own, and send no statement

	hooksNames map[string]string // names as it was before the holder's first Raw, or nil if there has been none
	cached     cachedTexts
	raw        *rawCall // nil outside Raw
}

// cachedTexts is what pgx may have in its caches.
type cachedTexts struct {
	texts  map[string]bool
	bytes  int
	scope  string // under which it has cached them
	schema uint64 // the version of the schema then, or 0 if that is not known
}

func (c *cachedTexts) overflows() bool {
	return len(c.texts) > mostCachedTexts || c.bytes > mostCachedBytes
}

func (c *cachedTexts) add(text string) {
	if c.texts == nil {
		c.texts = map[string]bool{}
	}
	if c.texts[text] || c.overflows() {
		return
	}
	c.bytes += len(text)
	if c.bytes <= mostCachedBytes {
		c.texts[text] = true
	}
}

// rawCall is what is known of a Raw function that is running.
type rawCall struct {
	Terms
	used    bool  // it has made a call
	begins  bool  // its running call begins a transaction for the caller to end
	began   bool  // such a call has succeeded
	refusal error // of a call that would have broken the terms
}

const dataKey = "dblease loan"

// Of returns a connection's loan. It is made on first use.
func Of(pg *pgconn.PgConn) *Loan {
	l, _ := pg.CustomData()[dataKey].(*Loan)
	if l == nil {
		l = &Loan{link: link.Of(pg), names: map[string]string{}}
		pg.CustomData()[dataKey] = l
	}
	return l
}

// Run runs a Raw function under the terms. It reports whether that began a transaction for its caller to end. A refusal of one
// of its calls outranks its own error.
func (l *Loan) Run(terms Terms, fn func() error) (began bool, err error) {
	raw := &rawCall{Terms: terms}
	l.raw = raw
	defer func() { l.raw = nil }()
	l.link.Lend()
	if l.hooksNames == nil {
		l.hooksNames = l.names
		l.names = maps.Clone(l.names)
	}
	err = fn()
	if raw.refusal != nil {
		err = raw.refusal
	}
	return raw.began, err
}

// NoteBegin says that the server has met a BEGIN inside a transaction, which no tracer sees if it was sent through the PgConn.
func (l *Loan) NoteBegin() {
	if l.raw != nil {
		l.raw.began = true
	}
}

// TakeUsed reports whether any call has been made since it was last asked.
func (l *Loan) TakeUsed() bool {
	used := l.used
	l.used = false
	return used
}

// Resolve returns the text of the statement that the user has prepared under a name, if there is one.
func (l *Loan) Resolve(name string) (text string, ok bool) {
	text, ok = l.names[name]
	return text, ok
}

// ForgetNames forgets the names that the holder has prepared, and returns them. Those of the user's hooks stay.
func (l *Loan) ForgetNames() (names []string) {
	if l.hooksNames == nil {
		return nil
	}
	for name := range l.names {
		if _, ofHook := l.hooksNames[name]; !ofHook {
			names = append(names, name)
		}
	}
	l.names = l.hooksNames
	l.hooksNames = nil
	return names
}

// Deallocated says that pgx has dropped all its statements.
func (l *Loan) Deallocated() { l.cached = cachedTexts{} }

// start comes before a call, and returns its context. That is one which has ended if the call would break the terms, so that pgx
// sends nothing.
func (l *Loan) start(ctx context.Context, text func() string) context.Context {
	l.used = true
	raw := l.raw
	if raw == nil || !raw.Confined && !raw.Deaf {
		return ctx
	}
	if err := l.refusal(ctx, text()); err != nil {
		raw.refusal = err
		ended, cancel := context.WithCancel(ctx)
		cancel()
		return ended
	}
	raw.used = true
	return ctx
}

func (l *Loan) refusal(ctx context.Context, text string) error {
	raw := l.raw
	if prepared, ok := l.names[text]; ok {
		text = prepared
	}
	v := classify.Text(sqltext.Postgres, text)
	raw.begins = v.Begins && classify.FateOfTx(sqltext.Postgres, text, false, math.MaxInt) == classify.LeavesOpen
	onlyEnds := !v.Script && (v.Commits || v.RollsBack)
	beginsAfterOthers := v.Begins && raw.Wrapped && raw.used && !raw.began
	switch {
	case raw.Deaf && v.Listens:
		return errDeaf
	case !raw.Confined:
	case v.Restarts, v.Chains, !onlyEnds && l.link.Idle():
		return tenant.ErrOutlasts
	case beginsAfterOthers && hasWritten(ctx, l.link.Pg): // its ROLLBACK would undo that write too
		return errBeginsLate
	}
	return nil
}

// end follows a call.
func (l *Loan) end(tag pgconn.CommandTag, err error) {
	raw := l.raw
	if raw == nil {
		return
	}
	hiddenBegin := tag.String() == "BEGIN" || tag.String() == "START TRANSACTION" // a rewriter's text is not seen beforehand
	if err == nil && (raw.begins || hiddenBegin) {
		raw.began = true
	}
	raw.begins = false
}

// hasWritten reports whether the open transaction has changed anything. If it cannot tell, the next call will fail too.
func hasWritten(ctx context.Context, pg *pgconn.PgConn) bool {
	result := pg.ExecParams(ctx, "SELECT WHERE pg_catalog.txid_current_if_assigned() IS NOT NULL", nil, nil, nil, nil).Read()
	return result.CommandTag.RowsAffected() > 0
}

// ErrTooMany means that pgx's caches can be emptied only by dropping all the connection's prepared statements.
var ErrTooMany = errors.New("loan: too many texts are cached")

// Rescope comes before pgx's own methods are used. It empties their caches if those were filled under another scope or version of
// the schema.
//
// It relies on how pgx treats a failure, since pgx's only call for this also drops the statements that the user has named. A text
// whose call fails leaves the caches, and is closed at the start of the next call. A call in an unknown mode fails before it sends
// anything.
func (l *Loan) Rescope(ctx context.Context, conn *pgx.Conn, scope string, schema uint64) error {
	const unknownMode = pgx.QueryExecMode(0)
	switch {
	case l.cached.scope == scope && l.cached.schema == schema:
		return nil
	case l.link.Failed(): // pgx closes no statement now
		l.cached.schema = 0
		return nil
	case l.cached.overflows():
		return ErrTooMany
	case len(l.cached.texts) > 0:
		l.muted = true
		defer func() { l.muted = false }()
		for text := range l.cached.texts {
			_, _ = conn.Exec(ctx, text, unknownMode, unencodable{})
		}
		_, _ = conn.Exec(ctx, "", unknownMode, unencodable{})
	}
	if conn.IsClosed() {
		l.link.Unsent = true
		return pgconn.ErrConnClosed
	}
	if err := ctx.Err(); err != nil {
		return err
	}
	l.cached = cachedTexts{scope: scope, schema: schema}
	return nil
}

// unencodable is an argument that makes a call fail, even one whose text is the name of a prepared statement.
type unencodable struct{}

func (unencodable) Value() (driver.Value, error) { return nil, errors.ErrUnsupported }
