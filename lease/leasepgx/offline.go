package leasepgx

import (
	"bytes"
	"context"
	"errors"
	"io"
	"net"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgproto3"
)

// Two things about a batch are pgx's secrets: how an ErrPreprocessingBatch is made, and which CommitQuery was given to BeginTx. Both
// can be had by passing the batch to a pgx.Conn that is connected to nothing.

// preprocessingError returns the error that pgx gives if a query of a batch fails for the cause before any has run.
func preprocessingError(sql string, cause error) error {
	var wrapped pgx.ErrPreprocessingBatch
	_ = offline(&socket{failure: cause}, nil, func(ctx context.Context, conn *pgx.Conn) {
		var b pgx.Batch
		b.Queue(sql)
		errors.As(conn.SendBatch(ctx, &b).Close(), &wrapped)
	}) // then the cause stands by itself
	if wrapped.Unwrap() == nil {
		return cause
	}
	return wrapped
}

// commitQueryOf returns the statement with which pgx would commit the transaction of a batch that has had a call of BeginTx.
func commitQueryOf(b *pgx.Batch) (string, error) {
	var tracer lastQuery
	err := offline(&socket{failure: io.EOF}, &tracer, func(ctx context.Context, conn *pgx.Conn) {
		empty := *b
		empty.QueuedQueries = nil
		ended, cancel := context.WithCancel(ctx)
		cancel()
		_ = conn.SendBatch(ctx, &empty).Tx().Commit(ended) // it sends nothing
	})
	return string(tracer), err
}

type lastQuery string

func (q *lastQuery) TraceQueryEnd(context.Context, *pgx.Conn, pgx.TraceQueryEndData) {}

func (q *lastQuery) TraceQueryStart(ctx context.Context, _ *pgx.Conn, data pgx.TraceQueryStartData) context.Context {
	*q = lastQuery(data.SQL)
	return ctx
}

// offline calls fn with a connection over s.
func offline(s *socket, tracer pgx.QueryTracer, fn func(context.Context, *pgx.Conn)) error {
	// Each setting here outranks an environment variable that could make pgx refuse a server which only says that it is ready.
	config, err := pgx.ParseConfig("host=127.0.0.1 port=1 user=none password=none sslmode=disable sslrootcert='' sslnegotiation=postgres " +
		"channel_binding=disable require_auth='' target_session_attrs=any min_protocol_version=3.0 default_query_exec_mode=describe_exec")
	if err != nil {
		return err
	}
	greeting, _ := (&pgproto3.AuthenticationOk{}).Encode(nil) // these are too short to fail
	greeting, _ = (&pgproto3.ReadyForQuery{TxStatus: 'I'}).Encode(greeting)
	s.greeting = bytes.NewReader(greeting)
	config.Tracer = tracer
	dialled := false
	config.DialFunc = func(context.Context, string, string) (net.Conn, error) {
		if dialled { // for a cancel request
			return nil, net.ErrClosed
		}
		dialled = true
		return s, nil
	}
	ctx := context.Background()
	conn, err := pgx.ConnectConfig(ctx, config)
	if err != nil {
		return err
	}
	fn(ctx, conn)
	_ = conn.Close(ctx) // nothing is lost
	<-conn.PgConn().CleanupDone()
	return nil
}

// socket takes all that is written to it. It gives its greeting, and from then on its failure.
type socket struct {
	greeting *bytes.Reader
	failure  error
}

func (s *socket) Read(p []byte) (int, error) {
	if s.greeting.Len() == 0 {
		return 0, s.failure
	}
	return s.greeting.Read(p)
}

func (s *socket) Write(p []byte) (int, error)      { return len(p), nil }
func (s *socket) Close() error                     { return nil }
func (s *socket) LocalAddr() net.Addr              { return &net.TCPAddr{} }
func (s *socket) RemoteAddr() net.Addr             { return &net.TCPAddr{} }
func (s *socket) SetDeadline(time.Time) error      { return nil }
func (s *socket) SetReadDeadline(time.Time) error  { return nil }
func (s *socket) SetWriteDeadline(time.Time) error { return nil }
