package clients

import (
	"context"
	"log/slog"
	"testing"

	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/riverqueue/river"
	"github.com/riverqueue/river/riverdriver/riverpgxv5"
	"github.com/riverqueue/river/rivermigrate"
	"github.com/stretchr/testify/require"

	"github.com/dblease/dblease/internal/testdb"
	"github.com/dblease/dblease/lease"
)

type visitArgs struct{}

func (visitArgs) Kind() string { return "visit" }

// River keeps its queue in PostgreSQL, on a pool of its own, whichever backend the worker uses.
func TestRiverWorker(t *testing.T) {
	testdb.Each(t, func(t *testing.T, b testdb.Backend) {
		ctx, quiet := t.Context(), slog.New(slog.DiscardHandler)
		queue, err := pgxpool.New(ctx, testdb.Postgres.URL(t))
		require.NoError(t, err)
		defer queue.Close()
		migrator, err := rivermigrate.New(riverpgxv5.New(queue), &rivermigrate.Config{Logger: quiet})
		require.NoError(t, err)
		_, err = migrator.Migrate(ctx, rivermigrate.DirectionUp, nil)
		require.NoError(t, err)

		db, workers := open(t, b), river.NewWorkers()
		river.AddWorker(workers, river.WorkFunc(func(ctx context.Context, job *river.Job[visitArgs]) error {
			return db.Run(ctx, job.Kind, func(ctx context.Context) error {
				plain(db).visit(lease.Cached(ctx), t, db)
				return nil
			})
		}))
		client, err := river.NewClient(riverpgxv5.New(queue), &river.Config{
			Workers: workers, Logger: quiet, Queues: map[string]river.QueueConfig{river.QueueDefault: {MaxWorkers: 1}},
		})
		require.NoError(t, err)
		ended, unsubscribe := client.Subscribe(river.EventKindJobCompleted, river.EventKindJobFailed)
		defer unsubscribe()
		_, err = client.Insert(ctx, visitArgs{}, nil)
		require.NoError(t, err)
		require.NoError(t, client.Start(ctx))
		require.Equal(t, river.EventKindJobCompleted, (<-ended).Kind)
		require.NoError(t, client.Stop(ctx))

		name, err := plain(db).read(ctx)
		require.NoError(t, err)
		require.Equal(t, "Grace", name)
	})
}
