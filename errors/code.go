package errors

import (
	"errors"
	"strconv"
)

// The drivers' errors are known by their methods, so that this package links neither driver.
type (
	postgresError interface {
		error
		SQLState() string
	}
	sqliteError interface {
		error
		Code() int
	}
)

// Code returns the engine's code for err: PostgreSQL's SQLSTATE, or SQLite's extended result code in decimal. It is ""
// for other errors. Unlike the engine's message, the code never quotes data, so it is safe to log.
func Code(err error) string {
	if e, ok := errors.AsType[postgresError](err); ok {
		return e.SQLState()
	}
	if e, ok := errors.AsType[sqliteError](err); ok {
		return strconv.Itoa(e.Code())
	}
	return ""
}
