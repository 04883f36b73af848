package postgres

import (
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
	codeNoFunction        = "42883"
	codeNotSupported      = "0A000"
	codeCompletionUnknown = "40003"
	codeResolutionUnknown = "08007"
)

var encodePosition = regexp.MustCompile(`^failed to encode args\[\d+\]`)

// translate turns the driver's error into the caller's. mayCommit says whether what was sent could have committed.
func (c *conn) translate(ctx context.Context, err error, mayCommit bool) error {
	if err == nil {
		return nil
	}
	code := dberrors.Code(err)
	c.unsent = c.unsent || pgconn.SafeToRetry(err)
	unanswered := c.pgx.IsClosed() && !c.unsent || code == codeCompletionUnknown || code == codeResolutionUnknown
	if ctx.Err() != nil && (code == "" || code == codeCancelled) {
		err = ctx.Err()
	}
	switch {
	case unanswered && mayCommit:
		return outcomeUnknown(err)
	case code == codeSerialization, code == codeDeadlock, code == codeLockNotAvailable:
		return c.pool.gate.Busy(time.Since(c.started), err)
	case code == codeReadOnly && !c.readOnly:
		c.retire = true // the server has been demoted
		if c.session.writable {
			c.pool.pgx.Reset() // and the other connections with it
		}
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
	return ok && e.Code == codeNotSupported && e.Routine == "RevalidateCachedQuery"
}
