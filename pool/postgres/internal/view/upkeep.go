package view

import (
	"context"
	"maps"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/jackc/pgx/v5/pgconn"

	"github.com/dblease/dblease/internal/schema"
	"github.com/dblease/dblease/pool/postgres/internal/catalog"
	"github.com/dblease/dblease/pool/postgres/internal/link"
)

const (
	mostLessons   = 64 // statements that may wait to be learnt; any other will come again
	upkeepLimit   = 10 * time.Second
	reconnectWait = 250 * time.Millisecond
)

// upkeep asks about the schema in the background, on no caller's time. It checks for changes, and learns what a call could not.
// It runs only when a call starts it, and borrows a connection for one round trip at a time.
type upkeep struct {
	ctx     context.Context // ends when the pool closes
	cancel  func()
	brake   brake
	running atomic.Bool
	done    sync.WaitGroup

	mu      sync.Mutex // guards lessons, and orders the start of a goroutine with cancel
	lessons map[statementKey]catalog.Case
}

// Stop ends the upkeep for good. It does not wait.
func (s *Schema) Stop() {
	s.upkeep.mu.Lock()
	defer s.upkeep.mu.Unlock()
	s.upkeep.cancel()
}

// Wait returns when the upkeep has ended, after Stop.
func (s *Schema) Wait() { s.upkeep.done.Wait() }

func (s *Schema) learnLater(key statementKey, question catalog.Case) {
	u := &s.upkeep
	u.mu.Lock()
	if u.lessons == nil {
		u.lessons = map[statementKey]catalog.Case{}
	}
	if len(u.lessons) < mostLessons {
		key.sql = key.sql[:min(len(key.sql), keptLength)]
		u.lessons[key] = question
	}
	u.mu.Unlock()
	s.startUpkeep()
}

func (u *upkeep) takeLessons() []catalog.Case {
	u.mu.Lock()
	defer u.mu.Unlock()
	lessons := slices.Collect(maps.Values(u.lessons))
	u.lessons = nil
	return lessons
}

func (s *Schema) startUpkeep() {
	u := &s.upkeep
	if u.running.Load() || u.brake.engaged() {
		return
	}
	u.mu.Lock()
	defer u.mu.Unlock()
	if u.ctx.Err() == nil && u.running.CompareAndSwap(false, true) {
		u.done.Go(func() {
			defer u.running.Store(false)
			s.keepUp()
		})
	}
}

func (s *Schema) keepUp() {
	u := &s.upkeep
	began := s.Now()
	var err error
	if s.Trust() != schema.Fresh {
		check := s.Current().Known.catalog.Check()
		err = check.Finish(s.askInBackground)
		if err == nil {
			s.checked(check, began)
		}
	}
	rest := s.Now() - began // so that checks never take more than half of one connection's time
	for err == nil {
		lessons := u.takeLessons()
		if len(lessons) == 0 || s.Trust() == schema.Expired {
			break
		}
		err = s.Current().Known.catalog.Learn(s.askInBackground, lessons...)
	}
	if err != nil {
		rest = reconnectWait
	}
	select {
	case <-time.After(min(rest, time.Second)):
	case <-u.ctx.Done():
	}
}

func (s *Schema) askInBackground(queries []link.Step) (results []*pgconn.Result, err error) {
	u := &s.upkeep
	err = s.options.Borrow(u.ctx, func(l *link.Link) error {
		ctx, cancel := context.WithTimeout(u.ctx, 2*upkeepLimit)
		defer cancel()
		results, err = l.Ask(ctx, link.Question{Queries: queries, Limit: upkeepLimit})
		if u.ctx.Err() == nil {
			s.noteAnswer(&u.brake, err)
		}
		return err
	})
	return results, err
}

// checked follows a check that has ended.
func (s *Schema) checked(check *catalog.Check, began time.Duration) {
	if check.Changed {
		s.Advance()
	}
	s.Looked(began)
}
