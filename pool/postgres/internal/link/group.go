package link

import (
	"cmp"
	"context"
	"errors"

	"github.com/jackc/pgx/v5/pgconn"
	"github.com/jackc/pgx/v5/pgconn/ctxwatch"
)

const (
	startRead = "SAVEPOINT dblease_read"
	undoRead  = "ROLLBACK TO dblease_read"
)

// Group is reads that are sent in one round trip, and whose answers are then read one by one, each under its own context. A Sync ends
// each read, so its failure, its settings and its locks reach no other. Nothing else can use the connection until Close.
//
// A transaction pooler may give the server's connection to another client as soon as that reports no transaction. PgBouncer before 1.21
// does so even if it has passed on half of the next read. So behind a pooler the whole group is wrapped in a transaction, and a savepoint
// keeps its reads apart.
type Group struct {
	// Cancelled says that a request to cancel has been sent. It stops whichever read is running when it arrives.
	Cancelled bool
	// Spoiled says that a prelude has failed, on which later reads may have relied.
	Spoiled bool

	link     *Link
	pipeline *pgconn.Pipeline
	watcher  *ctxwatch.ContextWatcher
	wrapped  bool
	preludes []int  // the length of each read's prelude, until its answer is opened
	readyAt  uint64 // the traffic's count of ready messages at the end of the last answer that was opened
	opened   bool   // an answer has been opened, and not closed
}

// StartGroup starts a group. A transaction that is open becomes its wrapper, and ends with it.
func (l *Link) StartGroup(wrapped bool) *Group {
	if wrapped && !l.InTx() {
		l.Queue(Step{SQL: "BEGIN"})
	}
	g := &Group{link: l, wrapped: l.InTx(), watcher: ctxwatch.NewContextWatcher(&l.Canceller)}
	g.readyAt = l.traffic.ready.Load()
	g.pipeline = l.Pg.StartPipeline(context.Background())
	l.grouped = true
	return g
}

// Add starts the next read with its prelude, which includes all that is pending. One call of ExecParams or ExecPrepared must follow.
func (g *Group) Add(prelude []Step) {
	own, pending := prelude[len(g.link.pending):], g.link.pending
	g.link.pending = nil
	if len(g.preludes) > 0 {
		g.pipeline.SendPipelineSync()
	}
	g.preludes = append(g.preludes, 0)
	g.addSteps(pending...)
	if g.wrapped && len(g.preludes) == 1 {
		g.addSteps(Step{SQL: startRead})
	} else if g.wrapped {
		g.addSteps(Step{SQL: undoRead})
	}
	g.addSteps(own...)
}

func (g *Group) addSteps(steps ...Step) {
	for _, s := range steps {
		s.addTo(g)
	}
	g.preludes[len(g.preludes)-1] += len(steps)
}

// ExecParams implements [Sink].
func (g *Group) ExecParams(sql string, params [][]byte, types []uint32, paramFormats, resultFormats []int16) {
	g.pipeline.SendQueryParams(sql, params, types, paramFormats, resultFormats)
}

// ExecPrepared implements [Sink].
func (g *Group) ExecPrepared(name string, params [][]byte, paramFormats, resultFormats []int16) {
	g.pipeline.SendQueryPrepared(name, params, paramFormats, resultFormats)
}

// Send sends the reads.
func (g *Group) Send(ctx context.Context) {
	if g.wrapped {
		g.pipeline.SendPipelineSync()
		g.ExecParams("COMMIT", nil, nil, nil, nil)
	}
	g.watcher.Watch(ctx)
	defer g.unwatch()
	_ = g.pipeline.Sync() // a failure closes the connection, and the first answer repeats it
}

func (g *Group) unwatch() {
	g.watcher.Unwatch()
	g.Cancelled = g.Cancelled || g.link.Canceller.Sent
}

// Left returns how many answers have yet to be opened.
func (g *Group) Left() int { return len(g.preludes) }

// Reading reports whether an answer has been opened, and not closed.
func (g *Group) Reading() bool { return g.opened }

// OpenAnswer reads the next answer up to its rows. The read is cancelled if ctx ends before CloseAnswer, which must follow.
func (g *Group) OpenAnswer(ctx context.Context) (*pgconn.ResultReader, error) {
	steps := g.preludes[0]
	g.preludes = g.preludes[1:]
	g.opened = true
	g.readyAt++
	if g.link.traffic.ready.Load() < g.readyAt { // otherwise all of it has arrived, and there is nothing to cancel
		g.watcher.Watch(ctx)
	}
	for range steps {
		reader, err := g.nextResult()
		if err == nil {
			_, err = reader.Close()
		}
		if err != nil {
			g.Spoiled = true
			return nil, err
		}
	}
	return g.nextResult()
}

func (g *Group) nextResult() (*pgconn.ResultReader, error) {
	result, err := g.pipeline.GetResults()
	if reader, ok := result.(*pgconn.ResultReader); ok || err != nil {
		return reader, err
	}
	g.link.Drop()
	return nil, errors.New("dblease: the server did not answer the statement")
}

// CloseAnswer reads what is left of the open answer, and returns any error there. It is safe to repeat.
func (g *Group) CloseAnswer() (err error) {
	for g.opened && !g.link.Pg.IsClosed() {
		result, failure := g.pipeline.GetResults()
		err = cmp.Or(err, failure)
		if _, synced := result.(*pgconn.PipelineSync); synced || result == nil && failure == nil {
			break
		}
	}
	g.opened = false
	g.unwatch()
	return err
}

// SkipAnswer drops the next answer. It cancels the read unless that ends at once.
func (g *Group) SkipAnswer() {
	_, _ = g.OpenAnswer(EndedContext()) // nobody wants to hear of a failure
	_ = g.CloseAnswer()
}

// Close frees the connection. It must come after the last answer, unless the connection has been closed. The wrapper is still open
// afterwards if a cancel has hit its COMMIT.
func (g *Group) Close() {
	g.unwatch()
	if g.wrapped {
		ctx, cancel := context.WithTimeout(context.Background(), g.link.PingLimit)
		defer cancel()
		g.watcher.Watch(ctx)
	}
	_ = g.pipeline.Close() // the wrapper has changed nothing
	g.unwatch()
	g.link.grouped = false
	if g.link.Pg.IsClosed() {
		g.link.Drop()
	}
}
