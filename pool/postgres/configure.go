package postgres

import (
	"context"
	"fmt"
	"net"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"
	"github.com/jackc/pgx/v5/pgconn/ctxwatch"
	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/dblease/dblease/pool"
	"github.com/dblease/dblease/pool/postgres/internal/link"
	"github.com/dblease/dblease/pool/postgres/internal/loan"
)

// setDefaults makes the settings that Configure may change.
func setDefaults(config *pgxpool.Config, cfg pool.Config) {
	config.MaxConns = int32(cfg.Size)
	config.PingTimeout = patience(cfg)
	cc := config.ConnConfig
	if cc.ConnectTimeout <= 0 {
		cc.ConnectTimeout = patience(cfg) / time.Duration(countHosts(cc)) // a silent one must leave time for the next
	}
	// pgx's default closes the connection.
	cc.BuildContextWatcherHandler = func(pg *pgconn.PgConn) ctxwatch.Handler { return &link.Of(pg).Canceller }
	dialer := &net.Dialer{
		Timeout:         cc.ConnectTimeout,
		KeepAliveConfig: net.KeepAliveConfig{Enable: true, Idle: 15 * time.Second, Interval: 5 * time.Second, Count: 3},
	}
	cc.DialFunc = dialer.DialContext
	if cfg.TransactionPooling {
		cc.DefaultQueryExecMode = pgx.QueryExecModeCacheDescribe
	}
}

func countHosts(cc *pgx.ConnConfig) int {
	hosts := map[string]bool{fmt.Sprint(cc.Host, ":", cc.Port): true}
	for _, f := range cc.Fallbacks { // a host may be there twice, with and without TLS
		hosts[fmt.Sprint(f.Host, ":", f.Port)] = true
	}
	return len(hosts)
}

// connectorOf returns a function that makes a plain connection outside the pool.
func connectorOf(config *pgxpool.Config) func(context.Context) (*pgx.Conn, error) {
	plain, beforeConnect := config.ConnConfig.Copy(), config.BeforeConnect
	plain.Tracer = nil
	plain.BuildContextWatcherHandler = func(pg *pgconn.PgConn) ctxwatch.Handler {
		return &pgconn.DeadlineContextWatcherHandler{Conn: pg.Conn()}
	}
	return func(ctx context.Context) (*pgx.Conn, error) {
		cc := plain.Copy()
		if beforeConnect != nil {
			if err := beforeConnect(ctx, cc); err != nil {
				return nil, err
			}
		}
		return pgx.ConnectConfig(ctx, cc)
	}
}

// installHooks wraps the user's hooks in this package's own.
func (p *common) installHooks(config *pgxpool.Config) {
	beforeConnect, beforeClose, onNotice := config.BeforeConnect, config.BeforeClose, config.ConnConfig.OnNotice
	config.ConnConfig.OnNotice = func(pg *pgconn.PgConn, notice *pgconn.Notice) {
		switch notice.Routine {
		case "BeginTransactionBlock":
			loan.Of(pg).NoteBegin()
		case "SyncRepWaitForLSN":
			link.Of(pg).Unacked = true
		}
		if onNotice != nil {
			onNotice(pg, notice)
		}
	}
	config.BeforeConnect = func(ctx context.Context, cc *pgx.ConnConfig) (err error) {
		if beforeConnect != nil {
			err = beforeConnect(ctx, cc)
		}
		link.WatchTraffic(cc)
		cc.Tracer = loan.NewTracer(cc.Tracer)
		return err
	}
	config.AfterConnect = func(ctx context.Context, conn *pgx.Conn) error { return p.adopt(ctx, conn, config.ConnConfig) }
	config.BeforeClose = func(conn *pgx.Conn) {
		if p.standby != nil {
			p.standby.Untrack(conn.PgConn())
		}
		if beforeClose != nil {
			beforeClose(conn)
		}
		if conn.IsClosed() {
			_ = conn.PgConn().Conn().Close() // or pgx keeps the slot for 15 s, waiting for a silent server
		}
	}
}
