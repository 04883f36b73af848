package postgres

import (
	"context"

	"github.com/jackc/pgx/v5/pgconn"
	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/dblease/dblease/internal/native"
	"github.com/dblease/dblease/pool/postgres/internal/link"
	"github.com/dblease/dblease/pool/postgres/internal/listen"
)

// newHub returns the hub for a pool's subscribers. config must not have this package's hooks yet.
func (p *common) newHub(config *pgxpool.Config) *listen.Hub {
	config = config.Copy()
	return listen.New(listen.Server{
		Connect: func(ctx context.Context, handler pgconn.NotificationHandler) (*pgconn.PgConn, error) {
			own := config.Copy()
			own.ConnConfig.OnNotification = handler
			conn, err := connectorOf(own)(ctx)
			if err != nil {
				return nil, link.ConnectError(err)
			}
			return conn.PgConn(), nil
		},
		Exec: func(ctx context.Context, sql string) error {
			ctx, cancel := context.WithTimeout(ctx, patience(p.cfg))
			defer cancel()
			return p.borrow(ctx, func(l *link.Link) error { return l.Pg.Exec(ctx, sql).Close() })
		},
	})
}

func (p *Pool) listen(ctx context.Context, channel string) (<-chan native.Notification, error) {
	if p.cfg.TransactionPooling {
		return nil, listen.ErrPooled
	}
	return p.hub.Listen(ctx, channel)
}
