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
	return cmp.Or(c.serverSettings(ctx, db), c.rowSecurity(ctx, db), c.doubts(ctx, db, p))
}

// rowSecurity says whether policies bind the role with which a context that has no tenant runs.
func (c *checkup) rowSecurity(ctx context.Context, db *lease.DB) error {
	type role struct {
		Name    string
		Exempt  bool
		Skipped int // the tables whose policies do not bind it
		Example string
	}
	r, err := lease.Get[role](ctx, db, `SELECT current_user::text AS name,
		(SELECT rolsuper OR rolbypassrls FROM pg_catalog.pg_roles WHERE rolname = current_user) AS exempt,
		count(*) AS skipped, coalesce(min(oid::regclass::text), '') AS example
		FROM pg_catalog.pg_class WHERE relrowsecurity AND NOT pg_catalog.row_security_active(oid)`)
	if err != nil {
		return err
	}
	why := "owns them, and they lack FORCE ROW LEVEL SECURITY"
	switch {
	case r.Exempt:
		why = "is a superuser or has BYPASSRLS"
		c.fact("row-level security", fmt.Sprintf("skipped, since the role %q %s", r.Name, why))
	case r.Skipped > 0:
		c.fact("row-level security", fmt.Sprintf("skipped on the tables that the role %q owns", r.Name))
	default:
		c.fact("row-level security", fmt.Sprintf("binds the role %q", r.Name))
	}
	if r.Skipped > 0 {
		c.advise("The role %q skips row-level security on %d of the tables that have it, such as %q, because it %s. A statement with no "+
			"tenant would see every tenant's rows. Connect as another role, or have WithSettings refuse a context with no tenant.",
			r.Name, r.Skipped, r.Example, why)
	}
	return nil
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
