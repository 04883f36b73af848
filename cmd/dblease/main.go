// Dblease measures how large a pool should be, checks a configuration, and looks after the job queue. Run it with --help.
package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"os/signal"
	"strings"
	"syscall"

	"github.com/alecthomas/kong"

	"github.com/dblease/dblease/internal/dburl"
	"github.com/dblease/dblease/pool"
)

const exitInterrupted = 130

type commands struct {
	Bench  benchCommand  `cmd:"" help:"Measure several pool sizes, and recommend one."`
	Doctor doctorCommand `cmd:"" help:"Show the configuration in effect, and give advice. It changes nothing."`
	Jobs   jobsCommand   `cmd:"" help:"Look at the database's job queue, and retry or discard failed jobs."`
}

// target holds the flags that bench and doctor share.
type target struct {
	URL       string `placeholder:"URL" help:"The database. The default is DATABASE_URL."`
	Processes int    `default:"1" help:"How many copies of the service share the server."`
}

// config reads the DATABASE_* variables, of which the flag outranks one.
func (t target) config() (pool.Config, error) {
	cfg, err := pool.ConfigFromEnv()
	cfg.URL = cmp.Or(strings.TrimSpace(t.URL), cfg.URL)
	if t.Processes < 1 {
		err = fmt.Errorf("--processes is %d; want 1 or more", t.Processes)
	}
	return cfg, err
}

func main() {
	// The signals stay caught until the end, so that a second Ctrl-C cannot cut the clean-up short.
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM, syscall.SIGHUP)
	err := run(ctx, os.Args[1:], os.Stdout)
	stop()
	switch {
	case errors.Is(err, context.Canceled):
		os.Exit(exitInterrupted)
	case err != nil:
		line := strings.Join(strings.Fields(err.Error()), " ")
		fmt.Fprintln(os.Stderr, "dblease:", strings.TrimPrefix(line, "dblease: "))
		os.Exit(1)
	}
}

func run(ctx context.Context, args []string, out io.Writer) error {
	parser := kong.Must(&commands{}, kong.Name("dblease"), kong.Description("Size and check a dblease pool."),
		kong.BindTo(ctx, (*context.Context)(nil)), kong.BindTo(out, (*io.Writer)(nil)), kong.WithHyphenPrefixedParameters(true))
	command, err := parser.Parse(args)
	if err != nil {
		text := err.Error()
		for _, arg := range args { // a URL in the wrong place is quoted back
			if _, value, ok := strings.Cut(arg, "="); ok && strings.HasPrefix(arg, "-") {
				arg = value
			}
			for part := range strings.SplitSeq(arg, ",") {
				text = strings.ReplaceAll(text, part, dburl.Redact(part))
			}
		}
		return fmt.Errorf("%s; see dblease --help", text)
	}
	return command.Run()
}
