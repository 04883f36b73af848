// Compare measures dblease beside its peers and prints the ratios. Its arguments, if any, choose the groups to run.
package main

import (
	"context"
	"flag"
	"fmt"
	"log"
	"os"
	"runtime"
	"runtime/pprof"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"time"
)

const (
	poolSize   = 8
	goroutines = 64
)

// work is one operation. n counts the calls of one goroutine, from a start of its own.
type work func(ctx context.Context, n int) error

// entrant is one way of doing a row's work.
type entrant struct {
	name    string
	work    work
	clients int // goroutines; 0 means the usual number
	timed   int // one call in this many is timed, for work so fast that the clock would weigh on it

	trial func() (rate float64, p99 time.Duration) // measures one round, in place of a closed loop of work
}

// suite holds the settings of a run.
type suite struct {
	rounds int
	slice  time.Duration
	dir    string
	only   string
}

func main() {
	var s suite
	flag.IntVar(&s.rounds, "rounds", 11, "interleaved rounds")
	flag.DurationVar(&s.slice, "slice", 400*time.Millisecond, "time for each entrant in each round")
	flag.StringVar(&s.only, "only", "", "run only the rows whose titles contain this")
	profile := flag.String("cpuprofile", "", "write a CPU profile here")
	flag.Parse()
	if *profile != "" {
		check(pprof.StartCPUProfile(must(os.Create(*profile))))
		defer pprof.StopCPUProfile()
	}
	s.dir = must(os.MkdirTemp("", "dblease-compare-"))
	defer os.RemoveAll(s.dir)
	fmt.Printf("%s, %d CPUs, pool of %d, %d goroutines, medians of %d rounds of %v\n",
		runtime.Version(), runtime.NumCPU(), poolSize, goroutines, s.rounds, s.slice)
	for _, group := range []struct {
		name string
		run  func()
	}{
		{"sqlite", s.sqlite}, {"postgres", s.postgres}, {"parts", s.parts}, {"jobs", s.jobs},
		{"tables", s.tables}, {"overload", s.overload}, {"habits", s.habits}, {"replicas", s.replicas},
	} {
		if flag.NArg() == 0 || slices.Contains(flag.Args(), group.name) {
			group.run()
		}
	}
}

// row races the entrants in rotating order. Each ratio is the median over the rounds of the first entrant's
// throughput to the other's in the same round.
func (s *suite) row(title string, entrants ...entrant) {
	if !strings.Contains(title, s.only) {
		return
	}
	rates, tails := make([][]float64, len(entrants)), make([][]float64, len(entrants))
	for round := -1; round < s.rounds; round++ { // the first warms up
		for i := range entrants {
			i = (i + max(round, 0)) % len(entrants)
			if rate, p99 := s.measure(entrants[i]); round >= 0 {
				rates[i] = append(rates[i], rate)
				tails[i] = append(tails[i], p99.Seconds())
			}
		}
	}
	fmt.Printf("\n%s\n", title)
	for i, e := range entrants {
		ratios := make([]float64, s.rounds)
		for round := range ratios {
			ratios[round] = rates[0][round] / rates[i][round]
		}
		fmt.Printf("  %-24s %11.0f/s", e.name, median(rates[i]))
		if p99 := median(tails[i]); p99 > 0 {
			fmt.Printf("  p99 %8.3f ms", p99*1000)
		}
		if i > 0 {
			fmt.Printf("  ratio %.2f (%.2f to %.2f)", median(ratios), slices.Min(ratios), slices.Max(ratios))
		}
		fmt.Println()
	}
}

// measure runs a closed loop. Every goroutine has a cancellable context, as a request does.
func (s *suite) measure(e entrant) (rate float64, p99 time.Duration) {
	runtime.GC()
	if e.trial != nil {
		return e.trial()
	}
	if e.clients == 0 {
		e.clients = goroutines
	}
	timed := max(e.timed, 1)
	var stop atomic.Bool
	var total atomic.Int64
	var clients sync.WaitGroup
	samples := make([][]time.Duration, e.clients)
	start := time.Now()
	for client := range e.clients {
		clients.Go(func() {
			ctx, cancel := context.WithCancel(context.Background())
			defer cancel()
			n := 0
			for ; !stop.Load(); n++ {
				if n%timed != 0 {
					check(e.work(ctx, client*997+n))
					continue
				}
				began := time.Now()
				check(e.work(ctx, client*997+n))
				samples[client] = append(samples[client], time.Since(began))
			}
			total.Add(int64(n))
		})
	}
	time.Sleep(s.slice)
	stop.Store(true)
	clients.Wait()
	rate = float64(total.Load()) / time.Since(start).Seconds()
	all := slices.Sorted(slices.Values(slices.Concat(samples...)))
	return rate, all[len(all)*99/100]
}

func median(values []float64) float64 { return slices.Sorted(slices.Values(values))[len(values)/2] }

func percentile99(values []float64) float64 {
	return slices.Sorted(slices.Values(values))[len(values)*99/100]
}

func check(err error) {
	if err != nil {
		log.Panic(err)
	}
}

func must[T any](value T, err error) T {
	check(err)
	return value
}
