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

	"github.com/dblease/dblease/lease/internal/fresh"
	"github.com/dblease/dblease/lease/internal/holder"
	"github.com/dblease/dblease/lease/internal/lender"
	"github.com/dblease/dblease/lease/internal/scoping"
	"github.com/dblease/dblease/lease/internal/values"
	"github.com/dblease/dblease/pool"
)

// replica is a second lender.
type replica struct {
	pool.Replica
	env   holder.Env
	reads atomic.Uint64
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

func (db *DB) addReplicas(epoch time.Time) {
	replicated, ok := db.pool.(pool.Replicated)
	if !ok {
		return
	}
	for _, r := range replicated.WatchReplicas(func() uint64 { return uint64(db.changes.Now()) }, func(name, problem string) {
		db.Logger().Warn("dblease: a replica is not used", "replica", name, "because", problem)
	}) {
		env := db.env.Holders
		env.Lender, env.Scoping = lender.New(r, epoch), scoping.New(r.Info(), db.setUp)
		db.replicas = append(db.replicas, &replica{Replica: r, env: env})
	}
}

func (db *DB) young(p pool.Progress) bool {
	return !p.At.IsZero() && time.Since(p.At) < db.info.Config.ReplicaLag
}

// freshEnough decides whether a replica that has come so far may answer a read of the tables. It is the cache's rule.
func (db *DB) freshEnough(p pool.Progress, tables pool.Tables) bool {
	return db.young(p) && (db.env.Cache.OwnWritesOnly || db.changes.Good(fresh.Moment(p.Mark), pool.Reach{Tables: tables}))
}

var (
	errBehind      = errors.New("dblease: the replica is behind")
	errPrimaryOnly = errors.New("dblease: only the primary can answer")
)

// tryReplicas answers a read from a replica, and reports whether it did. A lease reads from one replica until a call needs
// the primary, and then stays there, so that it never reads backwards in time.
func (c *call) tryReplicas() (*values.Result, bool) {
	if c.home == nil {
		return nil, false
	}
	if c.mayReplica && !c.oneConn {
		r, err := c.home.Aside(c.Ctx, c.Parallel, c.db.byLoad, c.sendAside, errBehind)
		if err == nil {
			return r, true
		}
		c.Outcome, c.Stream, c.Vet, c.replica, c.Once = holder.Outcome{}, nil, nil, nil, false
	}
	c.home.Settle()
	return nil, false
}

// byLoad returns the replicas that may be fresh enough, the least busy first.
func (db *DB) byLoad() (envs []*holder.Env) {
	for _, i := range rand.Perm(len(db.replicas)) {
		if r := db.replicas[i]; db.freshEnough(r.Progress(), nil) {
			envs = append(envs, &r.env)
		}
	}
	slices.SortStableFunc(envs, func(a, b *holder.Env) int { return cmp.Compare(b.Lender.Free(), a.Lender.Free()) })
	return envs
}

// sendAside runs the read on a replica's holder, whose turn the caller has. A failure is not recorded, since the primary
// will run the read again.
func (c *call) sendAside(h *holder.Holder, env *holder.Env) (*values.Result, error) {
	if hit := c.recall(); hit != nil {
		return hit, nil
	}
	r := c.db.replicas[slices.IndexFunc(c.db.replicas, func(r *replica) bool { return &r.env == env })]
	c.Outcome, c.ran, c.replica, c.Once = holder.Outcome{}, h, r, true
	c.Vet = func(conn pool.Conn) error {
		progress := r.Progress()
		c.stamp = c.home.Stamp(c.db.lender.Now() - time.Since(progress.At)) // the answer is already that old
		tables, answers := conn.(pool.ReplicaConn).Answers(progress)
		switch {
		case !answers:
			return errPrimaryOnly
		case !c.db.freshEnough(progress, tables):
			return errBehind
		}
		return nil
	}
	if err := c.Failure(h.Run(&c.Call)); err != nil {
		c.Result.Err, c.Result.CloseErr = nil, nil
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
