package lender

import "time"

// In a long queue, callers get their slot just as they give up, and nobody's work is finished. The sign of that is
// that most of those who waited long are cancelled while they hold the slot. The remedy is to refuse waiters at half
// that wait, which leaves the others time to finish.

const (
	longWait   = 20 * time.Millisecond // a shorter one is not why a caller gave up
	sampleSize = 16                    // how many loans after long waits go into one decision
)

// shedder decides how long a ticket may wait for its first slot. It starts afresh whenever the queue is empty.
type shedder struct {
	limit time.Duration // 0 unless it is shedding

	// These describe the sample so far.
	seen, hungUp int
	held         time.Duration // how long all of them held their slots
	waited       time.Duration // how long those who hung up waited
	wasted       time.Duration // how long those who hung up held their slots
}

// note takes the outcome of a loan that followed a long wait.
func (s *shedder) note(waited, held time.Duration, hungUp bool) {
	if s.limit > 0 && waited > s.limit+s.limit/4+longestGap {
		return // it was granted before the limit fell
	}
	s.seen++
	s.held += held
	if hungUp && waited >= held/4 { // otherwise its own work was too slow, and no limit would help
		s.hungUp++
		s.waited += waited
		s.wasted += held
	}
	if s.seen < sampleSize {
		return
	}
	limit := s.limit
	mostHungUp := s.hungUp > sampleSize/2
	fewWasteMuch := s.hungUp > sampleSize/8 && s.wasted > s.held/4
	if mostHungUp || fewWasteMuch {
		limit = s.waited / time.Duration(s.hungUp) / 2
	}
	*s = shedder{limit: limit}
}
