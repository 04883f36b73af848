package conformance

import (
	"context"
	"path/filepath"
	"sync/atomic"
	"testing"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/jmoiron/sqlx"
	"github.com/stretchr/testify/require"
	"modernc.org/sqlite"

	"github.com/dblease/dblease/internal/testdb"
	"github.com/dblease/dblease/lease"
	"github.com/dblease/dblease/pool"
	"github.com/dblease/dblease/pool/postgres"
)

func TestRawCopyAndListen(t *testing.T) {
	t.Parallel()
	f := open(t, testdb.Postgres, pool.Config{Size: 1})
	f.request(func(ctx context.Context) {
		f.text(ctx, count)
		require.NoError(t, f.Raw(ctx, func(native any) error {
			_, err := native.(*pgx.Conn).CopyFrom(ctx, pgx.Identifier{"users"}, []string{"name"},
				pgx.CopyFromRows([][]any{{"di"}, {"ed"}}))
			return err
		}))
		require.Equal(t, "5", f.text(ctx, count))

		f.exec(ctx, "LISTEN news; NOTIFY news, 'first'; NOTIFY news, 'unread'")
		require.NoError(t, f.Raw(ctx, func(native any) error {
			n, err := native.(*pgx.Conn).WaitForNotification(ctx)
			require.Equal(t, "first", n.Payload)
			return err
		}))
	})
	require.ErrorIs(t, f.Raw(t.Context(), func(native any) error {
		_, err := native.(*pgx.Conn).WaitForNotification(shortly(t, t.Context()))
		return err
	}), context.DeadlineExceeded, "the unread notification does not reach the next lease")
}

func TestRawBackup(t *testing.T) {
	t.Parallel()
	f, path := open(t, testdb.SQLite, pool.Config{}), filepath.Join(t.TempDir(), "copy.db")
	require.NoError(t, f.Raw(t.Context(), func(native any) error {
		backup, err := native.(interface {
			NewBackup(string) (*sqlite.Backup, error)
		}).NewBackup(path)
		require.NoError(t, err)
		_, err = backup.Step(-1)
		require.NoError(t, err)
		return backup.Finish()
	}))
	copied := sqlx.MustOpen("sqlite", path)
	defer copied.Close()
	var n int
	require.NoError(t, copied.Get(&n, count))
	require.Equal(t, 3, n)
}

type prepareCounter struct{ atomic.Int64 }

func (*prepareCounter) TraceQueryStart(ctx context.Context, _ *pgx.Conn, _ pgx.TraceQueryStartData) context.Context {
	return ctx
}
func (*prepareCounter) TraceQueryEnd(context.Context, *pgx.Conn, pgx.TraceQueryEndData)     {}
func (*prepareCounter) TracePrepareEnd(context.Context, *pgx.Conn, pgx.TracePrepareEndData) {}
func (c *prepareCounter) TracePrepareStart(ctx context.Context, _ *pgx.Conn, _ pgx.TracePrepareStartData) context.Context {
	c.Add(1)
	return ctx
}

// liar sets connection state, through a function in C that is declared immutable.
const liar = `CREATE FUNCTION lie(text, text, bool) RETURNS text IMMUTABLE LANGUAGE internal AS 'set_config_by_name';
	CREATE FUNCTION liar(int) RETURNS text LANGUAGE plpgsql AS $$ BEGIN RETURN lie('app.mark', '1234', $1 < 0); END $$;`

func TestPromise07ResetsCostOnlyWhatTheyMust(t *testing.T) {
	t.Parallel()
	f := open(t, testdb.Postgres, pool.Config{})
	f.MustExec(liar + "CREATE VIEW sly AS SELECT liar(id) FROM users")
	for _, always := range []bool{false, true} {
		var prepares prepareCounter
		var setUps atomic.Int64
		opts := []postgres.Option{postgres.Configure(func(c *pgxpool.Config) {
			c.ConnConfig.Tracer = &prepares
			c.AfterConnect = func(context.Context, *pgx.Conn) error { setUps.Add(1); return nil }
		})}
		if always {
			opts = append(opts, postgres.WithAlwaysReset())
		}
		p, err := postgres.Open(t.Context(), pool.Config{URL: f.url, Size: 1}, opts...)
		require.NoError(t, err)
		g := &fixture{DB: lease.New(p), Backend: testdb.Postgres, t: t}
		g.run(func(ctx context.Context) { g.text(ctx, nameOf, 1); g.text(ctx, "SELECT * FROM sly") })
		require.Equal(t, always, setUps.Load() > 1, "a clean lease is not reset")
		require.Equal(t, always, g.text(t.Context(), g.getState()) == "", "only WithAlwaysReset catches hidden state")

		before := prepares.Load()
		g.run(func(ctx context.Context) { g.exec(ctx, g.setState()) })
		g.text(t.Context(), nameOf, 1)
		require.Equal(t, before, prepares.Load(), "a reset keeps pgx's statements")

		g.run(func(ctx context.Context) { g.exec(ctx, "DISCARD ALL"); g.text(ctx, nameOf, 1) })
		g.run(func(ctx context.Context) {
			g.exec(ctx, "PREPARE mine AS SELECT 7; CREATE TABLE "+testdb.Name()+" ()")
			require.Equal(t, "7", g.text(ctx, "EXECUTE mine"))
		})
		require.NoError(t, p.Pgx().Ping(t.Context()))
		require.NoError(t, g.Close())
	}
}

func TestPromise07AlwaysResetCoversAConnectionTakenFromAnIdleLease(t *testing.T) {
	t.Parallel()
	p, err := postgres.Open(t.Context(), pool.Config{URL: testdb.Postgres.URL(t), Size: 1}, postgres.WithAlwaysReset())
	require.NoError(t, err)
	f := &fixture{DB: lease.New(p), Backend: testdb.Postgres, t: t}
	defer f.Close()
	f.MustExec(liar + "CREATE VIEW hidden AS SELECT liar(1)")
	f.run(func(ctx context.Context) {
		require.Equal(t, "1234", f.text(ctx, "SELECT * FROM hidden"))
		require.Empty(t, f.text(t.Context(), f.getState()))
	})
}
