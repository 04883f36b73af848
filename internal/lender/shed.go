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
//  1. It is calm until much of the slots' time goes to work that waited long and was then cut short.
//  2. It then makes a trial, in which the newest waiter is served first and nobody is refused. It becomes calm again if that work is
//     cut short too, or if work ends faster than it arrives.
//  3. Otherwise it sheds. It serves in order, and refuses a waiter after half the wait that proved too long, but only while younger
//     waiters are enough to keep every slot busy. That limit grows again for as long as work is finished.

const (
	longWait    = 20 * time.Millisecond // a shorter one is not why a caller gave up
	leastSample = 32                    // pieces of work
	trialLength = time.Second           // at least; the limit also grows this often

	// Shares of the slots' time.
	muchWaste = 0.1 // starts a trial, if no waste is known to have other causes
	mostWaste = 0.8 // starts one in any case
)

type phase uint8

const (
	calm phase = iota
	trial
	shedding
)

// shedder decides how long new work may wait. It starts afresh whenever the queue is empty.
type shedder struct {
	slots      int
	phase      phase
	since      time.Duration // when the phase began; work that began earlier says nothing about it
	sample     sample
	usualWaste float64 // what the last trial could not cure; it fades with each sample

	// These are set for a trial, and last until the next one.
	waste    float64       // that started it
	outcome  sample        // all its samples but the first, which may hold work that a stall has slowed down
	samples  int           // counts them
	rate     float64       // the pieces of work that ended in a second
	limit    time.Duration // of a wait
	limitSet time.Duration // when that last changed
}

// sample describes the work that has arrived and ended in some time.
type sample struct {
	began          time.Duration
	arrived, ended int
	held           time.Duration // by all that has ended
	cut            time.Duration // by the part of it that was cut short

	// These describe the part of that part which had waited long.
	late       int
	lateHeld   time.Duration
	lateWaited time.Duration // the sum of its first waits
}

func newShedder(slots int, now time.Duration) shedder {
	return shedder{slots: slots, since: now}
}

// note takes a piece of work that has ended.
func (s *shedder) note(w *work, cutShort bool, now time.Duration) {
	if w.started < s.since {
		return
	}
	s.sample.add(w, cutShort)
	if s.sample.ended < s.sampleSize() || s.sample.held == 0 {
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
	waste := share(s.sample.lateHeld, s.sample.held)
	s.usualWaste -= s.usualWaste / 16
	switch {
	case waste > min(muchWaste+2*s.usualWaste, mostWaste) && !s.sample.drains():
		tooLong := s.sample.lateWaited / time.Duration(s.sample.late)
		s.limit = max(min(tooLong, cmp.Or(s.limit, tooLong))/2, longWait)
		s.waste = waste
		s.samples = 0
		s.enter(trial, now)
	case s.phase == shedding && now-s.limitSet >= trialLength:
		s.limit += s.limit / 32
		s.limitSet = now
	}
}

func (s *shedder) judgeTrial(now time.Duration) {
	s.samples++
	if s.samples == 1 {
		s.outcome = sample{began: now}
		return
	}
	o := &s.outcome
	o.arrived += s.sample.arrived
	o.ended += s.sample.ended
	o.held += s.sample.held
	o.cut += s.sample.cut
	s.usualWaste = share(o.cut, o.held)
	switch {
	case s.usualWaste > s.waste/2, o.drains():
		s.limit = 0
		s.enter(calm, now)
	case now-o.began >= trialLength && o.arrived > o.ended:
		s.rate = float64(o.ended) / (now - o.began).Seconds()
		s.limitSet = now
		s.enter(shedding, now)
	}
}

func (s *shedder) enter(next phase, now time.Duration) {
	s.phase = next
	s.since = now
}

// refuses reports whether waiters beyond the limit are to be refused, when so many others are within it.
func (s *shedder) refuses(young int) bool { return float64(young) >= s.rate*s.limit.Seconds() }

func share(part, whole time.Duration) float64 { return float64(part) / float64(whole) }

// drains reports whether work ends faster than it arrives, by more than chance, so that the queue will soon be gone.
func (s *sample) drains() bool { return float64(s.ended-s.arrived) > math.Sqrt(float64(s.ended))/2 }

func (s *sample) add(w *work, cutShort bool) {
	s.ended++
	s.held += w.held
	if !cutShort {
		return
	}
	s.cut += w.held
	if w.waited >= max(longWait, w.held/8) { // otherwise it was too slow by itself
		s.late++
		s.lateHeld += w.held
		s.lateWaited += w.firstWait
	}
}
