// Package errors holds the typed errors of dblease. Import it as dberrors.
//
// Test for a kind with errors.Is, and reach the details of [ConnectionTimeout] and [Busy] with errors.As.
// No message holds a password, a bound argument or a SQL literal.
package errors

import (
	"errors"
	"fmt"
	"time"
)

var (
	// ErrConnectionTimeout matches a [*ConnectionTimeout].
	ErrConnectionTimeout = errors.New("dblease: timed out waiting for a connection")
	// ErrBusy matches a [*Busy].
	ErrBusy = errors.New("dblease: the database is busy")
	// ErrUnavailable means that no connection could be made. Nothing was sent.
	ErrUnavailable = errors.New("dblease: the database is unavailable")
	// ErrOutcomeUnknown means that a write was sent and may or may not have committed.
	ErrOutcomeUnknown = errors.New("dblease: the write may or may not have committed")
	// ErrClosed means that the pool has been shut down.
	ErrClosed = errors.New("dblease: the pool is closed")
	// ErrNoLease means that a statement makes sense only on a connection that later statements will share.
	ErrNoLease = errors.New("dblease: the statement needs a lease")
	// ErrLeaseEnded means that the rows, transaction or connection state that a call relies on went with its lease
	// or its connection.
	ErrLeaseEnded = errors.New("dblease: the lease has ended")
	// ErrLeaseOccupied means that a statement cannot run on its lease's connection now, and would mean something else on another. It is
	// outside a transaction that is open, or on an outer transaction while a nested one is open, or for another tenant. The message says which.
	ErrLeaseOccupied = errors.New("dblease: the lease's connection is occupied")
)

// Retryable reports whether err came from overload or an outage, so that the same work may succeed later. Repeat a
// whole transaction, not its last statement.
func Retryable(err error) bool {
	return !errors.Is(err, ErrOutcomeUnknown) &&
		(errors.Is(err, ErrConnectionTimeout) || errors.Is(err, ErrBusy) || errors.Is(err, ErrUnavailable))
}

// Busy reports a lock that could not be had: SQLite's write lock, or on PostgreSQL a lock timeout, a deadlock or a
// serialization failure.
type Busy struct {
	Waited time.Duration
	Holder *Holder // nil when the holder is not known to be in this process
	Err    error   // the driver's error, if the engine was reached
	// Shed means that the wait for SQLite's write lock was cut short. Writers that had waited longer were hanging up before
	// their work was done.
	Shed bool
}

// Error names the holder, and gives only the code of the driver's error, whose text may quote data.
func (e *Busy) Error() string {
	text := fmt.Sprintf("%v after %v", ErrBusy, round(e.Waited))
	if e.Shed {
		return text + ": more writes are arriving than the database can take. This one was shed before the timeout, because " +
			"writers that wait longer hang up before they are done. Try again later, and keep transactions short"
	}
	if e.Holder != nil {
		return fmt.Sprintf("%s: the write lock is held by %v. Keep transactions short, and inside InTx write "+
			"through the context that it passes; or raise DATABASE_BUSY_TIMEOUT_MS", text, e.Holder)
	}
	text += ": another connection holds a conflicting lock or made a conflicting change"
	if code := Code(e.Err); code != "" {
		text += " (code " + code + ")"
	}
	return text
}

// Is matches [ErrBusy].
func (e *Busy) Is(target error) bool { return target == ErrBusy }

// Unwrap returns the driver's error.
func (e *Busy) Unwrap() error { return e.Err }
