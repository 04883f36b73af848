package main

import (
	"cmp"
	"context"
	"crypto/rand"
	"crypto/sha256"
	"errors"
	"fmt"
	"net/http"
	"strings"
	"unicode/utf8"

	dberrors "github.com/dblease/dblease/errors"
)

// form is the form for a post or a comment. Its token tells a second click from a second comment with the same text.
type form struct{ Action, Token, Title, Body, Problem string }

func newForm(action string) form { return form{Action: action, Token: rand.Text()} }

// IsPost is exported for the template.
func (f form) IsPost() bool { return f.Action == "/posts" }

// readForm runs before the first query, so that a slow client holds no connection.
func readForm(w http.ResponseWriter, r *http.Request) form {
	r.Body = http.MaxBytesReader(w, r.Body, 8<<20)
	err := r.ParseForm()
	field := func(name string) string {
		return strings.TrimSpace(strings.ReplaceAll(r.PostForm.Get(name), "\r\n", "\n"))
	}
	f := form{Action: r.URL.Path, Token: cmp.Or(field("token"), rand.Text()), Title: field("title"), Body: field("body")}
	f.Problem = check("text", f.Body, 2000)
	if f.IsPost() {
		f.Problem = cmp.Or(check("title", f.Title, 200), f.Problem)
	}
	if err != nil {
		f.Problem = "The form is too large or is damaged. Your browser's Back button may still have the text."
	}
	return f
}

func check(name, text string, limit int) (problem string) {
	if n := utf8.RuneCountInString(text); n == 0 || n > limit {
		return fmt.Sprintf("The %s has %d characters, and must have from 1 to %d.", name, n, limit)
	}
	if !utf8.ValidString(text) || strings.ContainsRune(text, 0) {
		return fmt.Sprintf("The %s has bytes that are not text.", name)
	}
	return ""
}

// submit handles a form. It calls save once however often the same form is sent, and hands back a form that it refuses.
func (b *blog) submit(save func(*http.Request, form) (int64, error)) http.Handler {
	return http.NewCrossOriginProtection().Handler(handler(func(w http.ResponseWriter, r *http.Request) error {
		f := readForm(w, r)
		if f.Problem != "" {
			return b.refuse(w, http.StatusBadRequest, f)
		}
		var id int64
		digest := fmt.Sprintf("%x", sha256.Sum256(fmt.Appendf(nil, "%q", f)))
		err := b.db.InTx(r.Context(), nil, func(ctx context.Context) (err error) {
			// A second click waits here for the first to commit, and then gets the ID that the first has stored.
			const claim = `INSERT INTO submissions VALUES ($1, 0)
				ON CONFLICT (digest) DO UPDATE SET post_id = submissions.post_id RETURNING post_id`
			err = b.db.GetContext(ctx, &id, claim, digest)
			if err != nil || id != 0 {
				return err
			}
			id, err = save(r.WithContext(ctx), f)
			if err == nil {
				_, err = b.db.ExecContext(ctx, "UPDATE submissions SET post_id = $1 WHERE digest = $2", id, digest)
			}
			return err
		})
		if errors.Is(err, dberrors.ErrConnectionTimeout) || errors.Is(err, dberrors.ErrBusy) {
			f.Problem = "The blog is too busy to save this. Please try again."
			return b.refuse(w, http.StatusServiceUnavailable, f)
		}
		if err == nil {
			http.Redirect(w, r, fmt.Sprint("/posts/", id), http.StatusSeeOther)
		}
		return err
	}))
}

func (b *blog) refuse(w http.ResponseWriter, status int, f form) error {
	w.WriteHeader(status)
	return b.pages.ExecuteTemplate(w, "refused", page{Title: "Not saved yet", Form: f})
}
