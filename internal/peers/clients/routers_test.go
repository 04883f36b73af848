package clients

import (
	"context"
	"net/http"
	"testing"

	"github.com/gin-gonic/gin"
	"github.com/go-chi/chi/v5"
	"github.com/stretchr/testify/assert"

	"github.com/dblease/dblease/internal/testdb"
	"github.com/dblease/dblease/lease"
)

// testRouter checks a router that serves GET /api/authors/1 by calling handle.
func testRouter(t *testing.T, name string, router func(db *lease.DB, handle func(context.Context)) http.Handler) {
	testdb.Each(t, func(t *testing.T, b testdb.Backend) {
		labels := make(chan string, 1)
		db := open(t, b, lease.WithObserver(func(_ context.Context, e lease.Event) {
			if e.Kind == lease.EventEnd {
				labels <- e.Label
			}
		}))
		get(t, serve(t, router(db, func(ctx context.Context) {
			plain(db).visit(ctx, t, db)
			if holders := db.Holders(); assert.Len(t, holders, 1) {
				assert.Equal(t, name, holders[0].Name)
			}
		})), "/api/authors/1")
		assert.Equal(t, name, <-labels)
	})
}

func TestChi(t *testing.T) {
	testRouter(t, "GET /api/authors/{id}", func(db *lease.DB, handle func(context.Context)) http.Handler {
		router := chi.NewRouter()
		router.Use(db.Middleware)
		router.Route("/api", func(api chi.Router) {
			api.Use(func(next http.Handler) http.Handler {
				return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) { next.ServeHTTP(w, r) })
			})
			api.Get("/authors/{id}", func(_ http.ResponseWriter, r *http.Request) { handle(r.Context()) })
		})
		return router
	})
}

func TestGin(t *testing.T) {
	gin.SetMode(gin.ReleaseMode)
	testRouter(t, "GET /api/authors/:id", func(db *lease.DB, handle func(context.Context)) http.Handler {
		router := gin.New()
		router.Use(func(c *gin.Context) {
			if route := c.FullPath(); route != "" {
				lease.SetName(c.Request.Context(), c.Request.Method+" "+route)
			}
		})
		router.Group("/api").GET("/authors/:id", func(c *gin.Context) { handle(c.Request.Context()) })
		return db.Middleware(router)
	})
}
