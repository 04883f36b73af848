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
		require.Empty(t, eval[[]string](p, `
			[...document.querySelectorAll('svg text')].flatMap((one, i, all) => all.slice(0, i).filter(other => {
				const a = one.getBoundingClientRect(), b = other.getBoundingClientRect()
				return a.left < b.right && b.left < a.right && a.top < b.bottom && b.top < a.bottom
			}).map(other => one.textContent + ' and ' + other.textContent))`), "labels overlap")
		require.Empty(t, eval[[]string](p, `[...document.querySelectorAll('svg text')].filter(e =>
			e.getBoundingClientRect().right > e.closest('svg').getBoundingClientRect().right).map(e => e.textContent)`), "labels are cut off")
	})
}
