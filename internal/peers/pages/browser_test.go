package pages

import (
	"context"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/chromedp/chromedp"
	"github.com/stretchr/testify/require"

	"github.com/dblease/dblease/internal/testdb"
)

// tab is a page in a browser that one test has to itself.
type tab struct {
	t             *testing.T
	ctx           context.Context
	width, height int64
}

// eachScreen runs test with a tab of each size, one after the other.
func eachScreen(t *testing.T, test func(*testing.T, *tab)) {
	program, err := exec.LookPath("chromium")
	if err != nil {
		testdb.Missing(t, "chromium")
	}
	ctx, cancel := context.WithTimeout(t.Context(), 10*time.Minute)
	defer cancel()
	ctx, cancel = chromedp.NewExecAllocator(ctx, append(chromedp.DefaultExecAllocatorOptions[:],
		chromedp.ExecPath(program), chromedp.DisableGPU, chromedp.Flag("disable-component-update", true),
		chromedp.Flag("host-resolver-rules", "MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"))...) // it reaches only loopback
	defer cancel()
	ctx, cancel = chromedp.NewContext(ctx)
	defer cancel()
	t.Run("desktop", func(t *testing.T) {
		p := &tab{t, ctx, 1000, 640}
		p.do(chromedp.EmulateViewport(p.width, p.height))
		test(t, p)
	})
	t.Run("phone", func(t *testing.T) {
		p := &tab{t, ctx, 360, 740}
		p.do(chromedp.EmulateViewport(p.width, p.height, chromedp.EmulateMobile))
		test(t, p)
	})
}

func (p *tab) do(steps ...chromedp.Action[chromedp.Void]) {
	p.t.Helper()
	require.NoError(p.t, chromedp.Do(p.ctx, steps...))
}

func eval[T any](p *tab, format string, args ...any) T {
	p.t.Helper()
	value, err := chromedp.Run(p.ctx, chromedp.Evaluate[T](fmt.Sprintf(format, args...)))
	require.NoError(p.t, err)
	return value
}

// load takes steps that lead to a new page, checks that the page fits the screen's width, and returns its HTTP status.
func (p *tab) load(steps ...chromedp.Action[chromedp.Void]) int {
	p.t.Helper()
	response, err := chromedp.RunResponse(p.ctx, steps...)
	require.NoError(p.t, err)
	if folder := os.Getenv("DBLEASE_SCREENSHOTS"); folder != "" {
		picture, err := chromedp.Run(p.ctx, chromedp.FullScreenshot(100))
		require.NoError(p.t, err)
		require.NoError(p.t, os.WriteFile(filepath.Join(folder, strings.ReplaceAll(p.t.Name(), "/", "-")+".png"), picture, 0o644))
	}
	require.LessOrEqual(p.t, eval[int64](p, "document.documentElement.scrollWidth"), p.width, "the page is wider than the screen")
	return int(response.Status)
}

func (p *tab) open(url string) {
	p.t.Helper()
	require.Equal(p.t, 200, p.load(chromedp.Navigate(url)))
}

// texts returns what a person would read in each element that a CSS selector finds.
func (p *tab) texts(selector string) []string {
	p.t.Helper()
	return eval[[]string](p, "[...document.querySelectorAll(%q)].map(e => e.innerText ?? e.textContent)", selector)
}

func (p *tab) text(selector string) string {
	p.t.Helper()
	return strings.Join(p.texts(selector), "\n")
}

// seenAtOnce checks that the elements need no scrolling.
func (p *tab) seenAtOnce(selector string) {
	p.t.Helper()
	for _, bottom := range eval[[]float64](p, "[...document.querySelectorAll(%q)].map(e => e.getBoundingClientRect().bottom)", selector) {
		require.Less(p.t, bottom, float64(p.height), selector)
	}
}
