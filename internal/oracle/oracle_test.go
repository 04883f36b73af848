package oracle

import (
	"cmp"
	"context"
	"encoding/json"
	"flag"
	"fmt"
	"hash/crc32"
	"math/rand/v2"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"go.uber.org/goleak"

	dberrors "github.com/dblease/dblease/errors"
	"github.com/dblease/dblease/internal/testdb"
)

//nolint:gochecknoglobals // flags
var (
	wantedSteps  = flag.Int("steps", 0, "how many generated steps to run in each lane, in place of the usual number")
	mostFindings = flag.Int("findings", 3, "how many kinds of finding to report in each lane before stopping")
	keep         = flag.Bool("keep", false, "write each shrunken program to testdata")
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

// try runs a program, and checks what must hold after it.
func (w *twins) try(p program) (r *run) {
	ctx, cancel := context.WithTimeout(context.Background(), 30*time.Second)
	defer cancel()
	defer time.AfterFunc(2*time.Minute, func() { panic("this program hangs:\n" + p.String()) }).Stop()
	r = &run{program: p, twins: w, ctx: ctx}
	for _, admin := range w.admins {
		if admin != nil && p.Lane != "sqlite" {
			check(admin.PingContext(ctx)) // its goroutines are not the program's
		}
	}
	earlier := goleak.IgnoreCurrent()
	defer func() {
		cause := recover()
		if t, ok := cause.(trouble); ok && dberrors.Code(t.error) == "55P03" { // a new connection's set-up has met the program's own DDL
			r.adrift = true
			w.altered = true
		} else if cause != nil {
			r.find(fmt.Sprintf("panic of %T", cause), "%v", cause)
			w.altered = true
		}
		// After a slow write, pgx leaves a reader waiting on the connection, which may be one that outlasts the program.
		reader := goleak.IgnoreAnyFunction("github.com/jackc/pgx/v5/pgconn/internal/bgreader.(*BGReader).bgRead")
		if err := goleak.Find(earlier, reader); err != nil {
			r.find("a goroutine is left", "%v", err)
		}
	}()
	defer r.open()()
	r.play()
	stats := r.db.LeaseStats()
	r.cacheHits, r.replicaReads = int(stats.CacheHits), int(stats.ReplicaReads)
	if r.finding == nil {
		r.inspect()
	}
	return r
}

// TestGeneratedPrograms goes on past each finding, since one would hide the rest.
func TestGeneratedPrograms(t *testing.T) {
	seed := testdb.Seed(t)
	for _, lane := range []struct {
		name         string
		short, soaks int // steps
	}{{"sqlite", 1500, 80_000}, {"postgres", 2000, 80_000}, {"pgbouncer", 700, 25_000}, {"replica", 300, 15_000}} {
		t.Run(lane.name, func(t *testing.T) {
			wanted := lane.short
			if testdb.Soaking() {
				wanted = lane.soaks
			}
			explore(t, lane.name, seed, cmp.Or(*wantedSteps, wanted))
		})
	}
}

func explore(t *testing.T, lane string, seed uint64, wanted int) {
	w, generator := newTwins(t, lane), programs(lane)
	seeds, reported := rand.New(rand.NewPCG(seed, 0)), map[string]bool{}
	var sum tally
	programs, adrift := 0, 0
	for ; sum.steps < wanted && len(reported) < *mostFindings; programs++ {
		r := w.try(generator.Example(seeds.Int()))
		sum.add(r.tally)
		if r.adrift {
			adrift++
		}
		if r.finding == nil || reported[r.finding.kind+r.finding.statement] {
			continue
		}
		reported[r.finding.kind+r.finding.statement] = true
		found := *r.finding
		small := shrink(r.program, func(p program) bool {
			again := w.try(p).finding
			if again == nil || again.kind != found.kind {
				return false
			}
			found = *again
			return true
		})
		t.Errorf("%s\n%s\n%v", found.kind, found.detail, small)
		if *keep {
			require.NoError(t, os.MkdirAll("testdata/"+lane, 0o755))
			path := fmt.Sprintf("testdata/%s/%08x.json", lane, crc32.ChecksumIEEE([]byte(small.String())))
			require.NoError(t, os.WriteFile(path, []byte(small.String()+"\n"), 0o644))
		}
	}
	t.Logf("%d programs, of which %d ended early with an open outcome; %+v", programs, adrift, sum)
}

// TestKeptPrograms runs the programs that once found a fault.
func TestKeptPrograms(t *testing.T) {
	for _, lane := range []string{"sqlite", "postgres", "pgbouncer", "replica"} {
		paths, err := filepath.Glob("testdata/" + lane + "/*.json")
		require.NoError(t, err)
		if len(paths) == 0 {
			continue
		}
		t.Run(lane, func(t *testing.T) {
			w := newTwins(t, lane)
			for _, path := range paths {
				var p program
				require.NoError(t, json.Unmarshal(must(os.ReadFile(path)), &p), path)
				if r := w.try(p); r.finding != nil {
					t.Errorf("%s: %s\n%s", path, r.finding.kind, r.finding.detail)
				} else if r.adrift {
					t.Errorf("%s has ended early", path)
				}
			}
		})
	}
}

func TestTheManualAllowsEachDifference(t *testing.T) {
	for _, d := range differences() {
		page := strings.Join(strings.Fields(string(must(os.ReadFile("../../docs/"+d.page)))), " ")
		if !strings.Contains(page, d.manual) {
			t.Errorf("%s does not say %q", d.page, d.manual)
		}
	}
}
