package conformance

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"sync"
	"testing"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"
	"github.com/jackc/pgx/v5/pgtype"
	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	dberrors "github.com/dblease/dblease/errors"
	"github.com/dblease/dblease/internal/testdb"
	"github.com/dblease/dblease/lease"
	"github.com/dblease/dblease/lease/leasepgx"
	"github.com/dblease/dblease/pool"
	"github.com/dblease/dblease/pool/postgres"
)

func (f *fixture) pgx() *leasepgx.DB {
	db, err := leasepgx.New(f.DB)
	require.NoError(f.t, err)
	return db
}

// pgxPool is what a leasepgx.DB and a pgxpool.Pool have in common.
type pgxPool interface {
	Exec(context.Context, string, ...any) (pgconn.CommandTag, error)
	Query(context.Context, string, ...any) (pgx.Rows, error)
	QueryRow(context.Context, string, ...any) pgx.Row
	SendBatch(context.Context, *pgx.Batch) pgx.BatchResults
	CopyFrom(context.Context, pgx.Identifier, []string, pgx.CopyFromSource) (int64, error)
	Begin(context.Context) (pgx.Tx, error)
	BeginTx(context.Context, pgx.TxOptions) (pgx.Tx, error)
	Ping(context.Context) error
}

// exercise uses a pool in many ways, and returns all that it saw.
func exercise(ctx context.Context, db pgxPool) (seen []string) {
	see := func(values ...any) {
		for i, v := range values {
			if err, ok := v.(error); ok {
				values[i] = fmt.Sprint("error ", dberrors.Code(err), errors.Is(err, pgx.ErrNoRows), errors.Is(err, pgx.ErrTxClosed))
			}
		}
		seen = append(seen, fmt.Sprintf("%v", values))
	}
	query := func(on interface {
		Query(context.Context, string, ...any) (pgx.Rows, error)
	}, sql string, args ...any,
	) {
		rows, _ := on.Query(ctx, sql, args...)
		all, err := pgx.CollectRows(rows, pgx.RowToMap)
		see(fmt.Sprintf("%#v", all), rows.CommandTag(), err)
	}
	see(db.Ping(ctx))
	for range 2 { // the second time from the cache
		query(db, `SELECT ARRAY[1, NULL] a, int4range(1, 5) b, '1 day'::interval c, '{"a": [1]}'::jsonb d, ''::bytea e, NULL::text f,
			'ok'::mood g, ARRAY['ok'::mood] h, '10.0.0.0/8'::cidr::text i, ROW(1, 'a') j, point(1, 2) k, '2024-01-02'::date l`)
		query(db, "SELECT FROM users")
		query(db, "SELECT * FROM users WHERE id = ANY (@ids) ORDER BY id", pgx.NamedArgs{"ids": []int{1, 3}})
		query(db, "SELECT id FROM users WHERE id = $1", pgx.QueryExecModeSimpleProtocol, 2)
		query(db, "SELECT 1 / (3 - id) FROM users")
		query(db, "SELECT $1::int")
		var number pgtype.Numeric
		var moods []string
		see(db.QueryRow(ctx, "SELECT 1.50, ARRAY['ok'::mood], 1").Scan(&number, &moods, nil), number.Int, number.Exp, moods)
		see(db.QueryRow(ctx, nameOf, 99).Scan(new(string)), db.QueryRow(ctx, nameOf, 1).Scan(new(int)), db.QueryRow(ctx, nameOf, 1).Scan())
		rows, _ := db.Query(ctx, "SELECT * FROM users ORDER BY id")
		see(pgx.CollectRows(rows, pgx.RowToStructByName[user]))
	}
	see(db.Exec(ctx, rename, "x", 1))
	see(db.Exec(ctx, "SELECT 1; DELETE FROM users WHERE id = 3"))
	see(db.Exec(ctx, addUser, "bob"))
	query(db, addUser+" RETURNING name", "di")
	see(db.CopyFrom(ctx, pgx.Identifier{"users"}, []string{"name"}, pgx.CopyFromRows([][]any{{"c1"}, {"c2"}})))
	see(db.Exec(ctx, "CREATE TABLE copies (n int)"))
	for _, change := range []string{"n TYPE int8", "n TYPE int2"} {
		see(db.CopyFrom(ctx, pgx.Identifier{"copies"}, []string{"n"}, pgx.CopyFromRows([][]any{{1}})))
		if _, ours := db.(*leasepgx.DB); ours { // pgx itself would go on with the old type
			_, _ = db.Exec(ctx, "ALTER TABLE copies ALTER "+change)
		}
	}
	for _, last := range []string{"b2", "bob"} {
		var b pgx.Batch
		b.Queue(addUser, "b1"+last)
		b.Queue(count).QueryRow(func(row pgx.Row) error { var n int; err := row.Scan(&n); see(n); return err })
		b.Queue(addUser, last).Exec(func(tag pgconn.CommandTag) error { see(tag); return nil })
		results := db.SendBatch(ctx, &b)
		see(results.Exec())
		see(results.Close(), results.Close(), db.SendBatch(ctx, &pgx.Batch{}).Close())
	}
	var b pgx.Batch
	b.BeginTx(pgx.TxOptions{IsoLevel: pgx.Serializable})
	b.Queue(addUser, "undone")
	results := db.SendBatch(ctx, &b)
	see(results.Close())
	query(results.Tx(), "SHOW transaction_isolation")
	see(results.Tx().Rollback(ctx), results.Tx().Commit(ctx))

	begun, cancel := context.WithCancel(ctx)
	tx, err := db.BeginTx(begun, pgx.TxOptions{IsoLevel: pgx.RepeatableRead, DeferrableMode: pgx.Deferrable})
	cancel()
	query(tx, "SELECT current_setting('transaction_isolation') a, current_setting('transaction_deferrable') b")
	see(err, pgx.BeginFunc(ctx, tx, func(tx pgx.Tx) error { _, err := tx.Exec(ctx, addUser, "bob"); return err }))
	description, err := tx.Prepare(ctx, "add", addUser)
	see(description.Name, description.ParamOIDs, err)
	see(tx.Exec(ctx, "add", "prepared"))
	see(tx.Commit(ctx), tx.Rollback(ctx))
	see(pgx.BeginFunc(ctx, db, func(tx pgx.Tx) error {
		objects := tx.LargeObjects()
		see(tx.Conn().PgConn().TxStatus())
		see(objects.Create(ctx, 77_000))
		return errUndo
	}))
	query(db, "SELECT name, (SELECT count(*) FROM pg_largeobject_metadata) FROM users ORDER BY name")
	return seen
}

func TestLeasepgxCannotBeToldFromPgxpool(t *testing.T) {
	t.Parallel()
	database := func() string {
		f := open(t, testdb.Postgres, pool.Config{})
		f.MustExec("CREATE TYPE mood AS ENUM ('ok')")
		return f.url
	}
	config, err := pgxpool.ParseConfig(database())
	require.NoError(t, err)
	registerMood(config)
	plain, err := pgxpool.NewWithConfig(t.Context(), config)
	require.NoError(t, err)
	defer plain.Close()
	want := exercise(t.Context(), plain)
	for _, leased := range []bool{true, false} {
		p, err := postgres.Open(t.Context(), pool.Config{URL: database(), Size: 1}, postgres.Configure(registerMood))
		require.NoError(t, err)
		f := &fixture{DB: lease.New(p), t: t}
		if leased {
			f.request(func(ctx context.Context) { require.Equal(t, want, exercise(ctx, f.pgx())) })
		} else {
			require.Equal(t, want, exercise(t.Context(), f.pgx()))
		}
		require.Equal(t, leased, f.LeaseStats().CacheHits > 0)
		require.NoError(t, f.Close())
	}
}

func TestLeasepgxKeepsThePromises(t *testing.T) {
	t.Parallel()
	f := open(t, testdb.Postgres, pool.Config{Size: 1}, withSettings())
	db := f.pgx()
	read := func(t *testing.T, ctx context.Context, query string) (text string) {
		require.NoError(t, db.QueryRow(ctx, query).Scan(&text))
		return text
	}
	const counted = "SELECT count(*)::text FROM users"
	f.subtest("each side sees the other's writes, and nothing pins", func(t *testing.T, ctx context.Context) {
		for i, write := range []func(){
			func() { f.MustExec(addUser, "a") },
			func() { _, _ = db.Exec(t.Context(), addUser, "b") },
			func() {
				_, _ = db.CopyFrom(t.Context(), pgx.Identifier{"users"}, []string{"name"}, pgx.CopyFromRows([][]any{{"c"}}))
			},
			func() {
				var b pgx.Batch
				b.Queue(count)
				b.Queue(addUser, "d")
				_ = db.SendBatch(t.Context(), &b).Close()
			},
		} {
			write()
			for range 2 {
				require.Equal(t, fmt.Sprint(4+i, " ", 4+i), read(t, ctx, counted)+" "+f.text(ctx, counted))
			}
		}
		require.Equal(t, 8, f.Totals(ctx).CacheHits)
		require.True(t, f.Yield(ctx))
	})
	f.subtest("a query inside a row loop", func(t *testing.T, ctx context.Context) {
		rows, _ := db.Query(ctx, f.series(9000, 100))
		n := 0
		for ; rows.Next(); n++ {
			clear(rows.RawValues()[1])
			read(t, ctx, counted)
		}
		require.Equal(t, []any{9000, "SELECT 9000", nil, (*pgx.Conn)(nil)}, []any{n, rows.CommandTag().String(), rows.Err(), rows.Conn()})
	})
	f.subtest("InTx and settings", func(t *testing.T, ctx context.Context) {
		require.ErrorIs(t, f.InTx(with(ctx, "app.mark", "7"), nil, func(ctx context.Context) error {
			_, err := db.Exec(ctx, "DELETE FROM users")
			require.Equal(t, "0 7", f.text(ctx, count)+" "+read(t, ctx, f.getState()))
			return cmp.Or(err, errUndo)
		}), errUndo)
		require.Equal(t, "7", read(t, ctx, counted))
	})
	_, err := db.Exec(t.Context(), f.setState())
	require.ErrorIs(t, err, dberrors.ErrNoLease)
	_, err = leasepgx.New(open(t, testdb.SQLite, pool.Config{}).DB)
	require.ErrorContains(t, err, "needs PostgreSQL")
}

// An enum's codec remembers the labels that it has seen, and all rows from one connection share it. The goroutines here do nothing
// but scan, since any other call could put them in order and hide the fault from the race detector.
func TestGoroutinesMayScanEnumsFromOneConnection(t *testing.T) {
	t.Parallel()
	owner := open(t, testdb.Postgres, pool.Config{})
	owner.MustExec("CREATE TYPE mood AS ENUM ('seen', 'a', 'b', 'c', 'd')")
	p, err := postgres.Open(t.Context(), pool.Config{URL: owner.url, Size: 1}, postgres.Configure(registerMood))
	require.NoError(t, err)
	f := &fixture{DB: lease.New(p), t: t}
	defer f.Close()
	byValues := func(row pgx.CollectableRow) (string, error) {
		values, err := row.Values()
		return fmt.Sprint(values...), err
	}
	var scans []func()
	for label, scan := range map[string]pgx.RowToFunc[string]{"a": pgx.RowTo[string], "b": pgx.RowTo[string], "c": byValues, "d": byValues} {
		rows, err := f.pgx().Query(t.Context(), "VALUES ('seen'::mood), ($1)", label)
		require.NoError(t, err)
		defer rows.Close()
		require.True(t, rows.Next())
		_, err = scan(rows)
		require.NoError(t, err)
		require.True(t, rows.Next())
		scans = append(scans, func() {
			got, err := scan(rows)
			assert.NoError(t, err)
			assert.Equal(t, label, got)
		})
	}
	var scanners sync.WaitGroup
	for _, scan := range scans {
		scanners.Go(scan)
	}
	scanners.Wait()
}

func registerMood(config *pgxpool.Config) {
	config.AfterConnect = func(ctx context.Context, conn *pgx.Conn) error {
		types, err := conn.LoadTypes(ctx, []string{"mood", "_mood"})
		conn.TypeMap().RegisterTypes(types)
		return err
	}
}
