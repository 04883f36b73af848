//go:build !linux

package sqlite

import "os"

// Only on Linux is it established that a sync through a second descriptor does what SQLite's own would.
const canShareSync = false

func flushData(file *os.File) error { return file.Sync() }
