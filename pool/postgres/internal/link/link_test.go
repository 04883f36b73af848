package link

import (
	"bytes"
	"fmt"
	"io"
	"testing"
	"testing/iotest"

	"github.com/jackc/pgx/v5/pgconn"
	"github.com/jackc/pgx/v5/pgproto3"
	"github.com/stretchr/testify/require"

	dberrors "github.com/dblease/dblease/errors"
	"github.com/dblease/dblease/internal/testdb"
)

func connect(t *testing.T, url string) *Link {
	pg, err := pgconn.Connect(t.Context(), url)
	require.NoError(t, err)
	t.Cleanup(func() { _ = pg.Close(EndedContext()) })
	return Of(pg)
}

func TestLevelsReachTheServerInOrderOrNotAtAll(t *testing.T) {
	l := connect(t, testdb.ServerURL(t))
	l.Queue(Step{SQL: "BEGIN"}, Step{SQL: "SAVEPOINT a", Depth: 1}, Step{SQL: "SAVEPOINT b", Depth: 2})
	require.True(t, l.InTx() && l.Unbegun() && l.Idle())
	require.True(t, l.Unqueue(2))

	require.Error(t, l.Flush(EndedContext()))
	require.Len(t, l.Pending(), 2, "nothing has left the process")
	require.NoError(t, l.Flush(t.Context()))
	require.True(t, l.InTx() && !l.Unbegun())
	require.False(t, l.Unqueue(0))
	require.NoError(t, l.Pg.Exec(t.Context(), "ROLLBACK TO a").Close())
	require.Equal(t, "3B001", dberrors.Code(l.Pg.Exec(t.Context(), "ROLLBACK TO b").Close()))

	l.Drop()
	require.False(t, l.InTx())
}

func TestNothingRunsAfterAStepThatFails(t *testing.T) {
	l := connect(t, testdb.Postgres.URL(t))
	batch := NewBatch([]Step{{SQL: "SELECT 1 / $1::int", Params: [][]byte{[]byte("0")}}})
	batch.ExecParams("CREATE TABLE made ()", nil, nil, nil, nil)
	_, err := l.Send(t.Context(), batch, 1)
	require.Equal(t, "22012", dberrors.Code(err))
	require.Equal(t, "42P01", dberrors.Code(l.Pg.Exec(t.Context(), "TABLE made").Close()))
}

func TestOnlyAWholeMessageSaysThatTheServerIsReady(t *testing.T) {
	ready, _ := (&pgproto3.ReadyForQuery{TxStatus: 'I'}).Encode(nil)
	lookalike, _ := (&pgproto3.DataRow{Values: [][]byte{ready}}).Encode(nil)
	for _, split := range []func(io.Reader) io.Reader{iotest.OneByteReader, iotest.HalfReader, iotest.DataErrReader} {
		watched := &traffic{Writer: io.Discard}
		_, _ = watched.Write([]byte("a query"))
		for _, message := range [][]byte{lookalike, lookalike, append(lookalike, ready...)} {
			require.True(t, watched.busy.Load())
			watched.Reader = split(bytes.NewReader(message))
			_, _ = io.ReadAll(watched)
		}
		require.False(t, watched.busy.Load())
	}
}

func TestADeadConnectionShowsBeforeAnythingIsSent(t *testing.T) {
	l := connect(t, testdb.ServerURL(t))
	require.NoError(t, l.StartCall(t.Context()))
	testdb.Admin(t, testdb.ServerURL(t), fmt.Sprintf("SELECT pg_terminate_backend(%d, 60000)", l.Pg.PID()))
	testdb.Until(t, "the check fails", func() bool { return l.StartCall(t.Context()) != nil })
	require.True(t, l.Unsent)
}
