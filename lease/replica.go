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
	Lag     time.Duration // for how long it had lacked something of the primary's when it was last asked
	InUse   int           // connections
	Reads   uint64        // that it has answered; total since New
}

// Replicas describes the read replicas, in the order in which they were configured.
func (db *DB) Replicas() (all []ReplicaStats) {
	for _, r := range db.replicas {
		health := r.Health()
		all = append(all, ReplicaStats{Name: r.Name(), Problem: health.Problem, Lag: health.Lag, InUse: r.Stats().InUse, Reads: r.reads.Load()})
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

// othersWithin is how old a replica's answer may be in a request that has lasted longer, as a cached one may be by default.
const othersWithin = time.Second

// allowance is the part of a call that says how old a replica's answer may be.
type allowance struct {
	mayReplica bool
	exact      bool          // ReplicaLag does not apply
	since      time.Duration // when its request began
	changes    fresh.Moment  // when the read was asked for
}

// noteAsked fixes what the read needs of a replica, however long it then waits.
func (c *call) noteAsked() {
	c.Asked = c.Start
	c.NotBefore = c.notBefore()
	c.changes = c.db.changes.Now()
	c.stamp = c.home.Stamp(c.Start)
}

// notBefore is the rule for other processes' writes. It returns the time as of which the call needs its replica to be.
func (c *call) notBefore() time.Duration {
	switch lag := c.db.info.Config.ReplicaLag; {
	case lag > 0 && !c.exact:
		return c.Start - lag
	case c.Yield:
		return c.Start
	}
	return max(c.since, c.Start-othersWithin)
}

// need adds this process's writes to the tables, as far as they had been made when the read was asked for.
func (c *call) need(tables pool.Tables) pool.Need {
	need := pool.Need{At: c.db.slots.Config().Epoch.Add(c.NotBefore)}
	if !c.db.env.Cache.OwnWritesOnly {
		need.Mark = uint64(min(c.db.changes.Last(tables), c.changes))
	}
	return need
}

var errPrimaryOnly = errors.New("dblease: only the primary can answer")

// tryReplicas answers a read from a replica, or fails with errPrimaryOnly or core.ErrAgain.
func (c *call) tryReplicas() (*values.Result, error) {
	if c.home == nil {
		return nil, errPrimaryOnly
	}
	if c.mayReplica && !c.OneConn {
		r, err := c.home.ReadReplica(&c.Call, c.candidates, c.sendToReplica)
		if err == nil || err == core.ErrAgain {
			return r, err
		}
		c.forgetAttempt()
		c.mayReplica = false
	}
	c.home.StayOnPrimary()
	return nil, errPrimaryOnly
}

// candidates yields the replicas that are fresh enough, the least busy first. It may wait for each.
func (c *call) candidates(yield func(*core.Source) bool) {
	replicas := slices.Clone(c.db.replicas)
	rand.Shuffle(len(replicas), func(i, j int) { replicas[i], replicas[j] = replicas[j], replicas[i] })
	slices.SortStableFunc(replicas, func(a, b *replica) int { return cmp.Compare(b.Slots().Free(), a.Slots().Free()) })
	for _, r := range replicas {
		if _, ready := r.Await(c.Ctx, c.need(nil)); ready && !yield(r.source) {
			return
		}
	}
}

// sendToReplica runs the read on a replica's holder, whose turn the caller has. A failure is not recorded, since the read will be
// run again.
func (c *call) sendToReplica(h *core.Holder) (*values.Result, error) {
	if hit := c.recall(); hit != nil {
		return hit, nil
	}
	c.forgetAttempt()
	c.ran = h
	c.replica = c.db.replicas[slices.IndexFunc(c.db.replicas, func(r *replica) bool { return r.source == h.Source() })]
	c.Vet = c.awaitReplica
	if err := c.Failure(h.Run(&c.Call)); err != nil {
		return nil, err
	}
	c.record(&c.Result, nil)
	return &c.Result, nil
}

// awaitReplica lets a statement run once its replica has all that it needs.
func (c *call) awaitReplica(s pool.Statement) error {
	if !s.OnStandby {
		return errPrimaryOnly
	}
	need := c.need(s.Reads)
	sent := c.SentAhead()
	if sent != nil && sent.AsOf.Meets(need) {
		c.answerAsOf(sent.AsOf)
		return nil
	}
	progress, ready := c.replica.Await(c.Ctx, need)
	switch {
	case !ready:
		return core.ErrBehind
	case sent != nil: // the answer that is on its way may be too old, but the next one cannot be
		return core.ErrAgain
	}
	c.answerAsOf(&progress)
	return nil
}

func (c *call) answerAsOf(progress *pool.Progress) {
	c.AsOf = progress
	c.stamp.Backdate(progress.At.Sub(c.db.slots.Config().Epoch), fresh.Moment(progress.Mark))
}

// allowReplicas lets a GET or a HEAD read from replicas. Under ReplicaLag, a client that may just have written gets a cookie, which
// earns it exact answers for longer than a usable replica can be behind. It is set before the handler runs, so the ResponseWriter needs no
// wrapper.
func (db *DB) allowReplicas(w http.ResponseWriter, r *http.Request, s *scope) {
	onlyReads := r.Method == http.MethodGet || r.Method == http.MethodHead
	if onlyReads {
		s.granted |= mayReplica
	}
	lag := db.info.Config.ReplicaLag
	if lag == 0 {
		return
	}
	seconds := int((lag+time.Second-1)/time.Second) + 1
	name := "dblease_primary_" + strconv.Itoa(seconds) // a DB with a shorter lag must not cut it short
	if _, err := r.Cookie(name); err == nil {
		s.modes |= exact
	}
	if !onlyReads {
		http.SetCookie(w, &http.Cookie{Name: name, Value: "1", Path: "/", MaxAge: seconds, HttpOnly: true, SameSite: http.SameSiteLaxMode})
	}
}
