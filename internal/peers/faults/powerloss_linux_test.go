package faults

import (
	"errors"
	"fmt"
	"maps"
	"math/rand/v2"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"testing"

	"github.com/jmoiron/sqlx"
	"github.com/stretchr/testify/require"

	"github.com/dblease/dblease/internal/testdb"
	"github.com/dblease/dblease/pool"
)

// SIGKILL leaves the page cache whole, so it cannot show that a write was synced. This test records a child's system
// calls with strace, replays them on a model of a disk, and cuts the power at many points.

// event is the start or the end of a system call. A call that nothing overlapped is both.
type event struct {
	*syscallRecord
	starts, ends bool
}

type syscallRecord struct {
	name   string
	args   []string
	result int
}

var traceLine = regexp.MustCompile(`^(\d+) +(?:(\w+)\(|<\.\.\. \w+ resumed>)(.*?)(?: <unfinished \.\.\.>|\) += (-?\d+).*)$`)

func parseTrace(t *testing.T, path string) (events []event) {
	text, err := os.ReadFile(path)
	require.NoError(t, err)
	running := map[string]*syscallRecord{}
	for line := range strings.Lines(string(text)) {
		m := traceLine.FindStringSubmatch(strings.TrimSpace(line))
		if m == nil {
			continue
		}
		if m[2] != "" {
			running[m[1]] = &syscallRecord{name: m[2], args: strings.Split(m[3], ", "), result: -1}
		}
		if m[4] != "" {
			running[m[1]].result, _ = strconv.Atoi(m[4])
		}
		events = append(events, event{running[m[1]], m[2] != "", m[4] != ""})
	}
	return events
}

func (r *syscallRecord) text(i int) string {
	text, _ := strconv.Unquote(r.args[i])
	return text
}

func (r *syscallRecord) number(i int) int {
	n, _ := strconv.Atoi(r.args[i])
	return n
}

// change is a write, or with no data a truncation.
type change struct {
	offset int
	data   string
}

func (c change) apply(content []byte) []byte {
	end := c.offset + len(c.data)
	content = append(content, make([]byte, max(end-len(content), 0))...)
	copy(content[c.offset:], c.data)
	if c.data == "" {
		return content[:end]
	}
	return content
}

type modelFile struct {
	durable []byte
	changes []change
	synced  int // of changes
}

// disk keeps a file's changes only once a sync that began after them has ended, and likewise a folder's names.
type disk struct {
	folder       string
	names        map[string]*modelFile
	durableNames map[string]*modelFile
	open         map[int]*modelFile
	folders      map[int]bool
	readOnly     map[int]bool
	syncs        map[*syscallRecord]func()
	acked        []int64 // by a write that has returned, or a read
	dropShared   bool    // leave out the syncs that go through a read-only descriptor, which are the pool's own
	counts       map[string]int
}

func (d *disk) replay(e event) {
	if e.result < 0 {
		return
	}
	fd := e.number(0)
	file := d.open[fd]
	switch {
	case e.name == "write" && e.starts && fd == 1:
		var n int64
		var how string
		if _, err := fmt.Sscanf(e.text(1), "%s %d", &how, &n); err == nil {
			d.acked = append(d.acked, n)
			d.counts[how]++
		}
	case e.name == "fsync" || e.name == "fdatasync":
		if e.starts {
			d.syncs[e.syscallRecord] = d.beginSync(fd)
		}
		if e.ends {
			d.syncs[e.syscallRecord]()
		}
	case !e.ends:
	case e.name == "open":
		d.opened(e.text(0), e.args[1], e.result)
	case e.name == "openat":
		d.opened(e.text(1), e.args[2], e.result)
	case e.name == "unlink", e.name == "unlinkat":
		delete(d.names, e.text(len(e.args)/2))
		d.counts["deletions"]++
	case file == nil:
	case e.name == "pwrite64":
		file.changes = append(file.changes, change{e.number(3), e.text(1)[:e.result]})
		if e.number(3) == 0 && e.result == 32 {
			d.counts["WAL starts"]++
		}
	case e.name == "ftruncate":
		file.changes = append(file.changes, change{offset: e.number(1)})
		d.counts["truncations"]++
	}
}

func (d *disk) opened(path, flags string, fd int) {
	d.folders[fd], d.readOnly[fd], d.open[fd] = path == d.folder, strings.Contains(flags, "O_RDONLY"), nil
	if filepath.Dir(path) == d.folder && !strings.HasSuffix(path, "-shm") { // SQLite rebuilds that one
		if d.names[path] == nil {
			d.names[path] = &modelFile{}
		}
		d.open[fd] = d.names[path]
	}
}

// beginSync returns what the sync does when it ends.
func (d *disk) beginSync(fd int) func() {
	file := d.open[fd]
	if d.folders[fd] {
		names := maps.Clone(d.names)
		return func() { d.durableNames = names }
	}
	if file == nil || d.dropShared && d.readOnly[fd] {
		return func() {}
	}
	covered := len(file.changes)
	return func() {
		for ; file.synced < covered; file.synced++ {
			file.durable = file.changes[file.synced].apply(file.durable)
		}
	}
}

// cut opens what a loss of power would leave now, and returns how many acknowledged writes are missing. If lucky is
// given, it picks unsynced changes that reached the disk anyway.
func (d *disk) cut(t *testing.T, lucky *rand.Rand) (lost int) {
	folder := t.TempDir()
	defer os.RemoveAll(folder)
	for path, file := range d.durableNames {
		content := slices.Clone(file.durable)
		for _, c := range file.changes[file.synced:] {
			if lucky != nil && lucky.IntN(2) == 0 {
				content = c.apply(content)
			}
		}
		require.NoError(t, os.WriteFile(filepath.Join(folder, filepath.Base(path)), content, 0o600))
	}
	db := sqlx.MustOpen("sqlite", filepath.Join(folder, "test.db")+"?_pragma=synchronous(off)")
	defer db.Close()
	var verdict string
	var stored []int64
	require.NoError(t, errors.Join(db.Get(&verdict, "PRAGMA integrity_check"), db.Select(&stored, "SELECT n FROM entries ORDER BY n")))
	require.Equal(t, "ok", verdict)
	for _, n := range d.acked {
		if _, found := slices.BinarySearch(stored, n); !found {
			lost++
		}
	}
	return lost
}

func TestPowerLoss(t *testing.T) {
	t.Parallel()
	strace, err := exec.LookPath("strace")
	if err != nil {
		testdb.Missing(t, "strace")
	}
	url, trace := testdb.SQLite.URL(t), filepath.Join(t.TempDir(), "trace")
	f := open(t, pool.Config{URL: url})
	f.MustExec("CREATE INDEX by_n ON entries (n); CREATE TABLE scraps (n)")
	require.NoError(t, f.Close())
	path := url[len("sqlite:"):]
	before, err := os.ReadFile(path)
	require.NoError(t, err)
	self, err := os.Executable()
	require.NoError(t, err)
	cmd := exec.CommandContext(t.Context(), strace, "-f", "-qq", "-xx", "-s", "70000", "-o", trace, "-e", "signal=none",
		"-e", "inject=fdatasync:delay_enter=2000", // so that reads come between a commit and its sync
		"-e", "trace=?open,openat,write,pwrite64,fsync,fdatasync,ftruncate,?unlink,unlinkat", self)
	cmd.Env = []string{
		roleVariable + "=power", "DATABASE_URL=" + url + "?_pragma=wal_autocheckpoint(20)", "DATABASE_BUSY_TIMEOUT_MS=60000",
		"DBLEASE_SOAK=" + soak("", "1"),
	}
	cmd.Stdin, cmd.Stderr = strings.NewReader("go"), t.Output()
	require.NoError(t, cmd.Run())
	events, random := parseTrace(t, trace), rand.New(rand.NewPCG(testdb.Seed(t), 0))

	replay := func(dropShared bool, wanted int) (cuts, lossy int, d *disk) {
		names := map[string]*modelFile{path: {durable: slices.Clone(before)}}
		d = &disk{
			folder: filepath.Dir(path), names: names, durableNames: maps.Clone(names), open: map[int]*modelFile{},
			folders: map[int]bool{}, readOnly: map[int]bool{}, syncs: map[*syscallRecord]func(){}, dropShared: dropShared,
			counts: map[string]int{},
		}
		for _, e := range events {
			// A cut just after an acknowledgement is the most likely to lose it.
			d.replay(e)
			if e.name == "write" && random.IntN(soak(1, 2)) == 0 || random.IntN(len(events)) < wanted {
				cuts++
				if d.cut(t, []*rand.Rand{nil, nil, random}[cuts%3]) > 0 {
					lossy++
				}
			}
		}
		return cuts, lossy, d
	}
	cuts, lossy, d := replay(false, soak(30, 600))
	t.Logf("%d cuts, %v", cuts, d.counts)
	require.Zero(t, lossy)
	require.Greater(t, min(d.counts["deletions"], d.counts["truncations"], d.counts["WAL starts"], d.counts["saw"]), 1)
	cuts, lossy, _ = replay(true, 0)
	t.Logf("without the shared sync, %d of %d cuts lose a write", lossy, cuts)
	require.Positive(t, lossy)
}
