// Package values holds what passes between a caller and a connection: arguments, and rows that have been read.
package values

import (
	"bytes"
	"cmp"
	"database/sql/driver"
	"io"
	"slices"
	"time"

	"github.com/dblease/dblease/pool"
)

// ReadAhead is how many bytes of a result are read before its first row is handed out.
const ReadAhead = 256 << 10

// An engine that sends rows unasked is read ahead for at most aheadTime, with a look at the clock every glance bytes.
const (
	aheadTime = 50 * time.Millisecond
	glance    = 4 << 10
)

// Result is rows that have been read from a connection: a whole result, or one chunk of a stream.
type Result struct {
	Columns  *pool.Columns
	Values   []driver.Value // row after row
	Rows     int
	Size     int   // roughly, in bytes
	Done     bool  // no rows follow these
	Partial  bool  // some did, and were skipped
	Err      error // what follows them instead
	CloseErr error // what closing the rows reports
	Shared   bool  // a cache holds the values too, so they must not change and bytes are copied out
}

// Failure returns what went wrong after the rows, if anything did.
func (r *Result) Failure() error {
	if r.Err != nil {
		return r.Err
	}
	return r.CloseErr
}

// Fill reads rows until the result has limit bytes or is Done. Close must follow once it is.
func (r *Result) Fill(src pool.Rows, limit int) {
	const slotSize, boxSize = 16, 24
	width := len(r.Columns.Names)
	for r.Size < limit {
		at := len(r.Values)
		r.Values = slices.Grow(r.Values, width)[:at+width]
		if err := src.Next(r.Values[at:]); err != nil {
			clear(r.Values[at:])
			r.Values = r.Values[:at]
			r.Done = true
			if err != io.EOF {
				r.Err = err
			}
			return
		}
		r.Rows++
		r.Size += 1 + width*(slotSize+boxSize)
		for _, value := range r.Values[at:] {
			switch v := value.(type) {
			case string:
				r.Size += len(v)
			case []byte:
				r.Size += len(v)
			}
		}
	}
}

// FillAhead reads up to ReadAhead bytes, but stops where the next row could take long.
func (r *Result) FillAhead(src pool.Rows) {
	var began time.Time
	for !r.Done && r.Size < ReadAhead {
		switch src.Pace() {
		case pool.OnDemand:
			return
		case pool.AtOnce:
			r.Fill(src, r.Size+1)
			continue
		}
		r.Fill(src, r.Size+glance)
		switch {
		case r.Done:
		case began.IsZero():
			began = time.Now()
		case time.Since(began) > aheadTime:
			return
		}
	}
}

// SkipRest makes a result Done whose reader wants no more. An engine that makes its rows unasked may still report a failure,
// as it would to database/sql, so those are read for as long as patient reports true.
func (r *Result) SkipRest(src pool.Rows, patient func() bool) {
	rest := Result{Columns: r.Columns}
	for !rest.Done && src.Pace() == pool.Unasked && patient() {
		rest.Values = rest.Values[:0]
		rest.Size = 0
		rest.Fill(src, glance)
	}
	r.Done = true
	r.Partial = true
	r.CloseErr = rest.Err
}

// Close closes the source of a result that is Done, and notes any failure. abort is for [pool.Rows.Close].
func (r *Result) Close(src pool.Rows, abort bool) pool.Outcome {
	out := src.Close(abort)
	if r.CloseErr == nil {
		r.CloseErr = out.Err
	}
	if r.Err == nil && !r.Partial {
		r.Err = out.Err
	}
	return out
}

// Copy returns a result with the same values in a slice of its own.
func (r *Result) Copy() Result {
	kept := *r
	kept.Values = slices.Clone(r.Values)
	return kept
}

// Row copies row i into dest. Past the last row it returns what follows: the result's error, or io.EOF.
func (r *Result) Row(i int, dest []driver.Value) error {
	if i >= r.Rows {
		return cmp.Or(r.Err, io.EOF)
	}
	copy(dest, r.Values[i*len(dest):])
	for i := 0; r.Shared && i < len(dest); i++ {
		if b, ok := dest[i].([]byte); ok {
			dest[i] = bytes.Clone(b) // RawBytes and Scanners get this very slice
		}
	}
	return nil
}
