package lease

import (
	"fmt"
	"reflect"
	"runtime"
	"strings"
)

// callSite returns the file and line from which the program has made the current call, or "". It passes over dblease and database/sql.
// It also passes over other modules and the files that sqlc generates, unless that leaves nothing.
func callSite() string {
	own := reflect.TypeFor[DB]().PkgPath()
	var counters [64]uintptr
	frames := runtime.CallersFrames(counters[:runtime.Callers(2, counters[:])])
	inLibrary := ""
	for more := true; more; {
		var frame runtime.Frame
		frame, more = frames.Next()
		if hasAnyPrefix(frame.Function, own+".", own+"/", "database/sql.", "runtime.") {
			continue
		}
		site := fmt.Sprint(frame.File, ":", frame.Line)
		if !isLibraryFile(frame.File) {
			return site
		}
		if inLibrary == "" {
			inLibrary = site
		}
	}
	return inLibrary
}

func hasAnyPrefix(text string, prefixes ...string) bool {
	for _, prefix := range prefixes {
		if strings.HasPrefix(text, prefix) {
			return true
		}
	}
	return false
}

// isLibraryFile goes by the version that Go puts in the path of a module's files.
func isLibraryFile(path string) bool {
	return strings.Contains(path, "@v") || strings.Contains(path, "/vendor/") || strings.HasSuffix(path, ".sql.go")
}
