package postgres

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"regexp"
	"strings"
	"time"

	"github.com/jackc/pgx/v5/pgconn"

	dberrors "github.com/dblease/dblease/errors"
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

var (
	errUnacknowledged = errors.New("the wait for a standby to confirm the commit was cancelled")
	errPanicked       = errors.New("panicked")
)

// stake says what a call may have committed by the time it fails.
type stake uint8

const (
	commitsNothing stake = iota
	commitsAtEnd         // so a failure that the server reports leaves nothing applied
	commitsMidway
)

// translate turns the driver's answer into the caller's.
func (c *conn) translate(ctx context.Context, err error, at stake) error {
	// A cancel that meets the wait for a synchronous standby ends it with a warning, and the statement then succeeds.
	// client_min_messages can hide that warning, so a cancel of our own is reason enough.
	if c.session.unacked || err == nil && at != commitsNothing && c.session.cancels.sent && ctx.Err() != nil {
		c.session.unacked = false
		return outcomeUnknown(cmp.Or(ctx.Err(), err, errUnacknowledged))
	}
	if err == nil {
		return nil
	}
	code := dberrors.Code(err)
	c.unsent = c.unsent || pgconn.SafeToRetry(err)
	unanswered := c.pgx.IsClosed() && !c.unsent || code == codeCompletionUnknown || code == codeResolutionUnknown
	busy := code == codeSerialization || code == codeDeadlock || code == codeLockNotAvailable
	if ctx.Err() != nil && (code == "" || code == codeCancelled) {
		err = ctx.Err()
	} else if busy {
		err = c.pool.gate.Busy(time.Since(c.started), err)
	}
	switch {
	case unanswered && at != commitsNothing, at == commitsMidway && (busy || code == codeCancelled):
		return outcomeUnknown(err)
	case code == codeReadOnly && c.demoted():
		if c.retire = true; c.pool.watch != nil {
			c.pool.watch.moves.Add(1)
		}
		if c.session.writable {
			c.pool.pgx.Reset() // the other connections lead to the same server
		}
	case (code == codeNoStatement || code == codeHasStatement) && strings.Contains(err.Error(), keptPrefix):
		return fmt.Errorf("dblease: the server's prepared statements are not those that this connection made. If PgBouncer or "+
			"another transaction pooler stands in front of it, add pgbouncer=true to the URL, or set Config.TransactionPooling: %w", err)
	case code == "" && strings.Contains(err.Error(), " to encode "):
		what := strings.TrimPrefix(encodePosition.FindString(err.Error()), "failed to encode")
		return &veiled{"dblease: pgx cannot encode the argument" + what + " as its parameter's type", []error{err}}
	}
	return err
}

// veiled is an error that wraps another without repeating its text, which may quote an argument.
type veiled struct {
	text   string
	causes []error
}

func (v *veiled) Error() string   { return v.text }
func (v *veiled) Unwrap() []error { return v.causes }

func outcomeUnknown(cause error) error {
	reason := cause.Error()
	if code := dberrors.Code(cause); code != "" {
		reason = "SQLSTATE " + code
	}
	return &veiled{fmt.Sprintf("%v: %s", dberrors.ErrOutcomeUnknown, reason), []error{dberrors.ErrOutcomeUnknown, cause}}
}

func isOutdatedPlan(err error) bool {
	e, ok := errors.AsType[*pgconn.PgError](err)
	return ok && (e.Code == codeNotSupported && e.Routine == "RevalidateCachedQuery" ||
		e.Code == codeProtocol && e.Routine == "PortalSetResultFormat" || // formats from a description that is out of date
		e.Code == codeNoStatement && strings.Contains(e.Message, keptPrefix)) // the user has dropped it
}
