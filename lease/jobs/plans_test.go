//go:build soak

package jobs

import (
	"context"
	"errors"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"modernc.org/sqlite"

	"github.com/dblease/dblease/internal/testdb"
	"github.com/dblease/dblease/lease/internal/core"
	"github.com/dblease/dblease/pool"
)

func TestAJobCostsTheSameWhateverTheBacklogAndTheStatistics(t *testing.T) {
	const backlog = 25_000
	testdb.Each(t, func(t *testing.T, b testdb.Backend) {
		for i, analyzed := range slices.Repeat([]string{"never", "with one job", "with five jobs", "when large"}, 2) {
			w, limitedPriority, front := wanted{room: map[string]int{"a": 1}}, 3, 0
			if i >= 4 { // so many kinds that a claim looks at the queue's front
				w.room = map[string]int{"a": 1, "b": 1, "c": 1}
				limitedPriority = -1
				front = 30 // it reads ten jobs of each priority
			}
			t.Run("analyzed "+analyzed, func(t *testing.T) {
				f := open(t, pool.Config{URL: b.URL(t), Size: 1})
				r := f.runner(Config{})
				kind, limited := echo(r, "a", nil), echo(r, "at its limit", nil)
				if few := map[string]int{"with one job": 1, "with five jobs": 5}[analyzed]; few > 0 {
					require.NoError(t, kind.EnqueueMany(t.Context(), make([]string, few), After(time.Hour)))
					f.MustExec("ANALYZE dblease_jobs")
				}
				for range 10 { // the engine settles on its plans
					pagesForOneJob(f, kind, w)
				}
				before := f.LeaseStats().Statements
				require.NoError(t, kind.EnqueueMany(t.Context(), make([]string, backlog)))
				require.NoError(t, kind.EnqueueMany(t.Context(), make([]string, backlog), Priority(2), After(time.Hour)))
				require.NoError(t, limited.EnqueueMany(t.Context(), make([]string, backlog), Priority(limitedPriority)))
				require.Equal(t, before+3, f.LeaseStats().Statements)
				if analyzed == "when large" {
					f.MustExec("ANALYZE dblease_jobs")
				}
				plain, rest := pagesForOneJob(f, kind, w)
				require.True(t, plain > 0 && plain < 80+front, plain)
				require.True(t, rest > 0 && rest < 120+front, rest)
			})
		}
	})
}

// pagesForOneJob returns how many pages the engine touches to find, claim and finish a job, and how many to put it back,
// claim it again and renew it in between.
func pagesForOneJob(f *fixture, kind *Kind[string], w wanted) (plain, rest int) {
	t, q := f.t, f.queue.(*databaseQueue)
	me := claimant{"me", time.Hour}
	require.NoError(t, kind.Enqueue(t.Context(), "", Priority(1)))
	require.NoError(t, f.InTx(&core.Own{Context: t.Context(), Settings: q.planner}, nil, func(ctx context.Context) error {
		claim := func() int64 {
			jobs, err := q.claim(ctx, me, w, 1)
			require.NoError(t, err)
			require.Len(t, jobs, 1)
			return jobs[0].ID
		}
		before := pagesTouched(ctx, f)
		_, err := q.next(ctx, w)
		require.NoError(t, err)
		id := claim()
		claimed := pagesTouched(ctx, f)
		require.NoError(t, q.release(ctx, me, id, verdict{}))
		ids, err := q.renew(ctx, me, []int64{claim()})
		require.NoError(t, err)
		rest = pagesTouched(ctx, f) - claimed
		require.NoError(t, q.finish(ctx, me, ids))
		plain = pagesTouched(ctx, f) - before - rest
		return nil
	}))
	return plain, rest
}

// pagesTouched reads the engine's running count for the transaction in ctx.
func pagesTouched(ctx context.Context, f *fixture) (pages int) {
	if f.queue.(*databaseQueue).postgres {
		require.NoError(f.t, f.GetContext(ctx, &pages,
			"SELECT sum(pg_stat_get_xact_blocks_fetched(oid)) FROM pg_class WHERE relname LIKE 'dblease_jobs%'"))
		return pages
	}
	require.NoError(f.t, f.Raw(ctx, func(conn any) error {
		hits, _, hitsErr := conn.(sqlite.DBStatus).Status(sqlite.DBStatusCacheHit, false)
		misses, _, missesErr := conn.(sqlite.DBStatus).Status(sqlite.DBStatusCacheMiss, false)
		pages = hits + misses
		return errors.Join(hitsErr, missesErr)
	}))
	return pages
}
