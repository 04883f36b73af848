// Package env reads and checks the numbers in settings, with errors that say what is accepted.
package env

import (
	"fmt"
	"os"
	"strconv"
	"strings"
	"time"

	"github.com/dblease/dblease/internal/dburl"
)

// Int returns the value of the named variable, and whether it is set and not blank. The unit, such as
// " of milliseconds", goes into the error.
func Int(name, unit string, lowest, highest int) (n int, set bool, err error) {
	text := strings.TrimSpace(os.Getenv(name))
	if text == "" {
		return 0, false, nil
	}
	n, err = strconv.Atoi(text)
	if err != nil || n < lowest || n > highest {
		// The text is redacted because it may be a URL that went into the wrong variable.
		return 0, false, fmt.Errorf("dblease: %s is %q; want a whole number%s from %d to %d",
			name, dburl.Redact(text), unit, lowest, highest)
	}
	return n, true, nil
}

// CheckUnit refuses a positive duration below the shortest that makes sense, since that is a bare number whose unit was left out.
func CheckUnit(name string, d, shortest time.Duration) error {
	if d <= 0 || d >= shortest {
		return nil
	}
	return fmt.Errorf("dblease: %s is %v, since a time.Duration counts nanoseconds; want %v or more, such as %[4]d * time.Millisecond",
		name, d, shortest, int64(d))
}
