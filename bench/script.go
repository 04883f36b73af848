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

// Script is a request that sends the statements of text in order and reads all their rows. It holds its lease for think
// after the first. Unless allowWrites is set, a statement that writes is refused, and the connections are read-only so
// that no function can write either.
func Script(text string, allowWrites bool, think time.Duration) Workload {
	return Workload{
		adjust: func(info pool.Info, cfg *pool.Config) error {
			if !allowWrites && !info.Config.TransactionPooling {
				readOnly := "PRAGMA query_only = on"
				if info.Backend == dburl.Postgres {
					readOnly = "SET default_transaction_read_only = on"
				}
				cfg.OnConnect = append(slices.Clip(cfg.OnConnect), readOnly)
			}
			return within("think", think, 0, maxThink)
		},
		start: func(_ context.Context, db *lease.DB) (running, error) {
			statements, err := split(text, db.Info(), allowWrites)
			send := func(ctx context.Context) error {
				for i, statement := range statements {
					if err := drain(ctx, db, statement); err != nil {
						return fmt.Errorf("statement %d of the script: %w", i+1, err)
					}
					if i == 0 {
						pause(ctx, think)
					}
				}
				return nil
			}
			if !allowWrites && db.Info().Config.TransactionPooling { // no setting outlasts a transaction there
				return running{request: func(ctx context.Context, _ int) error {
					return db.InTx(ctx, &sql.TxOptions{ReadOnly: true}, send)
				}}, err
			}
			return running{request: cachedRun(db, send)}, err
		},
	}
}

func split(text string, info pool.Info, allowWrites bool) ([]string, error) {
	dialect := sqltext.SQLite
	if info.Backend == dburl.Postgres {
		dialect = sqltext.Postgres
	}
	var statements []string
	inTx := false
	for s := range dialect.Statements(strings.ReplaceAll(text, "\r\n", "\n")) {
		statements = append(statements, s.Text)
		v := classify.Text(dialect, s.Text)
		// With no read-only setting underneath, a COMMIT would let the rest of the script write.
		escapes := v.Class.Has(pool.Boundary) && info.Config.TransactionPooling
		if !allowWrites && (mayWrite(v, s.Tokens) || escapes) {
			return nil, fmt.Errorf("dblease: %w at statement %d, %s", ErrScriptWrites, len(statements), info.Mask(s.Text))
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
