package sqlite

import (
	"os"
	"time"
)

const (
	walKept  = 16 << 20 // the size to which SQLite cuts the WAL when it starts it afresh
	walLimit = 64 << 20 // the size at which a writer waits for readers, so that it can

	walGlance = 10 * time.Millisecond // between two looks at its size
	trimWait  = 250 * time.Millisecond
)

// findWAL returns the path of the -wal file, which lies beside the target of any symbolic link, or "" if the database
// is in another mode.
func (c *conn) findWAL() (string, error) {
	rows, err := c.ask("SELECT file FROM pragma_database_list, pragma_journal_mode " +
		"WHERE name = 'main' AND journal_mode = 'wal'")
	if len(rows) == 0 {
		return "", err
	}
	return rows[0][0].(string) + "-wal", nil
}

// trimWAL keeps the WAL bounded. SQLite's own checkpoints never wait, so readers that overlap can keep it from ever
// starting the file afresh. The caller has the write lock, so no new frames arrive while this one waits.
func (c *conn) trimWAL() {
	p := c.pool
	if c.queued.Sub(p.walSeen) < walGlance {
		return
	}
	p.walSeen = c.queued
	info, err := os.Stat(p.walPath)
	switch {
	case err != nil:
	case info.Size() < walLimit:
		p.walTrim = walLimit
	case info.Size() >= p.walTrim && !c.checkpoint(trimWait):
		p.walTrim = info.Size() + walLimit // do not make every writer wait for the same reader
		c.stalled = true
	}
}

// checkpoint moves the whole WAL into the database and empties it, and reports whether readers let it.
func (c *conn) checkpoint(wait time.Duration) bool {
	c.setBusyTimeout(wait)
	defer c.setBusyTimeout(c.busyTimeout)
	return c.value("PRAGMA main.wal_checkpoint(TRUNCATE)") == int64(0)
}
