package link

import (
	"context"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"regexp"
	"slices"

	"github.com/jackc/pgx/v5/pgconn"

	dberrors "github.com/dblease/dblease/errors"
)

// This file tells an outage, which may pass, from a refusal, which will be the same on every retry.

// poolerRefusal matches PgBouncer's permanent refusals. It gives one code to all its errors, and also to those that it
// passes on from the server.
var poolerRefusal = regexp.MustCompile(`(?i)authentication|password|login rejected|no such|does not exist|` +
	`not allowed|not permitted|permission denied|pg_hba|unsupported|invalid value|ssl required|config error`)

// ConnectError returns the caller's error for a failure to make a connection or to set it up.
func ConnectError(err error) error {
	switch {
	case Permanent(err):
		return fmt.Errorf("dblease: the server at DATABASE_URL refused the connection: %w", err)
	case errors.Is(err, context.DeadlineExceeded): // not the caller's deadline, so it must not match as one
		return fmt.Errorf("%w: the server at DATABASE_URL did not answer in time", dberrors.ErrUnavailable)
	}
	return fmt.Errorf("%w: %w", dberrors.ErrUnavailable, err)
}

// Permanent reports whether a failure to connect will be the same on every retry.
func Permanent(err error) bool {
	const protocolViolation, lockNotAvailable = "08P01", "55P03"
	e, ok := errors.AsType[*pgconn.PgError](err)
	switch {
	case !ok:
		return allRefuseTLS(err)
	case e.Code == protocolViolation:
		return poolerRefusal.MatchString(e.Message)
	}
	// These classes are the connection, conflicts, resources, an operator's doing, the system, and internal errors.
	return e.Code != lockNotAvailable && !slices.Contains([]string{"08", "40", "53", "57", "58", "XX"}, e.Code[:min(len(e.Code), 2)])
}

// allRefuseTLS reports whether every attempt in err failed for want of an acceptable TLS session.
func allRefuseTLS(err error) bool {
	switch e := err.(type) {
	case nil:
		return false
	case *tls.CertificateVerificationError, x509.UnknownAuthorityError, x509.HostnameError, x509.CertificateInvalidError:
		return true
	case interface{ Unwrap() []error }:
		return !slices.ContainsFunc(e.Unwrap(), func(attempt error) bool { return !allRefuseTLS(attempt) })
	}
	return err.Error() == "server refused TLS connection" || allRefuseTLS(errors.Unwrap(err))
}

// ReadOnly reports whether the server says that it will refuse this connection's writes.
func (l *Link) ReadOnly() bool {
	return l.Pg.ParameterStatus("default_transaction_read_only") == "on" || l.Pg.ParameterStatus("in_hot_standby") == "on"
}
