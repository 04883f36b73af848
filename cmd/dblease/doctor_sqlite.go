package main

import (
	"context"
	"fmt"
	"io"
	"os"
	"strings"

	"github.com/dblease/dblease"
	"github.com/dblease/dblease/internal/dburl"
)

func (c *checkup) sqlite(ctx context.Context, u dburl.URL) error {
	if _, err := c.cfg.Resolve(); err != nil {
		return err
	}
	path, err := u.File()
	if err != nil {
		return err
	}
	if path != "" {
		if _, err := os.Stat(path); err != nil {
			return fmt.Errorf("DATABASE_URL names no database, and doctor creates none: %s", dburl.Redact(err.Error()))
		}
		// Even a read-only connection would create the -wal and -shm files. An immutable one does not.
		if !strings.Contains(c.cfg.URL, "?") {
			c.cfg.URL += "?"
		}
		c.cfg.URL += "&mode=ro&immutable=1"
	}
	db, err := dblease.Open(ctx, c.cfg)
	if err != nil {
		return err
	}
	defer db.Close()
	c.cfg = db.Info().Config
	c.fact("shards", fmt.Sprint(c.cfg.Shards))
	if err := c.roundTrip(ctx, db); err != nil {
		return err
	}
	if c.processes > 1 {
		c.advise("%d processes share one write lock, and only writers in the same process queue in order. Prefer one "+
			"process, or PostgreSQL.", c.processes)
	}
	if path == "" {
		c.advise("This database is temporary: its data is gone when the pool closes.")
		return nil
	}
	return c.journal(path)
}

// journal reads the file's header, since an immutable connection ignores the WAL.
func (c *checkup) journal(path string) error {
	const versionAt, walVersion, largeWAL = 18, 2, 64 << 20
	file, err := os.Open(path)
	if err != nil {
		return err
	}
	defer file.Close()
	var version [1]byte
	if _, err := file.ReadAt(version[:], versionAt); err != nil && err != io.EOF { // an empty file is a new database
		return err
	}
	if version[0] != walVersion {
		c.fact("journal mode", "rollback journal")
		c.advise("The file is not in WAL mode, so readers and the writer block each other. Open switches it to WAL " +
			"unless the URL sets another journal_mode.")
		return nil
	}
	var size int64
	if wal, err := os.Stat(path + "-wal"); err == nil {
		size = wal.Size()
	}
	c.fact("journal mode", "wal")
	c.fact("WAL size", fmt.Sprintf("%.1f MiB", float64(size)/(1<<20)))
	if size > largeWAL {
		c.advise("The WAL is over 64 MiB. Look for a long-lived reader, which keeps it from being checkpointed.")
	}
	return nil
}
