package postgres

import (
	"errors"
	"slices"

	"github.com/jackc/pgx/v5/pgconn"

	dberrors "github.com/dblease/dblease/errors"
	"github.com/dblease/dblease/pool"
	"github.com/dblease/dblease/pool/postgres/internal/link"
)

// This file hands out the answers of a group, as the reads in it take their turns.

// answers is the part of a conn that holds a group.
type answers struct {
	group *link.Group // nil if there is none
	sent  []*member   // whose answers have yet to be opened, in order
	room  []member    // where they are; the next group may use it again
}

// memberRoom returns an empty list that will not move while it has up to n members.
func (a *answers) memberRoom(n int) []member {
	a.room = slices.Grow(a.room[:0], n)[:n]
	return a.room[:0]
}

// forgetMembers lets go of their requests, unless a group still needs them.
func (a *answers) forgetMembers() {
	if a.group == nil {
		clear(a.room)
	}
}

// next returns the waiter whose answer comes next, or nil.
func (a *answers) next() *pool.Waiter {
	if len(a.sent) == 0 {
		return nil
	}
	return a.sent[0].waiter
}

// isNext reports whether the next answer is for a request.
func (a *answers) isNext(r *pool.Request) bool { return r.Waiter != nil && r.Waiter == a.next() }

// take returns the member whose answer comes next, which the caller must open.
func (a *answers) take() *member {
	m := a.sent[0]
	a.sent = a.sent[1:]
	return m
}

// Skip implements [pool.Conn].
func (c *conn) Skip() pool.Outcome {
	c.skipAnswer()
	return c.outcome(nil, 0)
}

func (c *conn) skipAnswer() {
	c.take()
	c.group.SkipAnswer()
	c.settleGroup()
}

// skipTo drops all the answers that come before a waiter's. With nil, or a waiter that has none, it frees the connection.
func (c *conn) skipTo(w *pool.Waiter) {
	for len(c.sent) > 0 && c.next() != w {
		c.skipAnswer()
	}
}

// settleGroup follows each answer. It disowns the later ones if they cannot be trusted, and ends the group after the last.
func (c *conn) settleGroup() {
	if c.group.Spoiled {
		c.leftovers.Distrust()
		for _, m := range c.sent {
			m.waiter = new(pool.Waiter)
		}
	}
	if len(c.sent) > 0 && !c.pgx.IsClosed() {
		return
	}
	c.group.Close()
	c.answers = answers{room: c.room}
	c.forgetMembers()
	if c.link.InTx() {
		_ = c.rollback(0) // at this depth it cannot fail
	}
	c.view.CrossBoundary()
}

// abandonAnswer ends a read whose call has panicked. pgx cannot go on from the middle of an answer.
func (c *conn) abandonAnswer() {
	if c.group.Reading() {
		c.link.Drop()
	} else if c.group.Left() > len(c.sent) {
		c.group.SkipAnswer()
	}
	c.settleGroup()
}

// lostToOthers reports whether a read of a group may have failed only because it travelled in one. Sending it again shows the truth.
func (c *conn) lostToOthers(err error) bool {
	if err == nil || c.call.ctx.Err() != nil {
		return false
	}
	_, fromServer := errors.AsType[*pgconn.PgError](err)
	strayCancel := c.group.Cancelled && dberrors.Code(err) == codeCancelled
	return strayCancel || c.group.Spoiled || !fromServer || isOutdatedPlan(err)
}
