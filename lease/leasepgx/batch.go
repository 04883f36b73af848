package leasepgx

import (
	"cmp"
	"context"
	"database/sql/driver"
	"errors"
	"io"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"

	"github.com/dblease/dblease/internal/classify"
	"github.com/dblease/dblease/internal/native"
	"github.com/dblease/dblease/internal/sqltext"
	"github.com/dblease/dblease/pool"
)

var errBatchOver = errors.New("dblease: the batch has no more results, or is closed")

// SendBatch is pgxpool.Pool's SendBatch. The whole batch has run, and its results are in memory, when it returns.
func (s statements) SendBatch(ctx context.Context, b *pgx.Batch) pgx.BatchResults {
	results := &batchResults{request: native.Batch{Batch: b}}
	if b.Len() == 0 {
		return results
	}
	for _, q := range b.QueuedQueries {
		q.SQL = s.tx.resolve(q.SQL)
	}
	script := results.request.Script() // which the core treats as the worst of its statements
	// Only a batch that has had a call of BeginTx gets a transaction here, which is a closed one.
	results.tx = pgx.FailedBatchResults(b, nil).Tx()
	if results.tx != nil && classify.FateOfTx(sqltext.Postgres, script, false, 1) != classify.Ends {
		var options pgx.TxOptions
		if first := b.QueuedQueries[0]; first.SQL != "begin" { // its options must come before the other queries are prepared, and only then
			options.BeginQuery, first.SQL = first.SQL, "begin"
			defer func() { first.SQL = options.BeginQuery }()
			script = results.request.Script()
		}
		begun, err := s.begin(ctx, options)
		if err != nil {
			results.failure = err
			return results
		}
		results.tx, s = begun, begun.(*tx).statements
	}
	results.failure = s.exec(ctx, script, &results.request)
	return results
}

// batchResults implements [pgx.BatchResults]. It belongs to one goroutine.
type batchResults struct {
	request native.Batch
	tx      pgx.Tx
	failure error // of the batch, which follows its results
	next    int
	closed  bool
	err     error // the first that the caller has met
}

func (b *batchResults) Query() (pgx.Rows, error) {
	switch results := b.request.Results; {
	case b.err != nil:
	case b.closed, b.next >= len(results) && b.failure == nil:
		return &rows{closed: true, err: errBatchOver}, errBatchOver
	// A write's outcome is known before its first row, so one that failed to commit hands out nothing.
	case b.next >= len(results), b.failure != nil && len(results) == b.request.Len():
		b.err = b.failure
	default:
		result := results[b.next]
		b.next++
		return &rows{source: &packedRows{result.Rows}, shape: result.Shape, tag: native.Tag{CommandTag: result.Tag, Received: true}}, nil
	}
	return &rows{closed: true, err: b.err}, b.err
}

func (b *batchResults) Exec() (pgconn.CommandTag, error) {
	r, err := b.Query()
	r.Close()
	return r.CommandTag(), err
}

func (b *batchResults) QueryRow() pgx.Row {
	r, _ := b.Query() // the error comes with the rows
	return (*row)(r.(*rows))
}

func (b *batchResults) Close() error {
	for !b.closed && b.err == nil && b.next < b.request.Len() {
		at := b.next
		if fn := b.request.QueuedQueries[at].Fn; fn != nil {
			b.err = cmp.Or(fn(b), b.err)
		}
		b.next = max(b.next, at+1)
		if b.next > len(b.request.Results) {
			break
		}
	}
	b.closed, b.err = true, cmp.Or(b.err, b.failure)
	return b.err
}

func (b *batchResults) Tx() pgx.Tx { return b.tx }

// packedRows is a [bridge.Cursor] over rows that are in memory.
type packedRows struct{ rows [][]byte }

func (p *packedRows) Columns() *pool.Columns { return nil }
func (p *packedRows) Close() error           { return nil }

func (p *packedRows) Next(dest []driver.Value) error {
	if len(p.rows) == 0 {
		return io.EOF
	}
	dest[0], p.rows = p.rows[0], p.rows[1:]
	return nil
}
