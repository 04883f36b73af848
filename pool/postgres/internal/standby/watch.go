// Package standby follows how far the standbys of a primary have come.
//
// A watch samples the position of the primary's log, and polls each standby for how far it has replayed. A standby that has replayed a
// sample has all that had committed when that sample was asked for. The watch does both when a read needs it to, and otherwise now and
// then while there is traffic. Each server has a connection of its own for this, since a full pool is when replicas matter most.
//
// It guarantees that a standby's progress is never later than what it has replayed of the primary's own history, and that it has none
// while it would answer differently from the primary.
package standby

import (
	"context"
	"errors"
	"slices"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"

	"github.com/dblease/dblease/internal/sqltext"
)

const (
	usualGap = 25 * time.Millisecond // between questions that no read has asked for
	quietFor = 5 * time.Second       // with no traffic for this long, the watch stops

	primaryQuery = `SELECT ('x' || pg_catalog.left(pg_catalog.pg_walfile_name(pg_catalog.pg_current_wal_flush_lsn()), 8))::bit(32)::int,
		pg_catalog.pg_current_wal_flush_lsn() - '0/0', pg_catalog.pg_current_wal_insert_lsn() - '0/0', pg_catalog.current_setting('synchronous_commit'),
		pg_catalog.pg_current_snapshot()`
	standbyQuery = "SELECT pg_catalog.pg_is_in_recovery(), coalesce(pg_catalog.pg_last_wal_replay_lsn() - '0/0', 0)"
)

// Server is what a watch needs of the pool on one server.
type Server struct {
	Connect  func(context.Context) (*pgx.Conn, error) // makes a connection outside the pool
	Settings []string                                 // the custom ones that its URL may set
	InUse    func() bool                              // reports whether any connection of the pool has a holder
	Full     func() bool                              // reports whether all have
	Schema   interface {
		Number() uint64 // of the version that the pool knows
		Advance()       // makes it forget that version
	}
}

// Watch follows a primary and its standbys. Goroutines may share it.
type Watch struct {
	// Fixed once Start returns.
	primary  Server
	lag      time.Duration // how far behind the user lets a standby be
	standbys []*Standby
	mark     func() uint64
	warn     func(standby, problem string)
	asked    signal // for a sample
	stop     func()
	running  sync.WaitGroup

	started      atomic.Bool
	wanted       atomic.Bool   // someone has asked for progress since this was last cleared
	parked       atomic.Bool   // the watch has stopped for want of traffic
	asyncCommits atomic.Bool   // some commit may return before it is flushed
	moves        atomic.Uint64 // raised when the primary may have become another server
	address      atomic.Value  // string: of the pool's last new connection

	mu       sync.Mutex // guards the fields below, and the state of each standby
	history  history
	identity identity      // the primary's
	asking   sample        // the question that is on its way, or zero
	failure  error         // of the last question
	changed  chan struct{} // closed, and replaced, after each answer from any server
}

// signal wakes a goroutine. Several sent before it wakes count as one.
type signal chan struct{}

func (s signal) send() {
	select {
	case s <- struct{}{}:
	default:
	}
}

// NewWatch returns a watch with no standby.
func NewWatch(primary Server, lag time.Duration) *Watch {
	return &Watch{primary: primary, lag: lag, asked: make(signal, 1), changed: make(chan struct{})}
}

// Add adds a standby. It must come before Start.
func (w *Watch) Add(name string, server Server) *Standby {
	s := &Standby{name: name, server: server, watch: w, asked: make(signal, 1)}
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
	settings := w.comparedSettings()
	primary := &probe{server: w.primary, settings: settings}
	w.sample(ctx, primary)
	var first sync.WaitGroup
	for _, s := range w.standbys {
		first.Add(1)
		w.running.Go(func() {
			standby := &probe{server: s.server, settings: settings}
			w.poll(ctx, s, standby)
			for began := time.Now(); s.lacksFirstSample() && time.Since(began) < patience; {
				w.poll(ctx, s, standby)
			}
			first.Done()
			w.repeat(ctx, standby, s.asked, func() { w.poll(ctx, s, standby) })
		})
	}
	first.Wait()
	w.running.Go(func() {
		lastWanted := time.Now()
		w.repeat(ctx, primary, w.asked, func() {
			w.sample(ctx, primary)
			if w.wanted.Swap(false) || slices.ContainsFunc(w.standbys, func(s *Standby) bool { return s.server.InUse() }) {
				lastWanted = time.Now()
			}
			if time.Since(lastWanted) > quietFor {
				w.parked.Store(true)
			}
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

// want keeps the watch going, and starts it again if it has stopped.
func (w *Watch) want() {
	if !w.wanted.Load() {
		w.wanted.Store(true)
	}
	if w.parked.Load() && w.parked.CompareAndSwap(true, false) {
		w.asked.send()
		for _, s := range w.standbys {
			s.asked.send()
		}
	}
}

// repeat runs a step that asks one server, when that is due or is asked for. After a failure only time counts.
func (w *Watch) repeat(ctx context.Context, p *probe, asked signal, step func()) {
	defer p.close()
	gap := usualGap
	if w.lag > 0 {
		gap = min(gap, w.lag/4)
	}
	due := time.NewTimer(gap)
	defer due.Stop()
	for {
		if p.backoff > 0 {
			due.Reset(p.backoff)
			select {
			case <-ctx.Done():
				return
			case <-due.C:
			}
		}
		switch {
		case w.parked.Load():
			due.Stop()
		case p.backoff > 0:
			due.Reset(0)
		default:
			due.Reset(gap)
		}
		select {
		case <-ctx.Done():
			return
		case <-due.C:
		case <-asked:
		}
		step()
	}
}

// sample asks the primary for its position.
func (w *Watch) sample(ctx context.Context, p *probe) {
	w.mu.Lock()
	select {
	case <-w.asked: // this question will do for all who have asked so far
	default:
	}
	s := sample{at: time.Now(), mark: w.mark(), moves: w.moves.Load(), schema: w.primary.Schema.Number()}
	w.asking = s
	w.mu.Unlock()
	if s.moves != p.moves {
		p.close()
		p.moves = s.moves
	}
	row, err := p.ask(ctx, primaryQuery)
	w.update(ctx, func() {
		w.asking = sample{}
		w.failure = err
		if err != nil {
			return
		}
		w.identity = p.identity
		s.lineage = p.identity.cluster + "/" + row[0]
		s.position, _ = strconv.ParseUint(row[1], 10, 64)
		if row[3] == "off" || w.asyncCommits.Load() {
			s.position = pastLastRecord(row[2])
		}
		s.snapshot = row[4]
		w.history.add(s)
	})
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

// poll asks a standby how far it has come.
func (w *Watch) poll(ctx context.Context, s *Standby, p *probe) {
	const eagerPolls = 3 // in a row that find nothing new, before they are spaced out
	if p.unchanged >= eagerPolls {
		time.Sleep(time.Millisecond - time.Since(p.answered))
	}
	seen := report{at: time.Now()}
	row, err := p.ask(ctx, standbyQuery)
	seen.err = err
	if err == nil {
		seen.identity = p.identity
		seen.inRecovery = row[0] == "t"
		seen.position, _ = strconv.ParseUint(row[1], 10, 64)
	}
	w.update(ctx, func() {
		p.unchanged++
		if seen.position != s.seen.position || seen.position >= w.history.newest().position {
			p.unchanged = 0
		}
		s.seen = seen
	})
	if errors.Is(err, context.DeadlineExceeded) {
		s.cutSilent()
	}
}

// update lets note record an answer, judges each standby anew, and tells those who wait.
func (w *Watch) update(ctx context.Context, note func()) {
	var warnings [][2]string
	w.mu.Lock()
	note()
	for _, s := range w.standbys {
		last := s.problem
		s.judgeLocked()
		if s.problem != "" && s.problem != last && ctx.Err() == nil {
			warnings = append(warnings, [2]string{s.name, s.problem})
		}
	}
	close(w.changed)
	w.changed = make(chan struct{})
	w.mu.Unlock()
	for _, warning := range warnings {
		w.warn(warning[0], warning[1])
	}
}
