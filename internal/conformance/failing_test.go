package conformance

import (
	"context"
	"strings"
	"testing"

	"github.com/jackc/pgx/v5"
	"github.com/stretchr/testify/require"

	dberrors "github.com/dblease/dblease/errors"
	"github.com/dblease/dblease/internal/testdb"
	"github.com/dblease/dblease/lease"
	"github.com/dblease/dblease/pool"
)

// This file is about statements and scripts that fail, and what they leave behind.

func TestNoStatementPanics(t *testing.T) {
	check := func(t *testing.T, f *fixture, ctx context.Context) {
		for name, read := range f.waysAndOptions() {
			_, err := read(ctx, "SELEC 1")
			require.Equal(t, f.Pick("1", "42601"), dberrors.Code(err), name)
			for _, call := range [][]any{
				{""}, {";"}, {"-- nothing"}, {"/*"}, {"'"}, {"$a$"}, {`SELECT "`}, {"(("}, {"SELECT 1; SELEC"}, {"EXECUTE nothing"},
				{"TABLE nowhere"}, {nameOf}, {nameOf, make(chan int)}, {nameOf, int64(1) << 40}, {"SELEC $1", 1}, {"\x00"},
			} {
				_, err := read(ctx, call[0].(string), call[1:]...)
				require.Error(t, err, "%s: %q", name, call)
				require.NotContains(t, err.Error(), "panicked", "%s: %q", name, call)
			}
			require.Equal(t, "ann", read.must(t, ctx, nameOf, 1), name)
		}
	}
	t.Run("sqlite", func(t *testing.T) { check(t, open(t, testdb.SQLite, pool.Config{}), t.Context()) })
	eachMode(t, func(t *testing.T, f *fixture, _, _ string) {
		check(t, f, t.Context())
		f.request(func(ctx context.Context) { check(t, f, with(ctx, "app.mark", "1")) })
	})
}

const (
	addDi    = "INSERT INTO users (name) VALUES ('di')"
	addTwice = "INSERT INTO users (name) VALUES ('ann')" // which fails
)

// checkFailedScripts sends scripts that fail, each in a lease of its own.
func checkFailedScripts(t *testing.T, f *fixture, tenant func(context.Context) context.Context, send func(context.Context, ...string) error) {
	scripts := [][]string{
		{"BEGIN", addDi, addTwice, "COMMIT"},
		{"/* a */ begin", "SELECT * FROM nowhere", "/* b */ end"},
		{"BEGIN", addDi, "SELEC", "ROLLBACK"},
		{"BEGIN", "SAVEPOINT a", addTwice, "RELEASE a", "COMMIT"},
		{addTwice, "BEGIN", addDi, "COMMIT"},
		{addTwice, "BEGIN"},
	}
	if f.Backend == testdb.SQLite {
		scripts = append(scripts, []string{"SAVEPOINT a", "SAVEPOINT b", addDi, "RELEASE b", addTwice, "RELEASE A"},
			[]string{"BEGIN", addTwice, "COMMIT", "BEGIN"}, []string{"BEGIN", addDi, "SELECT 'unclosed", "COMMIT"},
			[]string{"BEGIN IMMEDIATE", "PRAGMA cache_size = 9", addTwice, "COMMIT"})
	}
	for _, script := range scripts {
		f.run(func(ctx context.Context) {
			require.Error(t, send(tenant(ctx), script...))
			require.NoError(t, f.try(tenant(ctx), addUser, "later"), script)
		})
		require.Equal(t, []string{"ann", "bob", "cy", "later"}, f.names(), script)
		f.MustExec("DELETE FROM users WHERE name = 'later'")
	}
	f.run(func(ctx context.Context) {
		require.Error(t, send(tenant(ctx), scripts[0]...))
		require.True(t, f.Yield(ctx))
		f.exec(tenant(ctx), "ROLLBACK")
	})
	f.run(func(ctx context.Context) { // a transaction that was open before is left alone
		ctx = tenant(ctx)
		f.exec(ctx, "BEGIN")
		f.exec(ctx, addDi)
		f.exec(ctx, "SAVEPOINT before")
		require.Error(t, send(ctx, scripts[0]...))
		f.exec(ctx, "ROLLBACK TO before")
		require.Equal(t, "4", f.text(ctx, count))
		f.exec(ctx, "ROLLBACK")

		require.Error(t, send(ctx, "BEGIN", addTwice), "and so is one that the script leaves open on purpose")
		require.False(t, f.Yield(ctx))
		f.exec(ctx, "ROLLBACK")
	})
	require.Len(t, f.names(), 3)
	require.Empty(t, f.log.String())
}

func TestAScriptThatFailsLeavesNoTransactionOfItsOwn(t *testing.T) {
	noTenant := func(ctx context.Context) context.Context { return ctx }
	asScript := func(f *fixture) func(context.Context, ...string) error {
		return func(ctx context.Context, parts ...string) error { return f.try(ctx, strings.Join(parts, "; ")) }
	}
	restarted := func(t *testing.T, f *fixture, send func(context.Context, ...string) error) {
		f.run(func(ctx context.Context) {
			f.exec(ctx, "BEGIN")
			f.exec(ctx, addDi)
			require.Error(t, send(ctx, "COMMIT", "BEGIN", addTwice, "COMMIT"))
			f.exec(ctx, "DELETE FROM users WHERE name = 'ann'")
		})
		require.Equal(t, []string{"bob", "cy", "di"}, f.names())
		f.MustExec("UPDATE users SET name = 'ann' WHERE name = 'di'")
	}
	t.Run("sqlite", func(t *testing.T) {
		f := open(t, testdb.SQLite, pool.Config{Size: 2})
		checkFailedScripts(t, f, noTenant, asScript(f))
		checkFailedScripts(t, f, noTenant, func(ctx context.Context, parts ...string) error {
			return f.SelectContext(ctx, new([]string), strings.Join(parts, "; "))
		})
		restarted(t, f, asScript(f))
		f.MustExec("CREATE TABLE pets (owner INT REFERENCES users DEFERRABLE INITIALLY DEFERRED)")
		f.run(func(ctx context.Context) {
			require.Error(t, f.try(ctx, "BEGIN; INSERT INTO pets VALUES (99); COMMIT"), "the commit itself fails")
			require.Error(t, f.try(ctx, "COMMIT"))
			f.exec(ctx, addDi)
			require.Error(t, f.try(ctx, "ROLLBACK"), "it could not undo that write")
		})
		require.Len(t, f.names(), 4)
	})
	eachMode(t, func(t *testing.T, f *fixture, _, _ string) {
		for _, send := range []func(context.Context, ...string) error{asScript(f), f.batch} {
			checkFailedScripts(t, f, noTenant, send)
			checkFailedScripts(t, f, func(ctx context.Context) context.Context { return with(ctx, "app.mark", "1") }, send)
			checkFailedScripts(t, f, func(ctx context.Context) context.Context { return as(ctx, "1") }, send)
			restarted(t, f, send)
		}
	}, withMarkSetUp())
}

func TestOnlyBatchBeginTxMakesATx(t *testing.T) {
	t.Parallel()
	f := open(t, testdb.Postgres, pool.Config{Size: 1})
	for i, begin := range []string{"begin", "BEGIN", "begin isolation level read committed"} {
		f.run(func(ctx context.Context) {
			require.NoError(t, f.batch(ctx, begin, "INSERT INTO users DEFAULT VALUES"))
			f.exec(ctx, "commit")
		})
		require.NoError(t, f.batch(t.Context(), begin, "INSERT INTO users DEFAULT VALUES", "/* done */ commit"))
		require.ErrorIs(t, f.batch(t.Context(), begin, "INSERT INTO users DEFAULT VALUES"), dberrors.ErrNoLease)
		require.Zero(t, f.inUse())
		var stored int
		require.NoError(t, f.Get(&stored, count))
		require.Equal(t, 3+2*(i+1), stored)
	}
	var b pgx.Batch
	b.BeginTx(pgx.TxOptions{})
	b.Queue(addDi)
	b.Queue("/* done */ commit")
	results := f.pgx().SendBatch(t.Context(), &b)
	require.NoError(t, results.Close())
	require.Zero(t, f.inUse())
	require.ErrorIs(t, results.Tx().Rollback(t.Context()), pgx.ErrTxClosed)
	require.Equal(t, "10", f.text(lease.Uncached(t.Context()), count))
}
