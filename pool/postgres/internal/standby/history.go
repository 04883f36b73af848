package standby

import (
	"slices"
	"sort"
	"time"

	"github.com/dblease/dblease/pool"
)

// sample is one reading of the primary's position.
type sample struct {
	at       time.Time // when it was asked for
	since    time.Time // when the first reading of this position was
	mark     uint64    // the caller's count of changes then
	moves    uint64    // the watch's count of moves then
	schema   uint64    // the version of the primary's schema then
	lineage  string
	position uint64
	snapshot string // it changes whenever a transaction that has written ends; only the newest sample keeps it
}

func (s sample) progress() pool.Progress {
	return pool.Progress{At: s.at, Mark: s.mark, Lineage: s.lineage, Position: s.position}
}

// history holds samples of one lineage, in the order of their times and of their positions.
type history []sample

// newest returns a zero sample if there is none.
func (h history) newest() sample {
	if len(h) == 0 {
		return sample{}
	}
	return h[len(h)-1]
}

func (h *history) add(s sample) {
	const mostSamples = 1024
	last := h.newest()
	s.since = s.at
	// With no commit since the last sample, its position will do. The new one may lie inside a record of an open transaction, where no
	// standby can get until more is flushed.
	noCommit := s.snapshot != "" && s.snapshot == last.snapshot
	switch {
	case len(*h) == 0 || last.lineage != s.lineage || last.moves != s.moves:
		*h = append((*h)[:0], s)
	case s.position <= last.position, noCommit:
		s.since = last.since
		s.position = last.position
		(*h)[len(*h)-1] = s
	default:
		(*h)[len(*h)-1].snapshot = ""
		*h = append(*h, s)
	}
	if len(*h) > mostSamples {
		h.thin()
	}
}

// thin keeps samples further apart the older they are. A standby then seems at most a sixteenth further behind than it is.
func (h *history) thin() {
	newest := h.newest()
	kept := history{newest}
	for _, s := range slices.Backward((*h)[:len(*h)-1]) {
		if kept.newest().at.Sub(s.at) > newest.at.Sub(s.at)/32 {
			kept = append(kept, s)
		}
	}
	slices.Reverse(kept)
	*h = kept
}

// split returns the newest sample that a standby at a position has replayed, and the oldest that it has not. Either may be zero.
func (h history) split(position uint64) (replayed, lacked sample) {
	i := sort.Search(len(h), func(i int) bool { return h[i].position > position })
	if i < len(h) {
		lacked = h[i]
	}
	return h[:i].newest(), lacked
}
