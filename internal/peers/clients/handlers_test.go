package clients

import (
	"bufio"
	"context"
	"fmt"
	"net/http"
	"testing"
	"time"

	"github.com/coder/websocket"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/dblease/dblease/internal/testdb"
	"github.com/dblease/dblease/lease"
)

// follow checks that a long-lived handler sees each change, and holds no connection between its messages.
func follow(t *testing.T, db *lease.DB, next func() string) {
	for _, name := range []string{"Grace", "Edsger"} {
		require.NoError(t, plain(db).rename(t.Context(), name))
		require.Equal(t, name, next())
		require.Zero(t, db.LeaseStats().InUse)
	}
}

func TestWebSocket(t *testing.T) {
	testdb.Each(t, func(t *testing.T, b testdb.Backend) {
		db := open(t, b)
		server := serve(t, db.Middleware(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			_, err := plain(db).read(r.Context()) // as a check of the user would
			assert.NoError(t, err)
			ctx := lease.Streaming(r.Context())
			socket, err := websocket.Accept(w, r, nil)
			if !assert.NoError(t, err) {
				return
			}
			defer func() { _ = socket.CloseNow() }()
			for {
				if _, _, err := socket.Read(ctx); err != nil {
					return
				}
				name, err := plain(db).read(ctx)
				assert.NoError(t, err)
				assert.NoError(t, socket.Write(ctx, websocket.MessageText, []byte(name)))
			}
		})))
		socket, _, err := websocket.Dial(t.Context(), server.URL, &websocket.DialOptions{HTTPClient: server.Client()})
		require.NoError(t, err)
		follow(t, db, func() string {
			require.NoError(t, socket.Write(t.Context(), websocket.MessageText, []byte("name?")))
			_, name, err := socket.Read(t.Context())
			require.NoError(t, err)
			return string(name)
		})
		require.NoError(t, socket.Close(websocket.StatusNormalClosure, ""))
	})
}

func TestEventStream(t *testing.T) {
	testdb.Each(t, func(t *testing.T, b testdb.Backend) {
		db, tick := open(t, b), make(chan struct{})
		server := serve(t, db.Middleware(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			ctx := lease.Streaming(r.Context())
			w.Header().Set("Content-Type", "text/event-stream")
			for assert.NoError(t, http.NewResponseController(w).Flush()) {
				select {
				case <-ctx.Done():
					return
				case <-tick:
				}
				name, err := plain(db).read(ctx)
				assert.NoError(t, err)
				_, _ = fmt.Fprintf(w, "data: %s\n\n", name)
			}
		})))
		response, err := server.Client().Get(server.URL)
		require.NoError(t, err)
		defer response.Body.Close()
		events := bufio.NewReader(response.Body)
		follow(t, db, func() (name string) {
			tick <- struct{}{}
			_, err := fmt.Fscanf(events, "data: %s\n\n", &name)
			require.NoError(t, err)
			return name
		})
	})
}

func TestTimeoutHandler(t *testing.T) {
	testdb.Each(t, func(t *testing.T, b testdb.Backend) {
		db, ended := open(t, b), make(chan error, 1)
		mux := http.NewServeMux()
		mux.HandleFunc("/quick", func(_ http.ResponseWriter, r *http.Request) { plain(db).visit(r.Context(), t, db) })
		mux.HandleFunc("/slow", func(_ http.ResponseWriter, r *http.Request) {
			ended <- db.InTx(r.Context(), nil, func(ctx context.Context) error {
				if err := plain(db).rename(ctx, "Never"); err != nil {
					return err
				}
				_, err := db.ExecContext(ctx, "WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i FROM n) SELECT count(*) FROM n")
				return err
			})
		})

		hasty := serve(t, http.TimeoutHandler(db.Middleware(mux), 200*time.Millisecond, "too slow"))
		response, err := hasty.Client().Get(hasty.URL + "/slow")
		require.NoError(t, err)
		require.NoError(t, response.Body.Close())
		require.Equal(t, http.StatusServiceUnavailable, response.StatusCode)
		require.ErrorIs(t, <-ended, context.DeadlineExceeded)
		idle(t, db)

		get(t, serve(t, http.TimeoutHandler(db.Middleware(mux), time.Minute, "too slow")), "/quick")
	})
}
