package conformance

import (
	"context"
	"database/sql/driver"
	"errors"
	"log/slog"
	"os"
	"path/filepath"
	"runtime"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"
	"github.com/jmoiron/sqlx"
	"github.com/stretchr/testify/require"

	"github.com/dblease/dblease"
	dberrors "github.com/dblease/dblease/errors"
	"github.com/dblease/dblease/internal/testdb"
	"github.com/dblease/dblease/lease"
	"github.com/dblease/dblease/pool"
)

// A write's outcome is told truly: success means durable as configured, and "safe to repeat" means nothing was applied.

func requireUnknown(t *testing.T, err error, what ...any) {
	t.Helper()
	require.ErrorIs(t, err, dberrors.ErrOutcomeUnknown, what...)
	require.False(t, dberrors.Retryable(err), what...)
}

func TestPromise16ACommitThatNoStandbyConfirmedIsNoSuccess(t *testing.T) {
	t.Parallel()
	server := testdb.Own(t)
	f := open(t, testdb.Postgres, pool.Config{URL: server.URL()})
	f.MustExec("CREATE FUNCTION add() RETURNS int LANGUAGE sql AS 'INSERT INTO users (name) VALUES (NULL) RETURNING id'")
	admin := f.outside()
	admin.MustExec("ALTER SYSTEM SET synchronous_standby_names = 'absent'")
	server.Stop(syscall.SIGINT)
	require.NoError(t, server.Start())
	const insert, waiting = "INSERT INTO users (name) VALUES (NULL)", " FROM pg_stat_activity WHERE wait_event = 'SyncRep'"
	inTx := func(first string) func(context.Context) error {
		return func(ctx context.Context) error {
			return f.InTx(ctx, nil, func(ctx context.Context) error {
				f.AfterCommit(ctx, func() { t.Error("AfterCommit ran") })
				return errors.Join(f.try(ctx, first), f.try(ctx, insert))
			})
		}
	}
	for name, write := range map[string]func(context.Context) error{
		"Exec":      func(ctx context.Context) error { return f.try(ctx, insert) },
		"RETURNING": func(ctx context.Context) error { return f.QueryRowContext(ctx, insert+" RETURNING id").Scan(new(int)) },
		"function":  func(ctx context.Context) error { return f.GetContext(ctx, new(int), "SELECT add()") },
		"script":    func(ctx context.Context) error { return f.try(ctx, "BEGIN; "+insert+"; COMMIT") },
		"InTx":      inTx(count),
		"quiet":     inTx("SET client_min_messages = error"),
		"Raw": func(ctx context.Context) error {
			return f.Raw(ctx, func(native any) error { _, err := native.(*pgx.Conn).Exec(ctx, insert); return err })
		},
		"cancelled from outside": func(ctx context.Context) error {
			context.AfterFunc(ctx, func() { _, _ = admin.Exec("SELECT pg_cancel_backend(pid)" + waiting) })
			return f.try(context.Background(), insert)
		},
	} {
		ctx, cancel := context.WithCancel(t.Context())
		outcome := make(chan error)
		go func() { outcome <- write(ctx) }()
		testdb.Until(t, "the commit waits", func() bool { return admin.Get(new(int), "SELECT pid"+waiting) == nil })
		cancel()
		requireUnknown(t, <-outcome, name)
	}
}

func TestPromise16WhatCommittedMidwayIsNotSafeToRepeat(t *testing.T) {
	t.Parallel()
	f := open(t, testdb.Postgres, pool.Config{OnConnect: []string{"SET lock_timeout = 50"}})
	const insert = "INSERT INTO users (name) VALUES (NULL); "
	f.MustExec(`CREATE TABLE hot (i int); CREATE PROCEDURE p(rest text) LANGUAGE plpgsql AS
		$$ BEGIN ` + insert + ` COMMIT; EXECUTE rest; END $$`)
	blocker := f.outside().MustBegin()
	defer func() { _ = blocker.Rollback() }()
	blocker.MustExec("INSERT INTO hot VALUES (1)")
	for _, query := range []string{
		"CALL p('LOCK hot NOWAIT')", "DO $$ BEGIN " + insert + "COMMIT; LOCK hot; END $$", "DO $$ BEGIN CALL p('LOCK hot'); END $$",
		"BEGIN; " + insert + "COMMIT; LOCK hot", "CREATE INDEX CONCURRENTLY ON hot (i)",
	} {
		requireUnknown(t, f.try(t.Context(), query), query)
	}
	err := f.try(shortly(t, t.Context()), "CALL p('SELECT pg_sleep(600)')")
	requireUnknown(t, err)
	require.ErrorIs(t, err, context.DeadlineExceeded)
	require.IsType(t, &pgconn.PgError{}, f.try(t.Context(), "CALL p('SELECT 1/0')"))

	for _, query := range []string{"BEGIN; " + insert + "LOCK hot; COMMIT", "DO $$ BEGIN LOCK hot; END $$"} {
		require.True(t, dberrors.Retryable(f.try(t.Context(), query)), query)
	}
}

func TestPromise16ASQLiteScriptThatCommittedMidwayIsNotSafeToRepeat(t *testing.T) {
	t.Parallel()
	f := open(t, testdb.SQLite, pool.Config{BusyTimeout: 50 * time.Millisecond})
	other := filepath.Join(t.TempDir(), "other.db")
	blocker := sqlx.MustOpen("sqlite", other)
	defer blocker.Close()
	blocker.MustExec("CREATE TABLE hot (i)")
	tx := blocker.MustBegin()
	defer func() { _ = tx.Rollback() }()
	tx.MustExec("INSERT INTO hot VALUES (1)")
	const script = "INSERT INTO users (name) VALUES (NULL); INSERT INTO hot VALUES (2)"
	f.run(func(ctx context.Context) {
		f.exec(ctx, "ATTACH ? AS other", other)
		requireUnknown(t, f.try(ctx, script))
		requireUnknown(t, f.Raw(ctx, func(native any) error {
			_, err := native.(driver.ExecerContext).ExecContext(ctx, script, nil)
			return err
		}))
	})
}

func TestPromise16WritesToADeletedFileFail(t *testing.T) {
	t.Parallel()
	if runtime.GOOS != "linux" {
		testdb.Missing(t, "Linux")
	}
	for _, c := range []struct{ param, suffix, setUp string }{
		{"", "-wal", "SELECT 1"}, {"", "-wal", "PRAGMA foreign_keys=ON"}, {"_synchronous=FULL", "-wal", "SELECT 1"}, {"", "", "SELECT 1"},
	} {
		url := testdb.SQLite.URL(t)
		f := open(t, testdb.SQLite, pool.Config{URL: testdb.With(url, c.param)})
		f.run(func(ctx context.Context) {
			f.exec(ctx, c.setUp)
			require.NoError(t, os.Remove(url[len("sqlite:"):]+c.suffix))
			_ = f.try(t.Context(), count) // opens a second connection
			require.Error(t, f.try(ctx, addUser, "lost"), c)
		})
	}
}

func TestLeavingWALModeIsNoDisaster(t *testing.T) {
	t.Parallel()
	f := open(t, testdb.SQLite, pool.Config{Size: 1})
	for _, script := range []string{"COMMIT; PRAGMA journal_mode=DELETE", "COMMIT; PRAGMA journal_mode=DELETE; PRAGMA journal_mode=WAL"} {
		f.run(func(ctx context.Context) {
			f.exec(ctx, "BEGIN")
			f.exec(ctx, addUser, testdb.Name())
			f.exec(ctx, script)
			f.exec(ctx, addUser, testdb.Name())
		})
		f.exec(t.Context(), addUser, testdb.Name())
	}
	require.Len(t, f.names(), 9)
}

func TestAPermanentRefusalIsNotRetryable(t *testing.T) {
	testdb.Each(t, func(t *testing.T, b testdb.Backend) {
		url := b.URL(t)
		open(t, b, pool.Config{URL: url})
		db, err := dblease.Open(t.Context(), pool.Config{URL: url, Shards: 1, OnConnect: []string{"INSERT INTO users (name) VALUES ('once')"}})
		require.NoError(t, err)
		defer db.Close()
		_, held, err := db.Acquire(t.Context(), "first")
		require.NoError(t, err)
		defer held.Release()
		refusals := []error{db.Ping()}
		if b == testdb.Postgres {
			for _, address := range []string{strings.Replace(url, "sslmode=disable", "sslmode=require", 1), url + "&wal_level=logical"} {
				_, err := dblease.Open(t.Context(), pool.Config{URL: address})
				refusals = append(refusals, err)
			}
		}
		for _, err := range refusals {
			require.True(t, err != nil && !dberrors.Retryable(err), err)
		}
	})
}

func TestARefusedWriteIsNoFailover(t *testing.T) {
	t.Parallel()
	const readOnly, pid = "SET default_transaction_read_only = on", "SELECT pg_backend_pid()"
	url := open(t, testdb.Postgres, pool.Config{}).url
	for _, c := range []struct {
		cfg   pool.Config
		setUp string
	}{
		{pool.Config{URL: url, OnConnect: []string{readOnly}}, pid},
		{pool.Config{URL: url + "&default_transaction_read_only=on"}, pid},
		{pool.Config{URL: url}, readOnly},
		{pool.Config{URL: url}, "SELECT set_config('default_transaction_read_only', 'on', false)"},
		{pool.Config{URL: url}, "BEGIN; SELECT set_config('transaction_read_only', 'on', true)"},
	} {
		db, err := dblease.Open(t.Context(), c.cfg, lease.WithLogger(slog.New(slog.DiscardHandler)))
		require.NoError(t, err)
		f := &fixture{DB: db, t: t}
		before := f.text(t.Context(), pid)
		f.run(func(ctx context.Context) {
			f.exec(ctx, c.setUp)
			require.Equal(t, "25006", dberrors.Code(f.try(ctx, addUser, "di")))
		})
		require.Equal(t, before, f.text(t.Context(), pid), c)
		require.NoError(t, db.Close())
	}
}
