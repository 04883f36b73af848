//go:build !linux

package sqlite

import "os"

// Only Linux has locks on bytes that belong to an open file, so elsewhere no pool waits at the turnstile.

func lockByte(*os.File, int64) bool { return true }

func unlockByte(*os.File, int64) {}
