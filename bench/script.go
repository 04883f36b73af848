package bench

import (
	"cmp"
	"context"
	"database/sql"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/dblease/dblease/internal/classify"
	"github.com/dblease/dblease/internal/dburl"
	"github.com/dblease/dblease/internal/sqltext"
	"github.com/dblease/dblease/lease"
	"github.com/dblease/dblease/pool"
)

// ErrScriptWrites means that a [Script] may change data, and was not allowed to.
var ErrScriptWrites = errors.New("the script may write")

// errUndo makes InTx roll back.
var errUndo = errors.New("undo")

// Script is a request that sends the statements of text in order and reads all their rows. It holds its lease for think
// after the first.
//
// Unless allowWrites is set, a statement that writes is refused. In case a function writes, SQLite's connections are
// then read-only. On PostgreSQL each request is one read-only transaction that is rolled back, so nothing is cached, and
// the script's own transaction boundaries are left out.
func Script(text string, allowWrites bool, think time.Duration) Workload {
	return Workload{
		about: fmt.Sprintf("a script of %d bytes, think %v, writes allowed: %t", len(text), think, allowWrites),
		adjust: func(info pool.Info, cfg *pool.Config) error {
			if !allowWrites && info.Backend == dburl.SQLite {
				cfg.OnConnect = append(slices.Clip(cfg.OnConnect), "PRAGMA query_only = on")
			}
			return within("think", think, 0, maxThink)
		},
		start: func(_ context.Context, db *lease.DB) (running, error) {
			// A session setting would not do: a function can undo it, and PgBouncer may pass it on to other clients.
			undone := !allowWrites && db.Info().Backend == dburl.Postgres
			statements, err := split(text, db.Info(), allowWrites, undone)
			send := func(ctx context.Context) error {
				for i, s := range statements {
					if err := drain(ctx, db, s.text); err != nil {
						return fmt.Errorf("statement %d of the script: %w", s.number, err)
					}
					if i == 0 {
						pause(ctx, think)
					}
				}
				return nil
			}
			if undone {
				return running{request: cachedRun(db, func(ctx context.Context) error { return readOnly(ctx, db, send) })}, err
			}
			return running{request: cachedRun(db, send)}, err
		},
	}
}

// readOnly runs fn in a read-only transaction, and rolls back what PostgreSQL allows even there, such as lo_unlink.
func readOnly(ctx context.Context, db *lease.DB, fn func(context.Context) error) error {
	err := db.InTx(ctx, &sql.TxOptions{ReadOnly: true}, func(ctx context.Context) error { return cmp.Or(fn(ctx), errUndo) })
	if errors.Is(err, errUndo) {
		return nil
	}
	return err
}

type statement struct {
	number int
	text   string
}

func split(text string, info pool.Info, allowWrites, dropBoundaries bool) ([]statement, error) {
	dialect := sqltext.SQLite
	if info.Backend == dburl.Postgres {
		dialect = sqltext.Postgres
	}
	var statements []statement
	number, inTx := 0, false
	for s := range dialect.Statements(strings.ReplaceAll(text, "\r\n", "\n")) {
		number++
		v := classify.Text(dialect, s.Text)
		if !allowWrites && mayWrite(v, s.Tokens) {
			return nil, fmt.Errorf("dblease: %w at statement %d, %s", ErrScriptWrites, number, info.Mask(s.Text))
		}
		if !dropBoundaries || !v.Class.Has(pool.Boundary) {
			statements = append(statements, statement{number, s.Text})
		}
		inTx = (inTx || s.Tokens[0].Is("begin", "start")) && !v.Commits && !v.RollsBack
	}
	switch {
	case len(statements) == 0:
		return nil, errors.New("dblease: the script has no statement")
	case inTx:
		return nil, errors.New("dblease: the script begins a transaction and does not end it")
	}
	return statements, nil
}

// mayWrite includes whatever could undo the read-only setting.
func mayWrite(v classify.Verdict, tokens sqltext.Tokens) bool {
	return v.Class.Has(pool.Write) || tokens.Has("read", "write") ||
		v.Class.Has(pool.State) && (v.Pragma || tokens[0].Is("reset", "discard", "attach")) ||
		slices.ContainsFunc(tokens, func(t sqltext.Token) bool { return strings.Contains(t.Value(), "transaction_read_only") })
}

func drain(ctx context.Context, db *lease.DB, query string) error {
	rows, err := db.QueryContext(ctx, query)
	if err != nil {
		return err
	}
	for rows.Next() {
	}
	return cmp.Or(rows.Err(), rows.Close())
}
