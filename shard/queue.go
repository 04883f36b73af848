package shard

import (
	"context"
	"time"
)

// waiter is a caller in the queue. The list's mu guards it until ready has been signalled.
type waiter[T any] struct {
	prev, next *waiter[T]
	since      time.Duration // from the list's epoch
	queued     bool
	ready      chan struct{}
	item       *Item[T]
	err        error
}

func (l *List[T]) wait(ctx context.Context) (*Item[T], error) {
	w := l.waiters.Get().(*waiter[T])
	defer l.waiters.Put(w)
	l.enqueue(w)
	select {
	case <-w.ready:
		return w.item, w.err
	case <-ctx.Done():
	}
	l.mu.Lock()
	if w.queued {
		l.answerLocked(w, nil, ctx.Err())
	}
	l.mu.Unlock()
	<-w.ready
	if w.item != nil {
		l.Put(w.item) // granted just as the caller gave up
	}
	return nil, ctx.Err()
}

func (l *List[T]) enqueue(w *waiter[T]) {
	l.mu.Lock()
	defer l.mu.Unlock()
	w.prev, w.next, w.queued, w.since = l.tail, nil, true, time.Since(l.epoch)
	if l.tail == nil {
		l.head = w
	} else {
		l.tail.next = w
	}
	l.tail = w
	l.slow.Waiting++
	l.detour.Add(1)
	l.dispatchLocked()
	if w.queued && !l.closed {
		l.slow.Waits++
	}
	switch {
	case !w.queued:
	case l.closed:
		l.answerLocked(w, nil, ErrClosed)
	case !l.armed:
		l.expireLocked()
	}
}

// dispatchLocked moves free items to the head of the queue or, once the list is closed, out of reach.
func (l *List[T]) dispatchLocked() {
	for l.head != nil || l.closed {
		item := l.steal(0)
		if item == nil {
			return
		}
		if !l.closed {
			l.slow.Gets++
			l.answerLocked(l.head, item, nil)
		} else if l.retired++; l.retired == l.size {
			close(l.drained)
		}
	}
}

// answerLocked takes w out of the queue and wakes it. The send cannot block: a waiter is answered once.
func (l *List[T]) answerLocked(w *waiter[T], item *Item[T], err error) {
	if w.prev == nil {
		l.head = w.next
	} else {
		w.prev.next = w.next
	}
	if w.next == nil {
		l.tail = w.prev
	} else {
		w.next.prev = w.prev
	}
	l.slow.Waiting--
	l.slow.WaitTime += time.Since(l.epoch) - w.since
	l.detour.Add(-1)
	w.queued, w.item, w.err = false, item, err
	w.ready <- struct{}{}
}

// expireLocked fails the waiters whose time is up. All have the same timeout, so they expire in queue order and one
// timer serves them all.
func (l *List[T]) expireLocked() {
	l.armed = false
	for l.head != nil {
		if left := l.timeout - (time.Since(l.epoch) - l.head.since); left > 0 {
			l.armed = true
			if l.timer == nil {
				l.timer = time.AfterFunc(left, l.expire)
			} else {
				l.timer.Reset(left)
			}
			return
		}
		l.slow.Timeouts++
		l.answerLocked(l.head, nil, ErrTimeout)
	}
}

func (l *List[T]) expire() {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.expireLocked()
}
