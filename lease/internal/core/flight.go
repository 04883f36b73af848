package core

import (
	"bytes"

	"github.com/dblease/dblease/lease/internal/values"
)

// Of equal reads that a lease's goroutines make at once, the first leads. The others wait for it, and then ask the cache. If that has no answer, one
// of them leads next.

// flight is the part of a call that leads equal reads.
type flight struct {
	leadsIn *Lease // nil unless it leads
	key     []byte
	landing *landing // made by the first that waits, under the lease's mu
}

// landing tells those that wait of a flight's end.
type landing struct {
	done     chan struct{}
	unshared bool // no answer of this read is ever cached, so none of them need wait for another; set before done is closed
}

// flights holds a lease's leading reads, by their keys. Most leases never have two at once, and so need no map.
type flights struct {
	first  *flight
	others map[string]*flight
}

func (fs *flights) find(key []byte) *flight {
	if fs.first != nil && bytes.Equal(fs.first.key, key) {
		return fs.first
	}
	return fs.others[string(key)]
}

func (fs *flights) add(f *flight) {
	switch {
	case fs.first == nil:
		fs.first = f
	case fs.others == nil:
		fs.others = map[string]*flight{string(f.key): f}
	default:
		fs.others[string(f.key)] = f
	}
}

func (fs *flights) remove(f *flight) {
	if fs.first == f {
		fs.first = nil
	} else {
		delete(fs.others, string(f.key))
	}
}

// RecallOrLead is Recall for a call that has not asked for a connection yet. If an equal read is under way, it waits for that one first.
// If none is, later ones wait for this call's StopLeading.
func (l *Lease) RecallOrLead(c *Call, key []byte) *values.Result {
	for {
		hit, leader := l.recallOrJoin(c, key)
		if leader == nil {
			return hit
		}
		select {
		case <-leader.done:
		case <-c.Ctx.Done():
			return nil
		}
		if leader.unshared {
			return nil
		}
	}
}

func (l *Lease) recallOrJoin(c *Call, key []byte) (*values.Result, *landing) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if hit := l.recallLocked(key, c.Start, c.Op == First); hit != nil {
		return hit, nil
	}
	leader := l.flights.find(key)
	if leader == nil {
		c.flight = flight{leadsIn: l, key: key}
		l.flights.add(&c.flight)
		return nil, nil
	}
	if leader.landing == nil {
		leader.landing = &landing{done: make(chan struct{})}
	}
	return nil, leader.landing
}

// StopLeading lets equal reads go on. It is safe to repeat.
func (f *flight) StopLeading() { f.land(false) }

func (f *flight) land(unshared bool) {
	l := f.leadsIn
	if l == nil {
		return
	}
	f.leadsIn = nil
	l.mu.Lock()
	defer l.mu.Unlock()
	l.flights.remove(f)
	if f.landing != nil {
		f.landing.unshared = unshared
		close(f.landing.done)
	}
}
