package main

import (
	"cmp"
	"context"
	"fmt"
	"log/slog"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/dblease/dblease/internal/connlimit"
	"github.com/dblease/dblease/lease"
	"github.com/dblease/dblease/pool/postgres"
)

func (c *checkup) postgres(ctx context.Context) error {
	var greeted uint32 // the process number that the server gave on connecting
	p, err := postgres.Open(ctx, c.cfg, postgres.Configure(func(config *pgxpool.Config) {
		config.MinConns = 0
		config.MinIdleConns = 0
		config.ConnConfig.DefaultQueryExecMode = pgx.QueryExecModeExec // prepares nothing that a pooler would keep
		config.AfterConnect = func(_ context.Context, conn *pgx.Conn) error {
			greeted = conn.PgConn().PID()
			return nil
		}
	}))
	if err != nil {
		return err
	}
	db := lease.New(p, lease.WithLogger(slog.New(slog.DiscardHandler))) // the advice says the same
	defer db.Close()
	c.cfg = db.Info().Config
	c.fact("TransactionPooling", fmt.Sprint(c.cfg.TransactionPooling))
	if err := c.roundTrip(ctx, db); err != nil {
		return err
	}
	for _, r := range db.Replicas() {
		if r.Problem == "" {
			c.fact("replica "+r.Name, fmt.Sprint("usable, behind by ", r.Lag.Round(time.Millisecond)))
		} else {
			c.fact("replica "+r.Name, "not usable")
			c.advise("The replica %s would answer no reads, because %s.", r.Name, r.Problem)
		}
	}
	var serving uint32
	if err := db.GetContext(ctx, &serving, "SELECT pg_backend_pid()"); err != nil {
		return err
	}
	pooler := serving != greeted
	if pooler && !c.cfg.TransactionPooling {
		c.advise("A pooler such as PgBouncer stands in front of the server. If its pool_mode is transaction, add " +
			"pgbouncer=true to the URL or set TransactionPooling; otherwise statements fail and state reaches other clients.")
	}
	limit, err := connlimit.Read(ctx, db)
	if err != nil {
		return err
	}
	total := c.cfg.Size * c.processes
	c.fact("connections", fmt.Sprintf("%d wanted, of %d that max_connections allows", total, limit))
	if total > limit && !pooler {
		c.advise("%d processes with pools of %d need %d connections, but max_connections allows %d. Lower "+
			"DATABASE_POOL_SIZE, or use PgBouncer.", c.processes, c.cfg.Size, total, limit)
	}
	return cmp.Or(c.serverSettings(ctx, db), c.doubts(ctx, db, p))
}

func (c *checkup) serverSettings(ctx context.Context, db *lease.DB) error {
	for _, s := range []struct{ name, bad, advice string }{
		{"server_version", "", ""},
		{"statement_timeout", "0", "a runaway statement with no deadline keeps its connection for ever"},
		{"lock_timeout", "0", "a wait for a lock never ends in Busy; DATABASE_BUSY_TIMEOUT_MS is only for SQLite"},
		{"idle_in_transaction_session_timeout", "0", "a stalled process can keep its locks for ever"},
		{"idle_session_timeout", "", ""},
		{"fsync", "off", "a power loss can corrupt the database"},
		{"synchronous_commit", "off", "a crash can lose acknowledged writes"},
		{"transaction_read_only", "on", "writes will fail; with several hosts, add target_session_attrs=read-write"},
	} {
		var value string
		if err := db.GetContext(ctx, &value, "SELECT coalesce(current_setting($1, true), 'none')", s.name); err != nil {
			return err
		}
		c.fact(s.name, value)
		if value == s.bad {
			c.advise("%s is %s, so %s.", s.name, value, s.advice)
		}
	}
	return nil
}
