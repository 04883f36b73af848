package conformance

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"mime/multipart"
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	dberrors "github.com/dblease/dblease/errors"
	"github.com/dblease/dblease/internal/testdb"
	"github.com/dblease/dblease/lease"
	"github.com/dblease/dblease/pool"
)

func TestPromise09NamesAndPatterns(t *testing.T) {
	testdb.Each(t, func(t *testing.T, b testdb.Backend) {
		f := open(t, b, pool.Config{})
		writer := httptest.NewRecorder()
		var name string
		handler := func(w http.ResponseWriter, r *http.Request) {
			require.Same(t, writer, w)
			if r.URL.Query().Has("name") {
				lease.SetName(r.Context(), "chosen")
			}
			f.text(r.Context(), count)
			name = f.Holders()[0].Name
		}
		mux := http.NewServeMux()
		mux.HandleFunc("GET /users/{id}", handler)
		mux.HandleFunc("/any/", handler)
		for _, c := range []struct {
			next                  http.Handler
			target, name, pattern string
		}{
			{mux, "/users/7?token=x", "GET /users/{id}", "GET /users/{id}"},
			{f.Middleware(mux), "/any/thing", "GET /any/", "/any/"},
			{mux, "/users/7?name", "chosen", "GET /users/{id}"},
			{http.HandlerFunc(handler), "/a%0Ab?token=x", "GET /a%0Ab", ""},
		} {
			r := httptest.NewRequest(http.MethodGet, c.target, nil)
			f.Middleware(c.next).ServeHTTP(writer, r)
			require.Equal(t, []string{c.name, c.pattern}, []string{name, r.Pattern})
		}
	})
}

func TestPromise09TheServerStillWorksAsBefore(t *testing.T) {
	testdb.Each(t, func(t *testing.T, b testdb.Backend) {
		f := open(t, b, pool.Config{})
		uploads := make(chan *multipart.FileHeader, 1)
		server := httptest.NewServer(f.Middleware(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			name := f.text(r.Context(), nameOf, 1)
			if r.Method == http.MethodPost {
				assert.NoError(t, r.ParseMultipartForm(1))
				uploads <- r.MultipartForm.File["file"][0]
				assert.NoError(t, http.NewResponseController(w).Flush())
				return
			}
			conn, _, err := w.(http.Hijacker).Hijack()
			assert.NoError(t, err)
			defer conn.Close()
			fmt.Fprint(conn, "HTTP/1.0 200 OK\r\n\r\n"+name)
		})))
		defer server.Close()
		read := func(reply *http.Response, err error) string {
			require.NoError(t, err)
			defer reply.Body.Close()
			body, _ := io.ReadAll(reply.Body)
			return string(body)
		}
		require.Equal(t, "ann", read(server.Client().Get(server.URL)))

		var body bytes.Buffer
		form := multipart.NewWriter(&body)
		part, _ := form.CreateFormFile("file", "big")
		fmt.Fprint(part, strings.Repeat("x", 1000))
		require.NoError(t, form.Close())
		read(server.Client().Post(server.URL, form.FormDataContentType(), &body))
		upload := <-uploads
		testdb.Until(t, "the temporary file is removed", func() bool {
			file, err := upload.Open()
			return err != nil || file.Close() != nil
		})
	})
}

func TestServeError(t *testing.T) {
	for err, want := range map[error]int{
		&dberrors.ConnectionTimeout{}:                             503,
		fmt.Errorf("secret: %w", &dberrors.Busy{}):                503,
		dberrors.ErrUnavailable:                                   503,
		errors.Join(dberrors.ErrOutcomeUnknown, dberrors.ErrBusy): 500,
		fmt.Errorf("secret: %w", context.DeadlineExceeded):        500,
	} {
		w := httptest.NewRecorder()
		lease.ServeError(w, err)
		require.Equal(t, want, w.Code, err)
		require.Equal(t, want == 503, w.Header().Get("Retry-After") != "")
		require.Equal(t, http.StatusText(want)+"\n", w.Body.String())
	}
}
