package sqlite

import (
	"cmp"
	"context"
	"database/sql/driver"
	"errors"
	"fmt"
	"io"
	"math"
	"math/rand/v2"
	"slices"
	"time"

	"github.com/hashicorp/golang-lru/v2/simplelru"
	"modernc.org/sqlite"

	dberrors "github.com/dblease/dblease/errors"
	"github.com/dblease/dblease/internal/classify"
	"github.com/dblease/dblease/internal/sqltext"
	"github.com/dblease/dblease/pool"
)

// nativeConn is the part of modernc's connection that this package uses.
type nativeConn interface {
	driver.Conn
	driver.ConnPrepareContext
	driver.ExecerContext
	driver.QueryerContext
	sqlite.AuthorizerRegisterer
	sqlite.HookRegisterer
}

// Reset implements [pool.Conn]. SQLite has no call that resets a connection, so this opens a new one.
func (c *conn) Reset(ctx context.Context) pool.Outcome { return c.outcome(c.reopen(ctx)) }

func (c *conn) reopen(ctx context.Context) error {
	c.close()
	opened := false
	defer func() { // also when a connection hook panics
		if !opened {
			c.close()
		}
	}()
	err := c.open(ctx)
	if err == nil {
		opened = true
		return nil
	}
	switch primaryCode(err) {
	case codeError, codeReadOnly, codeCorrupt, codeConstraint, codeNotDatabase: // the same on every retry
		return fmt.Errorf("dblease: cannot set up a connection: %w", err)
	}
	return cmp.Or(ctx.Err(), fmt.Errorf("%w: %w", dberrors.ErrUnavailable, err))
}

func (c *conn) open(ctx context.Context) error {
	p := c.pool
	opened, err := p.connector.Connect(ctx)
	if err != nil {
		return err
	}
	c.native = opened.(nativeConn)
	p.open.Add(1)
	c.kept, _ = simplelru.NewLRU(keptStatements, func(_ string, s *statement) { s.close() }) // fails only for size 0
	c.busyTimeout = max(p.cfg.BusyTimeout, 0)
	c.setBusyTimeout(c.busyTimeout)

	pragmas := []pragma{
		{"foreign_keys", "on"}, {"synchronous", "full"}, {"fullfsync", "on"},
		{"journal_size_limit", fmt.Sprint(walKept)},
	}
	pragmas = append(pragmas, p.target.pragmas...)
	if p.target.pragma("journal_mode") == "" && !p.target.readOnly() {
		pragmas = append(pragmas, pragma{"journal_mode", "wal"}) // last, since it fixes page_size and auto_vacuum
	}
	for _, pr := range pragmas {
		if c.alreadyInFile(pr.name) {
			continue
		}
		if err := c.applyPragma(ctx, pr); err != nil {
			return err
		}
	}
	for i, query := range p.cfg.OnConnect {
		for s := range sqltext.SQLite.Statements(query) {
			if slices.ContainsFunc(classify.Text(sqltext.SQLite, s.Text).Pragmas, c.alreadyInFile) {
				continue
			}
			if _, err := c.native.ExecContext(ctx, s.Text, nil); err != nil {
				return fmt.Errorf("OnConnect[%d]: %w", i, err)
			}
		}
	}
	if err := c.shareSync(); err != nil {
		return err
	}
	c.readBusyTimeout()
	c.findOthers()
	c.native.RegisterCommitHook(c.beforeCommit)
	c.native.RegisterRollbackHook(func() { c.rolledBack = true })
	return c.native.RegisterAuthorizer(c.authorize)
}

// alreadyInFile reports whether a pragma belongs to the file, where the pool's first connection has set it. Setting it
// again would wait for the write lock.
func (c *conn) alreadyInFile(pragma string) bool {
	switch pragma {
	case "auto_vacuum": // until a VACUUM converts the file, it is the connection's wish and takes no lock
		return c.pool.opened && c.value("PRAGMA auto_vacuum") != int64(0)
	case "user_version", "application_id", "schema_version", "default_cache_size":
		return c.pool.opened
	}
	return false
}

func (c *conn) findOthers() {
	databases, _ := c.ask("PRAGMA database_list")
	c.others = len(databases) != 1
}

// applyPragma retries, because processes that switch a new file to WAL together can be refused without any wait.
func (c *conn) applyPragma(ctx context.Context, pr pragma) error {
	query := "PRAGMA " + pr.name
	if pr.value != "" {
		query += " = " + pr.value
	}
	deadline := time.Now().Add(max(c.busyTimeout, time.Second))
	for {
		_, err := c.native.ExecContext(ctx, query, nil)
		if primaryCode(err) != codeBusy || time.Now().After(deadline) {
			return err
		}
		time.Sleep(rand.N(10 * time.Millisecond))
	}
}

// close closes rows, then statements, then the connection: in any other order modernc keeps its locks.
func (c *conn) close() {
	if c.native == nil {
		return
	}
	if c.rows.native != nil {
		_ = c.rows.native.Close()
	}
	c.kept.Purge()
	if c.inherited.question != nil {
		_ = c.inherited.question.Close()
	}
	c.endCommit()
	if c.follows {
		c.pool.sync.leave()
	}
	_ = c.native.Close() // it has nothing to flush, and nobody could act on a failure
	c.unlock()
	c.changes.Settle(c.pool.schema, false)
	c.pool.open.Add(-1)
	*c = conn{pool: c.pool, slot: c.slot, schemaView: schemaView{changes: c.changes}}
}

// checkPragmaNames catches a misspelt pragma in the URL, which SQLite would ignore.
func (c *conn) checkPragmaNames() error {
	rows, err := c.ask("PRAGMA pragma_list")
	for _, pr := range c.pool.target.pragmas {
		if err == nil && !slices.ContainsFunc(rows, func(row []driver.Value) bool { return row[0] == pr.name }) {
			err = fmt.Errorf("unknown SQLite pragma %q", pr.name)
		}
	}
	return err
}

func (c *conn) listFunctions() (map[string]pool.Class, error) {
	const deterministic = 0x800
	rows, err := c.ask("SELECT lower(name), builtin, type, flags FROM pragma_function_list")
	functions := map[string]pool.Class{}
	for _, row := range rows {
		name := row[0].(string)
		functions[name] |= classify.SQLiteFunction(name, row[1] == int64(1), row[2] == "s",
			row[3].(int64)&deterministic != 0)
	}
	if c.pool.configures("case_sensitive_like") {
		functions["like"] = 0 // the pragma has put SQLite's own function back, without its flags
	}
	return functions, err
}

func (c *conn) setBusyTimeout(d time.Duration) {
	millis := min((max(d, 0) + time.Millisecond - 1).Milliseconds(), math.MaxInt32)
	_ = c.run(fmt.Sprint("PRAGMA busy_timeout = ", millis)) // it touches no file, so it cannot fail
}

func (c *conn) readBusyTimeout() {
	if millis, ok := c.value("PRAGMA busy_timeout").(int64); ok {
		c.busyTimeout = time.Duration(millis) * time.Millisecond
	}
}

// run runs one of this package's own statements.
func (c *conn) run(query string) error {
	defer c.hush()()
	_, err := c.native.ExecContext(context.Background(), query, nil)
	return err
}

// ask returns all rows of one of this package's own queries.
func (c *conn) ask(query string, args ...driver.NamedValue) ([][]driver.Value, error) {
	defer c.hush()()
	rows, err := c.native.QueryContext(context.Background(), query, args)
	if err != nil {
		return nil, err
	}
	var all [][]driver.Value
	for {
		row := make([]driver.Value, len(rows.Columns()))
		if err := rows.Next(row); errors.Is(err, io.EOF) {
			return all, rows.Close()
		} else if err != nil {
			return nil, cmp.Or(err, rows.Close())
		}
		all = append(all, row)
	}
}

// value returns the first value of one of this package's own queries, or nil if there is none.
func (c *conn) value(query string) driver.Value {
	if rows, _ := c.ask(query); len(rows) > 0 {
		return rows[0][0]
	}
	return nil
}
