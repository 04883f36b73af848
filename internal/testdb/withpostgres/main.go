// Withpostgres runs a command with DBLEASE_TEST_POSTGRES_URL set. If it is not set already, it starts a throwaway
// server, and stops it afterwards.
package main

import (
	"errors"
	"fmt"
	"os"
	"os/exec"
	"os/signal"
	"strings"

	"github.com/dblease/dblease/internal/testdb"
)

func main() {
	if err := run(); err != nil {
		fmt.Fprintln(os.Stderr, "withpostgres:", err)
		os.Exit(1)
	}
}

func run() error {
	if len(os.Args) < 2 {
		return errors.New("usage: withpostgres COMMAND [ARGUMENT...]")
	}
	signal.Notify(make(chan os.Signal, 1), os.Interrupt) // Ctrl-C ends the command, and then this cleans up
	cmd := exec.Command(os.Args[1], os.Args[2:]...)
	cmd.Stdout = os.Stdout
	cmd.Stderr = os.Stderr
	if os.Getenv(testdb.URLVariable) != "" {
		return cmd.Run()
	}
	server, err := testdb.NewServer()
	switch {
	case err == nil:
		defer server.Close()
		cmd.Env = append(os.Environ(), testdb.URLVariable+"="+server.URL())
	case errors.Is(err, testdb.ErrNoBinaries) && os.Getenv("CI") == "":
		bar := strings.Repeat("!", 78)
		warning := fmt.Sprintf("%s\nEVERY POSTGRESQL TEST IS LEFT OUT: %v.\nInstall PostgreSQL, or set %s.\n%[1]s\n",
			bar, err, testdb.URLVariable)
		fmt.Fprint(os.Stderr, warning)
		defer fmt.Fprint(os.Stderr, warning)
	default:
		return err
	}
	return cmd.Run()
}
