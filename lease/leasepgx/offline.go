package leasepgx

import (
	"bytes"
	"context"
	"errors"
	"io"
	"net"
	"sync"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"
	"github.com/jackc/pgx/v5/pgconn/ctxwatch"
	"github.com/jackc/pgx/v5/pgproto3"

	"github.com/dblease/dblease/internal/native"
)

// offline learns two things about a batch that pgx keeps to itself: how an ErrPreprocessingBatch is made, and which CommitQuery was
// given to BeginTx. It passes the batch to a pgx.Conn that is connected to nothing. Goroutines may share it.
type offline struct {
	config *native.Config
	idle   sync.Pool // of *offlineConn
}

type offlineConn struct {
	*pgx.Conn
	last lastQuery
}

// preprocessingError returns the error that pgx gives if a query of a batch fails for the cause before any has run.
func (o *offline) preprocessingError(sql string, cause error) error {
	conn, err := o.connect(cause)
	if err != nil {
		return cause
	}
	var b pgx.Batch
	b.Queue(sql)
	err = conn.SendBatch(context.Background(), &b).Close()
	_ = conn.Close(context.Background()) // nothing is lost
	<-conn.PgConn().CleanupDone()
	if wrapped, ok := errors.AsType[pgx.ErrPreprocessingBatch](err); ok {
		return wrapped
	}
	return cause
}

// commitQueryOf returns the statement with which pgx would commit the transaction of a batch that has had a call of BeginTx.
func (o *offline) commitQueryOf(b *pgx.Batch) (_ string, err error) {
	conn, _ := o.idle.Get().(*offlineConn)
	if conn == nil {
		conn, err = o.connect(io.EOF)
	}
	if err != nil {
		return "", err
	}
	defer o.idle.Put(conn) // it holds nothing but memory
	empty := *b
	empty.QueuedQueries = nil
	ended, cancel := context.WithCancel(context.Background())
	cancel()
	_ = conn.SendBatch(ended, &empty).Tx().Commit(ended) // it sends nothing
	return string(conn.last), nil
}

type lastQuery string

func (q *lastQuery) TraceQueryEnd(context.Context, *pgx.Conn, pgx.TraceQueryEndData) {}

func (q *lastQuery) TraceQueryStart(ctx context.Context, _ *pgx.Conn, data pgx.TraceQueryStartData) context.Context {
	*q = lastQuery(data.SQL)
	return ctx
}

// connect returns a connection whose every read fails with the given error.
func (o *offline) connect(failure error) (_ *offlineConn, err error) {
	greeting, _ := (&pgproto3.AuthenticationOk{}).Encode(nil) // these are too short to fail
	greeting, _ = (&pgproto3.ReadyForQuery{TxStatus: 'I'}).Encode(greeting)
	conn, config := new(offlineConn), o.config.Copy()
	config.Tracer = &conn.last
	config.DefaultQueryExecMode = pgx.QueryExecModeDescribeExec
	withoutNetwork(&config.Config, &socket{greeting: bytes.NewReader(greeting), failure: failure})
	conn.Conn, err = pgx.ConnectConfig(context.Background(), config)
	return conn, err
}

// withoutNetwork makes a configuration use s, call none of the user's hooks, and ask no proof of the server.
func withoutNetwork(c *pgconn.Config, s *socket) {
	dialled := false
	c.DialFunc = func(context.Context, string, string) (net.Conn, error) {
		if dialled { // for a cancel request
			return nil, net.ErrClosed
		}
		dialled = true
		return s, nil
	}
	c.LookupFunc = func(context.Context, string) ([]string, error) { return []string{"127.0.0.1"}, nil }
	c.BuildFrontend = pgproto3.NewFrontend
	c.BuildContextWatcherHandler = func(*pgconn.PgConn) ctxwatch.Handler { return &pgconn.DeadlineContextWatcherHandler{Conn: s} }
	c.Fallbacks = nil
	c.TLSConfig = nil
	c.AfterNetConnect = nil
	c.ValidateConnect = nil
	c.AfterConnect = nil
	c.SSLCertMode = ""
	c.ChannelBinding = "disable"
	c.RequireAuth = ""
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
