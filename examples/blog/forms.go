package main

import (
	"cmp"
	"context"
	"crypto/rand"
	"crypto/sha256"
	"database/sql"
	"errors"
	"fmt"
	"net/http"
	"strings"
	"unicode/utf8"

	dberrors "github.com/dblease/dblease/errors"
	"github.com/dblease/dblease/lease"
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

// submit handles a form. If it cannot be saved, for whatever reason, the form comes back with its text.
func (b *blog) submit(save func(*http.Request, form) (int64, error)) http.Handler {
	return http.NewCrossOriginProtection().Handler(handler(func(w http.ResponseWriter, r *http.Request) error {
		f := readForm(w, r)
		if f.Problem != "" {
			return b.refuse(w, http.StatusBadRequest, f)
		}
		next, err := b.saveOnce(r, f, save)
		if err == nil {
			http.Redirect(w, r, next, http.StatusSeeOther)
			return nil
		}
		logFailure(r, err)
		status := http.StatusInternalServerError
		f.Problem = "The blog could not save this. Please try again."
		if errors.Is(err, sql.ErrNoRows) {
			status = http.StatusNotFound
			f.Problem = "That post does not exist."
		} else if dberrors.Retryable(err) {
			status = http.StatusServiceUnavailable
			f.Problem = "The blog is too busy to save this. Please try again."
		}
		return b.refuse(w, status, f)
	}))
}

// saveOnce calls save once however often the same form is sent, and returns the address of what it has saved.
func (b *blog) saveOnce(r *http.Request, f form, save func(*http.Request, form) (int64, error)) (address string, err error) {
	digest := fmt.Sprintf("%x", sha256.Sum256(fmt.Appendf(nil, "%q", f)))
	err = b.db.InTx(r.Context(), nil, func(ctx context.Context) error {
		// A second click waits here for the first to commit, and then gets the ID that the first has stored.
		const claim = `INSERT INTO submissions VALUES ($1, 0)
			ON CONFLICT (digest) DO UPDATE SET post_id = submissions.post_id RETURNING post_id`
		id, err := lease.Get[int64](ctx, b.db, claim, digest)
		if err == nil && id == 0 {
			id, err = save(r.WithContext(ctx), f)
			if err == nil {
				_, err = b.db.ExecContext(ctx, "UPDATE submissions SET post_id = $1 WHERE digest = $2", id, digest)
			}
		}
		address = fmt.Sprint("/posts/", id)
		if err != nil || f.IsPost() {
			return err
		}
		comment, err := lease.Get[int64](ctx, b.db, "SELECT max(id) FROM comments WHERE post_id = $1 AND body = $2", id, f.Body)
		address += fmt.Sprint("#comment-", comment)
		return err
	})
	return address, err
}

func (b *blog) refuse(w http.ResponseWriter, status int, f form) error {
	w.WriteHeader(status)
	return b.pages.ExecuteTemplate(w, "refused", page{Title: "Not saved yet", Form: f})
}
