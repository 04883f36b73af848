package postgres

import (
	"context"
	"slices"
	"strings"

	"github.com/jackc/pgx/v5"

	"github.com/dblease/dblease/pool"
	"github.com/dblease/dblease/pool/postgres/internal/leftover"
	"github.com/dblease/dblease/pool/postgres/internal/link"
	"github.com/dblease/dblease/pool/postgres/internal/standby"
)

// way says by what means a call's statements reach the server.
type way uint8

const (
	unsent     way = iota
	byPipeline     // in one pipeline with the prelude
	inGroup        // in one pipeline with other reads, each of which has its own prelude
	byDescribe     // in one pipeline with the prelude, and only to be parsed
	byScript       // as one text, which may have several statements
	byPgx          // through pgx, which must put the arguments into the text
	byCopy         // through pgx's CopyFrom
	byRaw          // through whatever the user's function calls
)

// send is the only function by which anything of a caller's reaches the server. It sees to it that the prelude comes first.
func (c *conn) send(r *pool.Request) error {
	call := &c.call
	if c.isNext(r) {
		call.items = append(call.items[:0], c.take().item)
		call.way = inGroup
		return c.runStatement()
	}
	c.listItems(r)
	way := c.chooseWay()
	if err := c.flushPrelude(way); err != nil {
		return err
	}
	if way == byPipeline && len(r.Others) > 0 && c.sendGroup(r) {
		way = inGroup
	}
	call.way = way
	switch {
	case way == byRaw:
		return c.callRaw(r.Fn)
	case way == byCopy:
		return c.copyFrom(call.native.Copy)
	case way == byDescribe:
		return c.describe()
	case call.batch() != nil:
		return c.runBatch(call.batch())
	}
	return c.runStatement()
}

func (c *conn) chooseWay() way {
	call, s := &c.call, c.call.statement
	switch {
	case call.form == pool.Raw:
		return byRaw
	case call.form == pool.Check:
		return byDescribe
	case call.native != nil && call.native.Copy != nil:
		return byCopy
	case call.batch() != nil && c.pool.mode == pgx.QueryExecModeSimpleProtocol:
		return byPgx
	case call.batch() != nil:
		return byPipeline
	}
	it := &call.items[0]
	if call.form == pool.Exec && len(it.args) == 0 && !it.prepared { // pgx sends such a text as it is
		if s.Script || s.OwnTxs || call.tenantless() || !c.hasPrelude() || hasParameters(s.SQL) {
			return byScript
		}
		it.mode = pgx.QueryExecModeExec
	}
	if it.mode < pgx.QueryExecModeCacheStatement || it.mode > pgx.QueryExecModeExec || s.SQL == "" {
		return byPgx
	}
	if call.tenantless() {
		it.mode = pgx.QueryExecModeExec // it is not worth preparing
	}
	return byPipeline
}

// tenantless reports whether the call is one statement to which settings mean nothing.
func (cl *call) tenantless() bool { return cl.batch() == nil && needsNoTenant(cl.statement, cl.form) }

// flushPrelude sends the prelude by itself, unless it can share the call's pipeline.
func (c *conn) flushPrelude(way way) error {
	call := &c.call
	// A statement that commits by itself would go on without its settings. In a wrapper, the server refuses its commit.
	mayCommit := call.statement.OwnTxs
	switch {
	case call.tenantless():
		return c.link.Flush(call.ctx)
	case (way == byPipeline || way == byDescribe) && !mayCommit:
		return nil
	case way == byCopy || way == byRaw:
		if err := c.lend(); err != nil {
			return err
		}
	}
	c.wrap()
	if call.guarded() {
		c.link.Queue(call.guard.Guard())
	}
	if c.lacksLockLimit() {
		c.link.Queue(standby.LimitLocks(true))
	}
	if err := c.link.Flush(call.ctx); err != nil {
		return err
	}
	return c.discardNow()
}

// prelude returns what must precede the call's statements in their pipeline.
func (c *conn) prelude() []link.Step {
	call := &c.call
	steps := c.link.Pending()
	if call.guarded() {
		steps = append(steps, call.guard.Guard())
	}
	if c.sendsSettings() {
		step := c.view.Settings().Alone
		if prepared := call.settings.Statement; prepared != nil {
			step.Name = prepared.Name
		}
		steps = append(steps, step)
	}
	if c.lacksLockLimit() {
		steps = append(steps, standby.LimitLocks(true))
	}
	return append(steps, stepsOf(call.discards)...)
}

// lacksLockLimit reports whether the call is a read on a replica, for which the limit that setUp has made does not hold.
func (c *conn) lacksLockLimit() bool {
	if c.pool.standby == nil || c.call.form != pool.Query {
		return false
	}
	return c.pool.cfg.TransactionPooling || c.hasSettings || strings.Contains(string(c.call.tenant.Settings), "lock_timeout")
}

func (c *conn) hasPrelude() bool {
	return len(c.link.Pending()) > 0 || c.sendsSettings() || len(c.call.discards) > 0
}

// sendsSettings reports whether the call has settings, and no transaction that carries them.
func (c *conn) sendsSettings() bool {
	carried := c.link.InTx() || c.call.runsIn == wrapperTx
	return c.call.tenant.Settings != "" && !carried && !c.call.tenantless()
}

func stepsOf(statements []string) (steps []link.Step) {
	for _, sql := range statements {
		steps = append(steps, link.Step{SQL: sql})
	}
	return steps
}

// wrap gives a call that has no transaction one to carry its settings and its guard for a replica, if it has either. Nothing is sent
// yet. The settings then go as SET LOCAL and not as a query, after which the isolation level could no longer be set.
func (c *conn) wrap() {
	call := &c.call
	if !c.link.InTx() && (call.tenant.Settings != "" || call.guarded()) {
		c.queueWrapper(call.statement)
		call.runsIn = wrapperTx
		call.endsTx = true
	}
}

// discardLeftovers finds out what earlier callers have left that the call must not see. The statements that discard it take their
// transaction's snapshot. So they go in the prelude only before a query, which takes that anyway, and otherwise go first by themselves.
func (c *conn) discardLeftovers() (err error) {
	call, s := &c.call, c.call.statement
	call.discards, err = c.leftovers.Before(s, c.moment(), c.view)
	if err != nil || s.Queries || len(call.discards) == 0 {
		return err
	}
	if c.pool.cfg.TransactionPooling && (s.Script || !s.Begins) {
		c.wrap() // so that they reach the statement's own server connection
	}
	if c.link.Unbegun() {
		c.link.QueueFirst(stepsOf(slices.Concat([]string{"BEGIN"}, call.discards, []string{"COMMIT"}))...)
		call.discards = nil
		return nil
	}
	err = c.discardNow()
	c.link.Unsent = err != nil
	return err
}

func (c *conn) moment() leftover.Moment {
	switch {
	case c.link.Failed():
		return leftover.FailedTx
	case !c.link.Idle():
		return leftover.InTx
	case c.link.Unbegun():
		return leftover.Unbegun
	}
	return leftover.NoTx
}

// discardNow sends the call's discards by themselves.
func (c *conn) discardNow() error {
	discards := c.call.discards
	c.call.discards = nil
	return c.discard(c.call.ctx, discards)
}

func (c *conn) discard(ctx context.Context, statements []string) error {
	if len(statements) == 0 {
		return nil
	}
	err := c.link.Pg.Exec(ctx, strings.Join(statements, ";")).Close()
	c.leftovers.After(err)
	return err
}
