package pages

import (
	"net/http"
	"net/http/httptest"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/dblease/dblease/bench"
	"github.com/dblease/dblease/internal/testdb"
	"github.com/dblease/dblease/pool"
)

func TestTheReportRecommendsNoSizeThatFallsBehindOrIsTooLarge(t *testing.T) {
	var pages []*bench.Report
	for _, cfg := range []bench.Config{
		{Pool: pool.Config{URL: testdb.SQLite.URL(t)}, Rate: 100, Sizes: []int{2}}, // two connections serve just under 100 a second
		{Pool: pool.Config{URL: testdb.Postgres.URL(t)}, Processes: 5000, Sizes: []int{2}},
	} {
		cfg.Workload, cfg.Duration, cfg.Rounds = bench.BuiltIn(0, 20*time.Millisecond), time.Second, 1
		report, err := bench.Sweep(t.Context(), cfg)
		require.NoError(t, err)
		pages = append(pages, report)
	}
	eachScreen(t, func(t *testing.T, p *tab) {
		for i, reason := range []string{"none keeps up with 100 requests a second", "max_connections allows none"} {
			server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) { assert.NoError(t, pages[i].WriteHTML(w)) }))
			defer server.Close()
			p.open(server.URL)
			require.Equal(t, "No size is recommended", p.text("h1"))
			require.Contains(t, p.text("body"), reason)
		}
	})
}

func TestTheReportOfASweepOfManySizes(t *testing.T) {
	cfg := bench.Config{Pool: pool.Config{URL: testdb.SQLite.URL(t)}, Clients: 2, Duration: 20 * time.Millisecond, Rounds: 1}
	for i := range 32 {
		cfg.Sizes = append(cfg.Sizes, 1000-i) // the most sizes, with the widest labels
	}
	report, err := bench.Sweep(t.Context(), cfg)
	require.NoError(t, err)
	report.Recommended = 1000
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) { assert.NoError(t, report.WriteHTML(w)) }))
	defer server.Close()
	eachScreen(t, func(t *testing.T, p *tab) {
		p.open(server.URL)
		require.Len(t, p.texts("td:first-child"), 32)
		require.Contains(t, p.texts("svg text"), "1000")
		require.Contains(t, p.text("body"), "each for 20ms")
		for _, column := range p.texts("th") {
			require.Contains(t, p.text("#columns dt"), column)
		}
		require.Empty(t, eval[[]string](p, `
			[...document.querySelectorAll('svg text')].flatMap((one, i, all) => all.slice(0, i).filter(other => {
				const a = one.getBoundingClientRect(), b = other.getBoundingClientRect()
				return a.left < b.right && b.left < a.right && a.top < b.bottom && b.top < a.bottom
			}).map(other => one.textContent + ' and ' + other.textContent))`), "labels overlap")
		require.Empty(t, eval[[]string](p, `[...document.querySelectorAll('svg text')].filter(e =>
			e.getBoundingClientRect().right > e.closest('svg').getBoundingClientRect().right).map(e => e.textContent)`), "labels are cut off")
	})
}
