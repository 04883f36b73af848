// Package leasetest gives each test an empty database of its own, and fails a test that leaks a lease, rows or a
// transaction. Its functions are safe with t.Parallel.
package leasetest

import (
	"cmp"
	"context"
	"fmt"
	"path/filepath"
	"sync"
	"testing"
	"time"

	"github.com/dblease/dblease/lease"
	"github.com/dblease/dblease/pool"
	"github.com/dblease/dblease/pool/sqlite"
)

// settleTime is how long work that is already ending gets to give its connection back.
const settleTime = 2 * time.Second

// SQLite returns a DB on a temporary file.
func SQLite(t testing.TB, opts ...lease.Option) *lease.DB {
	t.Helper()
	p, err := sqlite.Open(t.Context(), pool.Config{URL: filepath.Join(t.TempDir(), "test.db") + "?_synchronous=off"})
	must(t, err)
	return watch(t, p, opts)
}

// Statements fails the test unless db sends exactly want statements while fn runs. Cache hits do not count, and nor do
// the boundaries of InTx and BeginTx.
func Statements(t testing.TB, db *lease.DB, want int, fn func()) {
	t.Helper()
	before := db.LeaseStats().Statements
	fn()
	if got := int(db.LeaseStats().Statements - before); got != want {
		t.Errorf("leasetest: %d statements were sent; want %d", got, want)
	}
}

func must(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatalf("leasetest: %v", err)
	}
}

// watch makes the DB, and checks it at the end of the test.
func watch(t testing.TB, p pool.Pool, opts []lease.Option) *lease.DB {
	t.Helper()
	var leaks sync.Map // of messages
	running := t.Context()
	observer := lease.WithObserver(func(_ context.Context, e lease.Event) {
		switch {
		case e.Kind == lease.EventLeak:
			leaks.Store(fmt.Sprintf("the lease %q ended with rows or a transaction open", cmp.Or(e.Label, "(unnamed)")), true)
		case e.Kind != lease.EventAbandon || running.Err() == nil: // what the test cancels itself is no leak
		case e.SQL() != "":
			leaks.Store("rows were left open: "+e.SQL(), true)
		default:
			leaks.Store("a transaction was left open", true)
		}
	})
	db := lease.New(p, append([]lease.Option{observer}, opts...)...)
	t.Cleanup(func() {
		t.Helper()
		inFlight := func() int { return db.SQL().Stats().InUse }
		deadline, cancel := context.WithTimeout(context.Background(), settleTime)
		defer cancel()
		for deadline.Err() == nil && db.LeaseStats().InUse+inFlight() > 0 {
			time.Sleep(time.Millisecond)
		}
		if n := inFlight(); n > 0 {
			t.Errorf("leasetest: rows, a transaction or a sql.Conn were left open (%d)", n)
		}
		if err := db.Shutdown(deadline); err != nil {
			t.Errorf("leasetest: a lease was not released: %v", err)
		}
		for leak := range leaks.Range {
			t.Errorf("leasetest: %s", leak)
		}
	})
	return db
}
