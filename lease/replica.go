package lease

import (
	"cmp"
	"errors"
	"math/rand/v2"
	"net/http"
	"slices"
	"strconv"
	"sync/atomic"
	"time"

	"github.com/dblease/dblease/lease/internal/core"
	"github.com/dblease/dblease/lease/internal/fresh"
	"github.com/dblease/dblease/lease/internal/values"
	"github.com/dblease/dblease/pool"
)

// replica is a pool on a standby.
type replica struct {
	pool.Replica
	source *core.Source
	reads  atomic.Uint64
}

// ReplicaStats describes one read replica.
type ReplicaStats struct {
	Name    string        // its host and port
	Problem string        // why it is not used at the moment, or ""
	Lag     time.Duration // the age of the newest moment of which it is known to have all; 0 if there is none
	InUse   int           // connections
	Reads   uint64        // that it has answered; total since New
}

// Replicas describes the read replicas, in the order in which they were configured.
func (db *DB) Replicas() (all []ReplicaStats) {
	for _, r := range db.replicas {
		progress := r.Progress()
		stats := ReplicaStats{Name: r.Name(), Problem: progress.Problem, InUse: r.Stats().InUse, Reads: r.reads.Load()}
		if !progress.At.IsZero() {
			stats.Lag = time.Since(progress.At)
		}
		if !db.young(progress) {
			stats.Problem = cmp.Or(stats.Problem, "it is not known to be within ReplicaLag of the primary")
		}
		all = append(all, stats)
	}
	return all
}

func (db *DB) addReplicas() {
	mark := func() uint64 { return uint64(db.changes.Now()) }
	warn := func(name, problem string) {
		db.Logger().Warn("dblease: a replica is not used", "replica", name, "because", problem)
	}
	for _, r := range db.pool.WatchReplicas(mark, warn) {
		db.replicas = append(db.replicas, &replica{Replica: r, source: db.env.NewSource(r)})
	}
}

func (db *DB) young(p pool.Progress) bool {
	return !p.At.IsZero() && time.Since(p.At) < db.info.Config.ReplicaLag
}

// freshEnough decides whether a replica that has come so far may answer a read of the tables. It is the cache's rule.
func (db *DB) freshEnough(p pool.Progress, tables pool.Tables) bool {
	return db.young(p) && (db.env.Cache.OwnWritesOnly || db.changes.Good(fresh.Moment(p.Mark), pool.Reach{Tables: tables}))
}

var errPrimaryOnly = errors.New("dblease: only the primary can answer")

// tryReplicas answers a read from a replica, or fails with errPrimaryOnly or core.ErrAgain. A lease reads from one replica until a call needs
// the primary, and then stays there, so that it never reads backwards in time.
func (c *call) tryReplicas() (*values.Result, error) {
	if c.home == nil {
		return nil, errPrimaryOnly
	}
	if c.mayReplica && !c.OneConn {
		r, err := c.home.ReadReplica(&c.Call, c.db.byLoad, c.sendToReplica)
		if err == nil || err == core.ErrAgain {
			return r, err
		}
		c.forgetAttempt()
	}
	c.home.StayOnPrimary()
	return nil, errPrimaryOnly
}

// byLoad returns the replicas that may be fresh enough, the least busy first.
func (db *DB) byLoad() (sources []*core.Source) {
	for _, i := range rand.Perm(len(db.replicas)) {
		if r := db.replicas[i]; db.freshEnough(r.Progress(), nil) {
			sources = append(sources, r.source)
		}
	}
	slices.SortStableFunc(sources, func(a, b *core.Source) int { return cmp.Compare(b.Slots.Free(), a.Slots.Free()) })
	return sources
}

// sendToReplica runs the read on a replica's holder, whose turn the caller has. A failure is not recorded, since the primary
// will run the read again.
func (c *call) sendToReplica(h *core.Holder) (*values.Result, error) {
	if hit := c.recall(); hit != nil {
		return hit, nil
	}
	r := c.db.replicas[slices.IndexFunc(c.db.replicas, func(r *replica) bool { return r.source == h.Source() })]
	c.forgetAttempt()
	c.ran = h
	c.replica = r
	c.Vet = func(s pool.Statement) error {
		progress := r.Progress()
		if sent := c.SentAhead(); sent != nil {
			progress = *sent.AsOf
		}
		c.stamp = c.home.Stamp(c.db.slots.Now() - time.Since(progress.At)) // the answer is already that old
		switch {
		case !s.OnStandby:
			return errPrimaryOnly
		case !c.db.freshEnough(progress, s.Reads):
			return core.ErrBehind
		}
		c.AsOf = &progress
		return nil
	}
	if err := c.Failure(h.Run(&c.Call)); err != nil {
		return nil, err
	}
	c.record(&c.Result, nil)
	return &c.Result, nil
}

// stick keeps a client that may just have written on the primary, for longer than a usable replica can be behind. The cookie
// is set before the handler runs, so the ResponseWriter needs no wrapper.
func (db *DB) stick(w http.ResponseWriter, r *http.Request, s *scope) {
	seconds := int((db.info.Config.ReplicaLag+time.Second-1)/time.Second) + 1
	name := "dblease_primary_" + strconv.Itoa(seconds) // a DB with a shorter lag must not cut it short
	if _, err := r.Cookie(name); err == nil {
		s.modes |= primary
	}
	if r.Method == http.MethodGet || r.Method == http.MethodHead {
		s.granted |= mayReplica
	} else {
		http.SetCookie(w, &http.Cookie{Name: name, Value: "1", Path: "/", MaxAge: seconds, HttpOnly: true, SameSite: http.SameSiteLaxMode})
	}
}
