package bridge

import (
	"runtime"
	"strings"
)

// CalledByConn reports whether the call of database/sql that is in progress on this goroutine is a method of a sql.Conn. A
// driver is not told that, so only the stack can show it.
func CalledByConn() bool {
	var stack [64]uintptr
	frames, inside := runtime.CallersFrames(stack[:runtime.Callers(0, stack[:])]), false
	for frame, more := frames.Next(); more; frame, more = frames.Next() {
		name, ofPackage := strings.CutPrefix(frame.Function, "database/sql.")
		if ofPackage && strings.HasPrefix(name, "(*Conn).") || inside && !ofPackage {
			return ofPackage
		}
		inside = ofPackage
	}
	return false
}
