package values

import (
	"database/sql"
	"database/sql/driver"
	"errors"
	"io"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/dblease/dblease/pool"
)

// source makes rows of 1 KiB, and then reports end.
type source struct {
	left   int
	pause  time.Duration
	end    error
	closed bool
}

func (s *source) Columns() *pool.Columns  { return &pool.Columns{Names: []string{"blob"}} }
func (s *source) Pace() pool.Pace         { return pool.Unasked }
func (s *source) Close(bool) pool.Outcome { s.closed = true; return pool.Outcome{} }

func (s *source) Next(dest []driver.Value) error {
	if s.left == 0 {
		return s.end
	}
	time.Sleep(s.pause)
	s.left--
	dest[0] = make([]byte, 1<<10)
	return nil
}

func readAhead(src *source) *Result {
	r := &Result{Columns: src.Columns()}
	r.FillAhead(src)
	return r
}

func TestReadingAheadStopsAtItsSize(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		src := &source{left: 1000, end: io.EOF}
		r := readAhead(src)
		require.False(t, r.Done || src.closed)
		require.InDelta(t, ReadAhead, r.Size, 2*glance)
	})
}

func TestReadingAheadStopsWhenRowsComeSlowly(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		began := time.Now()
		require.False(t, readAhead(&source{left: 100, pause: 5 * time.Millisecond, end: io.EOF}).Done)
		require.LessOrEqual(t, time.Since(began), 2*aheadTime)
	})
}

func TestAFailureFollowsTheRowsBeforeIt(t *testing.T) {
	src := &source{left: 2, end: errors.New("failed")}
	r, row := readAhead(src), make([]driver.Value, 1)
	r.Close(src, false)
	require.True(t, r.Done && src.closed)
	require.NoError(t, r.Row(1, row))
	require.Equal(t, src.end, r.Row(2, row))
}

func TestSkippedRowsStillReportTheirFailure(t *testing.T) {
	src := &source{left: 1000, end: errors.New("failed")}
	r := readAhead(src)
	r.SkipRest(src, func() bool { return true })
	r.Close(src, false)
	require.True(t, r.Done && r.Partial && src.closed)
	require.Equal(t, src.end, r.Failure())
}

func TestASharedResultHandsOutCopiesOfItsBytes(t *testing.T) {
	r, row := &Result{Values: []driver.Value{[]byte("a")}, Rows: 1, Shared: true}, make([]driver.Value, 1)
	require.NoError(t, r.Row(0, row))
	row[0].([]byte)[0] = 'b'
	require.Equal(t, []driver.Value{[]byte("a")}, r.Values)
}

func TestOnlyANativeBackendTakesArgumentsAsTheyAre(t *testing.T) {
	args := []any{sql.Named("n", uint8(7)), []int{1}}
	got, err := Converter{Native: true}.Append(nil, args)
	require.NoError(t, err)
	require.Equal(t, []driver.NamedValue{{Name: "n", Ordinal: 1, Value: uint8(7)}, {Ordinal: 2, Value: []int{1}}}, got)
	got, err = Converter{}.Append(nil, args)
	require.ErrorContains(t, err, "argument 2")
	require.Equal(t, []driver.NamedValue{{Name: "n", Ordinal: 1, Value: int64(7)}}, got)
}
