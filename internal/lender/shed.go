package lender

import (
	"cmp"
	"math"
	"time"
)

// In a long queue, callers get their slot just as they give up, and nobody's work is finished. The remedy is to refuse those who have
// waited long. But callers also give up for reasons of their own, or because the database stalls, and a burst drains by itself. Then a
// refusal only does harm. So the shedder goes in three steps, and judges each by samples of the work that has ended:
//
//  1. It is calm until much of the slots' time goes to work that waited long and was then given up.
//  2. It then makes a trial, in which the newest waiter is served first and nobody is refused. It becomes calm again if that work is
//     given up too, or if work does not arrive faster than it ends.
//  3. Otherwise it sheds. It serves in order, and refuses a waiter after half the wait that proved too long, but only while younger
//     waiters are enough to keep every slot busy. That limit grows again for as long as work is finished.

const (
	longWait     = 20 * time.Millisecond // a shorter one is not why a caller gave up
	leastSample  = 32                    // pieces of work
	trialLength  = time.Second           // the limit also grows this often
	longestPause = 8 * time.Second       // after trials that have failed

	// Shares of the slots' time.
	muchWaste = 0.1 // starts a trial, if no waste is known to have other causes
	mostWaste = 0.8 // starts one in any case
)

// Ending says how a piece of work has ended. Each includes the one before.
type Ending uint8

// The endings. Some services see the second all the time, and others never see the third, so the shedder judges each by itself.
const (
	Finished Ending = iota
	Deserted        // its caller had gone by then, but may have had the reply
	CutShort        // a statement failed because its caller had gone
	endings
)

type phase uint8

const (
	calm phase = iota
	trial
	shedding
)

// shedder decides how long new work may wait. It starts afresh whenever the queue is empty.
type shedder struct {
	slots  int
	phase  phase
	since  time.Duration // when the phase began; work that began earlier says nothing about it
	sample sample
	usual  [endings]usualWaste

	// These are set for a trial, and last until the next one.
	sign     Ending        // that started it
	waste    float64       // the share of the time that went to work with that ending
	outcome  sample        // all its samples but the first, which may hold work that a stall has slowed down
	samples  int           // counts them
	rate     float64       // the pieces of work that ended in a second
	limit    time.Duration // of a wait
	limitSet time.Duration // when that last changed
}

// usualWaste is what trials have shown of one ending's other causes.
type usualWaste struct {
	share   float64       // of the slots' time in the last trial; it fades with each sample
	pause   time.Duration // after the last trial, if that failed
	retryAt time.Duration
}

// sample describes the work that has arrived and ended in some time.
type sample struct {
	began          time.Duration
	arrived, ended int
	held           [endings]time.Duration // by the work with at least each ending
	late           [endings]lateWork      // the part of that work which had waited long
}

type lateWork struct {
	count           int
	held, firstWait time.Duration // in all
}

func newShedder(slots int, now time.Duration) shedder { return shedder{slots: slots, since: now} }

// note takes a piece of work that has ended.
func (s *shedder) note(w *work, how Ending, now time.Duration) {
	if w.started < s.since {
		return
	}
	s.sample.add(w, how)
	if s.sample.ended < s.sampleSize() || s.sample.held[Finished] == 0 {
		return
	}
	if s.phase == trial {
		s.judgeTrial(now)
	} else {
		s.judgeWaste(now)
	}
	s.sample = sample{}
}

func (s *shedder) sampleSize() int {
	switch {
	case s.phase != trial:
		return max(leastSample, 2*s.slots)
	case s.samples == 0:
		return s.slots
	}
	return max(leastSample/4, s.slots) // a trial that is not needed should end soon
}

func (s *shedder) judgeWaste(now time.Duration) {
	for _, sign := range []Ending{CutShort, Deserted} {
		late, usual := s.sample.late[sign], &s.usual[sign]
		waste := s.sample.share(late.held)
		usual.share -= usual.share / 16
		unusual := waste > min(muchWaste+2*usual.share, mostWaste)
		if unusual && now >= usual.retryAt && !s.sample.drains() {
			s.startTrial(sign, waste, late.firstWait/time.Duration(late.count), now)
			return
		}
	}
	if s.phase == shedding && now-s.limitSet >= trialLength {
		s.limit += s.limit / 32
		s.limitSet = now
	}
}

func (s *shedder) startTrial(sign Ending, waste float64, tooLong, now time.Duration) {
	s.limit = max(min(tooLong, cmp.Or(s.limit, tooLong))/2, longWait)
	s.sign = sign
	s.waste = waste
	s.samples = 0
	s.enter(trial, now)
}

func (s *shedder) judgeTrial(now time.Duration) {
	s.samples++
	if s.samples == 1 {
		s.outcome = sample{began: now}
		return
	}
	o := &s.outcome
	o.merge(&s.sample)
	for how := range endings {
		s.usual[how].share = o.share(o.held[how])
	}
	usual := &s.usual[s.sign]
	over := now-o.began >= trialLength
	switch {
	case usual.share > s.waste/2:
		usual.pause = min(max(2*usual.pause, trialLength/2), longestPause)
		usual.retryAt = now + usual.pause
		s.enter(calm, now)
	case over && o.arrived > o.ended:
		usual.pause = 0
		s.rate = float64(o.ended) / (now - o.began).Seconds()
		s.limitSet = now
		s.enter(shedding, now)
	case over, o.drains():
		s.enter(calm, now)
	}
}

func (s *shedder) enter(next phase, now time.Duration) {
	s.phase = next
	s.since = now
	if next == calm {
		s.limit = 0
	}
}

// refuses reports whether waiters beyond the limit are to be refused, when so many others are within it.
func (s *shedder) refuses(young int) bool { return float64(young) >= s.rate*s.limit.Seconds() }

func (s *sample) share(held time.Duration) float64 { return float64(held) / float64(s.held[Finished]) }

// drains reports whether work ends faster than it arrives, by more than chance, so that the queue will soon be gone.
func (s *sample) drains() bool { return float64(s.ended-s.arrived) > math.Sqrt(float64(s.ended))/2 }

func (s *sample) add(w *work, how Ending) {
	s.ended++
	for at := range how + 1 {
		s.held[at] += w.held
		if w.waited >= max(longWait, w.held/8) { // otherwise it was too slow by itself
			s.late[at].count++
			s.late[at].held += w.held
			s.late[at].firstWait += w.firstWait
		}
	}
}

// merge adds another sample, apart from its late work.
func (s *sample) merge(other *sample) {
	s.arrived += other.arrived
	s.ended += other.ended
	for how := range endings {
		s.held[how] += other.held[how]
	}
}
