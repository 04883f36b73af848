package main

import (
	"cmp"
	"database/sql"
	_ "embed"
	"errors"
	"fmt"
	"html/template"
	"log/slog"
	"math"
	"net/http"
	"strconv"

	dberrors "github.com/dblease/dblease/errors"
	"github.com/dblease/dblease/lease"
	"github.com/dblease/dblease/lease/jobs"
)

//go:embed pages.html
var pages string

const postsPerPage, commentsPerPage = 50, 20

type post struct {
	ID          int64
	AuthorID    int64 `db:"author_id"`
	Title, Body string
	Author      string
}

type comment struct {
	ID   int64
	Body string
}

// page is what a template is given.
type page struct {
	Title    string
	Posts    []post
	Comments []comment
	More     int64 // the last ID shown, if there is another page
	Form     form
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
	mux.Handle("POST /posts", b.submit(b.addPost))
	mux.Handle("POST /posts/{id}/comments", b.submit(b.addComment))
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
		logFailure(r, err)
		lease.ServeError(w, err)
	}
}

func logFailure(r *http.Request, err error) {
	// dblease logs a full pool itself, at a rate that overload cannot raise.
	expected := errors.Is(err, dberrors.ErrConnectionTimeout) || errors.Is(err, sql.ErrNoRows)
	if r.Context().Err() == nil && !expected {
		slog.Error("request failed", "route", r.Pattern, "error", err)
	}
}

func (b *blog) list(w http.ResponseWriter, r *http.Request) error {
	before, _ := strconv.ParseInt(r.FormValue("before"), 10, 64) // 0 on the first page
	page := page{Title: "Blog", Form: newForm("/posts")}
	const query = "SELECT * FROM posts WHERE id < $1 ORDER BY id DESC LIMIT $2"
	if err := b.db.SelectContext(r.Context(), &page.Posts, query, cmp.Or(before, math.MaxInt64), postsPerPage+1); err != nil {
		return err
	}
	if len(page.Posts) > postsPerPage { // the extra row shows that there is another page
		page.Posts = page.Posts[:postsPerPage]
		page.More = page.Posts[postsPerPage-1].ID
	}
	for i := range page.Posts {
		if err := b.findAuthor(r, &page.Posts[i]); err != nil { // each author is read once; repeats come from the cache
			return err
		}
	}
	return b.pages.ExecuteTemplate(w, "list", page)
}

func (b *blog) show(w http.ResponseWriter, r *http.Request) error {
	p, err := b.findPost(r)
	if err != nil {
		return err
	}
	if err := b.findAuthor(r, &p); err != nil {
		return err
	}
	before, _ := strconv.ParseInt(r.FormValue("before"), 10, 64)
	page := page{Title: p.Title, Posts: []post{p}, Form: newForm(fmt.Sprint("/posts/", p.ID, "/comments"))}
	const query = "SELECT id, body FROM comments WHERE post_id = $1 AND id < $2 ORDER BY id DESC LIMIT $3"
	if err := b.db.SelectContext(r.Context(), &page.Comments, query, p.ID, cmp.Or(before, math.MaxInt64), commentsPerPage+1); err != nil {
		return err
	}
	if len(page.Comments) > commentsPerPage {
		page.Comments = page.Comments[:commentsPerPage]
		page.More = page.Comments[commentsPerPage-1].ID
	}
	return b.pages.ExecuteTemplate(w, "post", page)
}

// addPost and addComment run in a transaction, and return the ID of the post to show next.
func (b *blog) addPost(r *http.Request, f form) (int64, error) {
	const insert = "INSERT INTO posts (author_id, title, body) SELECT min(id), $1, $2 FROM authors RETURNING id"
	return lease.Get[int64](r.Context(), b.db, insert, f.Title, f.Body)
}

func (b *blog) addComment(r *http.Request, f form) (int64, error) {
	p, err := b.findPost(r)
	if err != nil {
		return 0, err
	}
	var id int64
	const insert = "INSERT INTO comments (post_id, body) VALUES ($1, $2) RETURNING id"
	if err := b.db.GetContext(r.Context(), &id, insert, p.ID, f.Body); err != nil {
		return 0, err
	}
	return p.ID, b.notify.Enqueue(r.Context(), id) // both the comment and its job are saved, or neither
}

func (b *blog) findPost(r *http.Request) (p post, err error) {
	id, err := strconv.ParseInt(r.PathValue("id"), 10, 64)
	if err != nil {
		return p, sql.ErrNoRows
	}
	return lease.Get[post](r.Context(), b.db, "SELECT * FROM posts WHERE id = $1", id)
}

func (b *blog) findAuthor(r *http.Request, p *post) error {
	return b.db.GetContext(r.Context(), &p.Author, "SELECT name FROM authors WHERE id = $1", p.AuthorID)
}
