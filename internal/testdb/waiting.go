package testdb

import (
	"regexp"
	"runtime"
	"strings"
	"sync"
	"testing"
)

var queues = regexp.MustCompile(`turn\.\(\*Turn|\.RecallOrLead|lender\.\(\*Lender\)\.wait`)

// Queue starts fn in a group, and returns once it waits for its lease's turn, for an equal read or for the pool.
func Queue(t testing.TB, group *sync.WaitGroup, fn func()) {
	t.Helper()
	header := make(chan string)
	group.Go(func() {
		own := make([]byte, 64)
		name, _, _ := strings.Cut(string(own[:runtime.Stack(own, false)]), "[")
		header <- name + "[select"
		fn()
	})
	wanted, all := <-header, make([]byte, 4<<20)
	Until(t, "a goroutine waits in a queue", func() bool {
		_, stack, _ := strings.Cut(string(all[:runtime.Stack(all, true)]), wanted)
		stack, _, _ = strings.Cut(stack, "\n\n")
		return queues.MatchString(stack)
	})
}
