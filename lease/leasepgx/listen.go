package leasepgx

import (
	"context"

	"github.com/dblease/dblease/internal/native"
)

// Notification is what [DB.Listen] delivers. Its field Payload is the text that was sent. If its field Missed is set, it has no payload,
// and notifications may have been lost before it: read again whatever they tell you about.
type Notification = native.Notification

// Listen returns the notifications of a PostgreSQL channel, once the server listens. The name is taken exactly, as pg_notify takes it.
// The Go channel closes when ctx ends or the DB is closed.
//
// All subscribers share one connection outside the pool, which is made again if it fails. After that they get a Missed, and so does one
// that falls 1,024 notifications behind. Listen is refused behind a transaction pooler.
func (db *DB) Listen(ctx context.Context, channel string) (<-chan Notification, error) {
	return db.offline.config.Listen(ctx, channel)
}
