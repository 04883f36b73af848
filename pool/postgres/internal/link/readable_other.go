//go:build !unix || aix

package link

import "net"

// readable cannot peek at a socket on this system, so only a long idle time prompts a ping.
func readable(net.Conn) bool { return false }
