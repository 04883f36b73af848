package pool

import "sync/atomic"

// Table stands for one table. Different tables may share a value, which only costs cache hits.
type Table uint32

// AnyTable in a set means that the set may include every table.
const AnyTable Table = 0

// Tables is a set of tables. It may be too large, but never too small.
type Tables []Table

// AllTables returns the set for something whose reach is unknown.
func AllTables() Tables { return Tables{AnyTable} }

// Reach says what the answer to a read depends on.
type Reach struct {
	Repeatable bool         // the answer stays the same until one of the following changes
	Tables     Tables       // which never changes
	Outdated   *atomic.Bool // turns true when the schema changes; may be nil
}
