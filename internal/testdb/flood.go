package testdb

import (
	"context"
	"strings"
	"sync"
	"testing"
	"time"
)

// Flood starts a request about every 2 ms, whose client hangs up after half a second, until one is shed. It returns that one's error.
func Flood(t testing.TB, request func(context.Context) error) error {
	shed := make(chan error, 1)
	var clients sync.WaitGroup
	defer clients.Wait()
	Until(t, "a request is shed", func() bool {
		clients.Go(func() {
			ctx, hangUp := context.WithTimeout(t.Context(), 500*time.Millisecond)
			defer hangUp()
			if err := request(ctx); err != nil && strings.Contains(err.Error(), "shed before the timeout") {
				select {
				case shed <- err:
				default:
				}
			}
		})
		time.Sleep(time.Millisecond) // the rate is the point
		return len(shed) > 0
	})
	return <-shed
}
