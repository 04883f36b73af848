package bench

import (
	"cmp"
	"fmt"
	"slices"
	"time"

	"github.com/dblease/dblease/internal/dburl"
)

const (
	tolerance = 0.05 // how far below the best throughput is as good
	noisy     = 0.10 // a spread at which the tolerance means little
	plain     = 0.50 // how far below the best throughput is worse, whatever the spread
	saturated = 0.97 // the share of the pool in use at which a queue no longer drains
	slippage  = 0.02 // how far below a rate the throughput may be by chance
)

// advise fills in the recommendation and the notes.
func (s *sweep) advise(r *Report) {
	r.Notes = []string{}
	if len(r.Results) == 0 {
		r.Results = []Result{}
		r.Reason = "Nothing was measured."
		return
	}
	allowed := slices.DeleteFunc(slices.Clone(r.Results), func(result Result) bool { return !s.allows(result.Size) })
	if len(allowed) == 0 {
		r.Reason = fmt.Sprintf("No size qualifies: max_connections allows none of them for %d processes.", s.Processes)
		s.noteServer(r)
		return
	}
	best := slices.MaxFunc(allowed, func(a, b Result) int { return cmp.Compare(a.RPS, b.RPS) })
	goal := fmt.Sprintf("comes within 5%% of the best throughput (%.0f a second, at %d)", best.RPS, best.Size)
	fastEnough := func(result Result) bool { return result.RPS >= (1-tolerance)*best.RPS }
	if len(allowed) < len(r.Results) {
		goal += " that max_connections allows"
	}
	if s.Rate > 0 {
		goal = fmt.Sprintf("keeps up with %g requests a second", s.Rate)
		fastEnough = s.keepsUp
	}
	goal += " with no timeouts"
	if s.P99 > 0 {
		goal += fmt.Sprint(" and a p99 within ", s.P99)
	}
	at := slices.IndexFunc(allowed, func(result Result) bool {
		inTime := s.P99 == 0 || result.P99 <= ratio(s.P99, time.Millisecond)
		return result.RPS > 0 && fastEnough(result) && result.Timeouts == 0 && inTime
	})
	if at < 0 {
		r.Reason = fmt.Sprintf("No size qualifies: none %s.", goal)
		at = slices.IndexFunc(r.Results, func(result Result) bool { return result.Size == best.Size })
	} else {
		r.Recommended = r.Results[at].Size
		r.Reason = fmt.Sprintf("%d is the smallest size that %s.", r.Recommended, goal)
	}
	s.noteCurve(r, at, best)
	s.noteBottleneck(r, r.Results[at])
	s.noteServer(r)
}

// allows reports whether the server has room for a pool of this size in every process.
func (s *sweep) allows(size int) bool { return s.limit == 0 || size*s.Processes <= s.limit }

// keepsUp reports whether a size could serve the rate for ever. A queue that grows slowly hardly lowers the throughput of a short round,
// but it does keep every connection in use.
func (s *sweep) keepsUp(result Result) bool {
	needed := result.Utilisation
	if s.inEffect.ReclaimIdle > 0 { // a waiter would have taken an idle connection
		needed *= 1 - (result.Idle - result.Pinned)
	}
	uncounted := 2 / (s.Duration.Seconds() / float64(s.Rounds)) // a request at each end of a round
	return needed < saturated && result.RPS >= (1-slippage)*s.Rate-uncounted
}

func (r *Report) note(format string, args ...any) {
	r.Notes = append(r.Notes, fmt.Sprintf(format, args...))
}

// noteCurve says how far the results around the one at the given position can be trusted.
func (s *sweep) noteCurve(r *Report, at int, best Result) {
	chosen := r.Results[at]
	if r.Interrupted {
		r.note("The sweep was interrupted, so these results are partial.")
	}
	// Only whole requests are counted, so a round must hold many.
	hold := time.Duration(cmp.Or(chosen.Hold, chosen.P50) * float64(time.Millisecond))
	if enough := time.Duration(s.Rounds) * hold * (1 / tolerance); s.Duration < enough {
		r.note("Requests take %d ms, so too few fit in a round to count them well. Measure each size for at least %v.",
			hold.Milliseconds(), (enough + time.Second - 1).Truncate(time.Second))
	}
	behind := s.Rate > 0 && !slices.ContainsFunc(r.Results, s.keepsUp)
	if behind {
		r.note("No size kept up with the rate of %g a second.", s.Rate)
	}
	if at == len(r.Results)-1 && chosen.Size < s.Clients+s.Workers && (s.Rate == 0 || behind) && s.allows(chosen.Size+1) {
		r.note("The curve had not flattened at %d: try larger sizes.", chosen.Size)
	}
	spread, unsure := max(chosen.Spread, best.Spread), false
	if at > 0 {
		smaller := r.Results[at-1]
		gap := 1 - ratio(smaller.RPS, best.RPS)
		spread = max(spread, smaller.Spread)
		if gap > tolerance {
			unsure = gap < min(spread, plain)
		}
	}
	for _, other := range r.Results {
		unsure = unsure || max(chosen.Spread, best.Spread) > noisy && other.Size != best.Size &&
			1-ratio(other.RPS, best.RPS) < min(spread, plain)
	}
	if unsure && s.Rate == 0 { // with a rate, all sizes that keep up have the same throughput
		r.note("Noise hides the difference between sizes: rounds differed by %.0f%%. Measure for longer, or on a "+
			"quieter machine.", 100*spread)
	}
}

func (s *sweep) noteBottleneck(r *Report, chosen Result) {
	var busy, failed int64
	for _, result := range r.Results {
		busy, failed = busy+result.Busy, failed+result.Errors
	}
	largest := r.Results[len(r.Results)-1]
	// Writers share their syncs, so more connections can help even while they queue for the lock.
	flat := len(r.Results) > 1 && largest.RPS < (1+tolerance)*r.Results[len(r.Results)-2].RPS
	const remedy = "A larger pool will not help; shorter transactions will."
	switch {
	case flat && largest.WriteWait > 0.5:
		r.note("The write lock is the limit: at %d, requests waited for it for %.0f%% as long as they held connections. %s",
			largest.Size, 100*largest.WriteWait, remedy)
	case flat && busy > 0 && s.backend != dburl.Postgres:
		r.note("The write lock is the limit: %d statements ended in Busy. %s", busy, remedy)
	case busy > 0:
		r.note("%d statements ended in Busy, since they could not get a lock. Keep transactions short.", busy)
	}
	// A shorter pause is the scheduler's doing as often as the handler's, and too short to reclaim.
	switch {
	case chosen.Idle <= 0.5 || chosen.Idle*chosen.Hold < 1:
	case chosen.Pinned > chosen.Idle/2:
		r.note("Connections are held idle %.0f%% of the time, and cannot leave early: their leases have a transaction, "+
			"connection state, or a function that may have set some. The debug page says which.", 100*chosen.Idle)
	case s.Pool.ReclaimIdle == 0:
		r.note("Connections are held idle %.0f%% of the time. With ReclaimIdle (DATABASE_POOL_RECLAIM_MS) or Yield, "+
			"a smaller pool would do.", 100*chosen.Idle)
	}
	if failed > 0 {
		r.note("%d requests failed for other reasons than overload, and count towards no throughput.", failed)
	}
}

func (s *sweep) noteServer(r *Report) {
	if len(s.skipped) > 0 {
		r.note("The sizes %v were left out: max_connections allows %d connections.", s.skipped, s.limit)
	}
	for _, result := range r.Results {
		if !s.allows(result.Size) {
			remedy := "Run fewer processes"
			if most := s.limit / s.Processes; most > 0 {
				remedy = fmt.Sprintf("Keep the size to %d or less", most)
			}
			r.note("%d connections in each of %d processes make %d, but max_connections allows %d. %s, or use PgBouncer.",
				result.Size, s.Processes, result.Size*s.Processes, s.limit, remedy)
			return
		}
	}
}
