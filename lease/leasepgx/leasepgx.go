// Package leasepgx gives a [lease.DB] on PostgreSQL the methods of pgxpool.Pool, with pgx's own types.
//
//	db, err := dblease.OpenEnv(ctx)
//	pool, err := leasepgx.New(db)
//	queries := store.New(pool) // from sqlc, for pgx/v5
//
// Its statements use the lease, the cache, the tenant and the InTx in their context, as those of the lease.DB do.
package leasepgx

import (
	"context"
	"fmt"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"

	"github.com/dblease/dblease/internal/dburl"
	"github.com/dblease/dblease/internal/native"
	"github.com/dblease/dblease/lease"
	"github.com/dblease/dblease/lease/internal/bridge"
	"github.com/dblease/dblease/pool"
)

// DB stands where a *pgxpool.Pool stood. Goroutines may share it.
type DB struct {
	statements
	leased *lease.DB
}

// statements has the methods that a DB and a transaction share.
type statements struct {
	core    bridge.Direct
	offline *offline
	tx      *tx // nil for a DB
}

// New fails unless db is on PostgreSQL. Closing db closes both.
func New(db *lease.DB) (*DB, error) {
	if backend := db.Info().Backend; backend != dburl.Postgres {
		return nil, fmt.Errorf("dblease: leasepgx needs PostgreSQL, but DATABASE_URL is for %s", backend)
	}
	config := db.Info().Native.(*native.Config)
	return &DB{statements{core: bridge.DirectOf(db.SQL()), offline: &offline{config: config}}, db}, nil
}

// Close closes the lease.DB. Like pgxpool's it returns nothing, so it logs a failure.
func (db *DB) Close() {
	if err := db.leased.Close(); err != nil {
		db.leased.Logger().Warn("dblease: the pool did not close cleanly", "error", err)
	}
}

// Exec is pgxpool.Pool's Exec.
func (s statements) Exec(ctx context.Context, sql string, arguments ...any) (pgconn.CommandTag, error) {
	var asked native.Request
	_, err := s.send(ctx, bridge.Request{Form: pool.Exec, SQL: sql, Args: arguments, Native: &asked})
	return asked.Tag, err
}

// send makes a request, in the transaction if there is one.
func (s statements) send(ctx context.Context, r bridge.Request) (bridge.Cursor, error) {
	if text, ok := s.tx.resolve(r.SQL); ok && r.Form <= pool.Query {
		r.SQL = text
		r.Prepared = true
	}
	cursor, err := s.core.Send(ctx, s.tx.levelOf(), r)
	return cursor, s.tx.explain(err)
}

// inTx reports whether a call with the context would run in a transaction.
func (s statements) inTx(ctx context.Context) bool { return s.tx != nil || s.core.InTx(ctx) }

// Query is pgxpool.Pool's Query. The rows' Conn is nil, since their connection may have moved on.
func (s statements) Query(ctx context.Context, sql string, args ...any) (pgx.Rows, error) {
	r := new(rows)
	source, err := s.send(ctx, bridge.Request{Form: pool.Query, SQL: sql, Args: args, Native: &r.asked})
	switch {
	case err == nil:
		r.source = source
		r.shape = source.Columns().Native.(*native.Shape)
	case r.asked.Answered:
		r.source = &packedRows{failure: err}
	default:
		return failedRows(err), err
	}
	return r, nil
}

// QueryRow is pgxpool.Pool's QueryRow.
func (s statements) QueryRow(ctx context.Context, sql string, args ...any) pgx.Row {
	r, _ := s.Query(ctx, sql, args...) // the error comes with the rows
	return (*row)(r.(*rows))
}

// CopyFrom is pgxpool.Pool's CopyFrom. rowSrc runs during the lease's turn, so it must not run statements on that lease.
func (s statements) CopyFrom(ctx context.Context, tableName pgx.Identifier, columnNames []string, rowSrc pgx.CopyFromSource) (int64, error) {
	request := &native.Copy{Table: tableName, Columns: columnNames, Source: rowSrc}
	_, err := s.send(ctx, bridge.Request{SQL: "COPY " + tableName.Sanitize() + " FROM STDIN", Native: &native.Request{Copy: request}})
	if err != nil {
		return 0, err
	}
	return request.Count, nil
}

// Ping checks that the server answers.
func (db *DB) Ping(ctx context.Context) error {
	_, err := db.Exec(ctx, "-- ping")
	return err
}
