package postgres

import (
	"context"
	"sync/atomic"
	"time"

	"github.com/jackc/pgx/v5/pgconn"

	"github.com/dblease/dblease/pool"
)

// roundTrip knows how long the server's fastest answer takes. Each new connection measures that, and any statement may show it to be
// less. Goroutines may share it, and a race costs only a measurement.
type roundTrip struct {
	least    atomic.Int64 // a time.Duration
	measured atomic.Int64 // when a new connection last replaced it, in Unix seconds
}

// measure times a ping. A longer time than the known one counts only once a minute, since a busy moment may be its cause.
func (r *roundTrip) measure(ctx context.Context, pg *pgconn.PgConn) error {
	began := time.Now()
	if err := pg.Ping(ctx); err != nil {
		return err
	}
	took := time.Since(began)
	if began.Unix()-r.measured.Load() > 60 {
		r.measured.Store(began.Unix())
		r.least.Store(int64(took))
	}
	r.note(took)
	return nil
}

// note follows a call that has made at least one round trip.
func (r *roundTrip) note(took time.Duration) {
	if int64(took) < r.least.Load() {
		r.least.Store(int64(took))
	}
}

func (r *roundTrip) slowAfter() time.Duration {
	return max(4*time.Duration(r.least.Load()), pool.MinSlowAfter)
}
