package sqlite

import (
	"cmp"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
)

var errReplaced = errors.New("the database or its -wal file has been deleted or replaced")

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
// Other connections can see a commit before it is durable, so a read of it waits too; unsynced.go says how. A write may
// depend on such a commit without changing anything, so every write attempt waits. Only the -wal file is opened: closing a descriptor of the database or its -shm file would drop
// the process's POSIX locks on it.
type walSync struct {
	flush   func(*os.File) error
	owing   atomic.Bool    // commits is not empty
	waiters sync.WaitGroup // the goroutines that wait on behalf of reads
	failed  atomic.Pointer[error]

	mu               sync.Mutex // guards the fields below; not held during a flush
	changed          sync.Cond
	file             *os.File
	identity         identity
	users            int       // connections that have the file open
	started, flushed uint64    // counts of syncs; one is running while they differ
	commits          []*commit // that have not been synced
}

func newWALSync(flush func(*os.File) error) *walSync {
	s := &walSync{flush: flush}
	s.changed.L = &s.mu
	return s
}

// follow holds the file at path open, for a connection that has begun to use it and will call leave. The file is a new
// one if all connections were closed in between. If any is still open, that one writes to a file that is gone.
func (s *walSync) follow(path string) error {
	file, err := os.Open(path)
	if err != nil {
		return err
	}
	files, err := identify(path)
	s.mu.Lock()
	known := s.file != nil && files.same(s.identity)
	s.mu.Unlock()
	if err == nil && !known {
		err = syncFolder(filepath.Dir(path)) // the file's name must be durable too
	}
	if err == nil {
		s.mu.Lock()
		switch {
		case s.file != nil && files.same(s.identity):
		case s.users > 0:
			s.fail(errReplaced)
		default:
			s.file, file = file, s.file
			s.identity = files
		}
		s.users++
		s.mu.Unlock()
	}
	if file != nil {
		_ = file.Close() // it was only read
	}
	return err
}

// leave ends a follow. It comes before the connection closes or changes its journal mode, which may remove the file.
func (s *walSync) leave() {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.users--
}

// syncFolder reports only a failure of the disk. Some file systems cannot sync a folder, or let nobody open one, and
// SQLite goes on without there too.
func syncFolder(path string) error {
	folder, err := os.Open(path)
	if err != nil {
		return nil
	}
	defer folder.Close()
	if err := folder.Sync(); errors.Is(err, syscall.EIO) || errors.Is(err, syscall.ENOSPC) {
		return err
	}
	return nil
}

// identity tells one -wal file and its database from any that take their names.
type identity struct{ wal, database os.FileInfo }

func identify(walPath string) (identity, error) {
	wal, err := os.Stat(walPath)
	database, other := os.Stat(strings.TrimSuffix(walPath, "-wal"))
	return identity{wal, database}, cmp.Or(err, other)
}

func (i identity) same(other identity) bool {
	return os.SameFile(i.wal, other.wal) && os.SameFile(i.database, other.database)
}

// wait returns once a sync that began after the call has finished.
func (s *walSync) wait() error {
	s.mu.Lock()
	next := s.started + 1
	s.mu.Unlock()
	return s.waitFor(next)
}

// waitFor returns once the sync of the given number has finished. Whoever finds none running does it for all.
func (s *walSync) waitFor(wanted uint64) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	for s.flushed < wanted && s.failure() == nil {
		if s.started > s.flushed {
			s.changed.Wait()
			continue
		}
		s.started++
		file, identity := s.file, s.identity
		s.mu.Unlock()
		s.fail(cmp.Or(s.flush(file), inPlace(file, identity)))
		s.mu.Lock()
		s.flushed++
		if s.failure() == nil {
			s.withdrawLocked()
		}
		s.changed.Broadcast()
	}
	return s.failure()
}

// check is wait without the sync, for a connection that sees to its own.
func (s *walSync) check() error {
	s.mu.Lock()
	file, identity := s.file, s.identity
	s.mu.Unlock()
	s.fail(inPlace(file, identity))
	return s.failure()
}

func inPlace(file *os.File, known identity) error {
	current, err := identify(file.Name())
	if err == nil && !current.same(known) {
		return errReplaced
	}
	return err
}

// fail makes cause final, unless it is nil.
func (s *walSync) fail(cause error) {
	if cause != nil {
		err := fmt.Errorf("dblease: the write-ahead log could not be synced, so this pool accepts no more "+
			"writes, and no reads of what was not synced; check the disk and the database's files, and open the database again: %w", cause)
		s.failed.CompareAndSwap(nil, &err)
	}
}

func (s *walSync) failure() error {
	if err := s.failed.Load(); err != nil {
		return *err
	}
	return nil
}

func (s *walSync) close() {
	s.waiters.Wait()
	s.mu.Lock()
	file := s.file
	s.mu.Unlock()
	if file != nil {
		_ = file.Close() // it was only read
	}
}
