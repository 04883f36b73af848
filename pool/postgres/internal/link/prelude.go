package link

import (
	"context"
	"slices"

	"github.com/jackc/pgx/v5/pgconn"
)

// BEGIN, SAVEPOINT and a tenant's settings cost no round trip of their own. They form a prelude, which goes before the next
// statement in one pipeline. If a step of it fails, the server skips the rest.

// Step is a statement of dblease's own.
type Step struct {
	SQL    string
	Name   string // if the server has it prepared
	Params [][]byte
	Depth  int // of the level of the transaction that it belongs to
}

// Sink collects statements to be sent. A pgconn.Batch is one, and so is a [Group].
type Sink interface {
	ExecParams(sql string, params [][]byte, types []uint32, paramFormats, resultFormats []int16)
	ExecPrepared(name string, params [][]byte, paramFormats, resultFormats []int16)
}

func (s Step) addTo(sink Sink) {
	if s.Name != "" {
		sink.ExecPrepared(s.Name, s.Params, nil, nil)
	} else {
		sink.ExecParams(s.SQL, s.Params, nil, nil, nil)
	}
}

// Idle reports whether the server knows of no open transaction.
func (l *Link) Idle() bool { return l.Pg.TxStatus() == 'I' }

// Failed reports whether the open transaction has failed, so that it can only be ended.
func (l *Link) Failed() bool { return l.Pg.TxStatus() == 'E' }

// InTx reports whether a transaction is open, whether or not the server has heard of it. A group's wrapper does not count.
func (l *Link) InTx() bool { return (!l.Idle() || len(l.pending) > 0) && !l.abandoned && !l.grouped }

// Unbegun reports whether a transaction is open of which the server has not heard.
func (l *Link) Unbegun() bool { return len(l.pending) > 0 && l.Idle() }

// Pending returns the steps that must start the next prelude.
func (l *Link) Pending() []Step { return slices.Clip(l.pending) }

// Queue adds steps after those that are pending.
func (l *Link) Queue(steps ...Step) { l.pending = append(l.pending, steps...) }

// QueueFirst adds steps before those that are pending.
func (l *Link) QueueFirst(steps ...Step) { l.pending = slices.Concat(steps, l.pending) }

// Unqueue drops a level of which the server has not heard, with all inside it, and reports whether there was one.
func (l *Link) Unqueue(depth int) bool {
	i := slices.IndexFunc(l.pending, func(s Step) bool { return s.Depth == depth })
	if i < 0 || depth == 0 && !l.Unbegun() {
		return false
	}
	l.pending = l.pending[:i]
	return true
}

// DropPending forgets the pending steps.
func (l *Link) DropPending() { l.pending = nil }

// Sent follows an attempt to send the pending steps. They stay pending only if the error shows that nothing left the process.
func (l *Link) Sent(err error) {
	if !pgconn.SafeToRetry(err) {
		l.pending = nil
	}
}

// NewBatch returns a batch that starts with a prelude.
func NewBatch(prelude []Step) *pgconn.Batch {
	batch := new(pgconn.Batch)
	for _, s := range prelude {
		s.addTo(batch)
	}
	return batch
}

// Send sends a batch whose prelude has the given length and includes all that is pending. It reads the prelude's results.
func (l *Link) Send(ctx context.Context, batch *pgconn.Batch, steps int) (*pgconn.MultiResultReader, error) {
	results := l.Pg.ExecBatch(ctx, batch)
	for ; steps > 0 && results.NextResult(); steps-- {
		if _, err := results.ResultReader().Close(); err != nil {
			break
		}
	}
	if steps > 0 {
		err := results.Close()
		l.Sent(err)
		return nil, err
	}
	l.Sent(nil)
	return results, nil
}

// Flush sends what is pending by itself.
func (l *Link) Flush(ctx context.Context) error {
	if len(l.pending) == 0 {
		return nil
	}
	results, err := l.Send(ctx, NewBatch(l.pending), len(l.pending))
	if err != nil {
		return err
	}
	return results.Close()
}
