package standby

import (
	"cmp"
	"fmt"
	"sync"
	"time"

	"github.com/jackc/pgx/v5/pgconn"

	dberrors "github.com/dblease/dblease/errors"
	"github.com/dblease/dblease/pool"
	"github.com/dblease/dblease/pool/postgres/internal/link"
)

// Standby is one server that a watch follows. Goroutines may share it.
type Standby struct {
	name    string
	server  Server
	watch   *Watch
	asked   signal   // for a poll
	sockets sync.Map // its pool's open connections: a *link.Link for each *pgconn.PgConn

	// Guarded by the watch's mu.
	seen     report
	problem  string        // a fault for which it cannot be used; being behind is none
	refusal  string        // of its pool's last attempt to connect; reads go on trying
	replayed sample        // the newest that it has, or zero
	lag      time.Duration // for how long it had lacked a sample when it was last polled
	schema   uint64        // of the last sample that it had
	pause    pause
}

// report is the outcome of a poll.
type report struct {
	at         time.Time // when it was asked for; zero before the first
	err        error
	identity   identity
	inRecovery bool
	position   uint64
}

// Name returns the standby's host and port.
func (s *Standby) Name() string { return s.name }

// Health says how the standby was when it was last polled, and keeps the watch going.
func (s *Standby) Health() pool.Health {
	w := s.watch
	w.want()
	w.mu.Lock()
	defer w.mu.Unlock()
	health := pool.Health{Problem: cmp.Or(s.problem, s.refusal), Lag: s.lag}
	if s.replayed.at.IsZero() || s.lag > max(w.lag, patience) {
		health.Problem = cmp.Or(health.Problem, "it is further behind the primary than ReplicaLag allows")
	}
	return health
}

// judgeLocked follows any new answer from the standby or the primary.
func (s *Standby) judgeLocked() {
	if s.seen.at.IsZero() {
		return
	}
	s.problem = s.findProblemLocked()
	s.replayed = sample{}
	s.lag = 0
	if s.problem != "" {
		return
	}
	replayed, lacked := s.watch.history.split(s.seen.position)
	s.replayed = replayed
	if !lacked.at.IsZero() {
		s.lag = max(s.seen.at.Sub(lacked.since), 0)
	}
	if replayed.schema > s.schema {
		s.schema = replayed.schema
		s.server.Schema.Advance() // it has replayed the primary's DDL
	}
}

func (s *Standby) findProblemLocked() string {
	w, seen := s.watch, s.seen
	newest := w.history.newest()
	switch {
	case isRefusal(seen.err):
		return "it refuses the connection, or the question of how far it has replayed (SQLSTATE " + dberrors.Code(seen.err) + ")"
	case seen.err != nil:
		return "it cannot be reached"
	case !seen.inRecovery:
		return "it is not a standby; it may have been promoted"
	case w.failure == nil, time.Since(newest.at) < w.lag:
	case isRefusal(w.failure):
		return "the primary refuses to tell the position of its log (SQLSTATE " + dberrors.Code(w.failure) + ")"
	default:
		return "the primary has not told the position of its log"
	}
	if difference := seen.identity.difference(w.identity); difference != "" {
		return difference
	}
	if seen.identity.cluster+"/"+seen.identity.timeline != newest.lineage {
		return "it is not known to be on the primary's timeline"
	}
	return ""
}

func isRefusal(err error) bool { return dberrors.Code(err) != "" && link.Permanent(err) }

func (s *Standby) lacksFirstSample() bool {
	s.watch.mu.Lock()
	defer s.watch.mu.Unlock()
	return s.problem == "" && s.replayed.at.IsZero()
}

// Track lets the watch close a connection if the standby falls silent.
func (s *Standby) Track(pg *pgconn.PgConn) { s.sockets.Store(pg, link.Of(pg)) }

// Untrack takes Track back.
func (s *Standby) Untrack(pg *pgconn.PgConn) { s.sockets.Delete(pg) }

// cutSilent closes the connections that have been waiting for a while, so that their reads go to the primary. It spares the others,
// since a pooler keeps the watch's question waiting while long results pass through.
func (s *Standby) cutSilent() {
	for _, value := range s.sockets.Range {
		if l := value.(*link.Link); l.Silence() > answerBy/4 {
			_ = l.Pg.Conn().Close() // whoever uses it gets the error
		}
	}
}

// NoteConnect follows an attempt of the pool to get a connection. Those have a set-up that the watch's own lacks.
func (s *Standby) NoteConnect(err error) {
	refusal := ""
	if code := dberrors.Code(err); code != "" {
		refusal = "it refuses the pool's connections or their set-up (SQLSTATE " + code + ")"
	}
	s.watch.mu.Lock()
	isNew := refusal != s.refusal
	s.refusal = refusal
	s.watch.mu.Unlock()
	if isNew && refusal != "" {
		s.watch.warn(s.name, refusal)
	}
}

// Position is a place in the log of one cluster's timeline.
type Position struct {
	lineage string
	offset  uint64
}

// PositionOf returns the place that a standby's progress stands for.
func PositionOf(p pool.Progress) Position { return Position{p.Lineage, p.Position} }

// Covers reports whether a server that has replayed p has replayed the other too.
func (p Position) Covers(other Position) bool {
	return p.lineage == other.lineage && p.offset >= other.offset
}

// Guard returns a step that fails unless its server is a standby which has replayed p. One address may lead to several servers,
// so what the watch has seen proves nothing for another connection.
func (p Position) Guard() link.Step {
	const query = `SELECT 1 / coalesce(pg_catalog.pg_is_in_recovery() AND pg_catalog.pg_last_wal_replay_lsn() - '0/0' >= $1::numeric
	AND ` + clusterID + ` || '/' || ` + standbyTimeline + ` = $2, false)::int`
	return link.Step{SQL: query, Params: [][]byte{fmt.Append(nil, p.offset), []byte(p.lineage)}}
}

// LimitLocks returns a step after which a read waits at most half a second for a lock. A standby holds a migration's locks until it has
// replayed that migration's end, which may be long after the primary could answer. With local, the limit ends with the transaction.
func LimitLocks(local bool) link.Step {
	const query = `SELECT pg_catalog.set_config('lock_timeout', '500', %t)
	WHERE pg_catalog.current_setting('lock_timeout')::interval NOT BETWEEN '1 ms' AND '500 ms'`
	return link.Step{SQL: fmt.Sprintf(query, local)}
}
