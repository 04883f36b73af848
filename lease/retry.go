package lease

import (
	"context"
	"database/sql"
	"errors"
	"fmt"
	"math/rand/v2"
	"time"

	dberrors "github.com/dblease/dblease/errors"
	"github.com/dblease/dblease/lease/internal/core"
)

// The pause before a retry is random, below a bound that doubles from firstPause to longestPause.
const (
	mostAttempts = 20
	firstPause   = 4 * time.Millisecond
	longestPause = 250 * time.Millisecond
)

// RetryTx is [DB.InTx], but it runs fn again after a failure that left nothing applied and may pass: Busy, which includes
// a serialization failure and a deadlock, an unreachable server, or a connection lost before the commit. So fn must be safe
// to run several times. The hooks of a failed attempt behave as for any rollback.
//
// It makes at most 20 attempts, with pauses of up to 250 ms in which an unpinned lease holds no connection. It never
// repeats after ErrOutcomeUnknown, nor after ConnectionTimeout or a Busy that was shed, which would add to overload. Inside
// another transaction it runs fn once, and leaves the retry to the outermost.
func (db *DB) RetryTx(ctx context.Context, opts *sql.TxOptions, fn func(context.Context) error) error {
	outer := db.targetOf(ctx)
	for attempt, bound := 1, firstPause; ; attempt, bound = attempt+1, min(2*bound, longestPause) {
		var tx *core.Tx
		err := db.InTx(ctx, opts, func(ctx context.Context) error {
			tx = db.targetOf(ctx).tx
			return fn(ctx)
		})
		mayPass := dberrors.Retryable(err) || err != nil && tx != nil && tx.Lost() && !errors.Is(err, dberrors.ErrOutcomeUnknown)
		if !mayPass || showsOverload(err) || outer.tx != nil || attempt == mostAttempts {
			return err
		}
		db.Yield(ctx)
		select {
		case <-time.After(bound/2 + rand.N(bound/2)):
		case <-ctx.Done():
			return fmt.Errorf("%w, while waiting to repeat a transaction that failed with: %w", ctx.Err(), err)
		}
	}
}

func showsOverload(err error) bool {
	busy, ok := errors.AsType[*dberrors.Busy](err)
	return ok && busy.Shed || errors.Is(err, dberrors.ErrConnectionTimeout)
}
