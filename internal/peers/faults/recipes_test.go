package faults

import (
	"context"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/stretchr/testify/require"

	"github.com/dblease/dblease"
	dberrors "github.com/dblease/dblease/errors"
	"github.com/dblease/dblease/internal/testdb"
	"github.com/dblease/dblease/lease"
	"github.com/dblease/dblease/pool"
)

// These tests follow the recipes in docs/operations.md.

func TestReadinessPassesUnderLoadAndFailsWithTheServer(t *testing.T) {
	t.Parallel()
	server := testdb.Own(t)
	f, probe := open(t, pool.Config{URL: server.URL(), Size: 1, Timeout: -1}), open(t, pool.Config{URL: server.URL(), Size: 1})
	handler := f.Middleware(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		ctx, cancel := context.WithTimeout(r.Context(), 2*time.Second)
		defer cancel()
		if err := probe.PingContext(ctx); err != nil {
			lease.ServeError(w, err)
		}
	}))
	ready := func() bool {
		w := httptest.NewRecorder()
		handler.ServeHTTP(w, httptest.NewRequest("GET", "/ready", nil))
		return w.Code == http.StatusOK
	}
	_, held, err := f.Acquire(t.Context(), "load")
	require.NoError(t, err)
	require.ErrorIs(t, f.Ping(), dberrors.ErrConnectionTimeout)
	require.True(t, ready())
	held.Release()
	server.Stop(syscall.SIGINT)
	require.False(t, ready())
	require.NoError(t, server.Start())
	testdb.Until(t, "it is ready again", ready)
}

func TestAPasswordThatRotates(t *testing.T) {
	t.Parallel()
	server, file := withPassword(t), filepath.Join(t.TempDir(), "password")
	require.NoError(t, os.WriteFile(file, []byte("hunter2\n"), 0o600))
	f := openConfigured(t, pool.Config{URL: strings.Replace(server.URL(), "postgres@", "app@", 1)}, func(c *pgxpool.Config) {
		c.BeforeConnect = func(_ context.Context, conn *pgx.ConnConfig) error {
			password, err := os.ReadFile(file)
			conn.Password = strings.TrimSpace(string(password))
			return err
		}
	})
	a := connect(t, server.URL())
	a.exec("ALTER ROLE app PASSWORD 'other'")
	require.NoError(t, f.Ping(), "an open connection goes on working")
	a.killAll()
	testdb.Until(t, "the old password is refused", func() bool {
		err := f.Ping()
		return err != nil && strings.Contains(err.Error(), "password authentication failed")
	})
	require.NoError(t, os.WriteFile(file, []byte("other\n"), 0o600))
	testdb.Until(t, "the new password is used", func() bool { return f.Ping() == nil })
}

// This one follows docs/configuration.md. The server names a parameter that it does not know.
func TestURLsFromOtherTools(t *testing.T) {
	t.Parallel()
	url := testdb.Postgres.URL(t)
	testdb.Admin(t, url, "CREATE SCHEMA app")
	for _, name := range []string{"schema", "connection_limit", "pool_timeout", "currentSchema", "ApplicationName", "binary_parameters"} {
		_, err := dblease.Open(t.Context(), pool.Config{URL: testdb.With(url, name+"=1")})
		require.ErrorContains(t, err, `parameter "`+name+`"`)
	}
	for _, scheme := range []string{"postgresql+psycopg2", "jdbc:postgresql"} {
		_, err := dblease.Open(t.Context(), pool.Config{URL: scheme + url[strings.Index(url, ":"):]})
		require.ErrorContains(t, err, "unknown scheme")
	}
	f := open(t, pool.Config{URL: testdb.With(url, "search_path=app&pool_max_conns=3&application_name=shop")})
	var got string
	require.NoError(t, f.Get(&got, "SELECT current_schema() || ' ' || current_setting('application_name')"))
	require.Equal(t, "app shop", got)
	require.Equal(t, 3, f.Info().Config.Size)
}
