package errors

import (
	"cmp"
	"fmt"
	"slices"
	"strings"
	"time"
)

// listed is how many holders, or groups of holders, a message spells out.
const listed = 8

// Holder describes a lease that holds a connection.
type Holder struct {
	Name    string        // the route or job
	Held    time.Duration // since it took the connection
	Idle    time.Duration // since its last statement ended; 0 while one runs
	InTx    bool
	LastSQL string // literals masked
	Pinned  string // why its connection cannot leave early, or ""
	Blocked bool   // it is not working, but waiting for SQLite's write lock
	// WaitsFor says what else it waits for, such as "the disk to sync its commit". It is "" while it runs LastSQL, or is idle.
	WaitsFor string
}

// String describes the holder on one line.
func (h Holder) String() string {
	text := fmt.Sprintf("%q (held %v, idle %v", h.Name, round(h.Held), round(h.Idle))
	if h.InTx {
		text += ", in a transaction"
	} else if h.Pinned != "" {
		text += ", pinned"
	}
	if h.Blocked {
		text += ", waiting for the write lock"
	} else if h.WaitsFor != "" {
		text += ", waiting for " + h.WaitsFor
	}
	if h.LastSQL != "" {
		text += ", last SQL: " + h.LastSQL
	}
	return text + ")"
}

// ConnectionTimeout reports that every connection stayed in use for as long as the caller could be kept waiting.
type ConnectionTimeout struct {
	Waited  time.Duration
	Size    int
	Waiting int      // other callers in the queue
	Holders []Holder // longest held first; in a pool of more than 32, errors share this slice, so do not change it
	// Shed means that the wait was cut short. Callers that had waited longer were hanging up before their work was done.
	Shed bool
}

// Error says who holds the pool and what to change.
func (e *ConnectionTimeout) Error() string {
	text := fmt.Sprintf("%v after %v: the pool of %d is in use and %d more wait",
		ErrConnectionTimeout, round(e.Waited), e.Size, e.Waiting)
	if e.Shed {
		text += ". This request was shed before the timeout, because callers that wait longer hang up before they are served"
	}
	if len(e.Holders) > 0 {
		text += ". Holders: " + strings.Join(summarise(e.Holders), "; ")
	}
	return text + ". " + remedy(e.Holders)
}

// Is matches [ErrConnectionTimeout].
func (e *ConnectionTimeout) Is(target error) bool { return target == ErrConnectionTimeout }

// summarise lists a few holders one by one, and many by name, each group shown by its first member.
func summarise(holders []Holder) []string {
	var lines []string
	if len(holders) <= listed {
		for _, h := range holders {
			lines = append(lines, h.String())
		}
		return lines
	}
	count := map[string]int{}
	var groups []Holder
	for _, h := range holders {
		count[h.Name]++
		if count[h.Name] == 1 {
			groups = append(groups, h)
		}
	}
	slices.SortStableFunc(groups, func(a, b Holder) int { return cmp.Compare(count[b.Name], count[a.Name]) })
	rest := len(holders)
	for _, h := range groups[:min(len(groups), listed)] {
		lines = append(lines, fmt.Sprintf("%d × %v", count[h.Name], h))
		rest -= count[h.Name]
	}
	if rest > 0 {
		lines = append(lines, fmt.Sprintf("and %d more", rest))
	}
	return lines
}

func remedy(holders []Holder) string {
	var idle, inTx int
	var pinned []string
	for _, h := range holders {
		switch {
		case h.InTx:
			inTx++
		case h.Idle <= h.Held/2:
		case h.Pinned != "":
			pinned = append(pinned, h.Pinned)
		default:
			idle++
		}
	}
	switch {
	case len(pinned) > max(idle, inTx):
		return "Holders are idle but cannot let go, the first because " + pinned[0] + ". End such leases sooner, " +
			"or raise DATABASE_POOL_SIZE"
	case idle > 0 && idle >= inTx:
		return "Holders are idle: call Yield before slow work, or set ReclaimIdle (DATABASE_POOL_RECLAIM_MS); " +
			"failing that, raise DATABASE_POOL_SIZE"
	case inTx > 0:
		return "Keep transactions short, and inside InTx use the context that it passes, since any other needs a " +
			"second connection; failing that, raise DATABASE_POOL_SIZE"
	}
	return "Speed up the holders' statements, or raise DATABASE_POOL_SIZE or DATABASE_POOL_TIMEOUT_MS"
}

func round(d time.Duration) time.Duration { return d.Round(time.Millisecond) }
