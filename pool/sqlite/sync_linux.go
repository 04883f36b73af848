package sqlite

import (
	"errors"
	"os"
	"syscall"
)

const canShareSync = true

func flushData(file *os.File) error {
	for {
		if err := syscall.Fdatasync(int(file.Fd())); !errors.Is(err, syscall.EINTR) {
			return err
		}
	}
}
