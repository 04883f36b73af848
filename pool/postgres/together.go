package postgres

import (
	"database/sql/driver"
	"slices"

	"github.com/jackc/pgx/v5"

	"github.com/dblease/dblease/pool"
	"github.com/dblease/dblease/pool/postgres/internal/kept"
	"github.com/dblease/dblease/pool/postgres/internal/leftover"
	"github.com/dblease/dblease/pool/postgres/internal/link"
	"github.com/dblease/dblease/pool/postgres/internal/standby"
	"github.com/dblease/dblease/pool/postgres/internal/view"
)

// This file sends a call's read in one group with the reads that wait for the connection. Each is put in the call's place in turn, so
// that it is prepared and encoded as it would be alone, and gets the same prelude. Whatever is out of the ordinary about a read just
// leaves it to take its own turn. answers.go hands the answers out.

// groupBytes bounds what a group sends. That much fits in the socket's buffers, so sending never waits for a read to end, and pgx
// has no need to take a huge answer into memory meanwhile.
const groupBytes = 32 << 10

// member is one read of a group.
type member struct {
	waiter    *pool.Waiter // nil for the call's own
	request   pool.Request // as resolved; its arguments may be read only through the waiter
	statement *view.Statement
	item      item
}

// sendGroup sends the call's read along with others, and reports whether it did. If not, the call is as it was.
func (c *conn) sendGroup(r *pool.Request) bool {
	call := &c.call
	members := c.memberRoom(1 + len(r.Others))
	members = append(members, member{request: *r, statement: call.statement, item: call.items[0]})
	first := &members[0]
	defer c.forgetMembers()
	if !c.mayTravel(first, r.Spread) || call.runsIn == callersTx || c.view.HasWritten() {
		return false
	}
	defer c.load(first)
	for _, w := range r.Others {
		members = append(members, member{waiter: w})
		m := &members[len(members)-1]
		if !w.Use(func(theirs *pool.Request) bool { return c.settle(m, theirs, first) }) {
			members = members[:len(members)-1]
		}
	}
	if len(members) == 1 {
		return false
	}
	c.prepareMembers(members)
	if c.pgx.IsClosed() || call.ctx.Err() != nil {
		return false
	}
	room := groupBytes
	formats, ok := c.encodeMember(first, &room)
	if !ok {
		return false
	}
	c.sent = make([]*member, 0, len(members))
	c.group = c.link.StartGroup(c.wrapsGroups())
	c.addMember(first, formats)
	call.guard = standby.Position{} // the others run on the same server connection, and are dropped if the guard fails
	for i := range members[1:] {
		m := &members[1+i]
		m.waiter.Sent = room > 0 && m.waiter.Use(func(*pool.Request) bool { return c.addWaiter(m, &room) })
	}
	c.requirePosition(r.AsOf)
	call.runsIn = noTx // the group ends any wrapper
	call.endsTx = false
	c.group.Send(call.ctx)
	return true
}

// wrapsGroups reports whether a transaction pooler may stand in front of the server. Where statements have no names, one can go unnoticed.
func (c *conn) wrapsGroups() bool { return c.pool.cfg.TransactionPooling || !c.kept.Named() }

// mayTravel reports whether a read changes nothing, and can share a pipeline. One that was slow last time would hold the others up, and
// could not use a free connection without being cancelled here. Each read that is sent and then given up may need a cancel of its own.
func (c *conn) mayTravel(m *member, spread bool) bool {
	s, it := m.statement, &m.item
	if c.pool.standby != nil && !s.OnStandby() {
		return false
	}
	if c.wrapsGroups() && !s.Portable() { // it may ask about its transaction
		return false
	}
	isKept := it.mode == pgx.QueryExecModeCacheStatement || it.mode == pgx.QueryExecModeCacheDescribe
	shares := isKept || it.mode == pgx.QueryExecModeExec
	lasts := !s.Perishable && !s.Found.Perishable
	holdsUp := s.Pace() == view.Stopped || s.Pace() == view.Slow && spread
	return shares && lasts && !holdsUp && s.ChangesNothing()
}

// settle does for a waiter's request what Prepare would, as far as that needs no question, and reports whether it may travel.
func (c *conn) settle(m *member, theirs *pool.Request, first *member) bool {
	r := &m.request
	*r = *theirs
	sharesSetUp := c.call.runsIn == wrapperTx // which has run under the settings of the first
	if sharesSetUp && r.Settings != first.request.Settings {
		return false
	}
	if slices.ContainsFunc(r.Args, func(arg driver.NamedValue) bool { return mayUseConn(arg.Value) }) {
		return false
	}
	if c.useSettings(r.Settings) != nil || c.resolve(c.call.ctx, r) != nil {
		return false
	}
	m.statement = c.view.Recognize(r.SQL)
	if m.statement == nil {
		return false
	}
	m.item = c.newItem(r.SQL, r.Prepared)
	m.item.takeOptions(appendValues(nil, r.Args), true)
	return c.mayTravel(m, first.request.Spread)
}

// mayUseConn reports whether an argument is a pgx.QueryRewriter of the user's, which gets the connection and its caller's context.
func mayUseConn(arg any) bool {
	switch arg.(type) {
	case pgx.NamedArgs, pgx.StrictNamedArgs:
		return false
	}
	return isRewriter(arg)
}

// load puts a member in the call's place.
func (c *conn) load(m *member) {
	call := &c.call
	_ = c.useSettings(m.request.Settings) // they have been accepted before
	call.statement = m.statement
	call.native = nativeOf(&m.request)
	call.tenant.Settings = m.request.Settings
	call.settings = kept.Want{}
	call.items = append(call.items[:0], m.item)
}

// prepareMembers spends one round trip on the texts that this connection has not kept. It must not keep the first
// waiting for a lock on another's table. A text that fails here will fail again in its own turn.
func (c *conn) prepareMembers(members []member) {
	first := &members[0]
	if c.link.InTx() { // a failure would spoil the wrapper
		return
	}
	var missing []*kept.Want
	for i := range members {
		m := &members[i]
		if m.request.Settings != first.request.Settings { // they decide what a text means
			continue
		}
		c.load(m)
		for _, want := range c.findItems(true) {
			if want.Keep {
				missing = append(missing, new(*want))
			}
		}
	}
	missing = missing[:min(len(missing), c.kept.Capacity()/2)] // more would only push each other out
	if len(missing) > 0 {
		_, _ = c.kept.Prepare(c.call.ctx, c.link, append(c.preludeOf(first), link.ImpatientStep()), missing)
	}
}

func (c *conn) preludeOf(m *member) []link.Step {
	c.load(m)
	return c.prelude()
}

// encodeMember puts a member in the call's place, and its arguments in the call's builder. It reports false unless the member's
// statement is ready, and all of it fits in the room that is left.
func (c *conn) encodeMember(m *member, room *int) (formats []int16, ok bool) {
	const perMessage, perValue = 64, 6
	call := &c.call
	c.load(m)
	if len(c.findItems(true)) > 0 {
		return nil, false
	}
	it := &call.items[0]
	formats, err := c.encode(it)
	size := 2*perMessage + 3*len(m.request.Settings) + perValue*len(formats)
	if it.Statement == nil || it.Statement.Name == "" {
		size += len(it.SQL)
	}
	for _, value := range call.builder.ParamValues {
		size += perValue + len(value)
	}
	*room -= size
	return formats, err == nil && *room >= 0
}

// addWaiter adds a waiter's read to the group, and reports whether it could.
func (c *conn) addWaiter(m *member, room *int) bool {
	formats, ok := c.encodeMember(m, room)
	if !ok {
		return false
	}
	c.call.discards, _ = c.leftovers.Before(m.statement, leftover.NoTx, c.view) // it refuses only a statement that asks for an ID
	c.addMember(m, formats)
	c.sent = append(c.sent, m)
	return true
}

// addMember adds the member that has just been encoded to the group.
func (c *conn) addMember(m *member, formats []int16) {
	call := &c.call
	m.item = call.items[0]
	c.group.Add(c.prelude())
	c.enqueue(c.group, &m.item, formats)
	c.leftovers.After(nil) // the next member relies on these discards, and is dropped if they fail
	call.discards = nil
}
