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
func newHub(config *pgxpool.Config) *listen.Hub {
	config = config.Copy()
	return listen.New(func(ctx context.Context, handler pgconn.NotificationHandler) (*pgconn.PgConn, error) {
		own := config.Copy()
		own.ConnConfig.OnNotification = handler
		conn, err := connectorOf(own)(ctx)
		if err != nil {
			return nil, link.ConnectError(err)
		}
		return conn.PgConn(), nil
	})
}

func (p *Pool) listen(ctx context.Context, channel string) (<-chan native.Notification, error) {
	if p.cfg.TransactionPooling {
		return nil, listen.ErrPooled
	}
	return p.hub.Listen(ctx, channel)
}
