package main

import (
	"context"
	"fmt"

	"github.com/jackc/pgx/v5/pgxpool"
	_ "github.com/jackc/pgx/v5/stdlib"

	"github.com/dblease/dblease/internal/testdb"
	"github.com/dblease/dblease/lease/leasepgx"
	"github.com/dblease/dblease/pool"
)

func openPgx(url string) *pgxpool.Pool {
	return must(pgxpool.New(context.Background(), fmt.Sprint(url, "&pool_max_conns=", poolSize)))
}

func (s *suite) postgres() {
	server := must(testdb.NewServer())
	defer server.Close()
	db, conns, std := open(pool.Config{URL: server.URL()}), openPgx(server.URL()), sized("pgx", server.URL(), poolSize)
	defer db.Close()
	defer conns.Close()
	defer std.Close()
	db.MustExec(fill + "; ANALYZE")
	ours, stdlib := sqlxStore(db), sqlxStore(std)
	native, ourNative := pgxStore(conns), pgxStore(must(leasepgx.New(db)))
	s.row("PostgreSQL point read", entrant{name: "dblease", work: leased(db, ours.point)},
		entrant{name: "pgxpool", work: native.point}, entrant{name: "sqlx over stdlib", work: stdlib.point})
	s.row("PostgreSQL page", entrant{name: "dblease", work: ours.page(0, db.Middleware)},
		entrant{name: "pgxpool", work: native.page(0, nil)}, entrant{name: "sqlx over stdlib", work: stdlib.page(0, nil)})
	s.row("PostgreSQL bridge", entrant{name: "dblease", work: leased(db, scanRow(db.DB))},
		entrant{name: "sqlx over stdlib", work: scanRow(std)})
	s.row("PostgreSQL leasepgx point read", entrant{name: "leasepgx", work: leased(db, ourNative.point)}, entrant{name: "pgxpool", work: native.point})
	s.row("PostgreSQL leasepgx page", entrant{name: "leasepgx", work: ourNative.page(0, db.Middleware)},
		entrant{name: "pgxpool", work: native.page(0, nil)})
	s.trips(server.URL())
}
