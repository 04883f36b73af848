package main

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"os"
	"path/filepath"
	"strings"
	"text/tabwriter"
	"time"

	"al.essio.dev/pkg/shellescape"
	"github.com/alecthomas/kong"
	"github.com/schollz/progressbar/v3"
	"golang.org/x/term"
	"golang.org/x/text/encoding"
	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"

	"github.com/dblease/dblease"
	"github.com/dblease/dblease/bench"
	"github.com/dblease/dblease/internal/dburl"
	"github.com/dblease/dblease/lease"
	"github.com/dblease/dblease/pool"
)

const maxScript = 1 << 20

type benchCommand struct {
	target
	Sizes       []int         `default:"1,2,4,8,16,32" help:"Up to 32 pool sizes, each from 1 to 1000."`
	Clients     *int          `placeholder:"64" help:"Requests in flight, up to 10000. With --rate, a cap on them."`
	Rate        float64       `placeholder:"N" help:"Start this many requests a second, however slow the answers."`
	Duration    time.Duration `default:"4.5s" help:"Measured time for each size, from 10ms to 1h."`
	Think       time.Duration `placeholder:"TIME" help:"How long a request holds its lease after its first query, such as 5ms."`
	Writes      float64       `placeholder:"0" help:"Share of the built-in requests that write, from 0 to 1."`
	Workers     int           `placeholder:"0" help:"Background workers, each repeating the request on its own lease."`
	P99         time.Duration `name:"p99" placeholder:"TIME" help:"Recommend only a size whose p99 latency is within this, such as 50ms."`
	Script      string        `placeholder:"FILE" help:"SQL to send as one request, in place of the built-in one. Up to 1 MiB."`
	AllowWrites bool          `help:"Let the script change data."`
	JSON        bool          `help:"Print only JSON."`
	HTML        string        `placeholder:"FILE" help:"Also write a page with plots."`
}

// Help is the long form, for kong.
func (benchCommand) Help() string {
	return "With no --url and no DATABASE_URL it uses a temporary SQLite file. The built-in request reads from a " +
		"table of its own, which is dropped afterwards. The other DATABASE_* variables apply."
}

// Run is called by kong.
func (b *benchCommand) Run(ctx context.Context, out io.Writer, command *kong.Context) error {
	cfg, err := b.sweepConfig()
	if err != nil {
		return err
	}
	temporary := cfg.Pool.URL == ""
	if temporary {
		dir, err := os.MkdirTemp("", "dblease-bench-")
		if err != nil {
			return err
		}
		defer os.RemoveAll(dir)
		cfg.Pool.URL = filepath.Join(dir, "bench.db")
	}
	var page *os.File
	if b.HTML != "" { // made first, so that a bad path wastes no sweep; renamed last, so that a failure spoils no file
		if found, err := os.Stat(b.HTML); err == nil && found.IsDir() {
			return fmt.Errorf("--html: %s is a folder; want the name of a file", b.HTML)
		}
		page, err = os.CreateTemp(filepath.Dir(b.HTML), ".dblease-*.html")
		if err != nil {
			return fmt.Errorf("--html: cannot write %s: %w", b.HTML, errors.Unwrap(err))
		}
		defer os.Remove(page.Name())
		defer page.Close()
	}
	bar := progressbar.NewOptions(1, progressbar.OptionSetWriter(os.Stderr), progressbar.OptionSetDescription("measuring"),
		progressbar.OptionSetVisibility(term.IsTerminal(int(os.Stderr.Fd()))), progressbar.OptionClearOnFinish())
	cfg.Progress = func(done, total int) {
		bar.ChangeMax(total)
		_ = bar.Set(done)
	}
	report, err := bench.Sweep(ctx, cfg)
	_ = bar.Finish()
	switch {
	case errors.Is(err, bench.ErrScriptWrites):
		return fmt.Errorf("%w; add --allow-writes if it should", err)
	case report == nil && temporary && b.Script != "":
		return fmt.Errorf("%w; with no --url or DATABASE_URL, the database is an empty temporary one", err)
	case report == nil:
		return err
	}
	report.Command = commandLine(command.Args)
	if b.JSON {
		err = cmp.Or(json.NewEncoder(out).Encode(report), err)
	} else {
		err = cmp.Or(printReport(out, report), err)
	}
	if page == nil {
		return err
	}
	_, statErr := os.Stat(b.HTML)
	hasEarlier := statErr == nil
	if report.Interrupted && (hasEarlier || len(report.Results) == 0) {
		fmt.Fprintf(os.Stderr, "dblease: the sweep was interrupted, so %s is left as it was\n", b.HTML)
		return err
	}
	if err := cmp.Or(report.WriteHTML(page), page.Chmod(0o644), page.Close()); err != nil {
		return err
	}
	return cmp.Or(os.Rename(page.Name(), b.HTML), err)
}

// commandLine returns the command as one would type it, with passwords hidden.
func commandLine(args []string) string {
	words := []string{"dblease"}
	for _, arg := range args {
		words = append(words, redactArg(arg))
	}
	return shellescape.QuoteCommand(words)
}

// redactArg keeps the flag of --flag=value out of Redact, which would take the scheme after it for a user's name.
func redactArg(arg string) string {
	if flag, value, ok := strings.Cut(arg, "="); ok && strings.HasPrefix(arg, "-") {
		return flag + "=" + dburl.Redact(value)
	}
	return dburl.Redact(arg)
}

func (b *benchCommand) sweepConfig() (cfg bench.Config, err error) {
	cfg = bench.Config{
		Workload: bench.BuiltIn(b.Writes, b.Think), Sizes: b.Sizes, Rate: b.Rate, Duration: b.Duration,
		Workers: b.Workers, Processes: b.Processes, P99: b.P99,
		Open: func(ctx context.Context, cfg pool.Config) (*lease.DB, error) {
			return dblease.Open(ctx, cfg, lease.WithLogger(slog.New(slog.DiscardHandler))) // the table counts the timeouts
		},
	}
	if b.Clients != nil {
		cfg.Clients = *b.Clients
	}
	switch { // the package would take these zeros for its defaults
	case b.Clients != nil && cfg.Clients == 0:
		return cfg, errors.New("--clients is 0; want 1 or more")
	case b.Duration == 0:
		return cfg, errors.New("--duration is 0; want 10ms or more")
	case len(b.Sizes) == 0:
		return cfg, errors.New("--sizes is empty; want a list such as 1,2,4,8")
	case b.Script != "" && b.Writes != 0:
		return cfg, errors.New("--writes is for the built-in request, and cannot be used with --script")
	case b.Script != "":
		text, err := readScript(b.Script)
		if err != nil {
			return cfg, fmt.Errorf("--script %s: %w", b.Script, err)
		}
		cfg.Workload = bench.Script(text, b.AllowWrites, b.Think)
	}
	cfg.Pool, err = b.config()
	return cfg, err
}

func readScript(path string) (string, error) {
	file, err := os.Open(path)
	if err != nil {
		return "", errors.Unwrap(err)
	}
	defer file.Close()
	decoded := transform.NewReader(file, transform.Chain(unicode.BOMOverride(transform.Nop), encoding.UTF8Validator))
	data, err := io.ReadAll(io.LimitReader(decoded, maxScript+1))
	text := string(data)
	switch {
	case len(text) > maxScript:
		return "", errors.New("it is longer than the limit of 1 MiB")
	case strings.ContainsRune(text, 0):
		return "", errors.New("it holds a NUL byte; want UTF-8 text")
	}
	return text, err
}

func printReport(out io.Writer, r *bench.Report) error {
	table := tabwriter.NewWriter(out, 0, 0, 2, ' ', tabwriter.AlignRight)
	fmt.Fprintln(table, "size\treq/s\tspread\tp50 ms\tp95 ms\tp99 ms\twait ms\tin use\thits\ttimeouts\tbusy\terrors\t")
	for _, x := range r.Results {
		fmt.Fprintf(table, "%d\t%.0f\t%.0f%%\t%.2f\t%.2f\t%.2f\t%.2f\t%.0f%%\t%.0f%%\t%d\t%d\t%d\t\n", x.Size, x.RPS,
			100*x.Spread, x.P50, x.P95, x.P99, x.Wait, 100*x.Utilisation, 100*x.CacheHitRate, x.Timeouts, x.Busy, x.Errors)
	}
	fmt.Fprintf(table, "\n%s\n", r.Reason)
	for _, note := range r.Notes {
		fmt.Fprintln(table, "Note:", note)
	}
	if r.Recommended > 0 {
		fmt.Fprintf(table, "\nDATABASE_POOL_SIZE=%d\n", r.Recommended)
	}
	return table.Flush()
}
