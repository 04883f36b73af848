package sqlite

import (
	"cmp"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"sync"
	"sync/atomic"
)

// walSync makes commits durable in groups. Goroutines may share it.
//
// In WAL mode, synchronous=FULL differs from NORMAL in one thing: it syncs the -wal file after each commit, while it
// still holds the write lock. Here a connection commits at NORMAL, gives up the lock, and then waits for a sync of that
// same file that began after its commit. That is as safe as FULL:
//
//   - A sync flushes all of a file's written pages, whichever descriptor wrote them. So it covers the commit's frames,
//     and all earlier frames, which recovery needs too.
//   - The frames can be overwritten or cut off only after a checkpoint has copied them to the database file, and at
//     NORMAL a checkpoint syncs that file first. So if they are gone by the time of the sync, they are durable anyway.
//   - It is the same file: SQLite removes it only when the last connection closes, and the waiter's is open. Should
//     anything else replace it, the check after each sync notices.
//   - After a failed sync, Linux may have dropped the pages, and a later sync would succeed without them. So a failure
//     is final.
//
// Others can read a commit before it is durable. A write may depend on such a read without changing anything, so every
// write attempt waits. Only the -wal file is opened: closing a descriptor of the database or its -shm file would drop
// the process's POSIX locks on it.
type walSync struct {
	flush  func(*os.File) error
	failed atomic.Pointer[error]

	mu               sync.Mutex // guards the fields below; not held during a flush
	changed          sync.Cond
	file             *os.File
	identity         os.FileInfo
	started, flushed uint64 // counts of syncs; one is running while they differ
}

func newWALSync(flush func(*os.File) error) *walSync {
	s := &walSync{flush: flush}
	s.changed.L = &s.mu
	return s
}

// follow holds the file at path open. Each new connection calls it, because the file is a new one if all connections
// were closed in between. In that case nobody is waiting for the old one.
func (s *walSync) follow(path string) error {
	file, err := os.Open(path)
	if err != nil {
		return err
	}
	identity, err := file.Stat()
	s.mu.Lock()
	known := s.file != nil && os.SameFile(identity, s.identity)
	s.mu.Unlock()
	if err == nil && !known {
		err = syncFolder(filepath.Dir(path)) // the file's name must be durable too
	}
	if err == nil && !known {
		s.mu.Lock()
		if !os.SameFile(identity, s.identity) {
			s.file, s.identity, file = file, identity, s.file
		}
		s.mu.Unlock()
	}
	if file != nil {
		_ = file.Close() // it was only read
	}
	return err
}

func syncFolder(path string) error {
	folder, err := os.Open(path)
	if err != nil {
		return err
	}
	return cmp.Or(folder.Sync(), folder.Close())
}

// wait returns once a sync that began after the call has finished. Whoever finds none running does it for all.
func (s *walSync) wait() error {
	s.mu.Lock()
	defer s.mu.Unlock()
	for wanted := s.started + 1; s.flushed < wanted && s.failure() == nil; {
		if s.started > s.flushed {
			s.changed.Wait()
			continue
		}
		s.started++
		file, identity := s.file, s.identity
		s.mu.Unlock()
		if err := s.flushFile(file, identity); err != nil {
			err = fmt.Errorf("dblease: the write-ahead log could not be synced, so this pool accepts no more "+
				"writes; repair the disk and open the database again: %w", err)
			s.failed.Store(&err)
		}
		s.mu.Lock()
		s.flushed++
		s.changed.Broadcast()
	}
	return s.failure()
}

func (s *walSync) flushFile(file *os.File, identity os.FileInfo) error {
	if err := s.flush(file); err != nil {
		return err
	}
	current, err := os.Stat(file.Name())
	if err == nil && !os.SameFile(current, identity) {
		return errors.New("the file has been replaced")
	}
	return err
}

func (s *walSync) failure() error {
	if err := s.failed.Load(); err != nil {
		return *err
	}
	return nil
}

func (s *walSync) close() {
	s.mu.Lock()
	file := s.file
	s.mu.Unlock()
	if file != nil {
		_ = file.Close() // it was only read
	}
}

// shareSync moves a new connection from its own sync to the shared one, if all the conditions for that hold.
func (c *conn) shareSync() error {
	const full = int64(2)
	p := c.pool
	if !p.sharesSync || c.value("PRAGMA main.synchronous") != full {
		return nil
	}
	path, err := c.findWAL() // this reads the database, so the file exists and stays
	if path == "" {
		return err
	}
	if err := p.sync.follow(path); err != nil {
		return err
	}
	c.shared = true
	return c.run("PRAGMA main.synchronous = NORMAL")
}

// syncAlone goes back to the connection's own sync, before a statement that could change one of the conditions.
func (c *conn) syncAlone() error {
	if !c.shared || c.inTx { // in a transaction, SQLite lets nobody change them
		return nil
	}
	err := c.run("PRAGMA main.synchronous = FULL")
	c.shared = err != nil
	return err
}
