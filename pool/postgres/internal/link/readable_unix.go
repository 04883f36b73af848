//go:build unix && !aix

package link

import (
	"errors"
	"net"
	"syscall"
)

// readable reports whether a read from the socket would return at once, without consuming anything.
func readable(socket net.Conn) bool {
	withFile, ok := socket.(syscall.Conn)
	if !ok {
		return false
	}
	raw, err := withFile.SyscallConn()
	if err != nil {
		return true
	}
	var peeked error
	err = raw.Control(func(fd uintptr) {
		_, _, peeked = syscall.Recvfrom(int(fd), make([]byte, 1), syscall.MSG_PEEK|syscall.MSG_DONTWAIT)
	})
	return err != nil || !errors.Is(peeked, syscall.EAGAIN)
}
