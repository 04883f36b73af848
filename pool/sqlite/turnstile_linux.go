package sqlite

import (
	"os"

	"golang.org/x/sys/unix"
)

// These locks belong to the open file and not to the process, so they also work between two pools of one process.

// lockByte reports false if another pool has the byte. A file system that has no such locks keeps nobody waiting.
func lockByte(file *os.File, at int64) bool {
	err := unix.FcntlFlock(file.Fd(), unix.F_OFD_SETLK, &unix.Flock_t{Type: unix.F_WRLCK, Start: at, Len: 1})
	return err != unix.EAGAIN
}

func unlockByte(file *os.File, at int64) {
	_ = unix.FcntlFlock(file.Fd(), unix.F_OFD_SETLK, &unix.Flock_t{Type: unix.F_UNLCK, Start: at, Len: 1}) // fails only where locking does
}
