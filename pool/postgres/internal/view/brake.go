package view

import (
	"errors"
	"strings"
	"sync"
	"time"

	dberrors "github.com/dblease/dblease/errors"
	"github.com/dblease/dblease/pool/postgres/internal/link"
)

const shortestPause, longestPause = time.Second, 8 * time.Second

// brake holds questions back after one has failed, for longer each time. Goroutines may share it.
type brake struct {
	mu    sync.Mutex // guards the other two
	pause time.Duration
	until time.Time
}

func (b *brake) engaged() bool {
	b.mu.Lock()
	defer b.mu.Unlock()
	return time.Now().Before(b.until)
}

func (b *brake) engage() {
	b.mu.Lock()
	defer b.mu.Unlock()
	now := time.Now()
	if now.Before(b.until) {
		return // several questions were under way
	}
	if now.Sub(b.until) > longestPause {
		b.pause = 0 // that trouble was another
	}
	b.pause = min(max(2*b.pause, shortestPause), longestPause)
	b.until = now.Add(b.pause)
}

// noteAnswer follows a question. Its failure engages the brake, unless it is due to one caller's own settings or names.
func (s *Schema) noteAnswer(b *brake, err error) {
	const badText, notAllowed, notSupported = "22", "42", "0A" // classes of SQLSTATE
	code := dberrors.Code(err)
	if err == nil || errors.Is(err, link.ErrSettings) || strings.HasPrefix(code, badText) {
		return
	}
	b.engage()
	refused := strings.HasPrefix(code, notAllowed) || strings.HasPrefix(code, notSupported)
	if warn := s.warn.Load(); warn != nil && refused {
		(*warn)(code)
	}
}
