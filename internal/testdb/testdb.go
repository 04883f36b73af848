package testdb

import (
	"bytes"
	"context"
	"crypto/rand"
	"errors"
	"log/slog"
	"net/url"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/stretchr/testify/require"
)

// URLVariable names a PostgreSQL server, and a superuser on it, for the tests to use.
const URLVariable = "DBLEASE_TEST_POSTGRES_URL"

// Backend is "sqlite" or "postgres".
type Backend string

// The backends.
const (
	SQLite   Backend = "sqlite"
	Postgres Backend = "postgres"
)

// Each runs test in parallel on both backends.
func Each(t *testing.T, test func(*testing.T, Backend)) {
	t.Parallel()
	for _, b := range []Backend{SQLite, Postgres} {
		t.Run(string(b), func(t *testing.T) {
			t.Parallel()
			test(t, b)
		})
	}
}

// Pick returns the text for this backend.
func (b Backend) Pick(sqlite, postgres string) string {
	if b == SQLite {
		return sqlite
	}
	return postgres
}

// Missing skips a test for want of a program, or fails it if CI is set.
func Missing(t testing.TB, what string) {
	t.Helper()
	if os.Getenv("CI") != "" {
		t.Fatal("missing: " + what)
	}
	t.Skip("LEFT OUT, missing: " + what)
}

// ServerURL returns the address of the shared PostgreSQL server.
func ServerURL(t testing.TB) string {
	t.Helper()
	server := os.Getenv(URLVariable)
	if server == "" {
		Missing(t, URLVariable+", which make test sets")
	}
	return server
}

// Own starts a PostgreSQL server that the test has to itself.
func Own(t testing.TB) *Server {
	t.Helper()
	server, err := NewServer()
	if errors.Is(err, ErrNoBinaries) {
		Missing(t, "PostgreSQL's server binaries")
	}
	require.NoError(t, err)
	t.Cleanup(server.Close)
	return server
}

// StandbyOf starts a streaming standby that lasts as long as the test.
func StandbyOf(t testing.TB, primary *Server) *Server {
	t.Helper()
	standby, err := primary.NewStandby()
	require.NoError(t, err)
	t.Cleanup(standby.Close)
	return standby
}

// URL returns the address of a new, empty database that lasts as long as the test.
func (b Backend) URL(t testing.TB) string {
	t.Helper()
	if b == SQLite {
		return "sqlite:" + filepath.Join(t.TempDir(), "test.db")
	}
	return DatabaseOn(t, ServerURL(t))
}

// DatabaseOn is [Backend.URL] for a given PostgreSQL server.
func DatabaseOn(t testing.TB, server string) string {
	t.Helper()
	name := Name()
	Admin(t, server, "CREATE DATABASE "+name)
	t.Cleanup(func() { Admin(t, server, "DROP DATABASE "+name+" WITH (FORCE)") })
	u, err := url.Parse(server)
	require.NoError(t, err)
	u.Path = "/" + name
	return u.String()
}

// Role returns a new PostgreSQL role. Call it before URL, so that it is dropped after the database.
func Role(t testing.TB) string { return RoleOn(t, ServerURL(t)) }

// RoleOn is [Role] for a given server.
func RoleOn(t testing.TB, server string) string {
	name := Name()
	Admin(t, server, "CREATE ROLE "+name)
	t.Cleanup(func() { Admin(t, server, "DROP ROLE "+name) })
	return name
}

// Name returns a name that no other test has.
func Name() string { return "test_" + strings.ToLower(rand.Text()[:12]) }

// With adds a parameter to a URL.
func With(address, param string) string {
	if strings.Contains(address, "?") {
		return address + "&" + param
	}
	return address + "?" + param
}

// Admin runs statements on a PostgreSQL connection of their own.
func Admin(t testing.TB, address string, statements ...string) {
	t.Helper()
	ctx := context.Background()
	conn, err := pgx.Connect(ctx, address)
	require.NoError(t, err)
	defer conn.Close(ctx)
	for _, statement := range statements {
		_, err = conn.Exec(ctx, statement)
		require.NoError(t, err)
	}
}

// Until waits for a condition, with a limit that only a fault can reach.
func Until(t testing.TB, what string, condition func() bool) {
	t.Helper()
	for deadline := time.Now().Add(time.Minute); !condition(); time.Sleep(time.Millisecond) {
		if time.Now().After(deadline) {
			t.Fatal("gave up waiting until " + what)
		}
	}
}

// Log collects output. Goroutines may share it.
type Log struct {
	mu   sync.Mutex // guards text
	text bytes.Buffer
}

func (l *Log) Write(p []byte) (int, error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.text.Write(p)
}

func (l *Log) String() string {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.text.String()
}

// Logger returns a logger that writes here.
func (l *Log) Logger() *slog.Logger { return slog.New(slog.NewTextHandler(l, nil)) }
