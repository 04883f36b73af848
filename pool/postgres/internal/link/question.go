package link

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/jackc/pgx/v5/pgconn"
)

// ErrSettings means that the server has refused the settings for a question, and so has not heard the question.
var ErrSettings = errors.New("the server has refused the settings")

const (
	lockPatience = 10 * time.Millisecond // for a lock on the catalog; a caller may be waiting for the connection
	undoQuestion = "ROLLBACK TO dblease_question"
	endQuestion  = "RELEASE dblease_question"
)

// ImpatientStep returns a step after which the rest of its transaction waits only a moment for a lock.
func ImpatientStep() Step {
	return Step{SQL: fmt.Sprintf("SELECT pg_catalog.set_config('lock_timeout', '%d', true)", lockPatience.Milliseconds())}
}

// Question is queries that dblease sends for its own purposes.
type Question struct {
	Queries  []Step
	Settings []Step        // SET LOCAL statements under which they must run
	Limit    time.Duration // after which the server stops a query
}

// Ask sends a question in one round trip, and returns a result for each query. The question has a transaction or a savepoint of its
// own, so neither its settings nor its failure reach the holder's transaction. It leaves any pending steps pending.
func (l *Link) Ask(ctx context.Context, q Question) ([]*pgconn.Result, error) {
	idle := l.Idle()
	begin, end := []Step{{SQL: "BEGIN"}}, []Step{{SQL: "COMMIT"}}
	if !idle {
		begin = []Step{{SQL: "SAVEPOINT dblease_question"}}
		end = []Step{{SQL: undoQuestion}, {SQL: endQuestion}}
	}
	head := slices.Concat(begin, q.Settings, []Step{
		{SQL: fmt.Sprint("SET LOCAL statement_timeout = ", max(q.Limit.Milliseconds(), 1))},
		{SQL: fmt.Sprint("SET LOCAL lock_timeout = ", lockPatience.Milliseconds())},
		{SQL: "SET LOCAL jit = off"}, // compiling would take far longer than running
	})
	results, err := l.Pg.ExecBatch(ctx, NewBatch(slices.Concat(head, q.Queries, end))).ReadAll()
	if err == nil {
		l.Answered()
		return results[len(head):][:len(q.Queries)], nil
	}
	l.undo(idle)
	if succeeded := len(results); succeeded >= len(begin) && succeeded < len(begin)+len(q.Settings) {
		return nil, errors.Join(ErrSettings, err)
	}
	return nil, err
}

// undo ends what a failed question has begun.
func (l *Link) undo(wasIdle bool) {
	if !l.Failed() || l.Pg.IsClosed() {
		return
	}
	ctx, cancel := context.WithTimeout(context.Background(), l.PingLimit)
	defer cancel()
	if !wasIdle {
		_ = l.Pg.Exec(ctx, undoQuestion+";"+endQuestion).Close() // if this fails, so does the holder's next statement
	} else if l.Pg.Exec(ctx, "ROLLBACK").Close() != nil {
		_ = l.Pg.Close(EndedContext())
	}
}
