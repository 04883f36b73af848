// Package env reads whole numbers from environment variables, with errors that say what is accepted.
package env

import (
	"fmt"
	"os"
	"strconv"
	"strings"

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
