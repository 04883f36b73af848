// Package standby follows how far the standbys of a primary have come.
//
// While there is traffic, a watch samples the position of the primary's log, and asks each standby how far it has
// replayed. A standby that has replayed a sample has all that had committed when that sample was asked for. So no commit
// pays a round trip. Each server has a connection of its own for this, since a full pool is when replicas matter most.
//
// It guarantees that a standby's progress is never later than what it has replayed of the primary's own history.
package standby

import (
	"cmp"
	"context"
	"errors"
	"net"
	"slices"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"

	dberrors "github.com/dblease/dblease/errors"
	"github.com/dblease/dblease/internal/sqltext"
	"github.com/dblease/dblease/pool/postgres/internal/link"
)

const (
	sampleGap = 25 * time.Millisecond
	retryGap  = 250 * time.Millisecond // after a failure
	quietFor  = 5 * time.Second        // with no traffic for this long, the watch stops
	answerBy  = 2 * time.Second        // a server that takes longer is taken for silent

	// A lineage is a cluster's identifier and its timeline, which changes at each promotion. Positions of different
	// lineages cannot be compared. Each source of a standby's timeline may be late or hidden, but none is early.
	cluster        = "(pg_catalog.pg_control_system()).system_identifier || '/' || "
	standbyLineage = cluster + `greatest((pg_catalog.pg_control_checkpoint()).timeline_id,
		(pg_catalog.pg_control_recovery()).min_recovery_end_timeline, (SELECT received_tli FROM pg_catalog.pg_stat_wal_receiver))`
	standbyQuery = "SELECT pg_catalog.pg_is_in_recovery(), " + standbyLineage + ", coalesce(pg_catalog.pg_last_wal_replay_lsn() - '0/0', 0)"
	primaryQuery = "SELECT " + cluster + `('x' || pg_catalog.left(pg_catalog.pg_walfile_name(pg_catalog.pg_current_wal_flush_lsn()), 8))::bit(32)::int,
		pg_catalog.pg_current_wal_flush_lsn() - '0/0', pg_catalog.pg_current_wal_insert_lsn() - '0/0', pg_catalog.current_setting('synchronous_commit')`
)

// Server is what a watch needs of the pool on one server.
type Server struct {
	Connect func(context.Context) (*pgx.Conn, error) // makes a connection outside the pool
	InUse   func() bool                              // reports whether any connection of the pool has a holder
	Schema  interface {
		Number() uint64 // of the version that the pool knows
		Advance()       // makes it forget that version
	}
}

// sample is one reading of the primary's position.
type sample struct {
	at       time.Time // when it was asked for
	mark     uint64    // the caller's count of changes then
	moves    uint64    // the watch's count of moves then
	schema   uint64    // the version of the primary's schema then
	lineage  string
	position uint64
}

// Watch follows a primary and its standbys. Goroutines may share it.
type Watch struct {
	// Fixed once Start returns.
	primary  Server
	lag      time.Duration // how far behind a standby may be and still answer
	standbys []*Standby
	mark     func() uint64
	warn     func(standby, problem string)
	stop     func()
	running  sync.WaitGroup

	started      atomic.Bool
	wanted       atomic.Bool   // someone has asked for progress since this was last cleared
	parked       atomic.Bool   // the watch has stopped for want of traffic
	asyncCommits atomic.Bool   // some commit may return before it is flushed
	moves        atomic.Uint64 // raised when the primary may have become another server
	address      atomic.Value  // string: of the pool's last new connection

	mu      sync.Mutex // guards the fields below
	samples []sample   // oldest first
	wake    chan struct{}
}

// NewWatch returns a watch with no standby.
func NewWatch(primary Server, lag time.Duration) *Watch {
	return &Watch{primary: primary, lag: lag, wake: make(chan struct{})}
}

// Add adds a standby. It must come before Start.
func (w *Watch) Add(name string, server Server) *Standby {
	s := &Standby{name: name, server: server, watch: w}
	s.progress.Store(&progress{})
	w.standbys = append(w.standbys, s)
	return s
}

// Start asks each server once, and goes on in the background until Stop. It reports false if it has been called before, since the
// marks would then be another caller's.
func (w *Watch) Start(mark func() uint64, warn func(standby, problem string)) bool {
	if !w.started.CompareAndSwap(false, true) {
		return false
	}
	ctx, stop := context.WithCancel(context.Background())
	w.mark = mark
	w.warn = warn
	w.stop = stop
	primary := &probe{server: w.primary}
	w.sample(ctx, primary)
	var first sync.WaitGroup
	for _, s := range w.standbys {
		first.Add(1)
		w.running.Go(func() {
			standby := &probe{server: s.server}
			w.poll(ctx, s, standby)
			first.Done()
			w.repeat(ctx, standby, func() { w.poll(ctx, s, standby) })
		})
	}
	first.Wait()
	w.running.Go(func() {
		lastWanted := time.Now()
		w.repeat(ctx, primary, func() {
			w.sample(ctx, primary)
			if w.wanted.Swap(false) || slices.ContainsFunc(w.standbys, func(s *Standby) bool { return s.server.InUse() }) {
				lastWanted = time.Now()
			}
			w.parked.Store(time.Since(lastWanted) > quietFor)
		})
	})
	return true
}

// Stop ends the watch, and closes its connections.
func (w *Watch) Stop() {
	if w.started.Load() {
		w.stop()
		w.running.Wait()
	}
}

// Moved says that the primary may have become another server.
func (w *Watch) Moved() { w.moves.Add(1) }

// NoteConnected follows the set-up of a new connection to the primary.
func (w *Watch) NoteConnected(ctx context.Context, pg *pgconn.PgConn) error {
	address := pg.Conn().RemoteAddr().String()
	if last := w.address.Swap(address); last != nil && last != address {
		w.Moved()
	}
	result := pg.ExecParams(ctx, "SHOW synchronous_commit", nil, nil, nil, nil).Read()
	if result.Err == nil && string(result.Rows[0][0]) == "off" {
		w.asyncCommits.Store(true)
	}
	return result.Err
}

// NoteText looks at a statement, an argument or a setting, in case it lets a commit return before it is flushed.
func (w *Watch) NoteText(text string) {
	if strings.Contains(sqltext.FoldASCII(text), "synchronous_commit") {
		w.asyncCommits.Store(true)
	}
}

func (w *Watch) want() {
	if !w.wanted.Load() {
		w.wanted.Store(true)
	}
	if w.parked.Load() && w.parked.CompareAndSwap(true, false) {
		w.mu.Lock()
		defer w.mu.Unlock()
		close(w.wake)
		w.wake = make(chan struct{})
	}
}

func (w *Watch) repeat(ctx context.Context, p *probe, step func()) {
	defer p.close()
	for {
		w.mu.Lock()
		wake := w.wake
		w.mu.Unlock()
		var due <-chan time.Time
		if p.conn == nil && !w.parked.Load() {
			due = time.After(retryGap)
		} else if !w.parked.Load() {
			due = time.After(min(sampleGap, w.lag/4))
		}
		select {
		case <-ctx.Done():
			return
		case <-due:
		case <-wake:
		}
		step()
	}
}

func (w *Watch) sample(ctx context.Context, p *probe) {
	s := sample{at: time.Now(), mark: w.mark(), moves: w.moves.Load()}
	s.schema = w.primary.Schema.Number()
	if s.moves != p.moves {
		p.close()
		p.moves = s.moves
	}
	row, err := p.ask(ctx, primaryQuery)
	if err != nil {
		return // the replicas grow too old by themselves
	}
	s.lineage = row[0]
	s.position, _ = strconv.ParseUint(row[1], 10, 64)
	if row[3] == "off" || w.asyncCommits.Load() {
		s.position = pastLastRecord(row[2])
	}
	w.mu.Lock()
	defer w.mu.Unlock()
	w.samples = append(slices.DeleteFunc(w.samples, func(old sample) bool {
		return old.lineage != s.lineage || old.moves != s.moves || s.at.Sub(old.at) > max(10*time.Second, w.lag)
	}), s)
}

// pastLastRecord takes a page's header off an insert position, since a standby gets there only with the next record. If the
// sizes are not the usual ones, the standby merely seems to be behind.
func pastLastRecord(text string) uint64 {
	const page, pageHeader, segment, segmentHeader = 8 << 10, 24, 16 << 20, 40
	position, _ := strconv.ParseUint(text, 10, 64)
	switch {
	case position%segment == segmentHeader:
		return position - segmentHeader
	case position%page == pageHeader:
		return position - pageHeader
	}
	return position
}

// poll finds out how far a standby has come.
func (w *Watch) poll(ctx context.Context, s *Standby, p *probe) {
	connected, last := p.conn != nil, s.progress.Load()
	row, err := p.ask(ctx, standbyQuery)
	w.mu.Lock()
	next := w.judgeLocked(row, err, last)
	w.mu.Unlock()
	if next.schema != last.schema && next.schema != 0 {
		s.server.Schema.Advance() // it has replayed the primary's DDL
	}
	s.progress.Store(next)
	if next.problem != "" && next.problem != last.problem && ctx.Err() == nil {
		w.warn(s.name, next.problem)
	}
	if connected && errors.Is(err, context.DeadlineExceeded) {
		for _, socket := range s.sockets.Range {
			_ = socket.(net.Conn).Close() // the reads that wait for it go to the primary
		}
	}
}

func (w *Watch) judgeLocked(row []string, err error, last *progress) *progress {
	switch {
	case dberrors.Code(err) != "" && link.Permanent(err):
		return &progress{problem: "it refuses the connection, or the question of how far it has replayed (SQLSTATE " + dberrors.Code(err) + ")"}
	case err != nil:
		return &progress{problem: "it cannot be reached"}
	case row[0] != "t":
		return &progress{problem: "it is not a standby; it may have been promoted"}
	case len(w.samples) == 0:
		return &progress{problem: "the primary has not told the position of its log"}
	}
	ours, _, _ := strings.Cut(w.samples[0].lineage, "/")
	switch position, _ := strconv.ParseUint(row[2], 10, 64); {
	case !strings.HasPrefix(row[1], ours+"/"):
		return &progress{problem: "it belongs to another cluster"}
	case row[1] != w.samples[0].lineage:
		return &progress{problem: "it is not known to be on the primary's timeline"}
	default:
		for _, s := range slices.Backward(w.samples) {
			if s.position <= position {
				return &progress{sample: s}
			}
		}
	}
	if last.lineage != row[1] {
		return &progress{}
	}
	return &progress{sample: last.sample} // which grows old
}

// probe is the watch's connection to one server. It belongs to one goroutine.
type probe struct {
	server Server
	conn   *pgx.Conn
	moves  uint64
}

func (p *probe) ask(ctx context.Context, query string) (row []string, err error) {
	ctx, cancel := context.WithTimeout(ctx, answerBy)
	defer cancel()
	if p.conn == nil {
		p.conn, err = p.server.Connect(ctx)
		if err != nil {
			return nil, err
		}
	}
	result := p.conn.PgConn().ExecParams(ctx, query, nil, nil, nil, nil).Read()
	if result.Err != nil {
		p.close()
		return nil, cmp.Or(ctx.Err(), result.Err)
	}
	for _, value := range result.Rows[0] {
		row = append(row, string(value))
	}
	return row, nil
}

func (p *probe) close() {
	if p.conn != nil {
		_ = p.conn.Close(link.EndedContext()) // it has nothing to lose
		_ = p.conn.PgConn().Conn().Close()
		p.conn = nil
	}
}
