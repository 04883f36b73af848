// Package testdb gives tests real databases: SQLite files, and throwaway PostgreSQL servers on loopback.
package testdb

import (
	"context"
	"errors"
	"fmt"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"time"

	"github.com/jackc/pgx/v5"
)

// ErrNoBinaries means that PostgreSQL is not installed.
var ErrNoBinaries = errors.New("no PostgreSQL server binaries found")

// Server is a PostgreSQL server that this process has started. One goroutine uses it at a time.
type Server struct {
	Dir  string
	Addr string
	bin  string
	cmd  *exec.Cmd
}

// findBinaries looks where DBLEASE_TEST_POSTGRES_BIN says, or asks pg_config and then tries the usual places.
func findBinaries() (string, error) {
	dirs := []string{os.Getenv("DBLEASE_TEST_POSTGRES_BIN")}
	if dirs[0] == "" {
		out, _ := exec.Command("pg_config", "--bindir").Output()
		onPath, _ := exec.LookPath("initdb")
		dirs = []string{strings.TrimSpace(string(out)), filepath.Dir(onPath)}
		for _, pattern := range []string{
			"/usr/lib/postgresql/*/bin", "/usr/pgsql-*/bin", "/usr/local/pgsql/bin", "/opt/homebrew/opt/postgresql*/bin",
			"/usr/local/opt/postgresql*/bin", "/Applications/Postgres.app/Contents/Versions/*/bin",
		} {
			found, _ := filepath.Glob(pattern)
			slices.Reverse(found)
			dirs = append(dirs, found...)
		}
	}
	for _, dir := range dirs {
		if _, err := os.Stat(filepath.Join(dir, "initdb")); err == nil && filepath.IsAbs(dir) {
			return dir, nil
		}
	}
	return "", ErrNoBinaries
}

// NewServer makes a cluster in a temporary folder and starts it. Close removes it.
func NewServer() (*Server, error) {
	return newServer("initdb", "--username=postgres", "--auth=trust", "--encoding=UTF8", "--no-locale", "--no-sync")
}

// NewStandby starts a streaming standby of s.
func (s *Server) NewStandby() (*Server, error) {
	return newServer("pg_basebackup", "--dbname="+s.URL(), "--write-recovery-conf", "--checkpoint=fast", "--no-sync")
}

func newServer(program string, args ...string) (s *Server, err error) {
	s = &Server{}
	s.bin, err = findBinaries()
	if err != nil {
		return nil, err
	}
	s.Dir, err = ServerDir()
	if err != nil {
		return nil, err
	}
	s.Addr = FreeAddr()
	out, err := Command(filepath.Join(s.bin, program), append(args, "--pgdata="+s.Data())...).CombinedOutput()
	if err != nil {
		err = fmt.Errorf("%s: %w\n%s", program, err, out)
	} else {
		err = s.Start()
	}
	if err != nil {
		s.Close()
		return nil, err
	}
	return s, nil
}

// Data returns the cluster's folder.
func (s *Server) Data() string { return filepath.Join(s.Dir, "data") }

// URL returns the address of the server's postgres database, for its superuser.
func (s *Server) URL() string { return "postgres://postgres@" + s.Addr + "/postgres?sslmode=disable" }

// Start starts a stopped server, with any further settings as name=value, and waits until it answers.
func (s *Server) Start(settings ...string) error {
	host, port, _ := net.SplitHostPort(s.Addr)
	args := []string{"-D", s.Data(), "-h", host, "-p", port, "-k", s.Dir}
	for _, setting := range append([]string{"fsync=off", "max_connections=300"}, settings...) {
		args = append(args, "-c", setting)
	}
	log, err := os.Create(filepath.Join(s.Dir, "log"))
	if err != nil {
		return err
	}
	defer log.Close()
	s.cmd = Command(filepath.Join(s.bin, "postgres"), args...)
	s.cmd.Stderr = log
	if err := s.cmd.Start(); err != nil {
		return err
	}
	ctx, cancel := context.WithTimeout(context.Background(), time.Minute)
	defer cancel()
	for ctx.Err() == nil {
		if conn, err := pgx.Connect(ctx, s.URL()); err == nil {
			return conn.Close(ctx)
		}
		time.Sleep(10 * time.Millisecond)
	}
	text, _ := os.ReadFile(log.Name())
	return fmt.Errorf("PostgreSQL did not start:\n%s", text)
}

// Stop ends the server: syscall.SIGINT is a fast shutdown, and syscall.SIGQUIT a crash.
func (s *Server) Stop(how syscall.Signal) {
	if s.cmd != nil && s.cmd.Process != nil {
		_ = s.cmd.Process.Signal(how)
		_ = s.cmd.Wait()
	}
	s.cmd = nil
}

// Close stops the server and removes its files.
func (s *Server) Close() {
	s.Stop(syscall.SIGQUIT)
	_ = os.RemoveAll(s.Dir)
}

// FreeAddr returns a loopback address on which nothing listens.
func FreeAddr() string {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		panic(err)
	}
	defer listener.Close()
	return listener.Addr().String()
}
