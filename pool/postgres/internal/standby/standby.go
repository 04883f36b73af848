package standby

import (
	"fmt"
	"sync"
	"sync/atomic"

	"github.com/jackc/pgx/v5/pgconn"

	"github.com/dblease/dblease/pool"
	"github.com/dblease/dblease/pool/postgres/internal/link"
)

// Standby is one server that a watch follows. Goroutines may share it.
type Standby struct {
	name     string
	server   Server
	watch    *Watch
	progress atomic.Pointer[progress]
	sockets  sync.Map // of its pool's open connections, by their *pgconn.PgConn
}

type progress struct {
	problem string
	sample  // the newest that it has replayed
}

// Name returns the standby's host and port.
func (s *Standby) Name() string { return s.name }

// Progress says how far the standby has come, and keeps the watch going.
func (s *Standby) Progress() pool.Progress {
	s.watch.want()
	now := s.progress.Load()
	if now.problem != "" || now.moves != s.watch.moves.Load() {
		return pool.Progress{Problem: now.problem}
	}
	return pool.Progress{At: now.at, Mark: now.mark, Position: now.position}
}

// Track lets the watch close a connection if the standby falls silent.
func (s *Standby) Track(pg *pgconn.PgConn) { s.sockets.Store(pg, pg.Conn()) }

// Untrack takes Track back.
func (s *Standby) Untrack(pg *pgconn.PgConn) { s.sockets.Delete(pg) }

// Position is a place in the log of one cluster's timeline.
type Position struct {
	lineage string
	offset  uint64
}

// Needed returns the position for an offset from [Standby.Progress].
func (s *Standby) Needed(offset uint64) Position { return Position{s.progress.Load().lineage, offset} }

// Covers reports whether a server that has replayed p has replayed the other too.
func (p Position) Covers(other Position) bool {
	return p.lineage == other.lineage && p.offset >= other.offset
}

// Guard returns a step that fails unless its server is a standby which has replayed p. One address may lead to several servers,
// so what the watch has seen proves nothing for another connection.
func (p Position) Guard() link.Step {
	const query = `SELECT 1 / coalesce(pg_catalog.pg_is_in_recovery() AND pg_catalog.pg_last_wal_replay_lsn() - '0/0' >= $1::numeric
	AND ` + standbyLineage + ` = $2, false)::int`
	return link.Step{SQL: query, Params: [][]byte{fmt.Append(nil, p.offset), []byte(p.lineage)}}
}
