package errors

import (
	"errors"
	"strconv"
	"strings"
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

// IsUniqueViolation reports whether err says that a unique index or a primary key already has the value.
func IsUniqueViolation(err error) bool {
	switch Code(err) {
	case "23505", "2067", "1555", "2579": // unique_violation; SQLITE_CONSTRAINT_UNIQUE, _PRIMARYKEY and _ROWID
		return true
	}
	return false
}

// IsForeignKeyViolation reports whether err says that a foreign key lacks its parent row, or would lose it.
func IsForeignKeyViolation(err error) bool {
	switch Code(err) {
	case "23503", "23001", "787": // foreign_key_violation, restrict_violation; SQLITE_CONSTRAINT_FOREIGNKEY
		return true
	case "1811": // SQLITE_CONSTRAINT_TRIGGER, which RESTRICT shares with a trigger's RAISE
		return strings.Contains(err.Error(), "FOREIGN KEY constraint failed")
	}
	return false
}
