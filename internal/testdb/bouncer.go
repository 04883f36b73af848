package testdb

import (
	"fmt"
	"net"
	"net/url"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
)

// Bouncer starts PgBouncer in front of a database, for as long as the test, and returns its URL. size is how many connections it
// makes to the server. Further settings are lines of its configuration.
func Bouncer(t testing.TB, database, mode string, size int, settings ...string) string {
	program, err := exec.LookPath("pgbouncer")
	if err != nil {
		program, err = exec.LookPath("/usr/sbin/pgbouncer")
		if err != nil {
			Missing(t, "pgbouncer")
		}
	}
	server, err := url.Parse(database)
	require.NoError(t, err)
	dir, err := ServerDir()
	require.NoError(t, err)
	addr := FreeAddr()
	_, port, _ := net.SplitHostPort(addr)
	target := fmt.Sprintf("host=%s port=%s dbname=%s user=%s", server.Hostname(), server.Port(), server.Path[1:], server.User.Username())
	if password, set := server.User.Password(); set {
		target += " password=" + password
	}
	config := filepath.Join(dir, "pgbouncer.ini")
	require.NoError(t, os.WriteFile(config, fmt.Appendf(nil, "[databases]\napp = %s\n[pgbouncer]\nlisten_addr = 127.0.0.1\n"+
		"listen_port = %s\nunix_socket_dir =\nauth_type = any\npool_mode = %s\ndefault_pool_size = %d\n%s\n",
		target, port, mode, size, strings.Join(settings, "\n")), 0o644))
	cmd := Command(program, config)
	require.NoError(t, cmd.Start())
	t.Cleanup(func() {
		_ = cmd.Process.Kill()
		_ = cmd.Wait()
		_ = os.RemoveAll(dir)
	})
	Until(t, "PgBouncer listens", func() bool {
		conn, err := net.Dial("tcp", addr)
		return err == nil && conn.Close() == nil
	})
	return "postgres://app@" + addr + "/app?sslmode=disable"
}
