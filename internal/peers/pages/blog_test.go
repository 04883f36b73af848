package pages

import (
	"context"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"github.com/chromedp/chromedp"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/dblease/dblease"
	"github.com/dblease/dblease/internal/testdb"
	"github.com/dblease/dblease/lease"
	"github.com/dblease/dblease/pool"
)

// startBlog runs the example in a process of its own, and returns its address and a second way into its database.
func startBlog(t *testing.T, url string) (site string, db *lease.DB) {
	program := filepath.Join(t.TempDir(), "blog")
	out, err := exec.Command("go", "build", "-C", "../../..", "-o", program, "./examples/blog").CombinedOutput()
	require.NoError(t, err, "%s", out)
	var log testdb.Log
	blog := exec.Command(program)
	blog.Env = append(os.Environ(), "PORT=0", "DATABASE_URL="+url, "DATABASE_BUSY_TIMEOUT_MS=60000")
	blog.Stdout, blog.Stderr = &log, &log
	require.NoError(t, blog.Start())
	t.Cleanup(func() {
		assert.NoError(t, blog.Process.Signal(os.Interrupt))
		assert.NoError(t, blog.Wait(), &log)
	})
	banner := regexp.MustCompile(`(http://\S+)/debug/dblease\n`)
	testdb.Until(t, "the banner gives the debug page's address", func() bool { return banner.MatchString(log.String()) })
	db, err = dblease.Open(t.Context(), pool.Config{URL: url})
	require.NoError(t, err)
	t.Cleanup(func() { assert.NoError(t, db.Close()) })
	return banner.FindStringSubmatch(log.String())[1], db
}

func TestTheBlog(t *testing.T) {
	testdb.Each(t, func(t *testing.T, b testdb.Backend) {
		site, db := startBlog(t, b.URL(t))
		for i := range 50 {
			db.MustExec("INSERT INTO posts (author_id, title, body) VALUES (1, $1, 'Text')", fmt.Sprint("Post ", i+6))
			db.MustExec("INSERT INTO comments (post_id, body) VALUES (2, $1)", fmt.Sprint("Comment ", i+1))
		}
		const title, body, button, next = chromedp.CSS("[name=title]"), chromedp.CSS("textarea"), chromedp.CSS("button"), chromedp.CSS("[rel=next]")
		eachScreen(t, func(t *testing.T, p *tab) {
			t.Log("every post and comment can be reached")
			p.open(site)
			require.Len(t, p.texts("h2"), 50)
			require.Contains(t, p.texts("h2")[:3], "Post 55", "the newest come first")
			p.load(chromedp.Click(next))
			require.Contains(t, p.texts("h2"), "One connection a request")
			p.open(site + "/posts/2")
			comments := p.texts("li")
			for len(p.texts(string(next))) > 0 {
				p.load(chromedp.Click(next))
				comments = append(comments, p.texts("li")...)
			}
			require.Len(t, comments, 50)
			require.Equal(t, []string{"Comment 30", "Comment 1"}, []string{comments[20], comments[49]})

			t.Log("a new post is shown as it was typed")
			p.open(site + "/posts")
			p.load(chromedp.SendKeys(title, "<i>Né</i>"), chromedp.SendKeys(body, "Hello"), chromedp.Click(button))
			require.Equal(t, "<i>Né</i>", p.text("h1"))

			t.Log("a long paste is refused with a reason, and is still in the form")
			long := strings.Repeat("é", 2500)
			p.do(chromedp.Focus(body))
			require.True(t, eval[bool](p, "document.execCommand('insertText', false, %q)", long))
			require.Equal(t, 400, p.load(chromedp.Click(button)))
			require.Contains(t, p.text("[role=alert]"), "2500 characters")
			require.Equal(t, long, eval[string](p, "document.querySelector('textarea').value"))
			require.Equal(t, 200, p.load(chromedp.SetValue(body, long[:4000]), chromedp.Click(button)))
			require.Equal(t, []string{long[:4000]}, p.texts("li"))

			// A browser merges two clicks that come close together, so the first is sent by hand, and both are held up.
			t.Log("two clicks on one form post once")
			p.do(chromedp.SetValue(body, "Twice"))
			require.NoError(t, db.InTx(t.Context(), nil, func(ctx context.Context) error {
				db.MustExecContext(ctx, b.Pick("SELECT 1", "LOCK submissions"))
				eval[bool](p, `window.sent = [1, 2].map(() => fetch(form.action, {method: 'POST', body: new URLSearchParams(new FormData(form))})); true`)
				return nil
			}))
			statuses, err := chromedp.Run(p.ctx, chromedp.Evaluate[[]int]("Promise.all(sent).then(all => all.map(r => r.status))", chromedp.EvalAwaitPromise))
			require.NoError(t, err)
			require.Equal(t, []int{200, 200}, statuses)
			p.load(chromedp.Click(button))
			require.Equal(t, []string{"Twice", long[:4000]}, p.texts("li"))

			t.Log("a save that fails gives the text back, and the next one jumps to the new comment")
			p.open(site + "/posts")
			p.load(chromedp.SendKeys(title, "Long"), chromedp.SetValue(body, strings.Repeat("A line\n", 99)), chromedp.Click(button))
			db.MustExec("ALTER TABLE submissions RENAME TO away")
			require.Equal(t, 500, p.load(chromedp.SetValue(body, "Keep me"), chromedp.Click(button)))
			require.Equal(t, "Keep me", eval[string](p, "document.querySelector('textarea').value"))
			db.MustExec("ALTER TABLE away RENAME TO submissions")
			p.load(chromedp.Click(button))
			require.Equal(t, "Keep me", p.text(":target"))
			require.Less(t, eval[float64](p, "document.querySelector(':target').getBoundingClientRect().top"), float64(p.height))

			t.Log("the debug page is one click away")
			p.load(chromedp.Click(chromedp.CSS(`a[href="/debug/dblease"]`)))
			require.Contains(t, p.text("#routes"), "POST /posts/{id}/comments")
			require.Contains(t, p.text("#routes"), "start-up")
			require.NotContains(t, p.text("body"), "is work that has no lease")
		})
	})
}
