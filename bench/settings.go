package bench

import (
	"cmp"
	"fmt"
	"runtime"
	"time"

	"github.com/dblease/dblease/internal/dburl"
)

// settings lists what someone would need to repeat a sweep that began at start.
func (s *sweep) settings(start time.Time) []string {
	p := s.inEffect
	return []string{
		"started: " + start.Format(time.RFC3339),
		fmt.Sprintf("machine: %s/%s, GOMAXPROCS %d, %s", runtime.GOOS, runtime.GOARCH, runtime.GOMAXPROCS(0), runtime.Version()),
		"database: " + dburl.Redact(p.URL),
		"workload: " + cmp.Or(s.Workload.about, "the program's own"),
		fmt.Sprintf("load: clients %d, rate %s, workers %d", s.Clients, optional(s.Rate), s.Workers),
		fmt.Sprintf("sweep: sizes %v, each for %v in %d rounds", s.Sizes, s.Duration, s.Rounds),
		fmt.Sprintf("advice: processes %d, p99 goal %s", s.Processes, optional(s.P99)),
		fmt.Sprintf("pool: Timeout %s, BusyTimeout %s, ReclaimIdle %s, TransactionPooling %t",
			optional(p.Timeout), optional(p.BusyTimeout), optional(p.ReclaimIdle), p.TransactionPooling),
	}
}

func optional[T float64 | time.Duration](value T) string {
	if value <= 0 {
		return "none"
	}
	return fmt.Sprint(value)
}
