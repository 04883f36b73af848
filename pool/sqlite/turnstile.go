package sqlite

import (
	"context"
	"os"
	"time"
)

const (
	gateByte    = 0 // locked by the process whose turn is next
	writingByte = 1 // locked by the process that is writing

	turnLength   = 10 * time.Millisecond // for which a process goes on writing without passing the gate again
	turnPoll     = 500 * time.Microsecond
	gatePatience = 20 * time.Millisecond  // after which a process goes on without it
	gateDistrust = 250 * time.Millisecond // for which it is not waited for, if whoever keeps it shut seems to have been stopped
)

// turnstile lets processes that use dblease take turns to write. SQLite's own waiters poll, so a process that writes without a
// break keeps them out for ever. It belongs to whoever has the pool's write lock.
//
// It locks two bytes of the -wal file, on which SQLite takes no locks. A process passes the gate, and keeps it shut until it may write.
// So the process that is writing cannot come round again ahead of it. All this is only for fairness: SQLite's lock still keeps writers
// apart, and a writer for which the turnstile fails or times out goes on to that.
type turnstile struct {
	file    *os.File  // nil if it has not been opened, or could not be
	passed  time.Time // when this process last passed the gate
	stuck   time.Time // when it last found the gate shut, though nobody was writing
	writing bool
}

// enter waits for this process's turn, for at most limit. It fails only with the context's error.
func (t *turnstile) enter(ctx context.Context, path string, limit time.Duration) error {
	began := time.Now()
	if began.Sub(t.passed) < turnLength {
		t.writing = t.file == nil || lockByte(t.file, writingByte)
		if t.writing {
			return nil
		}
	}
	t.close()
	t.file, _ = os.OpenFile(path, os.O_RDWR, 0) // afresh, since SQLite removes the file when its last connection closes
	if t.file != nil {
		t.pass(ctx, began, limit)
	}
	t.passed = time.Now()
	if t.writing {
		return nil
	}
	return ctx.Err()
}

func (t *turnstile) pass(ctx context.Context, began time.Time, limit time.Duration) {
	defer unlockByte(t.file, gateByte)
	trusted := began.Sub(t.stuck) > gateDistrust
	if !trusted {
		lockByte(t.file, gateByte)
	} else if !t.await(ctx, gateByte, began.Add(min(limit, gatePatience))) && lockByte(t.file, writingByte) {
		t.stuck = time.Now()
	}
	t.writing = t.await(ctx, writingByte, began.Add(limit))
}

// await locks a byte, and reports whether it could before the deadline.
func (t *turnstile) await(ctx context.Context, at int64, deadline time.Time) bool {
	for !lockByte(t.file, at) {
		if ctx.Err() != nil || time.Now().After(deadline) {
			return false
		}
		time.Sleep(turnPoll)
	}
	return true
}

// leave ends a write. It does nothing if enter has not locked anything.
func (t *turnstile) leave() {
	if t.writing && t.file != nil {
		unlockByte(t.file, writingByte)
	}
	t.writing = false
}

func (t *turnstile) close() {
	if t.file != nil {
		_ = t.file.Close() // nothing was written through it
		t.file = nil
	}
}
