package sqlite

import (
	"context"
	"database/sql/driver"
	"slices"

	"github.com/dblease/dblease/internal/classify"
	"github.com/dblease/dblease/internal/sqltext"
	"github.com/dblease/dblease/pool"
)

// lead runs the first statements of a script one at a time, for as long as something may have to happen between them:
// taking the write lock, following a change of settings, or handing out arguments. It returns the rest, ready to run.
func (c *conn) lead(ctx context.Context, s *statement, args []driver.NamedValue) (*statement, []driver.NamedValue, error) {
	counted := len(args) > 0 && countsOn(s.query, args)
	stepwise := counted || s.Class.Has(pool.State)
	var part *statement
	partArgs := args
	for next := range sqltext.SQLite.Statements(s.query) {
		if part != nil {
			if _, err := c.exec(ctx, part, partArgs); err != nil {
				return nil, nil, err
			}
			if part.Class.Has(pool.State) {
				if err := c.noteState(); err != nil {
					return nil, nil, err
				}
			}
		}
		part = &statement{query: next.Text, Verdict: classify.Text(sqltext.SQLite, next.Text)}
		if !stepwise && (c.writing != nil || part.Data && !part.Class.Has(pool.Write)) {
			rest := &statement{query: s.query[next.Tokens[0].Pos:], Verdict: s.Verdict}
			return rest, args, c.clearWay(ctx, rest, args, false)
		}
		if counted {
			partArgs, args = takeArgs(next.Text, args)
		}
		if err := c.clearWay(ctx, part, partArgs, false); err != nil {
			return nil, nil, err
		}
	}
	return part, partArgs, nil
}

// countsOn reports whether a script has one argument for each bare ?, and no other parameter. modernc would start from
// the first argument again in each statement, where the author means the next.
func countsOn(script string, args []driver.NamedValue) bool {
	marks := 0
	for t := range sqltext.SQLite.Tokens(script) {
		if t.Kind == sqltext.Param {
			marks++
			if t.Text != "?" {
				return false
			}
		}
	}
	return marks == len(args) && !slices.ContainsFunc(args, func(arg driver.NamedValue) bool { return arg.Name != "" })
}

// takeArgs cuts one statement's arguments from the front of a script's, and numbers them from 1.
func takeArgs(statement string, args []driver.NamedValue) (taken, rest []driver.NamedValue) {
	n := 0
	for t := range sqltext.SQLite.Tokens(statement) {
		if t.Kind == sqltext.Param {
			args[n].Ordinal = n + 1
			n++
		}
	}
	return args[:n], args[n:]
}
