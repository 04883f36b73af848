package bridge

import (
	"runtime"
	"strings"
)

// CalledByConn reports whether the call of database/sql that is in progress on this goroutine is a method of a sql.Conn.
//
// Only the stack can show that. For the first statement of a sql.Conn and for a statement of a sql.DB, database/sql makes the same
// calls of the driver with the same context. They differ only afterwards, when it is too late to refuse a statement whose
// state would be lost. The stack is read only for a statement that has no lease and sets state, or that is being prepared.
func CalledByConn() bool {
	var stack [64]uintptr
	frames := runtime.CallersFrames(stack[:runtime.Callers(0, stack[:])])
	inside := false
	for frame, more := frames.Next(); more; frame, more = frames.Next() {
		name, ofPackage := strings.CutPrefix(frame.Function, "database/sql.")
		switch {
		case ofPackage && strings.HasPrefix(name, "(*Conn)."):
			return true
		case inside && !ofPackage:
			return false
		}
		inside = ofPackage
	}
	return false
}
