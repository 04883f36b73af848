package jobs

import (
	"bytes"
	"context"
	"crypto/sha256"
	"encoding/json"
	"errors"
	"fmt"
	"math"
	"time"
	"unicode/utf8"

	"github.com/jmoiron/sqlx"
)

const (
	maxArgs         = 1 << 20
	maxCarried      = 8 << 10
	defaultAttempts = 20
)

// Option adjusts one job.
type Option func(*options)

type options struct {
	*batch
	unique *string
}

// After makes the job wait for d.
func After(d time.Duration) Option { return func(o *options) { o.delay = max(d, 0) } }

// At makes the job wait until t. A database queue goes by the database's clock.
func At(t time.Time) Option { return func(o *options) { o.at = t } }

// MaxAttempts sets how often the job is tried before it is kept as failed. The default is 20.
func MaxAttempts(n int) Option { return func(o *options) { o.attempts = n } }

// Priority ranks the job among those that are due: a higher one goes first. The default is 0.
func Priority(n int) Option { return func(o *options) { o.priority = n } }

// Unique adds no job while one of this kind and key, for which [Runner.Carry] saved the same value, waits for its first run. That is
// no error. The job that waits keeps its own arguments and options, and does not start until the transaction of the duplicate has ended.
func Unique(key string) Option { return func(o *options) { o.unique = &key } }

// ID stores the job's ID in into. If [Unique] drops the job, that is the ID of the one that waits. It cannot be used with [In], or with
// EnqueueMany.
func ID(into *int64) Option { return func(o *options) { o.id = into } }

// In adds the job as part of tx, such as a *sql.Tx on the queue's database. Only a database queue accepts it. Runners find the
// job within their PollInterval of the commit.
func In(tx sqlx.ExecerContext) Option { return func(o *options) { o.tx = tx } }

// Enqueue adds a job, whose arguments may take 1 MiB as JSON. Inside InTx the job exists only if the transaction commits. It is then
// written as the transaction's tenant, so ctx may name another one for [Runner.Carry] to save.
func (k *Kind[T]) Enqueue(ctx context.Context, args T, opts ...Option) error {
	o := k.options(ctx, opts)
	if o.id != nil && o.tx != nil {
		return fmt.Errorf("dblease: the job %q has both the options ID and In; use InTx in place of In", k.name)
	}
	return k.enqueue(ctx, []T{args}, o)
}

// EnqueueMany adds a job for each of args, in order. It adds all or none. With [Unique], all but the first are duplicates.
func (k *Kind[T]) EnqueueMany(ctx context.Context, args []T, opts ...Option) error {
	o := k.options(ctx, opts)
	if o.id != nil {
		return fmt.Errorf("dblease: EnqueueMany of the job %q has the option ID, which is only for Enqueue", k.name)
	}
	return k.enqueue(ctx, args, o)
}

func (k *Kind[T]) options(ctx context.Context, opts []Option) options {
	o := options{batch: &batch{kind: k.name, attempts: defaultAttempts}}
	for _, opt := range opts {
		opt(&o)
	}
	setUp := k.runner.registered()
	if setUp.save != nil {
		o.carried = setUp.save(ctx)
	}
	if setUp.saveTrace != nil {
		o.trace = setUp.saveTrace(ctx)
	}
	return o
}

func (k *Kind[T]) enqueue(ctx context.Context, args []T, o options) (err error) {
	switch {
	case k.err != nil:
		return k.err
	case o.attempts < 1:
		return fmt.Errorf("dblease: MaxAttempts is %d for the job %q; want 1 or more", o.attempts, k.name)
	case len(o.carried) > maxCarried || !isText(o.carried):
		return fmt.Errorf("dblease: Carry's save returned %d bytes for the job %q; want at most 8 KiB of UTF-8 with no NUL", len(o.carried), k.name)
	case len(o.trace) > maxCarried || !isText(o.trace):
		return fmt.Errorf("dblease: SaveTrace's save returned %d bytes for the job %q; want at most 8 KiB of UTF-8 with no NUL", len(o.trace), k.name)
	case len(args) == 0:
		return nil
	}
	o.args = make([]string, len(args))
	for i := range args {
		o.args[i], err = k.encode(args[i])
		if err != nil {
			return err
		}
	}
	o.attempts = min(o.attempts, math.MaxInt32-1)
	if o.unique != nil {
		o.args = o.args[:1]
		o.key = uniqueKey(k.name, *o.unique)
	}
	return k.runner.queue.add(ctx, k.runner.db, *o.batch)
}

// uniqueKey has a fixed length, so that any key fits an index. A schedule's has no kind.
func uniqueKey(kind, key string) string {
	return fmt.Sprintf("%x", sha256.Sum256([]byte(kind+"\x00"+key)))
}

func (k *Kind[T]) encode(args T) (string, error) {
	data, err := json.Marshal(args)
	switch {
	case err != nil:
	case len(data) > maxArgs:
		err = fmt.Errorf("they take %d bytes as JSON, and the limit is 1 MiB; store the data and pass its key", len(data))
	case !utf8.Valid(data), bytes.Contains(data, []byte(`\ufffd`)) && !survives[T](data):
		err = errors.New("a string is not valid UTF-8; use []byte")
	}
	if err != nil {
		return "", fmt.Errorf("dblease: the arguments of the job %q are refused: %w", k.name, err)
	}
	return string(data), nil
}

// survives reports whether no bytes were dropped in the making of data. Marshal writes the escape \ufffd for each byte that it
// drops, but never for that character itself. So such an escape is gone after a round trip, while one in raw JSON stays.
func survives[T any](data []byte) bool {
	var decoded T
	if json.Unmarshal(data, &decoded) != nil { // the job has another idea of its arguments than their sender
		return false
	}
	again, err := json.Marshal(decoded)
	return err == nil && bytes.Count(again, []byte(`\ufffd`)) == bytes.Count(data, []byte(`\ufffd`))
}
