//go:build !linux

package testdb

import (
	"os"
	"os/exec"
)

// Command prepares a server's process.
func Command(path string, args ...string) *exec.Cmd { return exec.Command(path, args...) }

// ServerDir makes a temporary folder in which a [Command] may write.
func ServerDir() (string, error) { return os.MkdirTemp("", "dblease-server-") }
