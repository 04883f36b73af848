package main

import (
	"cmp"
	"context"
	"errors"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/dblease/dblease/internal/testdb"
	"github.com/dblease/dblease/lease"
	"github.com/dblease/dblease/lease/leasepgx"
	"github.com/dblease/dblease/pool"
)

// trips compares work whose cost is round trips, on loopback and through a proxy that delays each answer by 1 ms.
func (s *suite) trips(direct string) {
	proxy, closeProxy, err := testdb.NewProxy(direct, time.Millisecond)
	check(err)
	defer closeProxy()
	s.countFanOutTrips(direct)
	for _, way := range [][2]string{{"on loopback", direct}, {"at 1 ms", proxy.URL}} {
		settings := map[string]string{"app.tenant": "7"}
		plain, conns := open(pool.Config{URL: way[1]}), openPgx(way[1])
		tenants := open(pool.Config{URL: way[1]}, lease.WithSettings(func(context.Context) (map[string]string, error) { return settings, nil }))
		transaction := func(db pgxHandle) work {
			return func(ctx context.Context, n int) error {
				return pgx.BeginFunc(ctx, db, func(tx pgx.Tx) error {
					_, err := tx.Exec(ctx, writeSQL, n%tableRows)
					return cmp.Or(err, pgxStore(tx).point(ctx, n))
				})
			}
		}
		threeReads := func(db pgxHandle) work {
			point := pgxStore(db).point
			return func(ctx context.Context, n int) error { return cmp.Or(point(ctx, n), point(ctx, n+1), point(ctx, n+2)) }
		}
		s.row("PostgreSQL transaction of two statements, "+way[0],
			entrant{name: "leasepgx", work: leased(plain, transaction(must(leasepgx.New(plain))))}, entrant{name: "pgxpool", work: transaction(conns)})
		s.row("PostgreSQL tenant's page of three reads, "+way[0],
			entrant{name: "WithSettings", work: leased(tenants, threeReads(must(leasepgx.New(tenants))))},
			entrant{name: "pgxpool", work: func(ctx context.Context, n int) error {
				return pgx.BeginFunc(ctx, conns, func(tx pgx.Tx) error {
					_, err := tx.Exec(ctx, "SELECT set_config('app.tenant', $1, true)", "7")
					return cmp.Or(err, threeReads(tx)(ctx, n))
				})
			}})
		s.fanOut(way[0], plain, conns)
		conns.Close()
		check(errors.Join(plain.Close(), tenants.Close()))
	}
}

// pgxHandle is what pgx's pool, its transactions and leasepgx have in common.
type pgxHandle interface {
	QueryRow(context.Context, string, ...any) pgx.Row
	Begin(context.Context) (pgx.Tx, error)
}

func pgxStore(db pgxHandle) store {
	return store{point: func(ctx context.Context, n int) error {
		var it item
		return db.QueryRow(ctx, pointSQL, n%tableRows).Scan(&it.ID, &it.Name, &it.Email, &it.Score)
	}}
}
