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
	"github.com/dblease/dblease/lease/internal/bridge"
	"github.com/dblease/dblease/pool"
)

var (
	errBatchOver = errors.New("dblease: the batch has no more results, or is closed")
	errBatchInTx = errors.New("dblease: Batch.BeginTx cannot be used within a transaction")
)

// SendBatch is pgxpool.Pool's SendBatch. The whole batch has run, and its results are in memory, when it returns.
func (s statements) SendBatch(ctx context.Context, b *pgx.Batch) pgx.BatchResults {
	results := &batchResults{batch: native.Batch{Batch: b}}
	if b.Len() == 0 {
		return results
	}
	for _, q := range b.QueuedQueries {
		if text, ok := s.tx.resolve(q.SQL); ok {
			results.batch.UsePrepared(q, text)
		}
	}
	// Only a batch that has had a call of BeginTx gets a transaction here, which is a closed one.
	results.tx = pgx.FailedBatchResults(b, nil).Tx()
	switch {
	case results.tx != nil && s.inTx(ctx):
		results.failure = errBatchInTx
	case results.tx != nil && classify.FateOfTx(sqltext.Postgres, results.batch.Script(), false, 1) != classify.Ends:
		results.failure = s.sendInNewTx(ctx, results)
	default:
		results.failure = s.sendBatch(ctx, &results.batch)
	}
	return results
}

// sendInNewTx begins the transaction that a batch's first query stands for, and sends the batch in it.
func (s statements) sendInNewTx(ctx context.Context, results *batchResults) error {
	commit, err := s.offline.commitQueryOf(results.batch.Batch)
	if err != nil {
		return err
	}
	var options pgx.TxOptions
	if commit != "commit" {
		options.CommitQuery = commit
	}
	// Its options must come before the other queries are prepared, and only then.
	if first := results.batch.QueuedQueries[0]; first.SQL != "begin" {
		options.BeginQuery = first.SQL
		first.SQL = "begin"
		defer func() { first.SQL = options.BeginQuery }()
	}
	begun, err := s.begin(ctx, options)
	if err != nil {
		return err
	}
	results.tx = begun
	return begun.sendBatch(ctx, &results.batch)
}

// sendBatch passes the batch's script as its text, which counts as the worst of its statements.
func (s statements) sendBatch(ctx context.Context, b *native.Batch) error {
	_, err := s.send(ctx, bridge.Request{SQL: b.Script(), Native: &native.Request{Batch: b}})
	if err != nil && b.Unprepared != "" {
		return s.offline.preprocessingError(b.Unprepared, err)
	}
	return err
}

// batchResults implements [pgx.BatchResults]. It belongs to one goroutine.
type batchResults struct {
	batch   native.Batch
	tx      pgx.Tx
	failure error // of the batch, which follows its results
	next    int
	last    *rows // that Query has returned
	closed  bool
	err     error // the first that the caller has met
}

func (b *batchResults) Query() (pgx.Rows, error) {
	b.noteLastRows()
	results := b.batch.Results
	// A write's outcome is known before its first row, so a batch that failed to commit hands out nothing.
	commitFailed := b.failure != nil && b.batch.Ran
	switch {
	case b.err != nil:
	case b.closed, b.next >= len(results) && b.failure == nil:
		return failedRows(errBatchOver), errBatchOver
	case b.next < len(results) && !commitFailed:
		b.next++
		b.last = rowsOf(&results[b.next-1], nil)
		return b.last, nil
	case b.batch.Partial != nil:
		b.err = b.failure
		return rowsOf(b.batch.Partial, b.failure), nil
	default:
		b.err = b.failure
	}
	return failedRows(b.err), b.err
}

// noteLastRows makes a failure to scan one result that of the batch, as it is in pgx.
func (b *batchResults) noteLastRows() {
	if b.err == nil && b.last != nil {
		b.err = b.last.err
	}
}

func rowsOf(result *native.Result, failure error) *rows {
	return &rows{source: &packedRows{result.Rows, failure}, shape: result.Shape, asked: native.Request{Tag: result.Tag, Tagged: true}}
}

func (b *batchResults) Exec() (pgconn.CommandTag, error) {
	r, _ := b.Query() // the error comes with the rows
	r.Close()
	return r.CommandTag(), r.Err()
}

func (b *batchResults) QueryRow() pgx.Row {
	r, _ := b.Query() // the error comes with the rows
	return (*row)(r.(*rows))
}

func (b *batchResults) Close() error {
	b.noteLastRows()
	for !b.closed && b.err == nil && b.next < b.batch.Len() {
		at := b.next
		if fn := b.batch.QueuedQueries[at].Fn; fn != nil {
			b.err = cmp.Or(fn(b), b.err)
		}
		b.next = max(b.next, at+1)
		if b.next > len(b.batch.Results) {
			break
		}
	}
	b.closed = true
	b.err = cmp.Or(b.err, b.failure)
	return b.err
}

func (b *batchResults) Tx() pgx.Tx { return b.tx }

// packedRows is a [bridge.Cursor] over rows that are in memory.
type packedRows struct {
	rows    [][]byte
	failure error // that follows them, if any
}

func (p *packedRows) Columns() *pool.Columns { return nil }
func (p *packedRows) Close() error           { return p.failure }

func (p *packedRows) Next(dest []driver.Value) error {
	if len(p.rows) == 0 {
		return io.EOF
	}
	dest[0] = p.rows[0]
	p.rows = p.rows[1:]
	return nil
}
