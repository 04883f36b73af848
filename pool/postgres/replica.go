package postgres

import (
	"context"
	"fmt"
	"net"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/dblease/dblease/internal/dburl"
	"github.com/dblease/dblease/internal/sqltext"
	"github.com/dblease/dblease/pool"
)

// replica is a pool on one standby. It implements [pool.Replica].
type replica struct {
	*Pool
	name     string
	watch    *watch
	progress atomic.Pointer[progress]
	sockets  sync.Map // of its open connections, by their *pgx.Conn
}

type progress struct {
	problem string
	sample  // the newest that it has replayed
}

// replicaTimeout bounds the making of a connection to a standby, since the caller could be using the primary instead.
const replicaTimeout = time.Second

// addReplicas makes a pool for each standby, and no connection.
func (p *Pool) addReplicas(ctx context.Context, given pool.Config, opts []Option) error {
	if len(given.Replicas) == 0 {
		return nil
	}
	p.watch = &watch{primary: p, wake: make(chan struct{})}
	for i, url := range p.cfg.Replicas {
		cfg, r := given, &replica{watch: p.watch}
		cfg.URL, cfg.Size, cfg.Timeout, cfg.Replicas = url, p.cfg.Size, replicaTimeout, nil
		var err error
		if r.Pool, err = build(ctx, cfg, append(slices.Clip(opts), func(own *Pool) { own.replica = r })); err != nil {
			return fmt.Errorf("dblease: DATABASE_POOL_REPLICAS (Config.Replicas[%d]) is not a usable PostgreSQL URL: %s",
				i, strings.NewReplacer("dblease: ", "", "DATABASE_URL", "it").Replace(err.Error()))
		}
		cc := r.pgx.Config().ConnConfig
		r.name = dburl.Redact(net.JoinHostPort(cc.Host, fmt.Sprint(cc.Port)))
		r.progress.Store(&progress{})
		p.watch.replicas = append(p.watch.replicas, r)
	}
	return nil
}

// WatchReplicas implements [pool.Replicated].
func (p *Pool) WatchReplicas(mark func() uint64, warn func(replica, problem string)) (replicas []pool.Replica) {
	if p.watch == nil || !p.watch.start(mark, warn) {
		return nil
	}
	for _, r := range p.watch.replicas {
		replicas = append(replicas, r)
	}
	return replicas
}

func (r *replica) Name() string { return r.name }

func (r *replica) Progress() pool.Progress {
	r.watch.want()
	now := r.progress.Load()
	if now.problem != "" || now.moves != r.watch.moves.Load() {
		return pool.Progress{Problem: now.problem}
	}
	return pool.Progress{At: now.at, Mark: now.mark, Position: now.position}
}

// guardQuery fails unless the server is a standby of the primary's cluster that has replayed a position. One address may
// lead to several servers, so what the watch has seen proves nothing for another connection.
const guardQuery = `SELECT 1 / coalesce(pg_catalog.pg_is_in_recovery() AND pg_catalog.pg_last_wal_replay_lsn() - '0/0' >= $1::numeric
	AND ` + standbyLineage + ` = $2, false)::int`

// Answers implements [pool.ReplicaConn].
func (c *conn) Answers(p pool.Progress) (pool.Tables, bool) {
	s, r := c.last, c.pool.replica
	if c.guard = nil; r == nil || s == nil || !s.Data || s.Script || s.Class&^pool.Volatile != 0 || s.OfServer || s.found.OfServer {
		return nil, false
	}
	// A connection's server never goes back, so it is asked only for more than it has shown.
	needed := shown{r.progress.Load().lineage, p.Position}
	if was := c.session.shown; c.pool.cfg.TransactionPooling || was.lineage != needed.lineage || was.position < needed.position {
		c.guard, c.guarded = []rider{{sql: guardQuery, params: [][]byte{fmt.Append(nil, needed.position), []byte(needed.lineage)}}}, needed
	}
	return c.Reach().Tables, true
}

// shown is how far a connection's server is known to have come.
type shown struct {
	lineage  string
	position uint64
}

// noteConnected follows the set-up of a new connection, in a pool that has replicas or is one.
func (p *Pool) noteConnected(ctx context.Context, conn *pgx.Conn) error {
	pg := conn.PgConn()
	if p.replica != nil {
		p.replica.sockets.Store(conn, pg.Conn())
	}
	if p.watch == nil {
		return nil
	}
	if address := pg.Conn().RemoteAddr().String(); !p.watch.address.CompareAndSwap(nil, address) && p.watch.address.Swap(address) != address {
		p.watch.moves.Add(1)
	}
	result := pg.ExecParams(ctx, "SHOW synchronous_commit", nil, nil, nil, nil).Read()
	if result.Err == nil && string(result.Rows[0][0]) == "off" {
		p.watch.hasty.Store(true)
	}
	return result.Err
}

// noteHaste looks for a statement or a setting that may let a commit return before it is flushed.
func (p *Pool) noteHaste(text string) {
	if p.watch != nil && strings.Contains(sqltext.FoldASCII(text), "synchronous_commit") {
		p.watch.hasty.Store(true)
	}
}
