package main

import (
	"context"
	"database/sql"
	_ "embed"
	"errors"
	"fmt"
	"html/template"
	"log/slog"
	"net/http"
	"strconv"
	"strings"
	"unicode/utf8"

	dberrors "github.com/dblease/dblease/errors"
	"github.com/dblease/dblease/lease"
	"github.com/dblease/dblease/lease/jobs"
)

//go:embed pages.html
var pages string

type post struct {
	ID          int64
	AuthorID    int64 `db:"author_id"`
	Title, Body string
	Author      string
	Comments    []string
}

type blog struct {
	db     *lease.DB
	notify *jobs.Kind[int64]
	pages  *template.Template
}

func routes(db *lease.DB, notify *jobs.Kind[int64]) *http.ServeMux {
	b := &blog{db: db, notify: notify, pages: template.Must(template.New("").Parse(pages))}
	mux := http.NewServeMux()
	mux.Handle("GET /{$}", http.RedirectHandler("/posts", http.StatusFound))
	mux.Handle("GET /posts", handler(b.list))
	mux.Handle("GET /posts/{id}", handler(b.show))
	mux.Handle("POST /posts/{id}/comments", http.NewCrossOriginProtection().Handler(handler(b.comment)))
	mux.HandleFunc("GET /up", func(w http.ResponseWriter, _ *http.Request) { fmt.Fprintln(w, "ok") })
	return mux
}

type handler func(http.ResponseWriter, *http.Request) error

func (h handler) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	switch err := h(w, r); {
	case err == nil:
	case errors.Is(err, sql.ErrNoRows):
		http.NotFound(w, r)
	default:
		// dblease logs a full pool itself, at a rate that overload cannot raise.
		if r.Context().Err() == nil && !errors.Is(err, dberrors.ErrConnectionTimeout) {
			slog.Error("request failed", "route", r.Pattern, "error", err)
		}
		lease.ServeError(w, err)
	}
}

func (b *blog) list(w http.ResponseWriter, r *http.Request) error {
	var posts []post
	if err := b.db.SelectContext(r.Context(), &posts, "SELECT * FROM posts ORDER BY id LIMIT 50"); err != nil {
		return err
	}
	for i := range posts {
		if err := b.findAuthor(r, &posts[i]); err != nil { // each author is read once; repeats come from the cache
			return err
		}
	}
	return b.pages.ExecuteTemplate(w, "list", posts)
}

func (b *blog) show(w http.ResponseWriter, r *http.Request) error {
	p, err := b.findPost(r)
	if err != nil {
		return err
	}
	if err := b.findAuthor(r, &p); err != nil {
		return err
	}
	const latest = "SELECT body FROM comments WHERE post_id = $1 ORDER BY id DESC LIMIT 20"
	if err := b.db.SelectContext(r.Context(), &p.Comments, latest, p.ID); err != nil {
		return err
	}
	return b.pages.ExecuteTemplate(w, "post", p)
}

func (b *blog) comment(w http.ResponseWriter, r *http.Request) error {
	// The form is read before the first query, so that a slow client holds no connection.
	r.Body = http.MaxBytesReader(w, r.Body, 64<<10)
	body := strings.TrimSpace(strings.ReplaceAll(r.PostFormValue("body"), "\r\n", "\n")) // as maxlength counts
	if body == "" || utf8.RuneCountInString(body) > 2000 || !utf8.ValidString(body) || strings.ContainsRune(body, 0) {
		http.Error(w, "A comment is 1 to 2,000 characters of text.", http.StatusBadRequest)
		return nil
	}
	p, err := b.findPost(r)
	if err != nil {
		return err
	}
	err = b.db.InTx(r.Context(), nil, func(ctx context.Context) error { // both the comment and its job, or neither
		var id int64
		const insert = "INSERT INTO comments (post_id, body) VALUES ($1, $2) RETURNING id"
		if err := b.db.GetContext(ctx, &id, insert, p.ID, body); err != nil {
			return err
		}
		return b.notify.Enqueue(ctx, id)
	})
	if err != nil {
		return err
	}
	http.Redirect(w, r, fmt.Sprint("/posts/", p.ID), http.StatusSeeOther)
	return nil
}

func (b *blog) findPost(r *http.Request) (p post, err error) {
	id, err := strconv.ParseInt(r.PathValue("id"), 10, 64)
	if err != nil {
		return p, sql.ErrNoRows
	}
	err = b.db.GetContext(r.Context(), &p, "SELECT * FROM posts WHERE id = $1", id)
	return p, err
}

func (b *blog) findAuthor(r *http.Request, p *post) error {
	return b.db.GetContext(r.Context(), &p.Author, "SELECT name FROM authors WHERE id = $1", p.AuthorID)
}
