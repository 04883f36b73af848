package postgres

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

// connectError returns the caller's error for a failure to make a connection or to set it up.
func connectError(err error) error {
	switch {
	case permanent(err):
		return fmt.Errorf("dblease: the server at DATABASE_URL refused the connection: %w", err)
	case errors.Is(err, context.DeadlineExceeded): // not the caller's deadline, so it must not match as one
		return fmt.Errorf("%w: the server at DATABASE_URL did not answer in time", dberrors.ErrUnavailable)
	}
	return fmt.Errorf("%w: %w", dberrors.ErrUnavailable, err)
}

func permanent(err error) bool {
	e, ok := errors.AsType[*pgconn.PgError](err)
	switch {
	case !ok:
		return allRefuseTLS(err)
	case e.Code == codeProtocol:
		return poolerRefusal.MatchString(e.Message)
	}
	// These classes are the connection, conflicts, resources, an operator's doing, the system, and internal errors.
	return e.Code != codeLockNotAvailable && !slices.Contains([]string{"08", "40", "53", "57", "58", "XX"}, e.Code[:min(len(e.Code), 2)])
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

// readOnly reports whether the server says that it will refuse this session's writes.
func readOnly(pg *pgconn.PgConn) bool {
	return pg.ParameterStatus("default_transaction_read_only") == "on" || pg.ParameterStatus("in_hot_standby") == "on"
}

// noteReadOnly follows a statement that may have changed the session's settings.
func (c *conn) noteReadOnly() {
	if now := readOnly(c.pgx.PgConn()); now != c.wasReadOnly {
		c.askedReadOnly = now
	}
}

// demoted reports whether a refused write means that the server is no longer the primary. It does not if the pool has
// never been able to write, or if the holder made its session or its transaction read-only.
func (c *conn) demoted() bool {
	return c.pool.wasWritable.Load() && !c.askedReadOnly && readOnly(c.pgx.PgConn())
}
