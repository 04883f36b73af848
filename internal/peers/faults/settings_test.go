package faults

import (
	"context"
	"errors"
	"math/rand/v2"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/dblease/dblease/internal/testdb"
	"github.com/dblease/dblease/lease"
	"github.com/dblease/dblease/pool"
)

func TestSettingsNeverReachAnotherTenantBehindPgBouncer(t *testing.T) {
	eachMode(t, func(t *testing.T, url string, _ bool) {
		f := open(t, pool.Config{URL: url, ReclaimIdle: time.Millisecond}, lease.WithSettings(func(ctx context.Context) (map[string]string, error) {
			if tenant, _ := ctx.Value(tenantKey{}).(string); tenant != "" {
				return map[string]string{"app.tenant": tenant, "search_path": tenant}, nil
			}
			return nil, nil
		}))
		f.MustExec(`CREATE TABLE me AS SELECT '' AS name; CREATE SCHEMA a; CREATE TABLE a.me AS SELECT 'a'::varchar AS name;
			CREATE SCHEMA b; CREATE TABLE b.me AS SELECT 'b'::name AS name`)
		var clients sync.WaitGroup
		var answers atomic.Int64
		seed := testdb.Seed(t)
		for client := range uint64(12) {
			clients.Go(func() {
				random := rand.New(rand.NewPCG(seed, client))
				for range soak(20, 1000) {
					tenant := []string{"", "a", "b"}[random.IntN(3)]
					look := func(ctx context.Context) error {
						var seen string
						err := f.GetContext(ctx, &seen, "SELECT name || coalesce(current_setting('app.tenant', true), '') FROM me WHERE 1 = $1", 1)
						if err == nil {
							answers.Add(1)
							assert.Equal(t, tenant+tenant, seen)
						}
						return err
					}
					ctx, cancel := context.WithCancel(context.WithValue(t.Context(), tenantKey{}, tenant))
					if random.IntN(4) == 0 {
						time.AfterFunc(time.Duration(random.IntN(2000))*time.Microsecond, cancel)
					}
					_ = f.Run(lease.Cached(ctx), "request", func(ctx context.Context) error {
						defer func() { assert.Contains(t, []any{nil, "boom"}, recover()) }()
						_ = errors.Join(look(ctx), f.InTx(ctx, nil, look))
						return f.InTx(ctx, nil, func(ctx context.Context) error { _ = look(ctx); panic("boom") })
					})
					cancel()
				}
			})
		}
		clients.Wait()
		require.Greater(t, answers.Load(), int64(400))
	})
}
