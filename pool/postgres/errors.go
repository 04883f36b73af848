package postgres

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"regexp"
	"strings"

	"github.com/jackc/pgx/v5/pgconn"

	dberrors "github.com/dblease/dblease/errors"
	"github.com/dblease/dblease/pool/postgres/internal/kept"
	"github.com/dblease/dblease/pool/postgres/internal/link"
)

// SQLSTATE codes.
const (
	codeSerialization     = "40001"
	codeDeadlock          = "40P01"
	codeLockNotAvailable  = "55P03"
	codeCancelled         = "57014"
	codeReadOnly          = "25006"
	codeProtocol          = "08P01"
	codeNoStatement       = "26000"
	codeHasStatement      = "42P05"
	codeNoTable           = "42P01"
	codeNoFunction        = "42883"
	codeNotSupported      = "0A000"
	codeCompletionUnknown = "40003"
	codeResolutionUnknown = "08007"
)

var encodePosition = regexp.MustCompile(`^failed to encode args\[\d+\]`)

var errUnacknowledged = errors.New("the wait for a standby to confirm the commit was cancelled")

// commitPoint says what a call may have committed by the time it fails.
type commitPoint uint8

const (
	commitsNothing commitPoint = iota
	commitsAtEnd               // so a failure that the server reports leaves nothing applied
	commitsMidway
)

// translate turns the driver's answer into the caller's.
func (c *conn) translate(ctx context.Context, err error, at commitPoint) error {
	l := c.link
	// A cancel that meets the wait for a synchronous standby ends it with a warning, and the statement then succeeds.
	// client_min_messages can hide that warning, so a cancel of our own is reason enough.
	cancelMetCommit := err == nil && at != commitsNothing && l.Canceller.Sent && ctx.Err() != nil
	if l.Unacked || cancelMetCommit {
		l.Unacked = false
		return outcomeUnknown(cmp.Or(ctx.Err(), err, errUnacknowledged))
	}
	if err == nil {
		return nil
	}
	c.noteSilence(err)
	code := dberrors.Code(err)
	l.Unsent = l.Unsent || pgconn.SafeToRetry(err)
	unanswered := c.pgx.IsClosed() && !l.Unsent || code == codeCompletionUnknown || code == codeResolutionUnknown
	busy := code == codeSerialization || code == codeDeadlock || code == codeLockNotAvailable
	if ctx.Err() != nil && (code == "" || code == codeCancelled) {
		err = ctx.Err()
	} else if busy && !errors.Is(err, dberrors.ErrBusy) {
		c.pool.busy.Add(1)
		err = &dberrors.Busy{Waited: l.Elapsed(), Err: err}
	}
	switch {
	case unanswered && at != commitsNothing, at == commitsMidway && (busy || code == codeCancelled):
		return outcomeUnknown(err)
	case code == codeReadOnly:
		c.noteDemotion()
	case (code == codeNoStatement || code == codeHasStatement) && strings.Contains(err.Error(), kept.Prefix):
		return fmt.Errorf("dblease: the server's prepared statements are not those that this connection made. If PgBouncer or "+
			"another transaction pooler stands in front of it, add pgbouncer=true to the URL, or set Config.TransactionPooling: %w", err)
	case code == "" && strings.Contains(err.Error(), " to encode "):
		what := strings.TrimPrefix(encodePosition.FindString(err.Error()), "failed to encode")
		return &maskedError{"dblease: pgx cannot encode the argument" + what + " as its parameter's type", []error{err}}
	}
	return err
}

// noteSilence gives up the other connections if the server has stopped answering this one, since they took the same route.
func (c *conn) noteSilence(err error) {
	if err == link.ErrSilent {
		c.pool.source.Renew()
	}
}

// noteDemotion follows a refused write, which may mean that the server is no longer the primary. It does not if the pool has
// never been able to write, or if the holder made its connection or its transaction read-only.
func (c *conn) noteDemotion() {
	if !c.pool.wasWritable.Load() || c.askedReadOnly || !c.link.ReadOnly() {
		return
	}
	c.link.Retired = true
	if c.pool.watch != nil {
		c.pool.watch.Moved()
	}
	if c.writable {
		c.pool.source.Renew() // the other connections lead to the same server
	}
}

// maskedError is an error that wraps another without repeating its text, which may quote an argument.
type maskedError struct {
	text   string
	causes []error
}

func (e *maskedError) Error() string   { return e.text }
func (e *maskedError) Unwrap() []error { return e.causes }

func outcomeUnknown(cause error) error {
	reason := cause.Error()
	if code := dberrors.Code(cause); code != "" {
		reason = "SQLSTATE " + code
	}
	return &maskedError{fmt.Sprintf("%v: %s", dberrors.ErrOutcomeUnknown, reason), []error{dberrors.ErrOutcomeUnknown, cause}}
}

func isOutdatedPlan(err error) bool {
	e, ok := errors.AsType[*pgconn.PgError](err)
	return ok && (e.Code == codeNotSupported && e.Routine == "RevalidateCachedQuery" ||
		e.Code == codeProtocol && e.Routine == "PortalSetResultFormat" || // formats from a description that is out of date
		e.Code == codeNoStatement && strings.Contains(e.Message, kept.Prefix)) // the user has dropped it
}
