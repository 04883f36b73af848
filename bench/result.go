package bench

import (
	"cmp"
	"slices"
	"time"

	"github.com/dblease/dblease/lease"
)

// Report is the outcome of a sweep.
type Report struct {
	Results     []Result `json:"results"`     // by rising size
	Recommended int      `json:"recommended"` // 0 if no size qualifies
	Reason      string   `json:"reason"`
	Notes       []string `json:"notes"` // what else to know before acting on it
	Backend     string   `json:"backend"`
	Clients     int      `json:"clients"`
	Rate        float64  `json:"rate"` // 0 for a closed loop
	Interrupted bool     `json:"interrupted"`
	Settings    []string `json:"settings"`          // of the sweep and its pools, each as "name: value", with no password
	Command     string   `json:"command,omitempty"` // that ran the sweep, if the caller fills it in
}

// Result holds the figures for one size, over all its rounds. Times are in milliseconds, and shares run from 0 to 1.
type Result struct {
	Size   int     `json:"size"`
	RPS    float64 `json:"rps"`    // requests a second that succeeded: the median of the rounds
	Spread float64 `json:"spread"` // between the best and the worst round, as a share of RPS

	// Latency, of failed requests too.
	P50 float64 `json:"p50_ms"`
	P95 float64 `json:"p95_ms"`
	P99 float64 `json:"p99_ms"`

	Wait         float64 `json:"wait_ms"`        // for a connection: the mean over checkouts
	Hold         float64 `json:"hold_ms"`        // of a connection: likewise
	Utilisation  float64 `json:"utilisation"`    // the share of the pool that was checked out
	Idle         float64 `json:"idle"`           // the share of Hold in which no statement ran
	Pinned       float64 `json:"pinned"`         // the part of Idle in which the connection could not have left early
	WriteWait    float64 `json:"write_wait"`     // the share of Hold spent queueing for SQLite's write lock
	CacheHitRate float64 `json:"cache_hit_rate"` // the share of statements that the cache answered

	Timeouts int64 `json:"timeouts"`
	Busy     int64 `json:"busy"`
	Errors   int64 `json:"errors"` // of other kinds
	Err      error `json:"-"`      // one of the failures, of any kind
}

// tally gathers the rounds of one size.
type tally struct {
	counts
	rates                                   []float64
	elapsed, wait, held, idle, pinned, lock time.Duration
	checkouts, statements, hits             uint64
	timeouts, busy                          int64
}

// add takes a round, with the DB's totals at the start of its window, at the end, and once its requests had ended.
func (t *tally) add(stripes []stripe, elapsed time.Duration, first, last, drained lease.Stats) {
	if t.latency == nil {
		t.latency = newHistogram()
	}
	var done int64
	for i := range stripes {
		s := &stripes[i].counts
		t.latency.Merge(s.latency)
		done = done + s.done
		t.failed = t.failed + s.failed
		t.firstErr = cmp.Or(t.firstErr, s.firstErr)
	}
	t.rates = append(t.rates, float64(done)/elapsed.Seconds())
	t.elapsed += elapsed
	t.wait += last.WaitTime - first.WaitTime
	t.held += last.HeldTime - first.HeldTime
	t.idle += last.IdleTime - first.IdleTime
	t.pinned += last.PinnedTime - first.PinnedTime
	t.lock += last.WriteWaitTime - first.WriteWaitTime
	t.checkouts += last.Checkouts - first.Checkouts
	t.statements += last.Statements - first.Statements
	t.hits += last.CacheHits - first.CacheHits
	t.timeouts += int64(drained.Timeouts - first.Timeouts)
	t.busy += int64(drained.Busy - first.Busy)
}

func (t *tally) result(size int) Result {
	slices.Sort(t.rates)
	n := len(t.rates)
	rps := (t.rates[(n-1)/2] + t.rates[n/2]) / 2
	percentile := func(p float64) float64 { return float64(t.latency.ValueAtPercentile(p)) / 1000 }
	perCheckout := time.Duration(t.checkouts) * time.Millisecond
	return Result{
		Size: size, RPS: rps, Spread: ratio(t.rates[n-1]-t.rates[0], rps),
		P50: percentile(50), P95: percentile(95), P99: percentile(99),
		Wait: ratio(t.wait, perCheckout), Hold: ratio(t.held, perCheckout),
		Utilisation: min(ratio(t.held, t.elapsed*time.Duration(size)), 1),
		Idle:        ratio(t.idle, t.held), Pinned: ratio(t.pinned, t.held), WriteWait: min(ratio(t.lock, t.held), 1),
		CacheHitRate: ratio(t.hits, t.hits+t.statements),
		// A handler's status does not say which error it met, so the pool's own counts tell them apart.
		Timeouts: t.timeouts, Busy: t.busy, Errors: max(t.failed-t.timeouts-t.busy, 0), Err: t.firstErr,
	}
}

func ratio[T float64 | uint64 | time.Duration](part, whole T) float64 {
	if whole == 0 {
		return 0
	}
	return float64(part) / float64(whole)
}
