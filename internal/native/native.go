// Package native holds what passes between leasepgx and the PostgreSQL backend, in pgx's own forms. The core between the two
// carries it without looking inside.
package native

import (
	"context"
	"strings"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"
)

// Request asks for a call in pgx's own forms. A query's rows then come as the server sent them: each row is one value, for
// [Unpack], and the columns' Native is a [*Shape].
type Request struct {
	// At most one of these is set. The request's text must then be the batch's script, or the COPY.
	Batch *Batch
	Copy  *Copy

	// The backend fills in the rest, unless the cache answers.
	Tag         pgconn.CommandTag
	Tagged      bool                         // Tag has been set
	Answered    bool                         // a query got so far that pgx would report a failure from its rows
	Description *pgconn.StatementDescription // for a check
}

// OfBackend implements [pool.Opaque].
func (*Request) OfBackend() {}

// Config is a pool's configuration, which nobody may change, and its way to listen.
type Config struct {
	cc     func() *pgx.ConnConfig
	listen Listener
}

// Listener subscribes to a channel.
type Listener func(ctx context.Context, channel string) (<-chan Notification, error)

// Notification is one that the server has sent, or the news that some may have been lost.
type Notification struct {
	Payload string
	Missed  bool // notifications may have been lost before this one, which has no payload
}

// NewConfig hides cc, and so its password, from anything that prints or encodes a pool's Info.
func NewConfig(cc *pgx.ConnConfig, listen Listener) *Config { return &Config{cc.Copy, listen} }

// Listen calls the pool's Listener.
func (c *Config) Listen(ctx context.Context, channel string) (<-chan Notification, error) {
	return c.listen(ctx, channel)
}

// Copy returns a copy of the configuration.
func (c *Config) Copy() *pgx.ConnConfig { return c.cc() }

// OfBackend implements [pool.Opaque].
func (*Config) OfBackend() {}

// Batch is queries that run together.
type Batch struct {
	*pgx.Batch
	prepared map[*pgx.QueuedQuery]bool

	Results    []Result // of those that succeeded
	Ran        bool     // all of them succeeded, so any failure is that of their commit
	Partial    *Result  // the rows that the next one gave before it failed, if it got so far
	Unprepared string   // the text that could not be prepared or given its arguments, if that is why none ran
}

// UsePrepared puts the text of a prepared statement in place of its name.
func (b *Batch) UsePrepared(q *pgx.QueuedQuery, text string) {
	if b.prepared == nil {
		b.prepared = map[*pgx.QueuedQuery]bool{}
	}
	b.prepared[q] = true
	q.SQL = text
}

// IsPrepared reports whether UsePrepared has been called for a query.
func (b *Batch) IsPrepared(q *pgx.QueuedQuery) bool { return b.prepared[q] }

// Script returns the batch's texts as one script, in which a text that follows itself stands once.
func (b *Batch) Script() string {
	var texts []string
	for _, q := range b.QueuedQueries {
		if len(texts) == 0 || texts[len(texts)-1] != q.SQL {
			texts = append(texts, q.SQL)
		}
	}
	return strings.Join(texts, "\n;")
}

// Result is one result of a batch.
type Result struct {
	*Shape
	Rows [][]byte // packed
	Tag  pgconn.CommandTag
}

// Copy is rows to be copied in.
type Copy struct {
	Table   pgx.Identifier
	Columns []string
	Source  pgx.CopyFromSource
	Count   int64
}
