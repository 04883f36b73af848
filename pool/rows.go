package pool

import (
	"database/sql/driver"
	"reflect"
)

// Rows is a result being read from a connection.
type Rows interface {
	Columns() *Columns
	// Next fills dest with values that belong to the caller, or returns io.EOF.
	Next(dest []driver.Value) error
	// Pace says what the next call of Next will cost.
	Pace() Pace
	// Close frees the connection, and returns the statement's final outcome, with the error that the driver's own Close would
	// give. With abort it may spoil an open transaction, to avoid reading what is left.
	Close(abort bool) Outcome
}

// Pace says how an engine comes by the next row of a result.
type Pace uint8

// The paces.
const (
	Unasked  Pace = iota // the engine makes all rows whether or not they are read, so a failure may follow those that are skipped
	AtOnce               // it makes each row when asked, and the next one is proved to come at once
	OnDemand             // it makes each row when asked, which may take any time
)

// Columns describes a result. It never changes, so goroutines may share it.
type Columns struct {
	Names  []string
	Types  []ColumnType
	Native Opaque // the driver's own description, if the request was a native one
}

// ColumnType holds the answers for a [sql.ColumnType].
type ColumnType struct {
	DatabaseType                         string
	ScanType                             reflect.Type
	Length, Precision, Scale             int64
	HasLength, HasPrecision, MayHoldNull bool
}
