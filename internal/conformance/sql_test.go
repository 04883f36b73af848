package conformance

import (
	"context"
	"database/sql"
	"fmt"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jmoiron/sqlx"
	"github.com/stretchr/testify/require"

	dberrors "github.com/dblease/dblease/errors"
	"github.com/dblease/dblease/internal/testdb"
	"github.com/dblease/dblease/pool"
)

type user struct {
	ID   int
	Name string
}

func TestPromise02ExistingCodeKeepsItsMeaning(t *testing.T) {
	testdb.Each(t, func(t *testing.T, b testdb.Backend) {
		f := open(t, b, pool.Config{Size: 1})
		f.SetMaxOpenConns(100)
		check := func(ctx context.Context) {
			require.NoError(t, f.PingContext(ctx))
			result, err := f.NamedExecContext(ctx, "INSERT INTO users (name) VALUES (:name)", user{Name: "di"})
			require.NoError(t, err)
			affected, _ := result.RowsAffected()
			require.EqualValues(t, 1, affected)
			id, err := result.LastInsertId()
			if b == testdb.SQLite {
				require.Equal(t, "di", f.text(ctx, "SELECT name FROM users WHERE id = :id", sql.Named("id", id)))
			} else {
				require.Error(t, err)
				require.Equal(t, "2", f.text(ctx, count+" WHERE id = ANY ($1)", []int{1, 2}))
				require.Equal(t, "7", f.text(ctx, "SELECT $1::jsonb ->> 'a'", map[string]int{"a": 7}))
				require.Equal(t, "bob", f.text(ctx, "SELECT name FROM users WHERE id = @id", pgx.NamedArgs{"id": 2}))
			}
			query, args, err := sqlx.In("SELECT * FROM users WHERE id IN (?) ORDER BY id", []int8{1, 3})
			require.NoError(t, err)
			var users []user
			require.NoError(t, f.SelectContext(ctx, &users, f.Rebind(query), args...))
			require.Equal(t, []user{{1, "ann"}, {3, "cy"}}, users)
			require.ErrorIs(t, f.GetContext(ctx, new(string), nameOf, 99), sql.ErrNoRows)
			f.exec(ctx, "DELETE FROM users WHERE name = 'di'; -- a script; of two\nDELETE FROM users WHERE id > 99;")
			f.exec(ctx, "-- only a comment")
			require.Equal(t, "3", f.text(ctx, count+";\n"))

			_, err = f.PrepareContext(ctx, "SELECT 1 FROM nowhere")
			require.ErrorContains(t, err, "nowhere")
		}
		check(t.Context())
		f.request(check)
		require.Equal(t, 1, f.Stats().MaxOpenConnections)

		require.NoError(t, f.SQL().Close())
		require.Zero(t, f.LeaseStats().Open)
		_, _, err := f.Acquire(t.Context(), "late")
		require.ErrorIs(t, err, dberrors.ErrClosed)
	})
}

func TestPromise02PreparedStatementsFollowTheContext(t *testing.T) {
	testdb.Each(t, func(t *testing.T, b testdb.Backend) {
		f := open(t, b, pool.Config{Size: 1})
		stmt, err := f.Preparex(addUser)
		require.NoError(t, err)
		defer stmt.Close()
		require.Zero(t, f.inUse())
		require.ErrorIs(t, f.InTx(t.Context(), nil, func(ctx context.Context) error {
			stmt.MustExecContext(ctx, "undone")
			return errUndo
		}), errUndo)
		tx := f.MustBegin()
		tx.Stmtx(stmt).MustExec("kept")
		require.NoError(t, tx.Commit())
		require.Equal(t, []string{"ann", "bob", "cy", "kept"}, f.names())
	})
}

func TestPromise02ConnKeepsOneConnection(t *testing.T) {
	testdb.Each(t, func(t *testing.T, b testdb.Backend) {
		f := open(t, b, pool.Config{Size: 2})
		check := func(conn *sql.Conn, err error) {
			require.NoError(t, err)
			defer conn.Close()
			_, err = conn.ExecContext(t.Context(), f.setState())
			require.NoError(t, err)
			var state string
			require.NoError(t, conn.QueryRowContext(t.Context(), f.getState()).Scan(&state))
			require.Equal(t, "1234", state)
			require.Equal(t, 1, f.inUse())
		}
		check(f.Conn(t.Context()))
		require.Zero(t, f.inUse())
		f.run(func(ctx context.Context) {
			check(f.SQL().Conn(ctx))
			require.Equal(t, "1234", f.text(ctx, f.getState()))
		})

		conn, err := f.SQL().Conn(t.Context())
		require.NoError(t, err)
		before := f.LeaseStats().Checkouts
		require.NoError(t, conn.PingContext(t.Context()))
		_, err = conn.ExecContext(t.Context(), f.setState())
		require.NoError(t, err)
		require.Equal(t, before+1, f.LeaseStats().Checkouts)
		require.NoError(t, conn.Close())
	})
}

func TestPromise02ValuesAndColumnTypesMatchThePlainDriver(t *testing.T) {
	testdb.Each(t, func(t *testing.T, b testdb.Backend) {
		f := open(t, b, pool.Config{})
		f.exec(t.Context(), f.Pick(
			`CREATE TABLE v (a INTEGER, b REAL, c VARCHAR(5), d BLOB, e DATETIME, f BOOLEAN, g TEXT, h BLOB);
			INSERT INTO v VALUES (1, 1.5, 'é', x'00ff', '2024-02-03 04:05:06', true, NULL, x'')`,
			`CREATE TYPE mood AS ENUM ('ok'); CREATE TABLE v AS SELECT -1::int2 a, -2::int4 b, -3::int8 c, 0.1::float4 d,
			0.1::float8 e, 1.50::numeric(5,2) f, 2::numeric g, 'é'::varchar(5) h, 'x'::char(3) i, ''::text j,
			'\x00ff'::bytea k, ''::bytea l, true m, '2024-02-03'::date n, '2024-02-03 04:05:06.7'::timestamp(3) o,
			'2024-02-03 04:05:06+08'::timestamptz p, 'infinity'::timestamptz q, '{"a": 1}'::json r, '[1]'::jsonb s,
			gen_random_uuid() t, ARRAY[1, 2] u, '1 day'::interval v, '04:05'::time w, 7::oid x, NULL::int y,
			'ok'::mood z, B'101'::varbit(4) aa, '1 day'::interval day ab`))
		describe := func(rows *sqlx.Rows, err error) (out []string) {
			require.NoError(t, err)
			defer rows.Close()
			types, err := rows.ColumnTypes()
			require.NoError(t, err)
			require.True(t, rows.Next())
			values, err := rows.SliceScan()
			require.NoError(t, err)
			for i, c := range types {
				out = append(out, fmt.Sprintln(c.Name(), c.DatabaseTypeName(), c.ScanType(), fmt.Sprint(c.Length()),
					fmt.Sprint(c.DecimalSize()), fmt.Sprint(c.Nullable()), fmt.Sprintf("%T %#[1]v", values[i])))
			}
			return out
		}
		want := describe(f.outside().Queryx("SELECT * FROM v"))
		f.request(func(ctx context.Context) {
			for range 2 { // the second from the cache
				require.Equal(t, want, describe(f.QueryxContext(ctx, "SELECT * FROM v")))
			}
		})
		require.EqualValues(t, 1, f.LeaseStats().CacheHits)
	})
}

func TestSQLiteTimes(t *testing.T) {
	t.Parallel()
	f, ctx := open(t, testdb.SQLite, pool.Config{}), t.Context()
	nine := time.Date(2024, 5, 6, 9, 0, 0, 0, time.FixedZone("", 8*3600))
	f.exec(ctx, "CREATE TABLE e (at DATETIME)")
	f.exec(ctx, "INSERT INTO e VALUES (?)", nine)
	require.Equal(t, "0", f.text(ctx, "SELECT count(*) FROM e WHERE at >= ?", time.Date(2024, 5, 6, 8, 0, 0, 0, time.UTC)))
	require.Equal(t, "2024-05-06 01:00:00", f.text(ctx, "SELECT at || '' FROM e WHERE at = datetime(at)"))
	require.Equal(t, "2024-05-06 01:00:00.25", f.text(ctx, "SELECT ?", sql.NullTime{Time: nine.Add(time.Second / 4), Valid: true}))

	f.exec(ctx, "INSERT INTO e VALUES ('2024-05-06 09:00:00+08:00'), ('2024-05-06 09:00:00 +0800 CST m=+0.001')")
	var times []time.Time
	require.NoError(t, f.Select(&times, "SELECT at FROM e"))
	require.Len(t, times, 3)
	for _, at := range times {
		require.True(t, at.Equal(nine), at)
	}

	var now time.Time
	f.exec(ctx, "DELETE FROM e; INSERT INTO e VALUES (CURRENT_TIMESTAMP)")
	require.NoError(t, f.Get(&now, "SELECT at FROM e"))
	require.Equal(t, "1", f.text(ctx, "SELECT count(*) FROM e WHERE at = ?", now.In(nine.Location())))
}
