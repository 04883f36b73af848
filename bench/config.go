package bench

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"time"

	"github.com/dblease/dblease"
	"github.com/dblease/dblease/lease"
	"github.com/dblease/dblease/pool"
)

// The limits of a sweep.
const (
	maxSizes    = 32
	maxSize     = 1000
	maxClients  = 10_000
	maxRate     = 1_000_000
	maxRounds   = 100
	minDuration = 10 * time.Millisecond
	maxDuration = time.Hour
)

// Config describes a sweep. A zero field means its default.
type Config struct {
	// Pool names the database and its timeouts. Its Size is ignored.
	Pool pool.Config
	// Open makes each DB. The default is dblease.Open with no options.
	Open func(context.Context, pool.Config) (*lease.DB, error)
	// Workload is what one request does. The default is BuiltIn(0, 0).
	Workload Workload
	// Sizes holds up to 32 pool sizes from 1 to 1,000. The default is 1, 2, 4, 8, 16 and 32.
	Sizes []int
	// Clients is how many requests are in flight, up to 10,000. Each client starts its next request as its last one
	// ends. The default is 64. With a Rate it is only a cap, and the default is 10,000.
	Clients int
	// Rate starts this many requests a second, however slow the answers. Latency counts from each intended start.
	Rate float64
	// Duration is the measured time for each size, shared among the rounds. The default is 4.5 s.
	Duration time.Duration
	// Rounds is how many times each size is measured. The default is 3.
	Rounds int
	// Workers is how many goroutines loop on Run in the background. They count towards no throughput or latency.
	Workers int
	// Job is what a worker runs on its lease. The default is one request of the workload.
	Job func(context.Context, *lease.DB) error
	// Processes is how many copies of the service will share the server. The default is 1.
	Processes int
	// P99 is a goal for the 99th percentile of latency. The default is none.
	P99 time.Duration
	// Progress is called before the first measurement and after each.
	Progress func(done, total int)
}

func (c Config) resolve() (Config, error) {
	if c.Open == nil {
		c.Open = func(ctx context.Context, cfg pool.Config) (*lease.DB, error) { return dblease.Open(ctx, cfg) }
	}
	if c.Workload.start == nil {
		c.Workload = BuiltIn(0, 0)
	}
	if c.Progress == nil {
		c.Progress = func(int, int) {}
	}
	if len(c.Sizes) == 0 {
		c.Sizes = []int{1, 2, 4, 8, 16, 32}
	}
	if c.Rate > 0 {
		c.Clients = cmp.Or(c.Clients, maxClients)
	}
	c.Sizes = slices.Compact(slices.Sorted(slices.Values(c.Sizes)))
	c.Clients = cmp.Or(c.Clients, 64)
	c.Rounds = cmp.Or(c.Rounds, 3)
	c.Processes = cmp.Or(c.Processes, 1)
	c.Duration = cmp.Or(c.Duration, 4500*time.Millisecond)
	return c, cmp.Or(
		within("the number of sizes", len(c.Sizes), 1, maxSizes),
		within("one of the sizes", c.Sizes[0], 1, maxSize),
		within("one of the sizes", slices.Max(c.Sizes), 1, maxSize),
		within("clients", c.Clients, 1, maxClients),
		within("rate", c.Rate, 0, maxRate),
		within("duration", c.Duration, minDuration, maxDuration),
		within("rounds", c.Rounds, 1, maxRounds),
		within("workers", c.Workers, 0, maxClients),
		within("processes", c.Processes, 1, maxClients),
		within("p99", c.P99, 0, maxDuration),
	)
}

// within refuses NaN too.
func within[T cmp.Ordered](name string, value, lowest, highest T) error {
	if value >= lowest && value <= highest {
		return nil
	}
	return fmt.Errorf("dblease: %s is %v; want %v to %v", name, value, lowest, highest)
}
